"""The vocabulary as masks and grammars need it. Each part is built on first use."""

import threading
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.vocabulary import read_tokenizer_json

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Mask = NDArray[np.int32]  # token t is bit t % 32 of word t // 32


def allows(mask: Mask, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def tokens_in(mask: Mask, most: int) -> list[int] | None:
    """None if there are more than `most`."""
    if np.count_nonzero(mask) > most:
        return None
    words = np.flatnonzero(mask)
    bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
    return (words[bits >> 5] * 32 + (bits & 31)).tolist() if len(bits) <= most else None


class GrammarVocabulary:
    """Grammars read the same bytes as the detokenizer, so what they accept is exactly what the client gets."""

    def __init__(self, folder: Path, token_bytes: list[bytes], eos_token_ids: Iterable[int]) -> None:
        self.token_bytes = token_bytes
        self.words = -(-len(token_bytes) // 32)
        self.eos_token_ids = frozenset(token for token in eos_token_ids if 0 <= token < len(token_bytes))
        self._folder = folder
        self._building = threading.Lock()

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        mask = np.zeros(self.words, np.uint32)
        for token in tokens:
            mask[token >> 5] |= 1 << (token & 31)
        return mask.view(np.int32)

    @cached_property
    def by_bytes(self) -> dict[bytes, int]:
        """Of two tokens with the same bytes it has the later: the earlier is SentencePiece's fallback."""
        texts = enumerate(self.token_bytes)
        return {text: token for token, text in texts if text and token not in self.eos_token_ids}

    def longest_prefix(self, text: bytes) -> int | None:
        lengths = range(min(len(text), 64), 0, -1)
        return next((self.by_bytes[text[:length]] for length in lengths if text[:length] in self.by_bytes), None)

    def spell(self, text: bytes) -> list[int]:
        """Tokens with exactly these bytes: where it can, those that the model saw in training."""
        # Some tokenizers put a space before a text, which a first line takes upon itself.
        for lead in ("", "\n"):
            tokens = self._encoder.encode(lead + text.decode(errors="ignore"), add_special_tokens=False).ids
            pieces = [self.token_bytes[token] if token < len(self.token_bytes) else b"" for token in tokens]
            surplus = sum(map(len, pieces)) - len(text)
            while surplus > 0:
                surplus -= len(pieces.pop(0))
            if all(pieces) and b"".join(pieces) == text:
                return tokens[len(tokens) - len(pieces) :]
        return self.spell_greedily(text)

    def spell_greedily(self, text: bytes) -> list[int]:
        """It stops short at a byte that no token begins with."""
        tokens = []
        while (token := self.longest_prefix(text)) is not None:
            tokens.append(token)
            text = text[len(self.token_bytes[token]) :]
        return tokens

    def for_llguidance(self) -> "LLTokenizer":
        with self._building:
            return self._llguidance_tokenizer

    @cached_property
    def _encoder(self) -> Any:
        from tokenizers import Tokenizer

        if (text := read_tokenizer_json(self._folder)) is None:
            raise ValueError("the model has no tokenizer")
        encoder = Tokenizer.from_buffer(text)
        encoder.no_padding()
        encoder.no_truncation()
        return encoder

    @cached_property
    def _llguidance_tokenizer(self) -> "LLTokenizer":
        """Its EOS is one past the vocabulary and stands for "the text may end here": each request has its own ends."""
        from llguidance import LLTokenizer, TokenizerWrapper

        names = {token: added.content.encode() for token, added in self._encoder.get_added_tokens_decoder().items()}
        special = {token for token in names if token < len(self.token_bytes) and not self.token_bytes[token]}
        special |= self.eos_token_ids
        # No text has the byte 0xFF, with which llguidance marks special tokens.
        tokens = [b"" if text.startswith(b"\xff") else text for text in self.token_bytes]
        for token in special:
            tokens[token] = names.get(token, b"<[%d]>" % token)
        ids = {"eos_token_id": len(tokens), "bos_token_id": None, "special_token_ids": [*special, len(tokens)]}
        wrapper = TokenizerWrapper(_Speller(self, tokens=[*tokens, b"<[end]>"], **ids))
        return LLTokenizer(wrapper)


class _Speller(SimpleNamespace):
    """What llguidance takes for a tokenizer."""

    def __init__(self, grammar_vocab: GrammarVocabulary, **attributes: Any) -> None:
        super().__init__(**attributes)
        self._spell = grammar_vocab.spell

    def __call__(self, text: bytes) -> list[int]:
        return self._spell(text)
