"""Random 8-bit weights, built with no help from the quantizer, and the block layouts to try."""

import torch

from outrider.kernels.block_quantized import E2M1_DOUBLED, BlockLayout, FactorLayout
from outrider.kernels.checks.block_layouts import REAL_LAYOUTS, random_blocks
from outrider.kernels.interface import Quantized

FORMATS = [torch.int8, torch.float8_e4m3fn]
LAYOUTS = REAL_LAYOUTS | {
    "groups of 96": BlockLayout(
        3, None, 0, (FactorLayout(torch.float32, 96, False),), FactorLayout(torch.uint8, 160, False), ()
    ),
    "one group": BlockLayout(
        8, None, 0, (FactorLayout(torch.float16, 2048, False),), FactorLayout(torch.uint8, 0, False), ()
    ),
    "FP4 with zeros": BlockLayout(
        4, E2M1_DOUBLED, 0, (FactorLayout(torch.bfloat16, 64, False),), FactorLayout(torch.uint8, 16, False), ()
    ),
    "common": random_blocks(REAL_LAYOUTS["Q4_1"], 1, 32, torch.float16).in_common_layout().layout,
}


def random_weight(outputs, inputs, dtype, form=None, group=None):
    """Plain if it has no `form`. Scaled so that outputs are about as large as inputs."""
    if form is None:
        return (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
    group = group or inputs
    values = (40 * torch.randn(outputs, inputs)).clamp(-127, 127).to(form)
    return Quantized(values, (0.5 + torch.rand(outputs, -(-inputs // group))) * inputs**-0.5 / 40, group, dtype)


def random_stack(ops, count, hidden, inner, dtype, form=None, group=None):
    shapes = ((2 * inner, hidden), (hidden, inner))
    return ops.prepare_experts(count, lambda _: [random_weight(*shape, dtype, form, group) for shape in shapes])
