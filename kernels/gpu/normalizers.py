"""Each row's logsumexp, taken over chunks of the vocabulary and then over the chunks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK = 4096


def log_normalizers(logits: Tensor) -> Tensor:
    by_chunk = _chunk_log_sums(logits, _CHUNK)
    return _chunk_log_sums(by_chunk, triton.next_power_of_2(by_chunk.shape[1])).flatten()


def _chunk_log_sums(x: Tensor, chunk: int) -> Tensor:
    rows, width = x.shape
    sums = x.new_empty(rows, triton.cdiv(width, chunk), dtype=torch.float32)
    _log_sum_exp[tuple(sums.shape)](x, x.stride(0), sums, WIDTH=width, CHUNK=chunk)
    return sums


@triton.jit
def _log_sum_exp(x: tl.tensor, row_stride: tl.int32, sums: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    terms = tl.load(x + row * row_stride + columns, columns < WIDTH, other=-float("inf")).to(tl.float32)
    peak = tl.max(terms)
    shift = tl.where(tl.abs(peak) < float("inf"), peak, 0.0)  # an infinite shift would turn infinities into NaN
    tl.store(sums + row * tl.num_programs(1) + tl.program_id(1), shift + tl.log(tl.sum(tl.exp(terms - shift))))
