"""The public class for generation from Python."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from numbers import Real
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeVar

from tqdm.auto import tqdm

from ...workers.core.errors import InvalidRequest
from ...workers.core.input_processor import GenerationDefaults
from ...workers.core.params import SamplingParams
from ...workers.core.request import Adapter
from ..generation.prepare import PreparedCall
from ..generation.request import Messages, Prompt, ToolDefinition
from .arguments import LoRARequest, PoolingParams, engine_config
from .engine import OfflineEngine, Progress
from .outputs import EmbeddingRequestOutput, RequestOutput

_One = TypeVar("_One")
Conversation = Sequence[Mapping[str, Any]]
Prompts = Prompt | Mapping[str, Any] | Sequence[Prompt | Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
ShowProgress = bool | Callable[..., Any] | None  # None: only on a terminal


class LLM:
    """`settings` are the model, batching and speculation flags of `outrider serve`, spelt with underscores.

    With a `seed`, the same calls in the same order give the same replies.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        chat_template: str | Path | None = None,
        reasoning_parser: str | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(chat_template, Path):
            chat_template = chat_template.read_text("utf-8-sig")
        self._seeds = None if seed is None else random.Random(SamplingParams(seed=seed).seed)
        self._offline = OfflineEngine(engine_config(fspath(model), settings), chat_template, reasoning_parser)

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: ShowProgress = None,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """Complete texts or lists of token ids, in one batch. `sampling_params` is one for all, or one for each."""
        batch = _each_prompt(prompts)
        settings = self._settings(sampling_params, lora_request, len(batch))
        calls = [self._offline.prepare(prompt, *own) for prompt, own in zip(batch, settings, strict=True)]
        return self._run(calls, [prompt if isinstance(prompt, str) else None for prompt in batch], use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: ShowProgress = None,
        lora_request: LoRARequests = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them. Calls of `tools` stay in the text, as in vLLM."""
        batch: Any = [messages] if messages and isinstance(messages[0], Mapping) else messages
        definitions = [_tool_definition(tool) for tool in tools or ()]
        calls = []
        for turns, own in zip(batch, self._settings(sampling_params, lora_request, len(batch)), strict=True):
            chat = Messages(
                turns,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
            )
            calls.append(self._offline.prepare_messages(chat, *own, tools=definitions, chat_template=chat_template))
        decode = self._offline.model.tokenizer.decode
        return self._run(calls, [decode(call.requests[0].prompt) for call in calls], use_tqdm)

    def embed(
        self,
        prompts: Prompts,
        *,
        dimensions: int | None = None,
        adapter: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: ShowProgress = None,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each text or list of token ids."""
        batch = _each_prompt(prompts)
        pooling = pooling_params or PoolingParams()
        if dimensions is not None:
            pooling = replace(pooling, dimensions=dimensions)
        params = SamplingParams(truncate_prompt_tokens=truncate_prompt_tokens, adapter=adapter)
        with _progress(use_tqdm, len(batch)) as progress:
            return self._offline.embed(batch, params, pooling, self._adapter(lora_request), progress)

    def get_tokenizer(self) -> Any:
        """transformers' own."""
        return self._offline.model.tokenizer.for_callers

    def get_default_sampling_params(self) -> SamplingParams:
        """With what the model's generation_config.json says."""
        defaults = self._offline.input_processor.defaults
        names = {field.name for field in fields(GenerationDefaults)} & {field.name for field in fields(SamplingParams)}
        return SamplingParams(**{name: getattr(defaults, name) for name in names})

    def _settings(
        self, sampling_params: Params, lora_request: LoRARequests, count: int
    ) -> list[tuple[SamplingParams, Adapter | None]]:
        given = _one_for_each("sampling_params", sampling_params or SamplingParams(), count)
        if not all(isinstance(params, SamplingParams) for params in given):
            raise InvalidRequest("sampling_params", "must be a SamplingParams, or a list of them")
        loras = _one_for_each("lora_request", lora_request, count)
        adapters = {lora: self._adapter(lora) for lora in dict.fromkeys(loras)}
        # A copy checks the values that were set after it was made.
        copies = {id(params): replace(params) for params in {id(params): params for params in given}.values()}
        return [(self._seeded(copies[id(params)]), adapters[lora]) for params, lora in zip(given, loras, strict=True)]

    def _seeded(self, params: SamplingParams) -> SamplingParams:
        if self._seeds is None or params.seed is not None:
            return params
        return replace(params, seed=self._seeds.getrandbits(63))

    def _adapter(self, lora: LoRARequest | None) -> Adapter | None:
        if lora is None:
            return None
        if not isinstance(lora, LoRARequest):
            raise InvalidRequest("lora_request", "must be a LoRARequest, or a list of them")
        return self._offline.read_adapter(lora.lora_name, Path(lora.lora_path))

    def _run(self, calls: list[PreparedCall], texts: Sequence[str | None], show: ShowProgress) -> list[RequestOutput]:
        with _progress(show, sum(len(call.requests) for call in calls)) as progress:
            return self._offline.run(calls, texts, progress)


@contextmanager
def _progress(show: ShowProgress, total: int) -> Iterator[Progress]:
    new_bar = show if callable(show) else tqdm
    with new_bar(total=total, desc="Processed prompts", disable=None if show is None else not show) as bar:
        yield bar.update


def _one_for_each(field: str, given: _One | Sequence[_One], count: int) -> Sequence[_One]:
    each = given if isinstance(given, Sequence) else [given] * count
    if len(each) != count:
        raise InvalidRequest(field, f"has {len(each)} entries for {count} prompts")
    return each


def _each_prompt(prompts: Any) -> list[Prompt]:
    is_one = isinstance(prompts, str | Mapping) or (len(prompts) and isinstance(prompts[0], Real))
    return [_unwrapped(prompt) for prompt in ([prompts] if is_one else prompts)]


def _unwrapped(prompt: Any) -> Prompt:
    if not isinstance(prompt, Mapping):
        return prompt
    given = {key: value for key, value in prompt.items() if value is not None}
    if "multi_modal_data" in given:
        raise InvalidRequest("prompts", "multi_modal_data is not supported; give `chat` the images as data URLs")
    if not given or not given.keys() <= {"prompt", "prompt_token_ids"}:
        raise InvalidRequest("prompts", "a dict must have `prompt` or `prompt_token_ids`, and nothing else")
    return given["prompt_token_ids" if "prompt_token_ids" in given else "prompt"]


def _tool_definition(tool: Any) -> ToolDefinition:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InvalidRequest("tools", "each must be a dict with a `function` that has a `name`")
    return ToolDefinition(function["name"], function.get("description") or "", function.get("parameters") or {})
