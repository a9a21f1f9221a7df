"""Checkpoints from NVIDIA's ModelOpt: FP8, MXFP8 and NVFP4, alone or mixed layer by layer."""

import torch

from ....kernels.interface import Ops, Weight
from ...checkpoint.model_config import HFConfig
from ...checkpoint.weights import Weights
from .base import LinearMethod, QuantConfig, Shard
from .fp4 import NVFP4_GROUP, packed_fp4_shape, read_nvfp4, take_global_scale
from .fp8 import ACTIVATION_SCALES, MX_BLOCK, Block, Fp8LinearMethod, checked_block, scale_group_of
from .integers import BLOCK_INPUTS
from .settings import checked_choice, first_of

_FP8_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")
_FP4_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")


class ModelOptConfig(QuantConfig):
    input_multiple = BLOCK_INPUTS
    unused_suffixes = (*ACTIVATION_SCALES, ".k_bias", ".v_bias")  # the last two centre the KV cache

    def __init__(self, settings: HFConfig) -> None:
        self._blocks: set[Block] = set()
        for scheme in _schemes(settings.get("quantization") or settings):
            self._add(scheme)
        self.scale_group = scale_group_of(self._blocks)

    def method_for(self, name: str, ops: Ops, dtype: torch.dtype) -> LinearMethod:
        return ModelOptLinearMethod(ops, dtype, self._blocks)

    def _add(self, scheme: HFConfig) -> None:
        algorithm = str(scheme.get("quant_algo")).upper()
        checked_choice("modelopt", "quant_algo", algorithm, _FP8_ALGORITHMS + _FP4_ALGORITHMS)
        if algorithm in _FP4_ALGORITHMS:
            checked_choice("modelopt", "group_size", first_of(scheme, "group_size", default=NVFP4_GROUP), [NVFP4_GROUP])
            return
        self.kept_as = "fp8"
        if algorithm == "MXFP8":
            self._blocks.add(MX_BLOCK)
        elif algorithm == "FP8_PB_WO":
            self._blocks.add(checked_block([first_of(scheme, "group_size", default=128)] * 2))


class ModelOptLinearMethod(Fp8LinearMethod):
    def read(self, weights: Weights, shard: Shard) -> Weight:
        if weights.shape_of(f"{shard.name}.weight") != packed_fp4_shape(shard):
            return super().read(weights, shard)
        global_scale = take_global_scale(weights, f"{shard.name}.weight_scale_2")
        return read_nvfp4(weights, shard, "weight", global_scale, self.dtype)


def _schemes(settings: HFConfig) -> list[HFConfig]:
    algorithm = settings.get("quant_algo")
    if algorithm == "MIXED_PRECISION":
        return list((settings.get("quantized_layers") or {}).values())
    only_kv = algorithm is None and first_of(settings, "kv_cache_quant_algo", "kv_cache_scheme")
    return [] if only_kv else [settings]
