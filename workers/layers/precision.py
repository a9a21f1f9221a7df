"""Decides in how many bits each matrix is kept."""

import logging
from dataclasses import dataclass

import torch

from ...kernels.interface import Quantized, Weight
from ...kernels.quantizing import EIGHT_BIT_TYPES, dequantize, quantize
from ..core.errors import StartupError

logger = logging.getLogger(__name__)

_GROUP_MULTIPLE = 16  # as `Quantized` demands


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype  # of the model
    quantized: torch.dtype | None  # what the user asked for
    keeps_fp8: bool  # whether the kernels can read a checkpoint's FP8
    device: torch.device  # does the rounding

    def convert(self, weight: Weight) -> Weight:
        if self.quantized != torch.int8 and self.keeps_fp8 and isinstance(weight, Quantized) and _is_regular(weight):
            return weight
        if self.quantized is None:
            return dequantize(weight, self.dtype)
        return quantize(weight, self.quantized, self.dtype, device=self.device)

    def warn_of_widening(self) -> None:
        """For a checkpoint in FP8."""
        if not self.keeps_fp8 and self.quantized is None:
            logger.warning(
                "a CPU does not run FP8, so the checkpoint's weights are widened to %s; quantization int8 keeps 8 bits",
                str(self.dtype).removeprefix("torch."),
            )

    def stack(self, parts: list[Weight]) -> Weight:
        """The parts converted, and one below the other. A checkpoint may have left only some of them wide."""
        parts = [self.convert(part) for part in parts]
        if len(parts) == 1:
            return parts[0]
        narrow = [part for part in parts if isinstance(part, Quantized)]
        if len(narrow) == len(parts) and len({part.group for part in narrow}) == 1:
            values = torch.cat([part.values for part in narrow])
            scales = torch.cat([part.scales for part in narrow])
            return Quantized(values, scales, narrow[0].group, self.dtype)
        return self.convert(torch.cat([dequantize(part, self.dtype) for part in parts]))


def precision_for(quantization: str, dtype: torch.dtype, device: torch.device) -> Precision:
    on_gpu = device.type == "cuda"
    if quantization == "fp8" and not on_gpu:
        raise StartupError("quantization fp8 needs a GPU; on a CPU, use int8")
    return Precision(dtype, EIGHT_BIT_TYPES.get(quantization), on_gpu, device)


def _is_regular(weight: Quantized) -> bool:
    """A rank's slice may start anywhere in a block."""
    return weight.group % _GROUP_MULTIPLE == 0 or weight.group == weight.shape[1]
