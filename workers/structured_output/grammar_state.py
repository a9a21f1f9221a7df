"""llguidance's matcher, as states that never change.

A branch gets a copy of the matcher. Rolling one matcher back would be cheaper, but llguidance 1.9 then may give
the cached mask of the branch that it has left.
"""

from typing import TYPE_CHECKING

import numpy as np

from .stand_ins import StandIns, Table
from .vocabulary import GrammarVocabulary, Mask, allows

if TYPE_CHECKING:
    from llguidance import LLMatcher

_Trail = tuple["_Trail", int] | None  # the tokens so far, the last one outermost


class GrammarError(Exception):
    """The request cannot go on. Others are not affected."""


def new_matcher(grammar_vocab: GrammarVocabulary, grammar: str) -> "LLMatcher":
    """Compiles the grammar, without the GIL."""
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(grammar_vocab.for_llguidance(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def error_of(matcher: "LLMatcher") -> str:
    return matcher.get_error().removesuffix("<non-verbose/>").strip()[:500]


class CompiledGrammar:
    """All copies of a matcher share one lexer, which grows as they run and fails for all when one passes a limit."""

    def __init__(self, grammar_vocab: GrammarVocabulary, stand_ins: StandIns, grammar: str) -> None:
        self.grammar_vocab = grammar_vocab
        self.stand_ins = stand_ins
        self.has_json = "%json" in grammar
        self._grammar = grammar
        self._origin: LLMatcher | None = None
        self.opening_mask: tuple[Mask, bool] | None = None  # kept, since it takes a look at thousands of tokens

    def origin(self) -> "LLMatcher":
        """Only ever copied."""
        if (origin := self._origin) is None:
            origin = self._origin = new_matcher(self.grammar_vocab, self._grammar)
        return origin

    def discard(self, origin: "LLMatcher") -> None:
        if self._origin is origin:
            self._origin = None

    def first_state(self) -> "GrammarState":
        origin = self.origin()
        return GrammarState(self, origin, origin.deep_copy(), None)

    def opening_state(self) -> "OpeningState":
        origin = self.origin()
        return OpeningState(self, origin, origin.deep_copy(), None)


class GrammarState:
    def __init__(self, grammar: CompiledGrammar, origin: "LLMatcher", matcher: "LLMatcher", trail: _Trail) -> None:
        self._grammar = grammar
        self._origin = origin
        self._matcher = matcher
        self._trail = trail
        self._next: tuple[Mask, bool] | None = None

    def after(self, *tokens: int) -> "GrammarState":
        matcher = self._matcher.deep_copy()
        trail = self._trail
        for token in tokens:
            stand_in = self._escaped_slashes(trail).get(token)
            if stand_in is None or matcher.validate_tokens([token]):
                stand_in = [token]
            for part in stand_in:
                matcher.consume_token(part)
                trail = trail, part
        return GrammarState(self._grammar, self._origin, matcher, trail)

    def next(self) -> tuple[Mask, bool]:
        """The tokens that may follow, and whether the text may end here. Raises `GrammarError`."""
        # Not a cached_property: in Python 3.11 its one lock would make a step wait for a background thread.
        self._next = self._next or self._compute_next()
        return self._next

    def _compute_next(self) -> tuple[Mask, bool]:
        grammar_vocab = self._grammar.grammar_vocab
        end = len(grammar_vocab.token_bytes)
        mask = np.empty(end // 32 + 1, np.int32)
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._matcher.is_error():  # it may be the doing of another branch or request
            self._start_afresh()
            self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._matcher.is_error():
            self._grammar.discard(self._origin)
            raise GrammarError(f"the grammar cannot go on: {error_of(self._matcher)}")
        if complete := allows(mask, end):
            mask.view(np.uint32)[-1] ^= 1 << (end & 31)
        mask = mask[: grammar_vocab.words]
        if slashes := self._accepted(self._escaped_slashes(self._trail)):
            mask |= grammar_vocab.mask_of(slashes)
        return mask, complete

    def _escaped_slashes(self, trail: _Trail) -> Table:
        if not self._grammar.has_json:
            return {}
        if _ends_in_escape(trail, self._grammar.grammar_vocab):
            return self._grammar.stand_ins.slashes_after_backslash
        return self._grammar.stand_ins.slashes

    def _accepted(self, table: Table) -> list[int]:
        return [token for token, stand_in in table.items() if self.accepts(stand_in)]

    def forced_bytes(self) -> bytes:
        return self._matcher.compute_ff_bytes()

    def accepts(self, tokens: list[int]) -> bool:
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def _start_afresh(self) -> None:
        self._grammar.discard(self._origin)
        self._origin, tokens, trail = self._grammar.origin(), [], self._trail
        while trail:
            trail, token = trail
            tokens.append(token)
        self._matcher = self._origin.deep_copy()
        if tokens:
            self._matcher.consume_tokens(tokens[::-1])


class OpeningState(GrammarState):
    """Before a first token that loses its leading space. The grammar binds the text that the client gets."""

    def after(self, *tokens: int) -> GrammarState:
        first, *rest = tokens
        return super().after(*self._grammar.stand_ins.without_space.get(first, [first]), *rest)

    def _compute_next(self) -> tuple[Mask, bool]:
        grammar = self._grammar
        if grammar.opening_mask is None:
            mask, complete = super()._compute_next()
            spaced = grammar.grammar_vocab.mask_of(self._accepted(grammar.stand_ins.without_space))
            grammar.opening_mask = (mask & ~grammar.stand_ins.space_first | spaced), complete
        return grammar.opening_mask


def _ends_in_escape(trail: _Trail, grammar_vocab: GrammarVocabulary) -> bool:
    """Whether the text ends with an odd number of backslashes."""
    backslashes = 0
    while trail:
        trail, token = trail
        text = grammar_vocab.token_bytes[token]
        before = text.rstrip(b"\\")
        backslashes += len(text) - len(before)
        if before:
            break
    return backslashes % 2 == 1
