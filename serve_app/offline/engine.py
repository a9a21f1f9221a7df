"""An engine inside the caller's own process, with no server and no Ray."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from ...parallel.mesh import lone_mesh
from ...workers.checkpoint.checkpoint import Checkpoint
from ...workers.checkpoint.peft_format import describe_adapter
from ...workers.core.config import EngineConfig
from ...workers.core.errors import AdapterError, InvalidRequest, StartupError
from ...workers.core.outputs import RequestUpdate
from ...workers.core.params import SamplingParams
from ...workers.core.request import Adapter, Request
from ...workers.engine.engine import Engine
from ...workers.engine.startup import pick_device, start_engine
from ...workers.rank.local_ranks import LocalRanks
from ..generation.adapters import given_adapters
from ..generation.prepare import PreparedCall, prepare
from ..generation.request import GenerationRequest, Messages, Prompt, PromptList, ToolDefinition
from ..generation.served_model import ServedModel
from ..images.sources import image_urls, read_data_url
from ..text.reasoning import check_reasoning_parser
from ..text.truncation import truncation_for
from .arguments import PoolingParams
from .outputs import EmbeddingRequestOutput, RequestOutput, request_output

logger = logging.getLogger(__name__)


Progress = Callable[[int], object]  # is told how many requests have just ended


class OfflineEngine:
    def __init__(self, config: EngineConfig, chat_template: str | None, reasoning_parser: str | None = None) -> None:
        check_reasoning_parser(reasoning_parser)
        if config.data_parallel_size > 1:
            raise StartupError("data_parallel_size needs `outrider serve`; without a server, use tensor_parallel_size")
        self._config = config
        self.checkpoint = Checkpoint(config)
        new_model = partial(ServedModel, self.checkpoint, reasoning_parser=reasoning_parser, pooling=config.pooling)
        self.model = new_model(chat_template=chat_template)
        self._model_with = lru_cache(maxsize=1)(lambda template: new_model(chat_template=template))
        for notice in self.checkpoint.notices:
            logger.warning(notice)
        self._adapters = given_adapters(config, self.checkpoint.model_config)
        self._ranks: LocalRanks | None = None
        self.input_processor = self.engine.input_processor
        self._lock = threading.Lock()

    @cached_property
    def engine(self) -> Engine:
        if self.checkpoint.layout.ranks == 1:
            return start_engine(self._config, self.checkpoint, lone_mesh(pick_device(self._config)))
        self._ranks = LocalRanks(self._config, self.checkpoint)
        try:
            return start_engine(self._config, self.checkpoint, self._ranks.mesh)
        except BaseException:
            self._ranks.close()
            raise

    def prepare(self, prompt: Prompt, params: SamplingParams, adapter: Adapter | None = None) -> PreparedCall:
        request = GenerationRequest(input=PromptList([prompt]), params=params, adapter=self._adapter(params, adapter))
        return prepare(request, self.model, self.input_processor, enforce_limits=False)

    def prepare_messages(
        self,
        chat: Messages,
        params: SamplingParams,
        adapter: Adapter | None = None,
        *,
        tools: Sequence[ToolDefinition] = (),
        chat_template: str | None = None,
    ) -> PreparedCall:
        """The `tools` are shown to the model, and its calls are not parsed."""
        model = self._model_with(chat_template) if chat_template else self.model
        urls = image_urls(chat.messages)
        model.image_placer.require_vision(len(urls))
        images = [read_data_url(number, url) for number, url in enumerate(urls, 1)]
        request = GenerationRequest(
            input=replace(chat, images=images),
            params=params,
            tools=tools,
            tool_choice="none",
            adapter=self._adapter(params, adapter),
        )
        return prepare(request, model, self.input_processor, enforce_limits=False)

    def prepare_chat(self, messages: Sequence[Any], params: SamplingParams) -> list[Request]:
        """For a caller that steps the engine itself, and reads no text."""
        return self.prepare_messages(Messages(messages), params).requests

    def read_adapter(self, name: str, folder: Path) -> Adapter:
        config = self._config
        if not config.adapter_slots:
            raise InvalidRequest("lora_request", "needs LLM(..., enable_lora=True)")
        try:
            folder = folder.expanduser().resolve()
            return describe_adapter(name, folder, self.checkpoint.model_config, config.max_lora_rank)
        except AdapterError as error:
            raise InvalidRequest("lora_request", str(error)) from None

    def embed(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        wanted: PoolingParams,
        adapter: Adapter | None,
        progress: Progress,
    ) -> list[EmbeddingRequestOutput]:
        pooling = self.model.pooling
        pooling.check(wanted.dimensions)
        truncation = truncation_for(params, self.input_processor, default_side="right")
        adapter = self._adapter(params, adapter)
        requests = []
        for prompt in prompts:
            token_ids = self.model.encode_prompt(prompt, truncation=truncation)
            requests.append(self.input_processor.embedding_request(token_ids, params, pooling.mean, adapter=adapter))
        updates = self._run_to_end(requests, progress)
        outputs = []
        for request in requests:
            update = updates[request.id]
            if update.scores is None or (update.finish and update.finish.message):
                raise RuntimeError(update.finish and update.finish.message)
            vector = pooling.embedding(update.scores, len(request.prompt), wanted.dimensions, wanted.use_activation)
            outputs.append(EmbeddingRequestOutput(vector.tolist()))
            outputs[-1].prompt_token_ids = list(request.prompt)
        return outputs

    def run(
        self, calls: Sequence[PreparedCall], texts: Sequence[str | None], progress: Progress
    ) -> list[RequestOutput]:
        """`texts` has the prompt of each call, where it was a text."""
        updates = self._run_to_end([request for call in calls for request in call.requests], progress)
        spell = cache(self._spell)
        return [
            request_output(call, text, [updates[request.id] for request in call.requests], spell)
            for call, text in zip(calls, texts, strict=True)
        ]

    def _spell(self, token: int) -> str:
        has_tokenizer = any(self.model.token_bytes)
        return self.model.bytes_of(token).decode(errors="replace") if has_tokenizer else ""

    def _adapter(self, params: SamplingParams, requested: Adapter | None) -> Adapter | None:
        if params.adapter is None:
            return requested
        if requested:
            raise InvalidRequest("lora_request", "cannot be combined with `adapter`")
        if params.adapter not in self._adapters:
            raise InvalidRequest("adapter", f"{params.adapter!r:.200} is not one of lora_modules")
        return self._adapters[params.adapter]

    def _run_to_end(self, requests: list[Request], progress: Progress) -> dict[str, RequestUpdate]:
        """All the updates of each request, as one."""
        updates: dict[str, RequestUpdate] = {}
        with self._lock:
            engine = self.engine
            try:
                for request in requests:
                    engine.add(request)
                while engine.has_work:
                    for update in engine.step():
                        if update.finish:
                            progress(1)
                        update.merge_into(updates)
            except BaseException:  # after Ctrl-C, the next call must not find these still running
                engine.abandon()
                if self._ranks:  # they may be in the middle of a collective, so the next call starts new ones
                    self._ranks.close()
                    del self.engine
                raise
        return updates
