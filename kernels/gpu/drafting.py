"""A drafter's best tokens and their probs.

After the filters, each chunk of the vocabulary finds its best columns and its share of the softmax, and then each row
merges its chunks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import DRAFT_SHARPNESS, SamplingTable
from .filters import kept_range, load_logits, passes
from .gumbel import gumbel_noise
from .ranking import find_best

_CHUNK = 4096

_MOST_DRAFTS = tl.constexpr(16)
_SHARPNESS = tl.constexpr(DRAFT_SHARPNESS)
_INFINITY = tl.constexpr(float("inf"))


def top_drafts(
    logits: Tensor, table: SamplingTable, req_indices: Tensor, positions: Tensor, token_ids: Tensor | None, count: int
) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, _CHUNK)
    chunk_scores = logits.new_empty(rows, chunks, _MOST_DRAFTS.value, dtype=torch.float32)
    chunk_columns = torch.empty_like(chunk_scores, dtype=torch.int32)
    chunk_sums = logits.new_empty(rows, chunks, dtype=torch.float32)
    tokens, probs = (logits.new_empty(rows, count, dtype=dtype) for dtype in (torch.int32, torch.float32))

    _draft_in_chunk[rows, chunks](
        logits,
        logits.stride(0),
        *kept_range(logits, table, req_indices),
        req_indices,
        positions,
        table.temperature,
        table.min_p,
        table.noise_keys,
        token_ids,
        count,
        chunk_scores,
        chunk_columns,
        chunk_sums,
        VOCAB=vocab,
        CHUNK=_CHUNK,
        num_warps=8,
    )
    _merge_drafts[(rows,)](
        chunk_scores,
        chunk_columns,
        chunk_sums,
        token_ids,
        count,
        tokens,
        probs,
        CHUNKS=chunks,
        CHUNK_TILE=triton.next_power_of_2(chunks),
    )
    return tokens, probs


@triton.jit(
    do_not_specialize=["req_indices", "positions", "temperatures", "min_ps", "noise_keys", "token_ids", "count"]
)
def _draft_in_chunk(
    logits: tl.tensor,
    row_stride: tl.int32,
    peaks: tl.tensor,
    min_probs: tl.tensor,
    req_indices: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    noise_keys: tl.tensor,
    token_ids: tl.tensor,
    count: tl.int32,
    chunk_scores: tl.tensor,
    chunk_columns: tl.tensor,
    chunk_sums: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The sum is relative to the chunk's best score."""
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * CHUNK
    columns = first + tl.arange(0, CHUNK)
    x = load_logits(logits + row * row_stride, columns, VOCAB)
    req_index = tl.load(req_indices + row)
    peak = tl.load(peaks + row)
    temperature = tl.load(temperatures + req_index)
    scores = x - peak
    if temperature > 0:
        tokens = columns if token_ids is None else tl.load(token_ids + columns, columns < VOCAB, other=0)
        noise = gumbel_noise(tl.load(noise_keys + req_index), tl.load(positions + row), tokens)
        kept = passes(x, peak, tl.load(min_probs + row), temperature, tl.load(min_ps + req_index))
        scores = tl.where(kept, scores + temperature * noise, -_INFINITY)
    scores = tl.where(tl.abs(peak) < _INFINITY, scores, -_INFINITY)

    best_scores, best_columns = find_best(scores, count, _MOST_DRAFTS)
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(chunk_scores + chunk * _MOST_DRAFTS + tl.arange(0, _MOST_DRAFTS), best_scores)
    tl.store(chunk_columns + chunk * _MOST_DRAFTS + tl.arange(0, _MOST_DRAFTS), first + best_columns)
    tl.store(chunk_sums + chunk, tl.sum(_weights(scores, tl.max(best_scores))))


@triton.jit(do_not_specialize=["token_ids", "count"])
def _merge_drafts(
    chunk_scores: tl.tensor,
    chunk_columns: tl.tensor,
    chunk_sums: tl.tensor,
    token_ids: tl.tensor,
    count: tl.int32,
    tokens: tl.tensor,
    probs: tl.tensor,
    CHUNKS: tl.constexpr,
    CHUNK_TILE: tl.constexpr,
) -> None:
    """Equal scores lie in the order of their columns, within a chunk and across chunks, so ties come out right."""
    row = tl.program_id(0)
    first = row * CHUNKS * _MOST_DRAFTS
    entries = tl.arange(0, CHUNK_TILE * _MOST_DRAFTS)
    scores = tl.load(chunk_scores + first + entries, entries < CHUNKS * _MOST_DRAFTS, other=-_INFINITY)
    best_scores, best_entries = find_best(scores, count, _MOST_DRAFTS)
    best = tl.max(best_scores)
    found = best_scores > -_INFINITY

    chunks = tl.arange(0, CHUNK_TILE)
    chunk_bests = tl.load(chunk_scores + first + chunks * _MOST_DRAFTS, chunks < CHUNKS, other=-_INFINITY)
    sums = tl.load(chunk_sums + row * CHUNKS + chunks, chunks < CHUNKS, other=0.0)
    total = tl.sum(sums * _weights(chunk_bests, best))

    drafts = tl.load(chunk_columns + first + best_entries, found, other=0)
    if token_ids is not None:
        drafts = tl.load(token_ids + drafts, found, other=0)
    places = tl.arange(0, _MOST_DRAFTS)
    tl.store(tokens + row * count + places, drafts, places < count)
    # The total holds the best weight, 1. A GPU's division is not exact, and a prob must not pass 1.
    shares = tl.minimum(_weights(best_scores, best) / total, 1.0)
    tl.store(probs + row * count + places, tl.where(found, shares, 0.0), places < count)


@triton.jit
def _weights(scores: tl.tensor, best: tl.tensor) -> tl.tensor:
    return tl.where(scores > -_INFINITY, tl.exp((scores - best) * _SHARPNESS), 0.0)
