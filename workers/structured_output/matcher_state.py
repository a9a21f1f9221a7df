"""A point in an output, committed or drafted. What may follow depends on nothing but the tokens that led there."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..core.request import Thinking
from .grammar_state import GrammarError, GrammarState
from .json_style import JsonStyle
from .predictor import GrammarDraft
from .reasoning_markers import ReasoningMarkers
from .reasoning_state import Phase, ReasoningState
from .vocabulary import GrammarVocabulary, Mask, allows


@dataclass(frozen=True)
class Constraints:
    """What all the positions of one request share."""

    grammar_vocab: GrammarVocabulary
    thinking: Thinking | None
    markers: ReasoningMarkers | None
    grammar: GrammarState | None  # before the answer's first token
    ends: frozenset[int]  # the model's EOS is one even under `ignore_eos`, where it pads the reply and adds no text
    ends_mask: Mask


@dataclass(eq=False)
class MatcherState:
    rules: Constraints
    section: ReasoningState
    state: GrammarState | None  # None with no grammar, after an end token, or on the way to the start marker
    layout: JsonStyle = JsonStyle()
    spent: int = 0  # tokens of reasoning
    failure: str = ""  # set with `mask`
    likely_drafts: list[GrammarDraft] | None = None
    _computed: tuple[Mask | None] | None = None
    _children: dict[int, "MatcherState"] = field(default_factory=dict)

    @property
    def mask(self) -> Mask | None:
        """None if every token may follow, or if the grammar has failed here."""
        if self._computed is None:
            try:
                self._computed = (self._mask(),)
            except GrammarError as error:
                self._computed = (None,)
                self.failure = str(error)
        return self._computed[0]

    @property
    def closing_token(self) -> int | None:
        """The token that the budget forces."""
        thinking = self.rules.thinking
        markers = self.rules.markers
        if not (thinking and markers) or thinking.budget is None or self.section.phase is not Phase.REASONING:
            return None
        if self.spent >= thinking.budget:
            return markers.closing(self.section.held)
        # A model has seen the marker only on a line of its own. In the middle of one, it may start a new turn.
        return markers.newline if self.spent == thinking.budget - 1 and not self.section.held else None

    def permits(self, token: int) -> bool:
        if not 0 <= token < len(self.rules.grammar_vocab.token_bytes):
            return False
        return not self.failure if self.mask is None else allows(self.mask, token)

    def after(self, token: int) -> "MatcherState | None":
        """None if the token may not follow."""
        if token not in self._children and self.permits(token):
            self._children[token] = self._child(token)
        return self._children.get(token)

    def after_answer(self, tokens: Sequence[int]) -> "MatcherState":
        """Skips over a part of the answer that is known to be valid, with no masks and one copy of the matcher."""
        assert self.state and self.section.phase is Phase.ANSWER
        text = b"".join(self.rules.grammar_vocab.token_bytes[token] for token in tokens)
        return MatcherState(self.rules, self.section, self.state.after(*tokens), self.layout.read(text))

    def _mask(self) -> Mask | None:
        rules = self.rules
        (phase, held) = self.section
        if (closing := self.closing_token) is not None:
            return rules.grammar_vocab.mask_of([closing])
        if rules.grammar is None:
            return None
        if rules.markers is None or phase is Phase.ANSWER:
            return self._answer_mask(self.state) if self.state else rules.ends_mask
        if phase is Phase.REASONING:
            return rules.markers.reasoning(held)
        if phase is Phase.GAP:
            return self._answer_mask(rules.grammar) & ~rules.markers.newline_first | rules.markers.gap(held)
        opening = rules.markers.opening(held)
        return self._answer_mask(self.state) | opening if self.state else opening

    def _answer_mask(self, state: GrammarState) -> Mask:
        mask, complete = state.next()
        return mask | self.rules.ends_mask if complete else mask

    def _child(self, token: int) -> "MatcherState":
        rules = self.rules
        state = self.state
        before = self.section.phase
        if state and before is not Phase.REASONING and token in rules.ends and state.next()[1]:
            return MatcherState(rules, ReasoningState(Phase.ANSWER), None)
        text = rules.grammar_vocab.token_bytes[token]
        section = self.section
        if rules.thinking and before is not Phase.ANSWER:
            section, _, answer = section.read(rules.thinking, text)
            if before is Phase.REASONING or section.phase is Phase.REASONING:
                return MatcherState(rules, section, rules.grammar, spent=self.spent + (before is Phase.REASONING))
            if before is Phase.GAP and text and not answer:
                return MatcherState(rules, section, rules.grammar)
        if state is None or not allows(state.next()[0], token):
            return MatcherState(rules, section, None)
        return MatcherState(
            rules, section if text else ReasoningState(Phase.ANSWER), state.after(token), self.layout.read(text)
        )
