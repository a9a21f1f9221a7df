"""What `LLM` takes besides prompts and `SamplingParams`, under vLLM's names."""

import json
import logging
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from collections.abc import Mapping
from dataclasses import dataclass, fields
from os import PathLike
from typing import Any, TypedDict

from ...workers.core.config import USUAL_ADAPTER_SLOTS, EngineConfig, SpeculativeConfig
from ...workers.core.errors import StartupError
from ..settings.foreign_options import FOREIGN, FOREIGN_SPECULATION, Foreign

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int  # unused: an adapter is known by its files
    lora_path: str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    use_activation: bool | None = None  # whether the vector is normalized


class StructuredOutputsParams(TypedDict, total=False):
    json: str | Mapping[str, Any] | None
    regex: str | None
    choice: list[str] | None
    grammar: str | None
    json_object: bool | None
    disable_any_whitespace: bool
    whitespace_pattern: str | None


class EngineArgs:
    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        """A flag for each setting, so that `LLM(**vars(parser.parse_args()))` works."""
        parser.add_argument("--model")
        for setting in fields(EngineConfig):
            if "help" not in setting.metadata:
                continue
            how: dict[str, Any] = {"type": _json_or_text}
            if setting.type in (bool, bool | None):
                how = {"action": BooleanOptionalAction}
            elif setting.type in (str | None, tuple[str, ...]):
                how = {"nargs": "+"} if setting.type == tuple[str, ...] else {}
            flag = "--" + setting.name.replace("_", "-")
            parser.add_argument(flag, default=SUPPRESS, help=setting.metadata["help"], **how)
        return parser


def engine_config(model: str, given: Mapping[str, Any]) -> EngineConfig:
    settings = {name: value for name, value in given.items() if value is not None}
    if settings.pop("enable_lora", False):
        settings.setdefault("max_loras", USUAL_ADAPTER_SLOTS)
    if "dtype" in settings:
        settings["dtype"] = str(settings["dtype"]).removeprefix("torch.")
    if settings.get("load_format") == "mistral":
        settings["config_format"] = settings.pop("load_format")
    if "speculative_config" in settings:
        speculation = settings["speculative_config"]
        if not isinstance(speculation, Mapping):
            raise StartupError("speculative_config must be a dict")
        known = [setting.name for setting in fields(SpeculativeConfig)]
        settings["speculative_config"] = SpeculativeConfig(**_ours(speculation, known, FOREIGN_SPECULATION))
    known = [setting.name for setting in fields(EngineConfig) if setting.metadata]
    return EngineConfig(model=model, **_ours(settings, known, FOREIGN))


def _ours(settings: Mapping[str, Any], known: list[str], foreign: Mapping[str, Foreign]) -> dict[str, Any]:
    if unknown := sorted(set(settings).difference(known, foreign)):
        raise StartupError(f"unknown setting {', '.join(unknown)}; the settings are {', '.join(known)}")
    for name, value in settings.items():
        if name in foreign and foreign[name].matters(value):
            if foreign[name].refused:
                raise StartupError(f"{name} {foreign[name].why}")
            logger.warning("notice: %s %s", name, foreign[name].why)
    return {name: value for name, value in settings.items() if name in known}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
