"""The residual norm and the gated activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import GELU_CUBIC, GELU_LINEAR
from .chaining import await_previous, chained

_TILE = 1024
_GELU_LINEAR = tl.constexpr(GELU_LINEAR)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    rows, width = residual.shape
    normed = torch.empty_like(residual)
    tile = triton.next_power_of_2(width)
    warps = min(max(tile // 512, 1), 16)
    _add_rms_norm[(rows,)](
        residual, update, weight, normed, eps, WIDTH=width, TILE=tile, num_warps=warps, **chained(residual.device)
    )
    return normed


def silu_mul(gate_up: Tensor) -> Tensor:
    return _activate(gate_up, gelu=False)


def gelu_mul(gate_up: Tensor) -> Tensor:
    return _activate(gate_up, gelu=True)


def relu2(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _relu2[(triton.cdiv(x.numel(), _TILE),)](x, out, x.numel(), TILE=_TILE)
    return out


def mul_gates(x: Tensor, gates: Tensor, gelu: bool = False) -> None:
    rows, width = x.shape
    grid = rows, triton.cdiv(width, _TILE)
    _mul_gates[grid](x, gates, WIDTH=width, GATE_STRIDE=gates.stride(0), GATES=gates.shape[1], TILE=_TILE, GELU=gelu)


def add_and_scale(x: Tensor, addend: Tensor | None, factor: float, cap: float = 0.0) -> None:
    _add_and_scale[(triton.cdiv(x.numel(), _TILE),)](x, addend, x.numel(), factor, CAP=cap, TILE=_TILE)


def sum_squares(x: Tensor, factor: float) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, dtype=torch.float32)
    _sum_squares[(rows,)](x, out, factor, STRIDE=x.stride(0), WIDTH=width, TILE=triton.next_power_of_2(width))
    return out


def norm_by(x: Tensor, mean_squares: Tensor, weight: Tensor, eps: float) -> None:
    rows, width = x.shape
    sizes = {"STRIDE": x.stride(0), "WIDTH": width, "PARTS": mean_squares.numel() // rows}
    _norm_by[rows, triton.cdiv(width, _TILE)](x, mean_squares, weight, eps, **sizes, TILE=_TILE)


def _activate(gate_up: Tensor, gelu: bool) -> Tensor:
    rows = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _act_and_mul[rows, triton.cdiv(width, _TILE)](
        gate_up, out, WIDTH=width, TILE=_TILE, GELU=gelu, **chained(out.device)
    )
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
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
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
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    GELU: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, (gelu(gate) if GELU else gate * tl.sigmoid(gate)) * up, inside)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))


@triton.jit
def squared_relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x * x)


@triton.jit(do_not_specialize=["size"])
def _relu2(x: tl.tensor, out: tl.tensor, size: tl.int64, TILE: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.store(out + offsets, squared_relu(tl.load(x + offsets, offsets < size).to(tl.float32)), offsets < size)


@triton.jit
def _mul_gates(
    x: tl.tensor,
    gates: tl.tensor,
    WIDTH: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GATES: tl.constexpr,
    TILE: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gates + row * GATE_STRIDE + columns % GATES, inside).to(tl.float32)
    x += row * WIDTH + columns
    tl.store(x, tl.load(x, inside).to(tl.float32) * (gelu(gate) if GELU else tl.sigmoid(gate)), inside)


@triton.jit(do_not_specialize=["size"])
def _add_and_scale(
    x: tl.tensor, addend: tl.tensor, size: tl.int64, factor: tl.float32, CAP: tl.constexpr, TILE: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    total = tl.load(x + offsets, offsets < size).to(tl.float32)
    if addend is not None:
        total += tl.load(addend + offsets, offsets < size).to(tl.float32)
    total *= factor
    if CAP != 0:
        total = CAP * (2 * tl.sigmoid(total * (2 / CAP)) - 1)
    tl.store(x + offsets, total, offsets < size)


@triton.jit
def _sum_squares(
    x: tl.tensor, out: tl.tensor, factor: tl.float32, STRIDE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    values = tl.load(x + row * STRIDE + tl.arange(0, TILE), tl.arange(0, TILE) < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + row, tl.sum(values * values) * factor)


@triton.jit
def _norm_by(
    x: tl.tensor,
    mean_squares: tl.tensor,
    weight: tl.tensor,
    eps: tl.float32,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    means = tl.load(mean_squares + row * PARTS + columns // (WIDTH // PARTS), inside, other=1.0)
    factors = tl.rsqrt(means + eps) * tl.load(weight + columns, inside)
    x += row * STRIDE + columns
    tl.store(x, tl.load(x, inside).to(tl.float32) * factors, inside)
