"""Beam search, as transformers does it with `early_stopping=False`. Each beam is an ordinary sequence."""

from dataclasses import dataclass, replace

from ..core.outputs import Finish, RequestUpdate, TokenLogprobs
from ..core.scheduler_output import BeamCandidate, SampledTokens
from ..structured_output.grammar_state import GrammarError
from .commit import commit_token
from .sequence import Sequence, Timings


@dataclass(frozen=True, slots=True)
class _BeamScore:
    cumulative_score: float = 0.0
    cumulative_logprob: float = 0.0  # the same, without penalties
    logprobs: tuple[TokenLogprobs, ...] = ()


@dataclass(frozen=True, slots=True)
class _FinishedBeam:
    normalized_score: float  # by its length
    output_tokens: list[int]
    score: _BeamScore
    finish: Finish


class BeamSearch:
    """A beam that has its candidates waits for the others. `receivers` are the requests, which never run themselves."""

    def __init__(self, first: Sequence, token_bytes: list[bytes]) -> None:
        assert first.request.beams is not None
        self.receivers = [first]
        self._settings = first.request.beams
        self._token_bytes = token_bytes
        self._root = _new_beam(first, place=0)
        self._num_steps = 0
        self._scores = {self._root: _BeamScore()}
        self._sampled: dict[Sequence, SampledTokens] = {}
        self._finished: list[_FinishedBeam] = []  # best first

    @property
    def beams(self) -> list[Sequence]:
        return list(self._scores)

    @property
    def has_all_candidates(self) -> bool:
        return len(self._sampled) == len(self._scores)

    def add_candidates(self, beam: Sequence, sampled: SampledTokens) -> None:
        self._sampled[beam] = sampled

    def choose(self) -> list[tuple[Sequence, Sequence]]:
        """The next beams, each with its parent. With none, the search is over."""
        width = self._settings.width
        self._num_steps += 1
        length_divisor = self._num_steps**self._settings.length_penalty
        options = [(beam, candidate) for beam in self._scores for candidate in self._sampled[beam].candidates]
        options.sort(key=lambda option: -self._scores[option[0]].cumulative_score - option[1].score)

        children: list[tuple[Sequence, Sequence]] = []
        scores: dict[Sequence, _BeamScore] = {}
        for place, (beam, candidate) in enumerate(options):
            if len(children) == width or (place >= width and beam.tokens_left == 1):
                break
            child = _new_beam(beam, place=len(children))
            child.metrics = beam.metrics  # all beams count their preemptions together
            score = self._score_with(beam, candidate)
            try:
                finish = commit_token(child, candidate.token, self._token_bytes)
            except GrammarError:  # it alone goes no further
                continue
            if finish is None:
                children.append((child, beam))
                scores[child] = score
            elif place < width:
                output_tokens = child.tokens[len(child.request.prompt) :]
                normalized_score = score.cumulative_score / length_divisor
                self._finished.append(_FinishedBeam(normalized_score, output_tokens, score, finish))

        self._finished.sort(key=lambda finished: -finished.normalized_score)
        del self._finished[width:]
        best_running = max((score.cumulative_score / length_divisor for score in scores.values()), default=0.0)
        if len(self._finished) == width and best_running <= self._finished[-1].normalized_score:
            children = []
            scores = {}
        self._scores = scores
        self._sampled = {}
        return children

    def output_for(self, receiver: Sequence) -> RequestUpdate:
        """If a grammar leaves fewer beams than were asked for, the last is repeated."""
        request = receiver.request
        root = self._root
        metrics = receiver.metrics
        receiver.timings.admitted_at = root.timings.admitted_at
        receiver.timings.first_token_at = root.timings.first_token_at
        metrics.steps = self._num_steps
        metrics.preemptions = root.metrics.preemptions
        output = RequestUpdate(request.id, cached_tokens=root.num_cached_tokens or 0, scores=root.scores)
        if not (self._finished and request.beams):
            return replace(output, finish=Finish("error", metrics, message="no beam could go on to its end"))
        beam = self._finished[min(request.beams.place, len(self._finished) - 1)]
        finish = replace(beam.finish, metrics=metrics, cumulative_logprob=beam.score.cumulative_logprob)
        return replace(output, tokens=list(beam.output_tokens), logprobs=list(beam.score.logprobs), finish=finish)

    def _score_with(self, beam: Sequence, candidate: BeamCandidate) -> _BeamScore:
        score = self._scores[beam]
        new_logprobs = [TokenLogprobs(candidate.logprob, logprobs.top) for logprobs in self._sampled[beam].logprobs]
        return _BeamScore(
            cumulative_score=score.cumulative_score + candidate.score,
            cumulative_logprob=score.cumulative_logprob + candidate.logprob,
            logprobs=(*score.logprobs, *new_logprobs),
        )


def _new_beam(source: Sequence, place: int) -> Sequence:
    sort_key = (*source.sort_key[:2], place)
    beam = Sequence(source.request, sort_key, Timings(source.timings.arrived_at), list(source.tokens))
    beam.recent_text = source.recent_text
    beam.grammar_matcher = source.grammar_matcher and source.grammar_matcher.fork()
    return beam
