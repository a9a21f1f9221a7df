"""The tokens that open and close a reasoning section."""

from functools import cache

from ..core.request import Thinking
from .reasoning_state import MAX_GAP, Phase, Section
from .vocabulary import Lexicon, Mask


class Markers:
    """Under a grammar no token may lie partly in the section and partly in the answer, which the masks here see to."""

    def __init__(self, lexicon: Lexicon, thinking: Thinking) -> None:
        self._lexicon, self._thinking = lexicon, thinking
        last_bytes = {thinking.start[-1], thinking.end[-1]}
        self._finishers = {text: token for text, token in lexicon.by_bytes.items() if not last_bytes.isdisjoint(text)}
        self.newline_first = lexicon.mask_of(
            token for token, text in enumerate(lexicon.token_bytes) if text[:1] == b"\n"
        )
        # What can be held is a part of a marker, so these caches stay small.
        self.opening, self.reasoning, self.gap = cache(self._opening), cache(self._reasoning), cache(self._gap)

    def closing(self, held: bytes) -> int | None:
        """The next token of the end marker, of which `held` is written."""
        written = b""
        for token in self._thinking.end_tokens:
            if written == held:
                return token
            written += self._lexicon.token_bytes[token]
        return self._lexicon.longest_prefix(self._thinking.end[len(held) :])

    def _opening(self, held: bytes) -> Mask:
        by_bytes, rest = self._lexicon.by_bytes, self._thinking.start[len(held.lstrip()) :]
        texts = [text for text in self._finishers if text.startswith(rest)]
        if rest not in by_bytes:
            texts += [rest[:length] for length in range(1, len(rest))]
        if not held:
            texts.append(b"\n")  # GLM begins with one
        return self._lexicon.mask_of(by_bytes[text] for text in texts if text in by_bytes)

    def _reasoning(self, held: bytes) -> Mask:
        """EOS is barred too: the reply would end without the answer that its grammar promises."""
        section, token_bytes = Section(Phase.REASONING, held), self._lexicon.token_bytes
        overshooting = {text for text in self._finishers if section.read(self._thinking, text)[2]}
        barred = [token for token, text in enumerate(token_bytes) if text in overshooting] if overshooting else []
        return ~self._lexicon.mask_of([*barred, *self._lexicon.eos_token_ids])

    def _gap(self, held: bytes) -> Mask:
        by_bytes, texts = self._lexicon.by_bytes, (b"\n" * count for count in range(1, MAX_GAP - len(held) + 1))
        return self._lexicon.mask_of(by_bytes[text] for text in texts if text in by_bytes)
