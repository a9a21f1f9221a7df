"""Has the target answer questions on our engine, and gives each text with the target's states."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ..parallel.mesh import lone_mesh
from ..workers.checkpoint.checkpoint import Checkpoint
from ..workers.core.config import EngineConfig, SpeculativeConfig
from ..workers.core.errors import StartupError
from ..workers.core.outputs import Finish
from ..workers.core.params import SamplingParams
from ..workers.engine.sizing import step_limits
from ..workers.engine.startup import start_engine
from ..workers.rank.local_ranks import LocalRanks
from ..workers.runner.torch_threads import one_torch_thread
from .config import MAX_PROMPT_TOKENS, TrainingConfig
from .questions import Question, Questions
from .sample import TrainingSample
from .state_store import StateStore

_REQUEST = SamplingParams(temperature=0.9, top_k=0, top_p=1, min_p=0.03, min_tokens=4, max_tokens=64)
_REPLY_TEMPERATURE = 0.7  # greedy replies would repeat themselves, and each other
_SHORTEST_REPLY = 2  # a head drafts nothing before the first token
_USUAL_PROMPT_TOKENS = 128


@dataclass
class _Text:
    question: Question
    tokens: list[int]
    first_own: int
    held_out: bool

    @property
    def has_reply(self) -> bool:
        return not self.question.opening and len(self.tokens) >= len(self.question.tokens) + _SHORTEST_REPLY


def text_limit(config: TrainingConfig, checkpoint: Checkpoint) -> int:
    """States are read back through the blocks of the KV, so a text stays within a sliding window."""
    longest = min(checkpoint.max_model_len, MAX_PROMPT_TOKENS + config.max_tokens)
    return min(longest, checkpoint.model_config.kv_window or longest)


class Writer:
    def __init__(
        self, config: TrainingConfig, questions: Questions, taps: tuple[int, ...], device: torch.device
    ) -> None:
        self._questions = questions
        self._max_tokens = config.max_tokens
        self._max_num_seqs = step_limits(config.engine, device).max_num_seqs
        settings = self._settings(config)
        checkpoint = Checkpoint(settings)
        slots = (settings.kv_cache_tokens or 0) + settings.block_size  # the engine adds a scratch block
        self._states = StateStore(taps, checkpoint.model_config.hidden_size, slots, device)
        self._ranks = LocalRanks(settings, checkpoint) if checkpoint.layout.ranks > 1 else None
        mesh = self._ranks.mesh if self._ranks else lone_mesh(device)
        self._engine = start_engine(settings, checkpoint, mesh, listener=self._states)
        self._open: dict[str, _Text] = {}
        self.tokens_written = 0

    @property
    def has_room(self) -> bool:
        return len(self._open) < self._max_num_seqs

    @property
    def kinds_begun(self) -> set[bool]:
        """Whether each reply that `cut_short` would give is held out."""
        return {text.held_out for text in self._open.values() if text.has_reply}

    @property
    def writes_held_out(self) -> bool:
        return any(text.held_out for text in self._open.values())

    def ask(self, question: Question, held_out: bool = False, first_own: int | None = None) -> None:
        """Held-out replies are greedy, so that their tokens tell which drafts would be accepted."""
        reply = SamplingParams(
            temperature=0 if held_out else _REPLY_TEMPERATURE, max_tokens=self._max_tokens, min_tokens=_SHORTEST_REPLY
        )
        input_processor = self._engine.input_processor
        if len(question.tokens) + _SHORTEST_REPLY > input_processor.max_length:
            raise StartupError(
                f"a prompt has {len(question.tokens)} tokens, and the context {input_processor.max_length}"
            )
        (request,) = input_processor.requests(question.tokens, _REQUEST if question.opening else reply)
        self._engine.add(request)
        first_own = min(first_own or len(question.tokens), len(question.tokens))
        self._open[request.id] = _Text(question, list(question.tokens), first_own, held_out)

    @one_torch_thread()
    def step(self) -> list[tuple[TrainingSample, bool]]:
        """The texts that ended, each with whether it is held out."""
        updates = self._engine.step()
        ended: list[tuple[TrainingSample, bool]] = []
        for update in updates:
            if text := self._open.get(update.id):
                text.tokens += update.tokens
                self.tokens_written += len(update.tokens)
                if update.finish:
                    ended += self._end(self._open.pop(update.id), update.finish)
        return ended

    def cut_short(self) -> list[tuple[TrainingSample, bool]]:
        """Stops every text, and gives the replies as far as they came."""
        cut = [sample for text in self._open.values() for sample in self._sample(text)]
        for request_id in self._open:
            self._engine.abort(request_id)
        self._open.clear()
        return cut

    def close(self) -> None:
        if self._ranks:
            self._ranks.close()

    def _end(self, text: _Text, finish: Finish) -> Iterator[tuple[TrainingSample, bool]]:
        if finish.reason == "error":
            raise StartupError(f"the model could not write a reply: {finish.message}")
        if text.question.opening:
            rest = text.tokens[text.first_own : -1 if finish.reason == "stop" else None]
            self.ask(self._questions.finished(text.question.opening, rest), text.held_out, text.first_own)
        yield from self._sample(text)

    def _sample(self, text: _Text) -> Iterator[tuple[TrainingSample, bool]]:
        """One that was preempted has lost its states."""
        if text.has_reply and (states := self._states.states_of(text.tokens[:-1])) is not None:
            yield (
                TrainingSample(torch.tensor(text.tokens), states, len(text.question.tokens), text.first_own),
                text.held_out,
            )

    def _settings(self, config: TrainingConfig) -> EngineConfig:
        longest = text_limit(config, Checkpoint(config.engine))
        usual = min(longest, _USUAL_PROMPT_TOKENS + config.max_tokens)
        return replace(
            config.engine,
            speculative_config=SpeculativeConfig(method="none"),
            enforce_eager=True,
            async_scheduling=False,
            max_model_len=longest,
            kv_cache_tokens=config.engine.kv_cache_tokens or max(2 * longest, self._max_num_seqs * usual),
        )
