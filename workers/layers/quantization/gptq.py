"""GPTQ checkpoints: a column of words for each output, and zero points that are packed along the outputs."""

import torch
from torch import Tensor

from ....kernels.interface import Ops, Weight
from ...checkpoint.model_config import HFConfig
from ...checkpoint.registry import unsupported_quantization
from ...checkpoint.weights import Weights
from ...core.errors import StartupError
from .act_order import ActOrderLinearMethod, SortedWeight
from .base import LinearMethod, QuantConfig, Shard
from .bit_fields import WORD_BITS, num_words, unpack, words_holding
from .integers import BLOCK_INPUTS, SCALE_TYPES, IntegerSchemes, IntegerShard, num_groups, take_act_order
from .settings import checked_choice, checked_group, first_of

_WIDTHS = (2, 3, 4, 8)


class GptqConfig(QuantConfig):
    input_multiple = BLOCK_INPUTS

    def __init__(self, settings: HFConfig) -> None:
        # The patterns in `dynamic` are not matched: a layer's shapes tell which of the rules it got.
        rules = [settings, *(rule for rule in (settings.get("dynamic") or {}).values() if rule)]
        widths = {checked_choice("gptq", "bits", rule.get("bits", settings.get("bits")), _WIDTHS) for rule in rules}
        groups = {checked_group("gptq", rule.get("group_size", settings.get("group_size", -1))) for rule in rules}
        for rule in rules:
            checked_choice("gptq", "pack_dtype", rule.get("pack_dtype", "int32"), ("int32",))
        if settings.get("rotation"):
            raise unsupported_quantization("gptq and a rotation")
        layout = first_of(settings, "checkpoint_format", "format", default="gptq")
        layout = "marlin" if settings.get("is_marlin_format") else str(layout).lower()
        self._is_v1 = checked_choice("gptq", "checkpoint_format", layout, ("gptq", "gptq_v2")) == "gptq"
        self._schemes = IntegerSchemes(widths, groups)
        self._symmetric = bool(settings.get("sym", True))

    def method_for(self, name: str, ops: Ops, dtype: torch.dtype) -> LinearMethod:
        return GptqLinearMethod(ops, dtype, self._schemes, symmetric=self._symmetric, is_v1=self._is_v1)


class GptqLinearMethod(ActOrderLinearMethod):
    def __init__(self, ops: Ops, dtype: torch.dtype, schemes: IntegerSchemes, *, symmetric: bool, is_v1: bool) -> None:
        super().__init__(ops, dtype)
        self._schemes = schemes
        self._symmetric = symmetric
        self._is_v1 = is_v1

    def read_sorted(self, weights: Weights, shard: Shard) -> Weight | SortedWeight:
        name = shard.name
        if f"{name}.weight" in weights:
            return shard.take(weights, "weight")
        outputs, inputs = shard.shape
        bits = self._schemes.bits_of(weights, f"{name}.qweight", 0, inputs)
        group = self._schemes.group_of(weights, f"{name}.scales", 0, inputs)
        count = num_groups(inputs, group)
        integers = IntegerShard(
            shard=shard,
            codes=_take_codes(weights, shard, bits),
            bits=bits,
            group=group,
            scales=weights.take(f"{name}.scales", (count, outputs), shard.rows, 1, SCALE_TYPES).T,
            zeros=self._take_zeros(weights, shard, bits, count),
        )
        _drop_blank_bias(weights, shard)
        return integers.weight(self.dtype, take_act_order(weights, f"{name}.g_idx", inputs, group))

    def _take_zeros(self, weights: Weights, shard: Shard, bits: int, count: int) -> Tensor | None:
        """None if the layer is symmetric."""
        outputs = shard.shape[0]
        words = weights.take(f"{shard.name}.qzeros", (count, num_words(outputs, bits)), dtypes=(torch.int32,))
        zeros = (_unpack_v1_zeros(words, bits) if self._is_v1 else unpack(words, bits))[:, :outputs]
        # Symmetric files are often labelled with the wrong version, so their one zero point is not believed.
        # Where they have many, `dynamic` has made the layer asymmetric.
        if self._symmetric and zeros.min() == zeros.max():
            return None
        return zeros[:, shard.rows.start : shard.rows.stop].T


def _take_codes(weights: Weights, shard: Shard, bits: int) -> Tensor:
    outputs, inputs = shard.shape
    words, columns = words_holding(shard.columns, bits)
    part, dim = (words, 0) if shard.dim == 1 else (shard.rows, 1)
    packed = weights.take(f"{shard.name}.qweight", (num_words(inputs, bits), outputs), part, dim, (torch.int32,))
    return unpack(packed.T.contiguous(), bits)[:, columns]


def _unpack_v1_zeros(words: Tensor, bits: int) -> Tensor:
    """Version 1 stores each zero point less 1."""
    if WORD_BITS % bits:
        return (unpack(words, bits) + 1) & ((1 << bits) - 1)
    # At these widths GPTQModel subtracts from the whole word, so a zero point of 0 has borrowed from its neighbour.
    ones = sum(1 << shift for shift in range(0, WORD_BITS, bits))
    return unpack(words + ones, bits)


def _drop_blank_bias(weights: Weights, shard: Shard) -> None:
    """AutoGPTQ gave every layer a bias. A layer that has a use for one has taken it by now."""
    name = f"{shard.name}.bias"
    if name in weights and weights.take(name, shard.shape[:1]).any():
        raise StartupError(f"config.json has no place for the checkpoint's {name}")
