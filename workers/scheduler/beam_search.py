"""Beam search, as transformers does it with `early_stopping=False`. Each beam is an ordinary sequence."""

import contextlib
from dataclasses import dataclass, replace

from ..core.outputs import Finish, RequestUpdate, TokenLogprobs
from ..core.scheduler_output import BeamCandidate, SampledTokens
from ..structured_output.grammar_state import GrammarError
from .commit import commit_token
from .sequence import Sequence


@dataclass(frozen=True, slots=True)
class _Trail:
    score: float = 0.0
    logprob: float = 0.0  # the same, but for penalties
    logprobs: tuple[TokenLogprobs, ...] = ()


@dataclass(frozen=True, slots=True)
class _Ending:
    worth: float
    reply: list[int]
    trail: _Trail
    finish: Finish


class BeamSearch:
    """A beam that has made its offer waits for the others. `receivers` are the requests, which never run themselves."""

    def __init__(self, first: Sequence, token_bytes: list[bytes]) -> None:
        assert first.request.beams is not None
        self.receivers = [first]
        self._settings = first.request.beams
        self._token_bytes = token_bytes
        self._root = _copy_of(first, 0)
        self._steps = 0
        self._trails = {self._root: _Trail()}
        self._offers: dict[Sequence, SampledTokens] = {}
        self._endings: list[_Ending] = []

    @property
    def beams(self) -> list[Sequence]:
        return list(self._trails)

    def offer(self, beam: Sequence, accepted: SampledTokens) -> bool:
        """Returns whether all have now made theirs."""
        self._offers[beam] = accepted
        return len(self._offers) == len(self._trails)

    def choose(self) -> list[tuple[Sequence, Sequence]]:
        """The next beams, each with its parent. With none, the search is over."""
        width = self._settings.width
        self._steps = self._steps + 1
        divisor = self._steps**self._settings.length_penalty
        options = [(beam, one) for beam in self._trails for one in self._offers[beam].candidates]
        options.sort(key=lambda option: -self._trails[option[0]].score - option[1].score)
        children = list[tuple[Sequence, Sequence]]()
        trails = dict[Sequence, _Trail]()
        for place, (beam, candidate) in enumerate(options):
            if len(children) == width or (place >= width and beam.tokens_left == 1):
                break
            child = _copy_of(beam, len(children))
            trail = self._extended(beam, candidate)
            with contextlib.suppress(GrammarError):  # its grammar failed, so it alone goes no further
                if (finish := commit_token(child, candidate.token, self._token_bytes)) is None:
                    children.append((child, beam))
                    trails[child] = trail
                elif place < width:
                    reply = child.tokens[len(child.request.prompt) :]
                    self._endings.append(_Ending(trail.score / divisor, reply, trail, finish))
        self._endings = sorted(self._endings, key=lambda ending: -ending.worth)[:width]
        best = max((trail.score / divisor for trail in trails.values()), default=0.0)
        if len(self._endings) == width and best <= self._endings[-1].worth:
            children = []
            trails = {}
        self._trails = trails
        self._offers = {}
        return children

    def result_for(self, receiver: Sequence) -> RequestUpdate:
        """If a grammar leaves fewer replies than were asked for, the last one is repeated."""
        request = receiver.request
        root = self._root
        metrics = receiver.metrics
        receiver.admitted_at = root.admitted_at
        receiver.first_token_at = root.first_token_at
        metrics.steps = self._steps
        metrics.preemptions = root.metrics.preemptions
        update = RequestUpdate(request.id, cached_tokens=root.cached_tokens or 0, scores=root.scores)
        if not (self._endings and request.beams):
            return replace(update, finish=Finish("error", metrics, message="no beam could go on to its end"))
        ending = self._endings[min(request.beams.place, len(self._endings) - 1)]
        finish = replace(ending.finish, metrics=metrics, cumulative_logprob=ending.trail.logprob)
        return replace(update, tokens=list(ending.reply), logprobs=list(ending.trail.logprobs), finish=finish)

    def _extended(self, beam: Sequence, candidate: BeamCandidate) -> _Trail:
        trail = self._trails[beam]
        logprobs = (
            *trail.logprobs,
            *(TokenLogprobs(candidate.logprob, one.top) for one in self._offers[beam].logprobs),
        )
        return _Trail(trail.score + candidate.score, trail.logprob + candidate.logprob, logprobs)


def _copy_of(sequence: Sequence, place: int) -> Sequence:
    copy = Sequence(sequence.request, (*sequence.rank[:2], place), sequence.arrived_at, list(sequence.tokens))
    copy.recent_text = sequence.recent_text
    copy.grammar_matcher = sequence.grammar_matcher and sequence.grammar_matcher.fork()
    if len(copy.rank) == len(sequence.rank):  # all beams count their preemptions together
        copy.metrics = sequence.metrics
    return copy
