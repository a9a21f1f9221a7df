"""The residual norm and the gated activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import GELU_CUBIC, GELU_LINEAR

_TILE = 1024
_GELU_LINEAR = tl.constexpr(GELU_LINEAR)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    rows, width = residual.shape
    normed = torch.empty_like(residual)
    tile = triton.next_power_of_2(width)
    warps = min(max(tile // 512, 1), 16)
    _add_rms_norm[(rows,)](residual, update, weight, normed, eps, WIDTH=width, TILE=tile, num_warps=warps)
    return normed


def silu_mul(gate_up: Tensor) -> Tensor:
    return _activate(gate_up, gelu=False)


def gelu_mul(gate_up: Tensor) -> Tensor:
    return _activate(gate_up, gelu=True)


def _activate(gate_up: Tensor, gelu: bool) -> Tensor:
    rows = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _act_and_mul[rows, triton.cdiv(width, _TILE)](gate_up, out, WIDTH=width, TILE=_TILE, GELU=gelu)
    return out


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + offsets, inside, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + offsets, inside, other=0.0).to(tl.float32)
        stored = x.to(residual.dtype.element_ty)
        tl.store(residual + offsets, stored, inside)
        x = stored.to(tl.float32)  # so that fusing the addition changes no bit of the norm
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(normed + offsets, x * scale * tl.load(weight + columns, inside), inside)


@triton.jit
def _act_and_mul(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, GELU: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside).to(tl.float32)
    logit = gate * (_GELU_LINEAR + _GELU_CUBIC * gate * gate) if GELU else gate
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(logit) * up, inside)
