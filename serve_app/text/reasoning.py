"""Finds the reasoning section of a prompt and of its reply."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from ...workers.core.errors import InvalidRequest, StartupError
from ...workers.core.request import Thinking
from ...workers.structured_output.reasoning_state import Phase, ReasoningState
from . import harmony
from .tokenizer import Tokenizer

NO_PARSER = "none"
_THINKERS = ("deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "nemotron_v3", "olmo3", "qwen3")
# Under vLLM's names. The models differ in whether the template opens the section, and that is read from the prompt.
REASONING_PARSERS = dict.fromkeys(_THINKERS, (b"<think>", b"</think>"))
REASONING_PARSERS |= {
    "gemma4": (b"<|channel>thought", b"<channel|>"),
    "mistral": (b"[THINK]", b"[/THINK]"),
    "openai_gptoss": (harmony.ANALYSIS.encode(), harmony.END.encode()),
}
_PROMPT_ENDING = 32  # tokens that hold a marker and the white space after it
_BEFORE_A_MENTION = re.compile(rb"""(\w |[`'"])\Z""")  # a marker inside a sentence or in quotes opens nothing


def check_reasoning_parser(name: str | None) -> None:
    if name not in (None, NO_PARSER, *REASONING_PARSERS):
        raise StartupError(f"reasoning_parser must be one of {', '.join(REASONING_PARSERS)} or none, not {name!r}")


def require_parser_for_budget(budget: int | None, field: str = "thinking_token_budget") -> None:
    if budget is not None:
        raise InvalidRequest(field, "needs a reasoning parser: set --reasoning-parser, or reasoning_parser in LLM")


class ReasoningParser:
    def __init__(self, name: str, tokenizer: Tokenizer, token_bytes: list[bytes]) -> None:
        self._token_bytes = token_bytes
        self._start, self._end = REASONING_PARSERS[name]
        self._tokenizer = tokenizer
        # After a newline, as in a reply: at the start of a text some tokenizers add a space.
        tokens = tokenizer.encode(f"\n{self._end.decode()}", add_special_tokens=False)
        while tokens and self._text(tokens) != self._end:
            del tokens[0]
        if not tokens:
            raise StartupError(f"reasoning_parser {name} needs a tokenizer that can spell {self._end.decode()}")
        self._end_tokens = tuple(tokens)

    def for_new_turn(self, prompt: Sequence[int], budget: int | None) -> Thinking | None:
        """Only the template's last words count: a message may mention the markers. None if it closed the section."""
        ending = self._text(prompt[-_PROMPT_ENDING:]).rstrip()
        return None if ending.endswith(self._end) else self._thinking(budget, opened=ending.endswith(self._start))

    def for_continuation(self, prompt: Sequence[int], budget: int | None) -> Thinking | None:
        """A text that goes on is followed only if it is inside a section, or if a budget says that one may come."""
        specials = (index for index in reversed(range(len(prompt))) if not self._token_bytes[prompt[index]])
        turn = self._text(prompt[next(specials, 0) :])
        *before_markers, last_words = turn.rpartition(self._end)[2].split(self._start)
        ends_with_marker = bool(before_markers) and not last_words.strip()
        if ends_with_marker or not all(_BEFORE_A_MENTION.search(text[-2:]) for text in before_markers):
            return self._thinking(budget, opened=True)
        return self._outside_section(turn, budget)

    def for_prefill(self, prompt: Sequence[int], prefill: str, budget: int | None) -> Thinking | None:
        """A chat's last message is read as a reply would be. What the others say of the markers does not count."""
        text = self._tokenizer.decode(prompt).encode().rstrip()
        written = prefill.encode().strip()
        opened_by_template = text.removesuffix(written).rstrip().endswith(self._start)
        if (opened_by_template or written.startswith(self._start)) and self._end not in written:
            return self._thinking(budget, opened=True)
        return self._outside_section(text, budget)

    def _outside_section(self, text: bytes, budget: int | None) -> Thinking | None:
        return None if budget is None or text.rstrip().endswith(self._end) else self._thinking(budget, opened=False)

    def _thinking(self, budget: int | None, *, opened: bool) -> Thinking:
        return Thinking(self._start, self._end, self._end_tokens, opened, None if budget is None else int(budget))

    def _text(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self._token_bytes[token] for token in tokens)


class ReasoningSplitter:
    """Splits one reply's text as it comes. It holds back what may be part of a marker."""

    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking
        self._state = ReasoningState.first(thinking)

    def add(self, text: str, final: bool) -> tuple[str, str]:
        """The new reasoning and the new answer."""
        self._state, reasoning, answer = self._state.read(self._thinking, text.encode())
        if final and self._state.phase is Phase.REASONING:
            reasoning += self._state.held
        elif final and self._state.phase is Phase.UNDECIDED:
            answer = self._state.held
        return reasoning.decode(), answer.decode()


def splitter_for(thinking: Thinking) -> ReasoningSplitter | harmony.HarmonySplitter:
    return harmony.HarmonySplitter() if is_harmony(thinking) and not thinking.opened else ReasoningSplitter(thinking)


def is_harmony(thinking: Thinking | None) -> bool:
    return thinking is not None and thinking.start == harmony.ANALYSIS.encode()


class ReasoningCounter:
    """Counts the tokens that begin between the markers, as the budget does."""

    def __init__(self, thinking: Thinking, token_bytes: list[bytes]) -> None:
        self._thinking = thinking
        self._token_bytes = token_bytes
        self._state = ReasoningState.first(thinking)
        self._starts: list[int] = []  # of each token, in bytes of reasoning
        self._length = 0

    def add(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._state.phase is Phase.ANSWER:
                return
            if self._state.phase is Phase.REASONING:
                self._starts.append(self._length + len(self._state.held))
            self._state, reasoning, _ = self._state.read(self._thinking, self._token_bytes[token])
            self._length += len(reasoning)

    @property
    def count(self) -> int:
        return bisect_left(self._starts, self._length)
