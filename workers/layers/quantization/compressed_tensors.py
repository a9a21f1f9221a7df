"""Checkpoints in the compressed-tensors format: integers of 2 to 8 bits, FP8, MXFP8, NVFP4 and MXFP4.

Its `targets` and `ignore` are not matched: a layer's own tensors tell which of the config groups it is in.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from ....kernels.interface import Ops, Weight
from ...checkpoint.model_config import HFConfig
from ...checkpoint.registry import unsupported_quantization
from ...checkpoint.weights import FLOAT_TYPES, Weights
from ...core.errors import StartupError
from .act_order import ActOrderLinearMethod, SortedWeight
from .base import LinearMethod, QuantConfig, Shard
from .bit_fields import num_words, unpack, words_holding
from .fp4 import MX_GROUP, NVFP4_GROUP, packed_fp4_shape, read_mxfp4, read_nvfp4, take_global_scale
from .fp8 import ACTIVATION_SCALES, FP8, Block, checked_block, drop_blank_zero_point, scale_group_of, with_fp8_scales
from .integers import BLOCK_INPUTS, SCALE_TYPES, IntegerSchemes, IntegerShard, middle_code, num_groups, take_act_order
from .settings import WHOLE_ROW, checked_choice, checked_group, first_of

_METHOD = "compressed-tensors"
_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"),
)


class CompressedTensorsConfig(QuantConfig):
    input_multiple = BLOCK_INPUTS
    unused_suffixes = ACTIVATION_SCALES

    def __init__(self, settings: HFConfig) -> None:
        sparsity = settings.get("sparsity_config") or {}
        if sparsity.get("format", "dense") != "dense":
            raise unsupported_quantization(f"{_METHOD} and sparse storage")
        if settings.get("transform_config"):
            raise unsupported_quantization(f"{_METHOD} and transforms")
        self._widths: set[int] = set()
        self._groups: set[int] = set()
        self._blocks: set[Block] = set()
        config_groups = (settings.get("config_groups") or {}).values()
        for part in (settings, *config_groups):
            checked_choice(_METHOD, "format", first_of(part, "format", default="dense"), _FORMATS)
        for config_group in config_groups:
            if scheme := config_group.get("weights"):
                self._add(scheme)
        self.scale_group = scale_group_of(self._blocks)

    def method_for(self, name: str, ops: Ops, dtype: torch.dtype) -> LinearMethod:
        return CompressedTensorsLinearMethod(ops, dtype, IntegerSchemes(self._widths, self._groups), self._blocks)

    def _add(self, scheme: HFConfig) -> None:
        strategy = scheme.get("strategy") or ("group" if scheme.get("group_size") else "tensor")
        bits = scheme.get("num_bits", 8)
        if checked_choice(_METHOD, "type", scheme.get("type", "int"), ("int", "float")) == "int":
            self._add_integers(scheme, bits, strategy)
        elif not scheme.get("symmetric", True):
            raise unsupported_quantization(f"{_METHOD} and asymmetric floats")
        elif checked_choice(f"{_METHOD} floats", "num_bits", bits, (4, 8)) == 8:
            self._add_fp8(scheme, strategy)
        else:
            checked_choice(f"{_METHOD} FP4", "group_size", scheme.get("group_size"), (NVFP4_GROUP, MX_GROUP))

    def _add_integers(self, scheme: HFConfig, bits: int, strategy: str) -> None:
        method = f"{_METHOD} integers"
        self._widths.add(checked_choice(method, "num_bits", bits, (2, 3, 4, 5, 6, 8)))
        checked_choice(method, "strategy", strategy, ("tensor", "channel", "group"))
        group = checked_group(method, scheme.get("group_size")) if strategy == "group" else WHOLE_ROW
        self._groups.add(group)
        if bits == 8 and group == WHOLE_ROW and scheme.get("symmetric", True) and self.kept_as == "none":
            self.kept_as = "int8"

    def _add_fp8(self, scheme: HFConfig, strategy: str) -> None:
        checked_choice(f"{_METHOD} FP8", "strategy", strategy, ("tensor", "channel", "group", "block"))
        self.kept_as = "fp8"
        if strategy == "block":
            self._blocks.add(checked_block(scheme.get("block_structure")))
        elif strategy == "group":
            self._blocks.add(checked_block([1, scheme.get("group_size")]))


class CompressedTensorsLinearMethod(ActOrderLinearMethod):
    def __init__(self, ops: Ops, dtype: torch.dtype, schemes: IntegerSchemes, fp8_blocks: Collection[Block]) -> None:
        super().__init__(ops, dtype)
        self._schemes = schemes
        self._fp8_blocks = fp8_blocks

    def read_sorted(self, weights: Weights, shard: Shard) -> Weight | SortedWeight:
        if f"{shard.name}.weight" in weights:
            return self._read_unpacked(weights, shard)
        if weights.shape_of(f"{shard.name}.weight_packed") == packed_fp4_shape(shard):
            return self._read_fp4(weights, shard)
        return self._read_packed_integers(weights, shard)

    def _read_unpacked(self, weights: Weights, shard: Shard) -> Weight | SortedWeight:
        values = shard.take(weights, "weight", (*FLOAT_TYPES, FP8, torch.int8))
        if values.dtype == FP8:
            return with_fp8_scales(weights, shard, values, self._fp8_blocks, self.dtype)
        if values.dtype == torch.int8:
            return self._with_scales(weights, shard, values.view(torch.uint8) ^ middle_code(8), 8)
        return values

    def _read_fp4(self, weights: Weights, shard: Shard) -> Weight:
        drop_blank_zero_point(weights, shard)
        outputs, inputs = shard.shape
        if weights.shape_of(f"{shard.name}.weight_scale") == (outputs, num_groups(inputs, MX_GROUP)):
            return read_mxfp4(weights, shard, "weight_packed", self.dtype)
        name = f"{shard.name}.weight_global_scale"
        divisor = take_global_scale(weights, name)
        if not 0 < divisor < math.inf:
            raise StartupError(f"{name} must be positive and finite, not {float(divisor)}")
        return read_nvfp4(weights, shard, "weight_packed", 1 / divisor, self.dtype)

    def _read_packed_integers(self, weights: Weights, shard: Shard) -> Weight | SortedWeight:
        outputs, inputs = shard.shape
        _check_declared_shape(weights, shard)
        name = f"{shard.name}.weight_packed"
        bits = self._schemes.bits_of(weights, name, 1, inputs)
        words, columns = words_holding(shard.columns, bits)
        part = words if shard.dim == 1 else shard.rows
        packed = weights.take(name, (outputs, num_words(inputs, bits)), part, shard.dim, (torch.int32,))
        return self._with_scales(weights, shard, unpack(packed, bits)[:, columns], bits)

    def _with_scales(self, weights: Weights, shard: Shard, codes: Tensor, bits: int) -> Weight | SortedWeight:
        outputs, inputs = shard.shape
        name = f"{shard.name}.weight_scale"
        if WHOLE_ROW in self._schemes.groups and weights.shape_of(name) in ((), (1,)):
            group = WHOLE_ROW
            scales = weights.take(name, None, dtypes=SCALE_TYPES).expand(len(codes), 1)
        else:
            group = self._schemes.group_of(weights, name, 1, inputs)
            scales = weights.take(name, (outputs, num_groups(inputs, group)), shard.rows, dtypes=SCALE_TYPES)
        zeros = _take_zeros(weights, shard, bits, scales.shape[1])
        integers = IntegerShard(shard=shard, codes=codes, bits=bits, group=group, scales=scales, zeros=zeros)
        return integers.weight(self.dtype, take_act_order(weights, f"{shard.name}.weight_g_idx", inputs, group))


def _check_declared_shape(weights: Weights, shard: Shard) -> None:
    name = f"{shard.name}.weight_shape"
    if name in weights and (declared := weights.take_ids(name, 2).tolist()) != list(shard.shape):
        raise StartupError(f"{name} is {declared}, but config.json implies {list(shard.shape)}")


def _take_zeros(weights: Weights, shard: Shard, bits: int, count: int) -> Tensor | None:
    """As codes. None if all are in the middle, in which case a writer may also have left them out."""
    name = f"{shard.name}.weight_zero_point"
    if name not in weights:
        return None
    outputs = shard.shape[0]
    middle = middle_code(bits)
    stored = weights.take(name, None, dtypes=(torch.int32, torch.int8))
    is_packed = stored.dtype == torch.int32
    expected = [num_words(outputs, bits) if is_packed else outputs, count]
    if not is_packed and count == 1 and stored.numel() == 1:
        stored = stored.expand(expected)
    if list(stored.shape) != expected:
        raise StartupError(f"{name} has the shape {list(stored.shape)}, but config.json implies {expected}")
    if is_packed:
        zeros = unpack(stored.T, bits)[:, :outputs].T
    elif -middle <= int(stored.min()) and int(stored.max()) < middle:
        zeros = (stored.short() + middle).to(torch.uint8)
    else:
        raise StartupError(f"{name} has values that are no signed integers of {bits} bits")
    return None if (zeros == middle).all() else zeros[shard.rows.start : shard.rows.stop]
