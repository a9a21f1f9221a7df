"""Gumbel-max sampling.

After the filters, each chunk of the vocabulary finds its best token, and then each row its winner.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import NO_TOKEN, SamplingTable
from .filters import kept_range, load_logits, passes
from .gumbel import gumbel_noise

_CHUNK = 4096

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))


def sample(logits: Tensor, table: SamplingTable, req_indices: Tensor, positions: Tensor) -> Tensor:
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, _CHUNK)
    chunk_tile = triton.next_power_of_2(chunks)
    chunk_scores = logits.new_empty(rows, chunks, dtype=torch.float32)
    chunk_tokens = logits.new_empty(rows, chunks, dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int32)

    peaks, min_probs = kept_range(logits, table, req_indices)
    _draw_in_chunk[rows, chunks](
        logits,
        logits.stride(0),
        peaks,
        min_probs,
        req_indices,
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


@triton.jit(do_not_specialize=["req_indices", "positions", "temperatures", "min_ps", "noise_keys"])
def _draw_in_chunk(
    logits: tl.tensor,
    row_stride: tl.int32,
    peaks: tl.tensor,
    min_probs: tl.tensor,
    req_indices: tl.tensor,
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
    scores = load_logits(logits + row * row_stride, tokens, VOCAB)
    req_index = tl.load(req_indices + row)
    temperature = tl.load(temperatures + req_index)
    if temperature > 0:
        peak = tl.load(peaks + row)
        kept = passes(scores, peak, tl.load(min_probs + row), temperature, tl.load(min_ps + req_index))
        noise = gumbel_noise(tl.load(noise_keys + req_index), tl.load(positions + row), tokens)
        scores = tl.where(kept, (scores - peak) / temperature + noise, -_INFINITY)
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
def _first_best(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF))
