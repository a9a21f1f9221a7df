"""Keeps the target's states while the engine writes, which saves a second pass over every text.

It stands between the model and its kernels, so the engine needs to know nothing of training. States are kept under the
slots of their KV, so a cached prefix brings its states along. Steps must be eager, with no drafts or overlap.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import AttentionMetadata, KVCache, Matrix, Ops, QKNorm


class RecordingOps:
    def __init__(self, ops: Ops, taps: Sequence[int], layers: int, hidden: int, slots: int, block_size: int) -> None:
        self._ops = ops
        self._taps = list(taps)
        self._layers = layers
        self._block_size = block_size
        self._states = torch.empty(slots, len(taps) + 1, hidden, dtype=torch.bfloat16, device=ops.device)
        self._tokens = torch.full((slots,), -1, dtype=torch.int32, device=ops.device)
        self._tapped: dict[int, Tensor] = {}
        self._layout: AttentionMetadata | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, tokens: Tensor, table: Matrix, first: int = 0) -> Tensor:
        self._embedded = tokens
        return self._ops.embed(tokens, table, first)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        self._residual, self._normed = residual, self._ops.add_rms_norm(residual, update, weight, eps)
        return self._normed

    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, norms: QKNorm | None, layout: AttentionMetadata, cache: KVCache, layer: int
    ) -> Tensor:
        self._layout = layout
        if layer in self._taps:  # the last norm was this layer's first
            self._tapped[layer] = self._residual.to(torch.bfloat16, copy=True)
        return self._ops.rotate_and_store(qkv, cos_sin, norms, layout, cache, layer)

    def keep_pass(self) -> None:
        """Call after each step, when the last norm was the model's final one."""
        assert self._layout is not None, "the engine is not running on these kernels"
        tapped = self._tapped | {self._layers: self._residual.bfloat16()}
        slots = self._layout.slots.long()
        self._states[slots] = torch.stack([*(tapped[layer] for layer in self._taps), self._normed.bfloat16()], 1)
        self._tokens[slots] = self._embedded.int()

    def states_of(self, tokens: Sequence[int]) -> Tensor | None:
        """Of a sequence that had just these tokens at the end of the last pass, if there was one."""
        layout = self._layout
        size = self._block_size
        assert layout is not None
        wanted = torch.tensor(tokens, device=self.device)
        positions = torch.arange(len(tokens), device=self.device)
        req_indices = layout.req_indices[layout.kv_starts + layout.row_starts.diff() == len(tokens)]
        slots = layout.block_tables[req_indices][:, positions // size].long() * size + positions % size
        matching = slots[(self._tokens[slots] == wanted).all(1)]
        return self._states[matching[0]].cpu() if len(matching) else None
