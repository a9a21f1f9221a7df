"""An engine inside the caller's own process, with no server and no Ray."""

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...parallel.mesh import lone_mesh
from ...workers.checkpoint.checkpoint import Checkpoint
from ...workers.core.config import EngineConfig
from ...workers.core.errors import InvalidRequest, StartupError
from ...workers.core.outputs import FinishReason, RequestMetrics, RequestUpdate, TokenLogprobs
from ...workers.core.params import SamplingParams
from ...workers.core.request import Adapter, Request
from ...workers.engine.engine import Engine
from ...workers.engine.startup import pick_device, start_engine
from ...workers.rank.local_ranks import LocalRanks
from ..generation.adapters import given_adapters
from ..generation.choice_output import ChoiceOutput
from ..generation.output_processor import OutputProcessor
from ..generation.prepare import PreparedCall, prepare
from ..generation.request import GenerationRequest, Messages, Prompt, PromptList
from ..generation.scores import add_logprobs
from ..generation.served_model import ServedModel
from ..images.sources import image_urls, read_data_url
from ..text.reasoning import check_reasoning_parser
from ..text.truncation import truncation_for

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
        if config.data_parallel_size > 1:
            raise StartupError("data_parallel_size needs `outrider serve`; without a server, use tensor_parallel_size")
        self._config = config
        self._checkpoint = Checkpoint(config)
        self._model = ServedModel(
            self._checkpoint, chat_template=chat_template, reasoning_parser=reasoning_parser, pooling=config.pooling
        )
        for notice in self._checkpoint.notices:
            logger.warning(notice)
        self._adapters = given_adapters(config, self._checkpoint.model_config)
        self._ranks: LocalRanks | None = None
        self._input_processor = self.engine.input_processor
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

    def prepare(self, prompt: Prompt, params: SamplingParams, add_special_tokens: bool = True) -> PreparedCall:
        return self._prepare(PromptList([prompt], add_special_tokens), params)

    def prepare_messages(
        self, messages: Sequence[Any], params: SamplingParams, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> PreparedCall:
        urls = image_urls(messages)
        self._model.image_placer.require_vision(len(urls))
        images = [read_data_url(number, url) for number, url in enumerate(urls, 1)]
        return self._prepare(Messages(messages, images, chat_template_kwargs=chat_template_kwargs), params)

    def prepare_chat(self, messages: Sequence[Any], params: SamplingParams) -> list[Request]:
        """For a caller that steps the engine itself, and reads no text."""
        return self.prepare_messages(messages, params).requests

    def embed(
        self,
        prompts: Sequence[str | Sequence[int]],
        dimensions: int | None,
        adapter: str | None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[list[float]]:
        pooling = self._model.pooling
        pooling.check(dimensions)
        params = SamplingParams(truncate_prompt_tokens=truncate_prompt_tokens)
        truncation = truncation_for(params, self._input_processor, default_side="right")
        lora = self._find_adapter(adapter)
        requests = []
        for prompt in prompts:
            token_ids = self._model.encode_prompt(prompt, truncation=truncation)
            requests.append(self._input_processor.embedding_request(token_ids, params, pooling.mean, adapter=lora))
        updates = self._run_to_end(requests)
        vectors = []
        for request in requests:
            update = updates[request.id]
            if update.scores is None or (update.finish and update.finish.message):
                raise RuntimeError(update.finish and update.finish.message)
            vectors.append(pooling.embedding(update.scores, len(request.prompt), dimensions, None).tolist())
        return vectors

    def run(self, calls: Sequence[PreparedCall]) -> list[RequestOutput]:
        updates = self._run_to_end([request for call in calls for request in call.requests])
        return [request_output(call, [updates[request.id] for request in call.requests]) for call in calls]

    def _prepare(self, given: PromptList | Messages, params: SamplingParams) -> PreparedCall:
        request = GenerationRequest(input=given, params=params, adapter=self._find_adapter(params.adapter))
        return prepare(request, self._model, self._input_processor, enforce_limits=False)

    def _find_adapter(self, name: str | None) -> Adapter | None:
        if name is not None and name not in self._adapters:
            raise InvalidRequest("adapter", f"{name!r:.200} is not one of lora_modules")
        return None if name is None else self._adapters[name]

    def _run_to_end(self, requests: list[Request]) -> dict[str, RequestUpdate]:
        """All the updates of each request, as one."""
        updates: dict[str, RequestUpdate] = {}
        with self._lock:
            engine = self.engine
            try:
                for request in requests:
                    engine.add(request)
                while engine.has_work:
                    for update in engine.step():
                        update.merge_into(updates)
            except BaseException:  # after Ctrl-C, the next call must not find these still running
                engine.abandon()
                if self._ranks:  # they may be in the middle of a collective, so the next call starts new ones
                    self._ranks.close()
                    del self.engine
                raise
        return updates


def request_output(call: PreparedCall, updates: Sequence[RequestUpdate]) -> RequestOutput:
    """The result for one prompt, from the merged updates of each of its choices."""
    processor = OutputProcessor(call)
    choices = [ChoiceOutput(processor.feed(update)) for update in updates]
    request = call.requests[0]
    starts = [choice.started for choice in choices if choice.started]
    scores = next((start.prompt_scores for start in starts if start.prompt_scores), None)
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    if scores and request.scoring and request.scoring.logprobs is not None:
        prompt_logprobs = [None, *scores.logprobs]
    has_logprobs = request.sampling.logprobs is not None
    return RequestOutput(
        prompt_token_ids=list(request.prompt),
        num_cached_tokens=starts[0].num_cached_tokens,
        outputs=[_completion_output(choice, has_logprobs) for choice in choices],
        prompt_logprobs=prompt_logprobs,
        hidden_state=scores.hidden_state if scores else None,
        logits=scores.logits if scores else None,
    )


def _completion_output(choice: ChoiceOutput, has_logprobs: bool) -> CompletionOutput:
    finished = choice.finished
    assert finished is not None
    logprobs = choice.tokens.logprobs if has_logprobs else None
    return CompletionOutput(
        index=finished.choice,
        text=choice.text,
        token_ids=choice.tokens.token_ids,
        logprobs=logprobs,
        finish_reason=finished.reason,
        stop_reason=finished.stop,
        error=finished.error,
        metrics=finished.metrics,
        reasoning=choice.reasoning or None,
        cumulative_logprob=add_logprobs(0.0, logprobs) if logprobs else finished.cumulative_logprob,
    )
