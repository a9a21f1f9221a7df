"""An engine inside the caller's own process, with no server and no Ray."""

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ...parallel.mesh import lone_mesh
from ...workers.checkpoint.checkpoint import Checkpoint
from ...workers.core.config import EngineConfig
from ...workers.core.errors import InvalidRequest, StartupError
from ...workers.core.outputs import FinishReason, PromptScores, RequestMetrics, RequestUpdate, TokenLogprobs
from ...workers.core.params import SamplingParams
from ...workers.core.request import Adapter, Image, Request, Thinking
from ...workers.engine.engine import Engine
from ...workers.engine.startup import pick_device, start_engine
from ...workers.rank.local_ranks import LocalRanks
from ..generation.adapters import given_adapters
from ..generation.pooling import Pooling, read_pooling
from ..generation.scores import add_logprobs
from ..images.placing import ImagePlacer
from ..images.sources import image_urls, read_data_url
from ..text.detokenizer import Detokenizer
from ..text.grammars import GrammarChecker, grammar_for
from ..text.reasoning import ReasoningParser, ReasoningSplitter, check_reasoning_parser, require_parser_for_budget
from ..text.spelling import spelling_for
from ..text.tokenizer import Tokenizer
from ..text.truncation import Truncation, truncation_for

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason
    stop_reason: str | int | None
    error: str | None
    metrics: RequestMetrics
    reasoning: str | None = None  # with a reasoning parser; `text` is then the answer alone
    cumulative_logprob: float | None = None  # with logprobs or beams


@dataclass(frozen=True)
class RequestOutput:
    prompt_token_ids: list[int]
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # for each token; nothing predicts the first
    hidden_state: list[float] | None = None  # both at the prompt's last token
    logits: list[float] | None = None


class OfflineEngine:
    def __init__(self, config: EngineConfig, chat_template: str | None, reasoning_parser: str | None = None) -> None:
        check_reasoning_parser(reasoning_parser)
        self._reasoning_parser = reasoning_parser
        if config.data_parallel_size > 1:
            raise StartupError("data_parallel_size needs `outrider serve`; without a server, use tensor_parallel_size")
        self._config = config
        self._checkpoint = Checkpoint(config)
        self._chat_template = chat_template
        for notice in self._checkpoint.notices:
            logger.warning(notice)
        self._adapters = given_adapters(config, self._checkpoint.model_config)
        self._ranks: LocalRanks | None = None
        self._rules = self.engine.rules
        self._lock = threading.Lock()

    @cached_property
    def engine(self) -> Engine:
        if self._checkpoint.layout.ranks == 1:
            return start_engine(self._config, self._checkpoint, lone_mesh(pick_device(self._config)))
        self._ranks = LocalRanks(self._config, self._checkpoint)
        try:
            return start_engine(self._config, self._checkpoint, self._ranks.mesh)
        except BaseException:
            self._ranks.close()
            raise

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Loaded on first use: prompts of token ids need none."""
        return Tokenizer(self._checkpoint.folder, self._checkpoint.max_model_len, self._chat_template)

    @cached_property
    def _grammars(self) -> GrammarChecker:
        checkpoint = self._checkpoint
        return GrammarChecker(checkpoint.folder, checkpoint.token_bytes, checkpoint.defaults.eos_token_ids)

    @cached_property
    def _reasoning(self) -> ReasoningParser | None:
        name = self._reasoning_parser
        return ReasoningParser(name, self.tokenizer, self._checkpoint.token_bytes) if name else None

    @cached_property
    def _images(self) -> ImagePlacer:
        return ImagePlacer(self._checkpoint, self.tokenizer)

    @cached_property
    def _pooling(self) -> Pooling:
        return read_pooling(self._checkpoint, self._config.pooling)

    def prepare(self, prompt: str | Sequence[int], params: SamplingParams) -> list[Request]:
        truncation = truncation_for(params, self._rules, default_side="left")
        return self._requests_for(self._tokens_of(prompt, truncation), params, new_turn=False)

    def prepare_chat(
        self, messages: Sequence[Any], params: SamplingParams, template_arguments: Mapping[str, Any] | None = None
    ) -> list[Request]:
        self._images.require_vision(len(urls := image_urls(messages)))
        truncation = truncation_for(params, self._rules, default_side="left")
        tokens = self.tokenizer.encode_chat(
            messages, template_arguments=template_arguments, truncation=None if urls else truncation
        )
        tokens, images = self._images.place(tokens, [read_data_url(*entry) for entry in enumerate(urls, 1)])
        if truncation and images:
            truncation.require_no_cut(tokens)
        return self._requests_for(tokens, params, new_turn=True, images=images)

    def embed(
        self,
        prompts: Sequence[str | Sequence[int]],
        dimensions: int | None,
        adapter: str | None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[list[float]]:
        (pooling := self._pooling).check(dimensions)
        params = SamplingParams(truncate_prompt_tokens=truncate_prompt_tokens)
        truncation = truncation_for(params, self._rules, default_side="right")
        ask = partial(self._rules.embedding_request, mean=pooling.mean, adapter=self._adapter(adapter))
        requests = [ask(self._tokens_of(prompt, truncation), params) for prompt in prompts]
        replies = self._replies(requests)
        vectors = []
        for request in requests:
            reply = replies[request.id]
            if reply.scores is None or (reply.finish and reply.finish.message):
                raise RuntimeError(reply.finish and reply.finish.message)
            vectors.append(pooling.embedding(reply.scores, len(request.prompt), dimensions, None).tolist())
        return vectors

    def run(self, groups: Sequence[list[Request]]) -> list[RequestOutput]:
        replies = self._replies([request for group in groups for request in group])
        return [self._result(group, [replies[request.id] for request in group]) for group in groups]

    def _tokens_of(self, prompt: str | Sequence[int], truncation: Truncation | None) -> Sequence[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, truncation=truncation)
        return truncation.cut(prompt) if truncation else prompt

    def _adapter(self, name: str | None) -> Adapter | None:
        if name is not None and name not in self._adapters:
            raise InvalidRequest("adapter", f"{name!r:.200} is not one of lora_modules")
        return None if name is None else self._adapters[name]

    def _requests_for(
        self, tokens: Sequence[int], params: SamplingParams, new_turn: bool, images: tuple[Image, ...] = ()
    ) -> list[Request]:
        prediction = self.tokenizer.encode(params.prediction, "prediction", False) if params.prediction else ()
        thinking = self._thinking(tokens, params.thinking_token_budget, new_turn)
        adapter = self._adapter(params.adapter)
        grammar = self._grammars.checked(grammar_for(params.structured_outputs)) if params.structured_outputs else None
        return self._rules.requests(
            tokens,
            params,
            prediction,
            grammar=grammar,
            thinking=thinking,
            adapter=adapter,
            images=images,
            spelling=spelling_for(params, self._checkpoint.vocabulary, new_turn),
        )

    def _thinking(self, prompt: Sequence[int], budget: int | None, new_turn: bool) -> Thinking | None:
        if self._reasoning is None:
            require_parser_for_budget(budget)
            return None
        find = self._reasoning.for_new_turn if new_turn else self._reasoning.for_continuation
        return find(self._rules.checked_ids("prompt", prompt), budget)

    def _replies(self, requests: list[Request]) -> dict[str, RequestUpdate]:
        replies: dict[str, RequestUpdate] = {}
        with self._lock:
            engine = self.engine
            try:
                for request in requests:
                    engine.add(request)
                while engine.has_work:
                    for update in engine.step():
                        update.merge_into(replies)
            except BaseException:  # after Ctrl-C, the next call must not find these still running
                engine.abandon()
                if self._ranks:  # they may be in the middle of a collective, so the next call starts new ones
                    self._ranks.close()
                    del self.engine
                raise
        return replies

    def _result(self, requests: list[Request], replies: list[RequestUpdate]) -> RequestOutput:
        scoring = requests[0].scoring
        scores = next(filter(None, (reply.scores for reply in replies)), None)
        has_logprobs = scores is not None and scoring is not None and scoring.logprobs is not None
        scores = scores or PromptScores()
        return RequestOutput(
            prompt_token_ids=list(requests[0].prompt),
            num_cached_tokens=replies[0].cached_tokens,
            outputs=[self._output(index, *pair) for index, pair in enumerate(zip(requests, replies, strict=True))],
            prompt_logprobs=[None, *scores.logprobs] if has_logprobs else None,
            hidden_state=scores.hidden_state,
            logits=scores.logits,
        )

    def _output(self, index: int, request: Request, reply: RequestUpdate) -> CompletionOutput:
        assert reply.finish is not None
        reasoning = ""
        text = Detokenizer(self._checkpoint.token_bytes, request).add(reply)
        if request.thinking:
            reasoning, text = ReasoningSplitter(request.thinking).add(text, final=True)
        logprobs = None if request.sampling.logprobs is None else reply.logprobs
        return CompletionOutput(
            index=index,
            text=text,
            token_ids=reply.tokens,
            logprobs=logprobs,
            finish_reason=reply.finish.reason,
            stop_reason=reply.finish.stop,
            error=reply.finish.message or None,
            metrics=reply.finish.metrics,
            reasoning=reasoning or None,
            cumulative_logprob=add_logprobs(0.0, logprobs) if logprobs else reply.finish.cumulative_logprob,
        )
