"""The public class for generation from Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from numbers import Real
from os import PathLike, fspath
from typing import Any

from ...workers.core.config import EngineConfig, SpeculativeConfig
from ...workers.core.errors import InvalidRequest, StartupError
from ...workers.core.params import SamplingParams
from ..generation.prepare import PreparedCall
from ..generation.request import Prompt
from .engine import OfflineEngine, RequestOutput

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """`settings` are the model, batching and speculation flags of `outrider serve`, spelt with underscores."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        chat_template: str | None = None,
        reasoning_parser: str | None = None,
        **settings: Any,
    ) -> None:
        if (speculation := settings.pop("speculative_config", None)) is not None:
            settings["speculative_config"] = _build(SpeculativeConfig, speculation)
        config = _build(EngineConfig, {"model": fspath(model), **settings})
        self._offline = OfflineEngine(config, chat_template, reasoning_parser)

    def generate(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> list[RequestOutput]:
        """Complete texts or lists of token ids, in one batch. `sampling_params` is one for all, or one for each."""
        return self._run(_each_prompt(prompts), sampling_params, self._offline.prepare)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        batch: Any = [messages] if messages and isinstance(messages[0], Mapping) else messages
        return self._run(
            batch, sampling_params, partial(self._offline.prepare_messages, chat_template_kwargs=chat_template_kwargs)
        )

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        adapter: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[list[float]]:
        """A vector for each text or list of token ids."""
        return self._offline.embed(_each_prompt(prompts), dimensions, adapter, truncate_prompt_tokens)

    def _run(self, batch: Any, sampling_params: Params, prepare: Callable[..., PreparedCall]) -> list[RequestOutput]:
        params = sampling_params or SamplingParams()
        each = params if isinstance(params, Sequence) else [params] * len(batch)
        if not all(isinstance(entry, SamplingParams) for entry in each):
            raise InvalidRequest("sampling_params", "must be a SamplingParams, or a list of them")
        if len(each) != len(batch):
            raise InvalidRequest("sampling_params", f"has {len(each)} entries for {len(batch)} prompts")
        return self._offline.run([prepare(*pair) for pair in zip(batch, each, strict=True)])


def _each_prompt(prompts: Any) -> Any:
    if isinstance(prompts, Mapping):
        raise InvalidRequest("prompts", "must be a text, a list of token ids, or a list of those")
    return [prompts] if isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], Real)) else prompts


def _build(kind: Any, settings: Mapping[str, Any]) -> Any:
    if not isinstance(settings, Mapping):
        raise StartupError("speculative_config must be a dict")
    known = [
        field.name for field in fields(kind) if kind is not EngineConfig or field.metadata or field.name == "model"
    ]
    if unknown := sorted(set(settings).difference(known)):
        raise StartupError(f"unknown setting {', '.join(unknown)}; the settings are {', '.join(known)}")
    return kind(**settings)
