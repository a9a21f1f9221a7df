"""Tokens that a grammar must read as other tokens. Each table is built on first use."""

import re
from functools import cached_property

from .vocabulary import GrammarVocabulary, Mask

Table = dict[int, list[int]]  # from a token to those that the matcher gets in its place

_ESCAPE = re.compile(rb"\\.", re.DOTALL)


class StandIns:
    def __init__(self, grammar_vocab: GrammarVocabulary) -> None:
        self._grammar_vocab = grammar_vocab

    @cached_property
    def slashes(self) -> Table:
        """llguidance's JSON has no escaped slash, so it gets the Unicode escape of the same character."""
        return self._slashes(b"")

    @cached_property
    def slashes_after_backslash(self) -> Table:
        """The same, where the text so far ends with the backslash that begins an escape."""
        return self._slashes(b"\\")

    @cached_property
    def space_first(self) -> Mask:
        return self._grammar_vocab.mask_of(token for token, text in self._texts.items() if text.startswith(b" "))

    @cached_property
    def without_space(self) -> Table:
        return self._table({token: text[1:] for token, text in self._texts.items() if text.startswith(b" ")})

    @property
    def _texts(self) -> dict[int, bytes]:
        grammar_vocab = self._grammar_vocab
        return {
            token: text
            for token, text in enumerate(grammar_vocab.token_bytes)
            if token not in grammar_vocab.eos_token_ids
        }

    def _slashes(self, before: bytes) -> Table:
        texts = {}
        for token, text in self._texts.items():
            if b"\\/" in before + text:
                respelt = _ESCAPE.sub(_respell, before + text).removeprefix(before)
                if respelt != text:
                    texts[token] = respelt
        return self._table(texts)

    def _table(self, texts: dict[int, bytes]) -> Table:
        """Leaves out a text that the vocabulary cannot spell."""
        table = {}
        for token, text in texts.items():
            parts = self._grammar_vocab.spell_greedily(text)
            if b"".join(self._grammar_vocab.token_bytes[part] for part in parts) == text:
                table[token] = parts
        return table


def _respell(escape: re.Match[bytes]) -> bytes:
    return rb"\u002f" if escape[0] == rb"\/" else escape[0]
