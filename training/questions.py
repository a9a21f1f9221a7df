"""What the target is asked: the user's prompts, or requests that it first writes itself."""

import logging
import random
from dataclasses import dataclass

from ..serve_app.text.tokenizer import Tokenizer
from ..workers.core.errors import InvalidRequest, StartupError
from .openings import opening
from .prompts import Prompts, TrainingPrompt

logger = logging.getLogger(__name__)

_HELD_OUT = 32  # over all workers, and at most a tenth of the user's prompts
_MOST_NOTICES = 10


@dataclass(frozen=True)
class Question:
    tokens: list[int]
    opening: str | None = None  # the tokens end with this start of a request, which the target is to finish first


class Questions:
    """Workers take turns along one endless series, which goes round the user's prompts as often as it must."""

    def __init__(self, prompts: Prompts | None, tokenizer: Tokenizer, longest: int, rank: int, workers: int) -> None:
        self._tokenizer = tokenizer
        self._longest = longest
        self._rank = rank
        self._workers = workers
        self._chats = _can_chat(tokenizer)
        self._skipped = set[str]()
        self._held_out_count = min(_HELD_OUT, max(1, len(prompts.items) // 10)) if prompts else _HELD_OUT
        self._held_out: list[list[int]] = []
        self._prompts = prompts.items if prompts else None
        if self._prompts:
            rest = iter(self._prompts)
            while len(self._held_out) < self._held_out_count and (prompt := next(rest, None)):
                self._held_out += filter(None, [self._encode(prompt)])
            self._prompts = list(rest)
            if not any(map(self._encode, self._prompts)):
                raise StartupError("too few of the prompts can be used: one is needed beside those that are held out")

    def held_out(self) -> list[Question]:
        turns = range(self._rank % self._held_out_count, self._held_out_count, self._workers)
        return [Question(self._held_out[at]) if self._held_out else self._opened(f"held out {at}") for at in turns]

    def number(self, local_turn: int) -> Question | None:
        """None if that prompt cannot be used."""
        turn = local_turn * self._workers + self._rank
        if self._prompts is None:
            return self._opened(str(turn))
        tokens = self._encode(self._prompts[turn % len(self._prompts)])
        # Shifted in each lap, so that no worker is left with only the prompts that are skipped.
        tokens = tokens or self._encode(self._prompts[local_turn % len(self._prompts)])
        return Question(tokens) if tokens else None

    def finished(self, start: str, rest: list[int]) -> Question:
        request = (start + self._tokenizer.decode(rest)).strip()
        tokens = self._fitted([{"role": "user", "content": request}])
        return Question(tokens if len(tokens) <= self._longest else self._fitted([{"role": "user", "content": start}]))

    def _opened(self, seed: str) -> Question:
        text = opening(random.Random(seed))
        if not self._chats:
            return Question(self._tokenizer.encode(text))
        tokens = self._tokenizer.encode_chat([{"role": "user", "content": text}], continue_final_message=True)
        return Question(tokens, text)

    def _encode(self, prompt: TrainingPrompt) -> list[int] | None:
        if prompt.place in self._skipped:
            return None
        try:
            if isinstance(prompt.content, list):
                tokens = self._fitted(prompt.content)
            elif self._chats:
                tokens = self._fitted([{"role": "user", "content": prompt.content}])
            else:
                tokens = self._tokenizer.encode(prompt.content)
            if len(tokens) <= self._longest:
                return tokens
            problem = f"it has {len(tokens)} tokens, and the limit is {self._longest}"
        except InvalidRequest as error:
            problem = str(error)
        self._skipped.add(prompt.place)
        if len(self._skipped) <= _MOST_NOTICES:
            more = "; further skips are not shown" if len(self._skipped) == _MOST_NOTICES else ""
            logger.warning(f"notice: skipping {prompt.place}: {problem}{more}")
        return None

    def _fitted(self, turns: list[dict[str, str]]) -> list[int]:
        """A conversation that is too long ends at an earlier turn of the user."""
        ends = [at + 1 for at, turn in enumerate(turns) if turn["role"] == "user"]
        while len(tokens := self._tokenizer.encode_chat(turns[: ends[-1]])) > self._longest and len(ends) > 1:
            del ends[len(ends) // 2 :]
        return tokens


def _can_chat(tokenizer: Tokenizer) -> bool:
    try:
        tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
    except InvalidRequest:
        return False
    return True
