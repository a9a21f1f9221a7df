"""Makes each request's matcher, away from the thread that steps the engine."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from ..core.request import Request
from .grammar_state import CompiledGrammar, GrammarError
from .matcher import GrammarMatcher
from .matcher_state import Constraints, MatcherState
from .predictor import GrammarPredictor
from .reasoning_markers import ReasoningMarkers
from .reasoning_state import ReasoningState
from .stand_ins import StandIns
from .vocabulary import GrammarVocabulary

_CACHED_GRAMMARS = 32
_THREADS = 2  # so that one slow grammar does not hold up the next


class StructuredOutputManager:
    def __init__(self, folder: Path, token_bytes: list[bytes], eos_token_ids: Iterable[int]) -> None:
        grammar_vocab = self._grammar_vocab = GrammarVocabulary(folder, token_bytes, eos_token_ids)
        stand_ins = StandIns(grammar_vocab)
        self._predictor = GrammarPredictor(grammar_vocab)
        self._threads = ThreadPoolExecutor(_THREADS, "outrider-grammars")
        self._markers = lru_cache(8)(partial(ReasoningMarkers, grammar_vocab))
        # By namespace, or the time to the first token would tell one tenant which schemas another uses.
        self._compiled = lru_cache(_CACHED_GRAMMARS)(
            lambda _, grammar: CompiledGrammar(grammar_vocab, stand_ins, grammar)
        )

    def warm_up(self) -> None:
        """Indexes the vocabulary now. That holds the GIL, once, and otherwise falls to the first grammar."""
        with contextlib.suppress(ImportError, ValueError):  # with no llguidance or no tokenizer, no grammar will come
            self._grammar_vocab.for_llguidance()

    def start(self, request: Request) -> "Future[GrammarMatcher] | None":
        """None if nothing constrains the request. The only error of the result is `GrammarError`."""
        if request.grammar is None and (request.thinking is None or request.thinking.budget is None):
            return None
        return self._threads.submit(self._build, request)

    def _build(self, request: Request) -> GrammarMatcher:
        try:
            matcher = GrammarMatcher(self._first_position(request), self._predictor)
            matcher.resume(request.reply)
            return matcher
        except GrammarError:
            raise
        except Exception as error:
            raise GrammarError(f"the grammar cannot be followed here: {error}") from error

    def _first_position(self, request: Request) -> MatcherState:
        thinking = request.thinking
        ends = request.stopping.token_ids | self._grammar_vocab.eos_token_ids
        markers = self._markers(replace(thinking, opened=False, budget=None)) if thinking else None
        grammar = first = None
        if request.grammar is not None:
            compiled = self._compiled(request.cache_namespace, request.grammar)
            grammar = compiled.first_state()
            first = compiled.opening_state() if request.spelling.strips_first_space else grammar
            first.next()  # the first mask is the dearest, and shows whether the grammar compiled
        rules = Constraints(self._grammar_vocab, thinking, markers, grammar, ends, self._grammar_vocab.mask_of(ends))
        return MatcherState(rules, ReasoningState.first(thinking), first)
