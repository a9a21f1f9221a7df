"""Gumbel-max sampling with top-k, top-p and min-p, and no sort.

Four launches, which alternate between a program per chunk of the vocabulary and a program per row: each chunk's
peak, each row's range of kept logits, each chunk's best token, each row's winner.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import NO_TOKEN, SamplingTable
from .gumbel import gumbel_noise

_CHUNK = 4096
_SEARCH_TILE = 8192

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))
_LOWEST_FINITE = tl.constexpr(torch.finfo(torch.float32).min)


def sample(logits: Tensor, table: SamplingTable, seats: Tensor, positions: Tensor) -> Tensor:
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, _CHUNK)
    chunk_tile = triton.next_power_of_2(chunks)
    chunk_peaks, chunk_scores = (logits.new_empty(rows, chunks, dtype=torch.float32) for _ in range(2))
    peaks, floors = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    chunk_tokens = logits.new_empty(rows, chunks, dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int32)

    _find_chunk_peaks[rows, chunks](logits, logits.stride(0), chunk_peaks, VOCAB=vocab, CHUNK=_CHUNK)
    _find_kept_range[(rows,)](
        logits,
        logits.stride(0),
        chunk_peaks,
        seats,
        table.temperature,
        table.top_k,
        table.top_p,
        peaks,
        floors,
        VOCAB=vocab,
        TILE=min(_SEARCH_TILE, triton.next_power_of_2(vocab)),
        CHUNKS=chunks,
        CHUNK_TILE=chunk_tile,
        num_warps=16,
    )
    _draw_in_chunk[rows, chunks](
        logits,
        logits.stride(0),
        peaks,
        floors,
        seats,
        positions,
        table.temperature,
        table.min_p,
        table.noise_keys,
        chunk_scores,
        chunk_tokens,
        VOCAB=vocab,
        CHUNK=_CHUNK,
        num_warps=8,
    )
    _pick_winner[(rows,)](chunk_scores, chunk_tokens, peaks, tokens, CHUNKS=chunks, CHUNK_TILE=chunk_tile, num_warps=1)
    return tokens


@triton.jit
def _find_chunk_peaks(
    logits: tl.tensor, row_stride: tl.int32, chunk_peaks: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x = _load_logits(logits + row * row_stride, tl.program_id(1) * CHUNK + tl.arange(0, CHUNK), VOCAB)
    peak = tl.max(tl.where(x == x, x, _INFINITY))  # a maximum skips NaN, which has to spoil its row as +inf does
    tl.store(chunk_peaks + row * tl.num_programs(1) + tl.program_id(1), peak)


@triton.jit(do_not_specialize=["seats", "temperatures", "top_ks", "top_ps"])
def _find_kept_range(
    logits: tl.tensor,
    row_stride: tl.int32,
    chunk_peaks: tl.tensor,
    seats: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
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
    seat = tl.load(seats + row)
    temperature = tl.load(temperatures + seat)
    floor = tl.full([], _LOWEST_FINITE, tl.float32)
    if (temperature > 0) & (tl.abs(peak) < _INFINITY):
        top_k = tl.load(top_ks + seat)
        if (top_k > 0) & (top_k < VOCAB):
            floor = _raise_floor(row_logits, floor, peak, temperature, top_k.to(tl.float32), False, VOCAB, TILE)
        top_p = tl.load(top_ps + seat)
        if top_p < 1:
            mass, floor, _ = _weigh_from(row_logits, floor, peak, temperature, True, VOCAB, TILE)
            floor = _raise_floor(row_logits, floor, peak, temperature, top_p * mass, True, VOCAB, TILE)
    tl.store(peaks + row, peak)
    tl.store(floors + row, floor)


@triton.jit
def _raise_floor(
    row_logits: tl.tensor,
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
    while floor < ceiling:
        pivot = 0.5 * floor + 0.5 * ceiling
        pivot = tl.where(pivot > floor, pivot, ceiling)  # no float lies between two neighbours
        weight, lowest_kept, highest_dropped = _weigh_from(row_logits, pivot, peak, temperature, BY_MASS, VOCAB, TILE)
        floor = tl.where(weight >= wanted, lowest_kept, floor)
        ceiling = tl.where(weight >= wanted, ceiling, highest_dropped)
    return floor


@triton.jit
def _weigh_from(
    row_logits: tl.tensor,
    pivot: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count or mass of the logits from `pivot` up, the lowest of them, and the highest of the rest."""
    weights = tl.zeros([TILE], tl.float32)
    lowest_kept = tl.full([TILE], _INFINITY, tl.float32)
    highest_dropped = tl.full([TILE], -_INFINITY, tl.float32)
    for first in range(0, VOCAB, TILE):
        x = _load_logits(row_logits, first + tl.arange(0, TILE), VOCAB)
        kept = x >= pivot
        if BY_MASS:
            weights += tl.where(kept, tl.exp((x - peak) / temperature), 0.0)
        else:
            weights += kept.to(tl.float32)
        lowest_kept = tl.minimum(lowest_kept, tl.where(kept, x, _INFINITY))
        highest_dropped = tl.maximum(highest_dropped, tl.where(kept, -_INFINITY, x))
    return tl.sum(weights), tl.min(lowest_kept), tl.max(highest_dropped)


@triton.jit(do_not_specialize=["seats", "positions", "temperatures", "min_ps", "noise_keys"])
def _draw_in_chunk(
    logits: tl.tensor,
    row_stride: tl.int32,
    peaks: tl.tensor,
    floors: tl.tensor,
    seats: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    noise_keys: tl.tensor,
    chunk_scores: tl.tensor,
    chunk_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    scores = _load_logits(logits + row * row_stride, tokens, VOCAB)
    seat = tl.load(seats + row)
    temperature = tl.load(temperatures + seat)
    if temperature > 0:
        scaled = (scores - tl.load(peaks + row)) / temperature
        kept = (scores >= tl.load(floors + row)) & (tl.exp(scaled) >= tl.load(min_ps + seat))
        noise = gumbel_noise(tl.load(noise_keys + seat), tl.load(positions + row), tokens)
        scores = tl.where(kept, scaled + noise, -_INFINITY)
    score, token = _first_best(scores, tokens)
    tl.store(chunk_scores + row * tl.num_programs(1) + tl.program_id(1), score)
    tl.store(chunk_tokens + row * tl.num_programs(1) + tl.program_id(1), token)


@triton.jit
def _pick_winner(
    chunk_scores: tl.tensor,
    chunk_tokens: tl.tensor,
    peaks: tl.tensor,
    tokens: tl.tensor,
    CHUNKS: tl.constexpr,
    CHUNK_TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    chunks = tl.arange(0, CHUNK_TILE)
    scores = tl.load(chunk_scores + row * CHUNKS + chunks, chunks < CHUNKS, other=-_INFINITY)
    _, token = _first_best(scores, tl.load(chunk_tokens + row * CHUNKS + chunks, chunks < CHUNKS))
    tl.store(tokens + row, tl.where(tl.abs(tl.load(peaks + row)) < _INFINITY, token, _NO_TOKEN))


@triton.jit
def _load_logits(row_logits: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row_logits + tokens, tokens < VOCAB, other=-_INFINITY).to(tl.float32)


@triton.jit
def _first_best(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF))
