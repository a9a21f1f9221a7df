"""Reads an adapter as PEFT saves it, and refuses all that would not run as it does there."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ..core.errors import AdapterError
from ..core.request import Adapter
from .model_config import ModelConfig

MAX_NAME_LENGTH = 256
_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_MOST_BYTES = {_CONFIG: 1 << 20, _WEIGHTS: 8 << 30}
_FACTOR = re.compile(
    r"(?:base_model\.model\.)*"  # PEFT adds one each time that it wraps a model, and transformers needs none
    r"(?P<module>(?:(?:\w+\.)*?(?:(?:text_|language_)?model|backbone)\.)?(?P<projection>layers\..+)|.+)"
    r"\.lora_(?P<side>[AB])(?:\.default)?\.weight"  # a plain state dict still has the adapter's name
)
_APPLIED = "peft_type r lora_alpha alpha_pattern rank_pattern use_rslora bias init_lora_weights"
# They say what was trained, and how. The tensors show all that came of it.
_HARMLESS = """task_type auto_mapping peft_version base_model_name_or_path revision inference_mode target_modules
exclude_modules lora_dropout layers_to_transform layers_pattern megatron_config megatron_core eva_config
qalora_group_size runtime_config ensure_weight_tying unsloth_fixed"""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the model's own weights


class LoRAWeights(NamedTuple):
    """An adapter's update to one whole weight is scale * up @ down."""

    down: Tensor
    up: Tensor
    scale: float


def read_adapter(folder: Path, model: ModelConfig, max_rank: int) -> tuple[dict[str, LoRAWeights], bytes]:
    """Returns the factors by the name of their projection, and a digest of the files."""
    settings, weights = (_read(folder, name) for name in (_CONFIG, _WEIGHTS))
    try:
        config = json.loads(settings)
        _check_options(config)
        factors = _factors_of(safetensors.torch.load(weights), config, model, max_rank)
    except SafetensorError as error:
        raise AdapterError(f"its {_WEIGHTS} is broken: {error}") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError, re.error) as error:
        raise AdapterError(f"its {_CONFIG} is broken: {error}") from None
    return factors, hashlib.sha256(settings + hashlib.sha256(weights).digest()).digest()


def describe_adapter(name: str, folder: Path, model: ModelConfig, max_rank: int) -> Adapter:
    try:
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise AdapterError(f"a name must have 1 to {MAX_NAME_LENGTH} printable characters")
        return Adapter(name, str(folder), read_adapter(folder, model, max_rank)[1])
    except AdapterError as error:
        raise AdapterError(f"the adapter {name[:MAX_NAME_LENGTH]!r} cannot be used: {error}") from None


def _read(folder: Path, name: str) -> bytes:
    try:
        if not (folder / name).is_file():
            raise AdapterError(f"{folder} is not a folder with {name}")
        if (folder / name).stat().st_size > _MOST_BYTES[name]:
            raise AdapterError(f"its {name} is larger than {_MOST_BYTES[name] >> 20} MiB")
        return (folder / name).read_bytes()
    except OSError as error:
        raise AdapterError(f"cannot read its {name}: {error.strerror}") from None


def _check_options(config: dict[str, Any]) -> None:
    """An option that is not known here is refused if it is set, since PEFT keeps adding variants."""
    lacking = [name for name, value in config.items() if value and name not in f"{_APPLIED} {_HARMLESS}".split()]
    allowed = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
    lacking += [
        f"{name} {config[name]}" for name, values in allowed.items() if config.get(name, values[0]) not in values
    ]
    if lacking:
        raise AdapterError(f"it has options that are not supported: {_some(lacking)}")


def _factors_of(
    tensors: dict[str, Tensor], config: dict[str, Any], model: ModelConfig, max_rank: int
) -> dict[str, LoRAWeights]:
    shapes = model.projections
    matches = {name: _FACTOR.fullmatch(name) for name in sorted(tensors)}
    base = config.get("base_model_name_or_path")
    origin = f"; it was made for {base}" if base else ""
    if strays := [name for name, match in matches.items() if not match or _projection_of(match) not in shapes]:
        raise AdapterError(f"only this model's attention and dense MLPs can be adapted, not {_some(strays)}{origin}")
    sides: dict[tuple[str, str], Tensor] = {}
    modules: dict[str, str] = {}  # each projection as the adapter spells it
    for match in filter(None, matches.values()):
        name = _projection_of(match)
        if (name, match["side"]) in sides:
            raise AdapterError(f"it holds lora_{match['side']} of {name} twice, under different names")
        sides[name, match["side"]] = tensors[match.string]
        modules[name] = match["module"]
    factors = {}
    for name, module in modules.items():
        down = sides.get((name, "A"))
        up = sides.get((name, "B"))
        if down is None or up is None:
            raise AdapterError(f"{name} lacks one of lora_A and lora_B")
        outputs, inputs = shapes[name]
        rank = len(down)
        if (down.shape, up.shape) != ((rank, inputs), (outputs, rank)) or not rank:
            raise AdapterError(f"it is for another model: its {name} does not fit {outputs} x {inputs}{origin}")
        if rank > max_rank:
            raise AdapterError(f"its rank is {rank}, and max_lora_rank is {max_rank}")
        if not all(map(_is_usable, (down, up))):
            raise AdapterError(f"its {name} does not hold finite numbers of 16 bits or more")
        alpha = _alpha_of((module, name), config)
        factors[name] = LoRAWeights(down, up, alpha / rank ** (0.5 if config.get("use_rslora") else 1))
    if not factors:
        raise AdapterError("it has no tensors")
    return factors


def _is_usable(factor: Tensor) -> bool:
    return factor.is_floating_point() and factor.itemsize > 1 and bool(factor.isfinite().all())


def _projection_of(factor: re.Match[str]) -> str:
    """Adapters spell the way to `model.layers` in many ways. Any other name must be the family's exactly."""
    return f"model.{factor['projection']}" if factor["projection"] else factor["module"]


def _alpha_of(spellings: tuple[str, ...], config: dict[str, Any]) -> float:
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({pattern})", spelling) for spelling in spellings):
            return float(alpha)
    return float(config.get("lora_alpha", 8))


def _some(names: Iterable[str]) -> str:
    shown = [name[:100] for name in names]
    return ", ".join(shown[:3]) + (f" and {len(shown) - 3} more" if len(shown) > 3 else "")
