"""A back end that computes next to nothing, so that what is left of a step is the host's work."""

import torch
from torch import Tensor

from ..kernels.interface import AttentionMetadata, KVCache, Matrix, QKNorm, SamplingTable, Trees
from ..kernels.reference import ReferenceOps

_MOST_ELEMENTS = 1 << 24  # of a result


class StubOps(ReferenceOps):
    """For a dense model. The token at position p is p, so a text never repeats itself and lookup finds no drafts."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._zeros = torch.zeros(_MOST_ELEMENTS, device=device)

    def _result(self, rows: int, width: int) -> Tensor:
        return self._zeros[: rows * width].view(rows, width)

    def embed(self, tokens: Tensor, table: Matrix, first: int = 0) -> Tensor:
        return self._result(len(tokens), table.inputs)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return self._result(len(x), weight.outputs)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        return residual

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return gate_up

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norms: QKNorm | None,
        layout: AttentionMetadata,
        cache: KVCache,
        layer: int,
        store: bool = True,
    ) -> Tensor:
        return qkv

    def attend(
        self,
        queries: Tensor,
        layout: AttentionMetadata,
        cache: KVCache,
        layer: int,
        window: int,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return queries

    def sample(self, logits: Tensor, table: SamplingTable, req_indices: Tensor, positions: Tensor) -> Tensor:
        return positions % logits.shape[1]

    def log_normalizers(self, logits: Tensor) -> Tensor:
        return self._zeros[: len(logits)]

    def top_drafts(
        self,
        logits: Tensor,
        table: SamplingTable,
        req_indices: Tensor,
        positions: Tensor,
        token_ids: Tensor | None,
        count: int,
    ) -> tuple[Tensor, Tensor]:
        return req_indices.new_zeros(len(req_indices), count), self._result(len(req_indices), count)

    def accept(self, trees: Trees, sampled: Tensor) -> Tensor:
        return (trees.parents < 0).int() - 1  # each walk ends at its root

    def compact_kv(self, cache: KVCache, trees: Trees, paths: Tensor) -> None:
        pass
