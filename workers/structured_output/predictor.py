"""The tokens that a grammar makes likely without forcing them, and how often each kind of draft has come true."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from .grammar_state import GrammarState
from .json_style import JsonStyle
from .vocabulary import GrammarVocabulary, Mask, allows, tokens_in

_FEW_TOKENS = 48  # a mask with no more is a choice between a few words
_MOST_GUESSES = 3
_MOST_FORCED_BYTES = 64
_PRIOR_TRIES = 4
_MEMORY = 200  # tries


class GrammarDraft(NamedTuple):
    token: int
    kind: Hashable
    prior: float


class GrammarPredictor:
    """One serves all requests: it keeps rates, and no text that could show through in another's drafts."""

    def __init__(self, grammar_vocab: GrammarVocabulary) -> None:
        self._grammar_vocab = grammar_vocab
        self._opening_tokens = lru_cache(4096)(self._spell_opening)
        self._records: dict[Hashable, tuple[float, float]] = {}  # the rate of hits, and the tries behind it

    def likely_drafts(self, state: GrammarState, layout: JsonStyle, mask: Mask) -> list[GrammarDraft]:
        forced = state.forced_bytes()[:_MOST_FORCED_BYTES]
        ahead = layout.read(forced)
        tokens = []
        for text in [*(forced + text for text in ahead.continuations()), forced]:
            opening = self._opening_tokens(text)
            if opening and opening[0] not in tokens and allows(mask, opening[0]) and state.accepts(opening):
                tokens.append(opening[0])
        if not tokens:
            return self._words(mask)
        # In a string or a number, all that can be drafted is that it ends here, which depends on its length.
        length = ahead.length.bit_length() if ahead.place in ("key", "string", "scalar") and not forced else 0
        first = 0.3 if length else 0.9 if len(tokens) == 1 or forced else 0.65
        situation = (ahead.place, bool(forced), bool(ahead.gap), ahead.indent is None, min(length, 7), len(tokens) > 1)
        priors = [first, *[min(first, 1 - first) / 2] * (_MOST_GUESSES - 1)]
        return [
            GrammarDraft(token, (situation, rank), priors[rank]) for rank, token in enumerate(tokens[:_MOST_GUESSES])
        ]

    def prob(self, draft: GrammarDraft) -> float:
        return self._records.get(draft.kind, (draft.prior,))[0]

    def learn(self, likely_drafts: list[GrammarDraft], token: int) -> None:
        for draft in likely_drafts:
            rate, tries = self._records.get(draft.kind, (draft.prior, _PRIOR_TRIES))
            tries = min(tries + 1, _MEMORY)
            self._records[draft.kind] = rate + ((draft.token == token) - rate) / tries, tries

    def _words(self, mask: Mask) -> list[GrammarDraft]:
        """Of tokens that begin one another, models take the longest."""
        texts = {token: self._grammar_vocab.token_bytes[token] for token in tokens_in(mask, _FEW_TOKENS) or ()}
        prefixes = {text[:length] for text in texts.values() for length in range(len(text))}
        longest = [token for token, text in texts.items() if text and text not in prefixes]
        return [GrammarDraft(token, len(longest), 0.9 / len(longest)) for token in longest] if len(longest) <= 8 else []

    def _spell_opening(self, text: bytes) -> list[int]:
        """Up to the first token that is more than white space, which a grammar allows almost anywhere."""
        tokens = self._grammar_vocab.spell(text)
        solid = (index for index, token in enumerate(tokens) if not self._grammar_vocab.token_bytes[token].isspace())
        return tokens[: next(solid, 0) + 1]
