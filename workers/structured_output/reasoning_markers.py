"""The tokens that open and close a reasoning section."""

from functools import cache

from ..core.request import Thinking
from .reasoning_state import MAX_GAP, Phase, ReasoningState
from .vocabulary import GrammarVocabulary, Mask


class ReasoningMarkers:
    """Under a grammar no token may lie partly in the section and partly in the answer, which the masks here see to."""

    def __init__(self, grammar_vocab: GrammarVocabulary, thinking: Thinking) -> None:
        self._grammar_vocab = grammar_vocab
        self._thinking = thinking
        last_bytes = {thinking.start[-1], thinking.end[-1]}
        self._finishers = {
            text: token for text, token in grammar_vocab.by_bytes.items() if not last_bytes.isdisjoint(text)
        }
        self.newline = grammar_vocab.by_bytes.get(b"\n")
        self.newline_first = grammar_vocab.mask_of(
            token for token, text in enumerate(grammar_vocab.token_bytes) if text[:1] == b"\n"
        )
        # What can be held is a part of a marker, so these caches stay small.
        self.opening = cache(self._opening)
        self.reasoning = cache(self._reasoning)
        self.gap = cache(self._gap)

    def closing(self, held: bytes) -> int | None:
        """The next token of the end marker, of which `held` is written."""
        written = b""
        for token in self._thinking.end_tokens:
            if written == held:
                return token
            written += self._grammar_vocab.token_bytes[token]
        return self._grammar_vocab.longest_prefix(self._thinking.end[len(held) :])

    def _opening(self, held: bytes) -> Mask:
        by_bytes = self._grammar_vocab.by_bytes
        rest = self._thinking.start[len(held.lstrip()) :]
        texts = [text for text in self._finishers if text.startswith(rest)]
        if rest not in by_bytes:
            texts += [rest[:length] for length in range(1, len(rest))]
        if not held:
            texts.append(b"\n")  # GLM begins with one
        return self._grammar_vocab.mask_of(by_bytes[text] for text in texts if text in by_bytes)

    def _reasoning(self, held: bytes) -> Mask:
        """EOS is barred too: the reply would end without the answer that its grammar promises."""
        section = ReasoningState(Phase.REASONING, held)
        token_bytes = self._grammar_vocab.token_bytes
        overshooting = {text for text in self._finishers if section.read(self._thinking, text)[2]}
        barred = [token for token, text in enumerate(token_bytes) if text in overshooting] if overshooting else []
        return ~self._grammar_vocab.mask_of([*barred, *self._grammar_vocab.eos_token_ids])

    def _gap(self, held: bytes) -> Mask:
        by_bytes = self._grammar_vocab.by_bytes
        texts = (b"\n" * count for count in range(1, MAX_GAP - len(held) + 1))
        return self._grammar_vocab.mask_of(by_bytes[text] for text in texts if text in by_bytes)
