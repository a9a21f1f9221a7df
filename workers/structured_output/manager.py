"""Makes each request's guide, away from the thread that steps the engine."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from ..core.request import Request
from .grammar_state import CompiledGrammar, GuideError
from .matcher import Guide
from .matcher_state import Constraints, Position
from .predictor import Guesser
from .reasoning_markers import Markers
from .reasoning_state import Section
from .stand_ins import StandIns
from .vocabulary import Lexicon

_CACHED_GRAMMARS = 32
_THREADS = 2  # so that one slow grammar does not hold up the next


class Guides:
    def __init__(self, folder: Path, token_bytes: list[bytes], eos_token_ids: Iterable[int]) -> None:
        lexicon = self._lexicon = Lexicon(folder, token_bytes, eos_token_ids)
        stand_ins = StandIns(lexicon)
        self._guesser = Guesser(lexicon)
        self._threads = ThreadPoolExecutor(_THREADS, "outrider-guides")
        self._markers = lru_cache(8)(partial(Markers, lexicon))
        # By namespace, or the time to the first token would tell one tenant which schemas another uses.
        self._compiled = lru_cache(_CACHED_GRAMMARS)(lambda _, grammar: CompiledGrammar(lexicon, stand_ins, grammar))

    def warm_up(self) -> None:
        """Indexes the vocabulary now. That holds the GIL, once, and otherwise falls to the first grammar."""
        with contextlib.suppress(ImportError, ValueError):  # with no llguidance or no tokenizer, no grammar will come
            self._lexicon.for_llguidance()

    def start(self, request: Request) -> "Future[Guide] | None":
        """None if nothing constrains the request. The only error of the result is `GuideError`."""
        if request.grammar is None and (request.thinking is None or request.thinking.budget is None):
            return None
        return self._threads.submit(self._build, request)

    def _build(self, request: Request) -> Guide:
        try:
            guide = Guide(self._first_position(request), self._guesser)
            guide.resume(request.reply)
            return guide
        except GuideError:
            raise
        except Exception as error:
            raise GuideError(f"the grammar cannot be followed here: {error}") from error

    def _first_position(self, request: Request) -> Position:
        thinking, ends = request.thinking, request.stopping.token_ids | self._lexicon.eos_token_ids
        markers = self._markers(replace(thinking, opened=False, budget=None)) if thinking else None
        grammar = first = None
        if request.grammar is not None:
            compiled = self._compiled(request.namespace, request.grammar)
            grammar = compiled.first_state()
            first = compiled.opening_state() if request.spelling.strips_first_space else grammar
            first.next()  # the first mask is the dearest, and shows whether the grammar compiled
        rules = Constraints(self._lexicon, thinking, markers, grammar, ends, self._lexicon.mask_of(ends))
        return Position(rules, Section.first(thinking), first)
