"""AWQ checkpoints in the `gemm` layout: a row of words for each input, with eight outputs in a word."""

import torch
from torch import Tensor

from ....kernels.interface import Ops, Weight
from ...checkpoint.model_config import HFConfig
from ...checkpoint.weights import Weights
from .base import LinearMethod, QuantConfig, Shard
from .bit_fields import num_words
from .integers import BLOCK_INPUTS, SCALE_TYPES, IntegerSchemes, IntegerShard, middle_code, num_groups
from .settings import checked_choice, checked_group, first_of

_BITS = 4
_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # in which each of a word's outputs lies


class AwqConfig(QuantConfig):
    input_multiple = BLOCK_INPUTS

    def __init__(self, settings: HFConfig) -> None:
        checked_choice("awq", "bits", first_of(settings, "bits", "w_bit"), (_BITS,))
        version = first_of(settings, "version", "checkpoint_format", "format", default="gemm")
        checked_choice("awq", "version", str(version).lower(), ("gemm",))
        if settings.get("backend") == "llm-awq":  # which has a layout of its own, whatever the version says
            checked_choice("awq", "backend", settings["backend"], ("autoawq",))
        group = checked_group("awq", first_of(settings, "group_size", "q_group_size", default=128))
        self._schemes = IntegerSchemes({_BITS}, {group})
        self._symmetric = not settings.get("zero_point", True)

    def method_for(self, name: str, ops: Ops, dtype: torch.dtype) -> LinearMethod:
        return AwqLinearMethod(ops, dtype, self._schemes, self._symmetric)


class AwqLinearMethod(LinearMethod):
    def __init__(self, ops: Ops, dtype: torch.dtype, schemes: IntegerSchemes, symmetric: bool) -> None:
        super().__init__(ops, dtype)
        self._schemes = schemes
        self._symmetric = symmetric

    def read(self, weights: Weights, shard: Shard) -> Weight:
        name = shard.name
        if f"{name}.weight" in weights:
            return shard.take(weights, "weight")
        outputs, inputs = shard.shape
        group = self._schemes.group_of(weights, f"{name}.scales", 0, inputs)
        count = num_groups(inputs, group)
        scales = weights.take(f"{name}.scales", (count, outputs), shard.rows, 1, SCALE_TYPES).T
        zeros = _take_nibbles(weights, f"{name}.qzeros", (outputs, count), shard.rows, range(count))
        codes = _take_nibbles(weights, f"{name}.qweight", shard.shape, shard.rows, shard.columns)
        centred = self._symmetric and bool((zeros == middle_code(_BITS)).all())
        integers = IntegerShard(
            shard=shard, codes=codes, bits=_BITS, group=group, scales=scales, zeros=None if centred else zeros
        )
        return integers.in_order(self.dtype)


def _take_nibbles(weights: Weights, name: str, shape: tuple[int, int], rows: range, columns: range) -> Tensor:
    """`shape`, `rows` and `columns` are of the unpacked matrix, which has a row for each output."""
    stored_shape = (shape[1], num_words(shape[0], _BITS))
    first_word, skipped = divmod(rows.start, len(_NIBBLES))
    if len(columns) < shape[1]:
        words = weights.take(name, stored_shape, columns, 0, (torch.int32,))
    else:
        words = weights.take(name, stored_shape, range(first_word, num_words(rows.stop, _BITS)), 1, (torch.int32,))
    words = words.T.contiguous()  # while it is packed, which moves an eighth of the elements
    codes = torch.empty(len(words), len(_NIBBLES), len(columns), dtype=torch.uint8)
    for output, nibble in enumerate(_NIBBLES):
        codes[:, output] = words >> _BITS * nibble
    codes &= 0xF
    return codes.flatten(0, 1)[skipped : skipped + len(rows)]
