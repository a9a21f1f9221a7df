"""Reads how a published FP8 checkpoint scales its weights, and refuses one that is quantized in any other way.

The lists of modules left in 16 bits are not read: each tensor's own type says that.
"""

from dataclasses import dataclass
from typing import Any

from ..core.errors import StartupError
from .families import Config

SCALE_SUFFIXES = ("_scale", "_scale_inv")  # after a weight's name. Both multiply, whatever the second suggests.
UNUSED_SUFFIXES = tuple(  # activations and KV stay wide, and symmetric weights have their zero at 0
    f".{name}"
    for name in (
        *("input_scale", "input_scale_ub", "activation_scale", "output_scale"),
        *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
        *("weight_zero_point", "input_zero_point"),
    )
)


@dataclass(frozen=True)
class Fp8Format:
    block: tuple[int, int] | None = None  # outputs and inputs that share a scale, if not a whole row or matrix

    def block_of(self, name: str, found: list[int], outputs: int, inputs: int) -> tuple[int, int]:
        """How much of a matrix each number covers in the scale `name`, which has the shape `found`."""
        grid = [-(-outputs // self.block[0]), -(-inputs // self.block[1])] if self.block else [outputs, 1]
        if self.block and found == grid:
            return self.block
        if found in ([], [1], [1, 1]):
            return outputs, inputs
        if found in ([outputs], [outputs, 1]):
            return 1, inputs
        raise StartupError(f"{name} has the shape {found}, but config.json implies {grid} or a single number")


def read_fp8_format(config: Config) -> Fp8Format | None:
    settings = config.get("quantization_config") or config.get("compression_config") or config.get("quantization")
    if not settings:
        return None
    method = settings.get("quant_method", "an unknown method") if isinstance(settings, dict) else settings
    if not isinstance(settings, dict) or method not in ("fp8", "fbgemm_fp8", "compressed-tensors"):
        raise _refusal(method)
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    block = settings.get("weight_block_size")
    return Fp8Format(None if block is None else _checked_block(block))


def _compressed_tensors(settings: Config) -> Fp8Format:
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refusal("compressed-tensors with transforms or sparse storage")
    blocks = set()
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        strategy = weights.get("strategy")
        if kind != "float8" or not weights.get("symmetric", True):
            raise _refusal(f"compressed-tensors {'' if weights.get('symmetric', True) else 'asymmetric '}{kind}")
        if strategy not in (None, "tensor", "channel", "block"):
            raise _refusal(f"compressed-tensors' {strategy} strategy")
        if strategy == "block":
            blocks.add(_checked_block(weights.get("block_structure")))
    if len(blocks) > 1:
        raise _refusal("compressed-tensors in blocks of several sizes")
    return Fp8Format(blocks.pop() if blocks else None)


def _checked_block(block: Any) -> tuple[int, int]:
    match block:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
    raise StartupError(f"config.json needs two positive whole numbers for the size of FP8 blocks, not {block!r}")


def _refusal(method: object) -> StartupError:
    return StartupError(f"the checkpoint is quantized with {method}, which is not supported; use a 16-bit or FP8 one")
