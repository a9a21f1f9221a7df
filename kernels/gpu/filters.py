"""Top-k, top-p and min-p, with no sort.

Two launches: each chunk of the vocabulary finds its peak, and then each row its range of kept logits. That search
reads the row once, and holds the two highest logits of each lane. It reads it again only for a floor below the rest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import SamplingTable

_CHUNK = 4096
_SEARCH_TILE = 4096

_INFINITY = tl.constexpr(float("inf"))
_LOWEST_FINITE = tl.constexpr(torch.finfo(torch.float32).min)


def kept_range(logits: Tensor, table: SamplingTable, req_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's peak, which is finite only if the row has a distribution, and its floor for `passes`."""
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, _CHUNK)
    chunk_peaks = logits.new_empty(rows, chunks, dtype=torch.float32)
    peaks, min_probs = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    _find_chunk_peaks[rows, chunks](logits, logits.stride(0), chunk_peaks, VOCAB=vocab, CHUNK=_CHUNK)
    _find_kept_range[(rows,)](
        logits,
        logits.stride(0),
        chunk_peaks,
        req_indices,
        table.temperature,
        table.top_k,
        table.top_p,
        peaks,
        min_probs,
        VOCAB=vocab,
        TILE=min(_SEARCH_TILE, triton.next_power_of_2(vocab)),
        CHUNKS=chunks,
        CHUNK_TILE=triton.next_power_of_2(chunks),
        num_warps=16,
    )
    return peaks, min_probs


@triton.jit
def passes(x: tl.tensor, peak: tl.tensor, floor: tl.tensor, temperature: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    return (x >= floor) & (tl.exp((x - peak) / temperature) >= min_p)


@triton.jit
def load_logits(row_logits: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row_logits + tokens, tokens < VOCAB, other=-_INFINITY).to(tl.float32)


@triton.jit
def _find_chunk_peaks(
    logits: tl.tensor, row_stride: tl.int32, chunk_peaks: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x = load_logits(logits + row * row_stride, tl.program_id(1) * CHUNK + tl.arange(0, CHUNK), VOCAB)
    peak = tl.max(tl.where(x == x, x, _INFINITY))  # a maximum skips NaN, which has to spoil its row as +inf does
    tl.store(chunk_peaks + row * tl.num_programs(1) + tl.program_id(1), peak)


@triton.jit(do_not_specialize=["req_indices", "temperatures", "top_ks", "top_ps"])
def _find_kept_range(
    logits: tl.tensor,
    row_stride: tl.int32,
    chunk_peaks: tl.tensor,
    req_indices: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    peaks: tl.tensor,
    min_probs: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK_TILE: tl.constexpr,
) -> None:
    """The row's highest logit, and the lowest that top-k and top-p keep. Only those two filters read the logits."""
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * row_stride
    chunks = tl.arange(0, CHUNK_TILE)
    peak = tl.max(tl.load(chunk_peaks + row * CHUNKS + chunks, chunks < CHUNKS, other=-_INFINITY))
    req_index = tl.load(req_indices + row)
    temperature = tl.load(temperatures + req_index)
    floor = tl.full([], _LOWEST_FINITE, tl.float32)
    top_k = tl.load(top_ks + req_index)
    top_p = tl.load(top_ps + req_index)
    has_top_k = (top_k > 0) & (top_k < VOCAB)
    if (temperature > 0) & (tl.abs(peak) < _INFINITY) & (has_top_k | (top_p < 1)):
        held, rest, mass = _skim(row_logits, peak, temperature, VOCAB, TILE)
        if has_top_k:
            count = top_k.to(tl.float32)
            floor = _raise_floor(row_logits, held, rest, floor, peak, temperature, count, False, VOCAB, TILE)
            mass, _, _ = _weigh_from(row_logits, held, rest, floor, peak, temperature, True, VOCAB, TILE)
        if top_p < 1:
            floor = _raise_floor(row_logits, held, rest, floor, peak, temperature, top_p * mass, True, VOCAB, TILE)
    tl.store(peaks + row, peak)
    tl.store(min_probs + row, floor)


@triton.jit
def _skim(
    row_logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's two highest logits, the highest of the rest, and the whole row's mass."""
    best = tl.full([TILE], -_INFINITY, tl.float32)
    second = best
    rest = tl.full([], -_INFINITY, tl.float32)
    mass = tl.zeros([], tl.float32)
    for first in range(0, VOCAB, TILE):
        x = load_logits(row_logits, first + tl.arange(0, TILE), VOCAB)
        mass += tl.sum(tl.exp((x - peak) / temperature))
        lower = tl.minimum(best, x)
        best = tl.maximum(best, x)
        rest = tl.maximum(rest, tl.max(tl.minimum(second, lower)))
        second = tl.maximum(second, lower)
    return tl.join(best, second), rest, mass


@triton.jit
def _raise_floor(
    row_logits: tl.tensor,
    held: tl.tensor,
    rest: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest floor that still keeps the `wanted` count or mass of tokens, by bisection.

    Each bound jumps to a logit that the row holds, so the search is exact and ends as soon as the two meet.
    """
    ceiling = peak
    pivot = tl.min(tl.where(held > rest, held, peak))  # most searches never go below this first one
    while floor < ceiling:
        pivot = tl.where(pivot > floor, pivot, ceiling)  # no float lies between two neighbours
        weight, lowest_kept, highest_dropped = _weigh_from(
            row_logits, held, rest, pivot, peak, temperature, BY_MASS, VOCAB, TILE
        )
        floor = tl.where(weight >= wanted, lowest_kept, floor)
        ceiling = tl.where(weight >= wanted, ceiling, highest_dropped)
        pivot = 0.5 * floor + 0.5 * ceiling
    return floor


@triton.jit
def _weigh_from(
    row_logits: tl.tensor,
    held: tl.tensor,
    rest: tl.tensor,
    pivot: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count or mass of the logits from `pivot` up, the lowest of them, and the highest of the others."""
    if pivot > rest:
        weight, lowest_kept, highest_dropped = _weigh(held, pivot, peak, temperature, BY_MASS)
        highest_dropped = tl.maximum(highest_dropped, rest)
    else:
        weight = tl.zeros([], tl.float32)
        lowest_kept = tl.full([], _INFINITY, tl.float32)
        highest_dropped = tl.full([], -_INFINITY, tl.float32)
        for first in range(0, VOCAB, TILE):
            x = load_logits(row_logits, first + tl.arange(0, TILE), VOCAB)
            more, lowest, highest = _weigh(x, pivot, peak, temperature, BY_MASS)
            weight += more
            lowest_kept = tl.minimum(lowest_kept, lowest)
            highest_dropped = tl.maximum(highest_dropped, highest)
    return weight, lowest_kept, highest_dropped


@triton.jit
def _weigh(
    x: tl.tensor, pivot: tl.tensor, peak: tl.tensor, temperature: tl.tensor, BY_MASS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    kept = x >= pivot
    weight = tl.sum(tl.where(kept, tl.exp((x - peak) / temperature) if BY_MASS else 1.0, 0.0))
    return weight, tl.min(tl.where(kept, x, _INFINITY)), tl.max(tl.where(kept, -_INFINITY, x))
