"""Checks the values in a `quantization_config`, so that what cannot run is refused before weights are fetched."""

from collections.abc import Sequence
from typing import Any

from ....kernels.block_quantized import GROUP_MULTIPLE
from ...checkpoint.model_config import HFConfig
from ...core.errors import StartupError

WHOLE_ROW = 0
"""As the size of a group."""


def first_of(settings: HFConfig, *keys: str, default: Any = None) -> Any:
    """For a setting that writers spell in several ways."""
    return next((settings[key] for key in keys if settings.get(key) is not None), default)


def checked_choice(method: str, key: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        raise _refusal(method, key, value, ", ".join(str(choice) for choice in choices))
    return choices[choices.index(value)]  # 4, where a file says 4.0


def checked_group(method: str, size: Any) -> int:
    if size == -1:
        return WHOLE_ROW
    if not isinstance(size, int) or size <= 0 or (size % 32 and size != GROUP_MULTIPLE):
        raise _refusal(method, "group_size", size, f"-1, {GROUP_MULTIPLE}, or a multiple of 32")
    return size


def _refusal(method: str, key: str, value: Any, supported: str) -> StartupError:
    return StartupError(f"the checkpoint is quantized with {method} and {key} {value!r}; supported are: {supported}")
