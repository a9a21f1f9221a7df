"""Checks of the operations on the KV cache. Its layout is a back end's own, so only attention shows what it holds."""

from dataclasses import replace

import torch
from torch import Tensor

from ..interface import AttentionMetadata, Ops, Trees
from .comparing import require_close
from .specimens import TREE, Specimens, Stretch

_LONG_CONTEXT = 600  # a GPU splits so many keys among several programs
_NUM_REQS = 3
_LAYERS = 2
_SHARPNESS = 1.5  # of queries and keys, so that a few keys get most of the weight and a lost one shows


class _Caches:
    """The back end's cache and the reference's, which get the same rows."""

    def __init__(self, given: Specimens, reference: Ops, longest: int, reads_back: bool = True) -> None:
        self._given = given
        self._reference = reference
        self._tables = given.block_tables(_NUM_REQS, longest)
        self._rotations = given.rotations(longest)
        self._norms = given.head_norms()
        self._latent_norm = 1.3 + 0.2 * given.normal(given.shape.latent_dim or 1)
        if reads_back and given.shape.kv_dtype:
            # Keys that differed in their last bit could round to codes a whole step apart. These turn exactly.
            self._rotations = self._rotations.round()
            self._norms = None
        shape = given.shape.kv_shape(_LAYERS)
        blocks = self._tables.numel()
        self.actual = given.ops.allocate_kv(shape, blocks)
        self.expected = reference.allocate_kv(shape, blocks)

    def store(
        self, layer: int, *stretches: Stretch, only_queries: bool = False
    ) -> tuple[AttentionMetadata, Tensor, Tensor]:
        """Returns the back end's queries, and then the reference's."""
        given = self._given
        layout = self._given.layout(stretches, self._tables)
        if given.shape.latent_dim:
            return layout, *self._store_latent(layer, layout)
        gate_width = given.shape.query_width if given.shape.output_gate else 0
        qkv = given.activations(len(layout.positions), gate_width + given.shape.qkv_width, _SHARPNESS)[:, gate_width:]
        if only_queries:
            qkv = qkv[:, : given.shape.query_width].contiguous()
        common = (self._rotations, self._norms, layout)
        expected = self._reference.rotate_and_store(
            qkv.to(torch.float32, copy=True), *common, self.expected, layer, not only_queries
        )
        return layout, given.ops.rotate_and_store(qkv, *common, self.actual, layer, not only_queries), expected

    def _store_latent(self, layer: int, layout: AttentionMetadata) -> tuple[Tensor, Tensor]:
        shape = self._given.shape
        rows = len(layout.positions)
        latent = self._given.activations(rows, shape.head_dim, _SHARPNESS)
        queries = self._given.activations(rows, shape.query_width, _SHARPNESS).view(rows, -1, shape.head_dim)
        positional = ..., slice(shape.latent_dim, None)
        actual = queries.clone()
        expected = queries.to(torch.float32, copy=True)
        for ops, cache, out in (self._given.ops, self.actual, actual), (self._reference, self.expected, expected):
            rotation = queries[positional], out[positional], self._rotations
            ops.rotate_and_store_latent(latent, self._latent_norm, 1e-6, *rotation, layout, cache, layer)
        return actual.flatten(1), expected.flatten(1)

    def compare_attention(self, case: str, layer: int, *stretches: Stretch, image: range = range(0)) -> None:
        """The known tokens at the positions of `image` see all of it."""
        layout, _, queries = self.store(layer, *stretches)
        if image:
            in_image = (layout.positions >= image.start) & (layout.positions < image.stop)
            layout = replace(layout, last_keys=layout.positions.masked_fill(in_image, image.stop - 1))
        queries = queries.to(self._given.activation_dtype)
        shape = self._given.shape
        settings = shape.window, shape.scale, 3 + 2 * self._given.normal(shape.query_heads) if shape.sinks else None
        expected = self._reference.attend(queries.float(), layout, self.expected, layer, *settings)
        actual = self._given.ops.attend(queries, layout, self.actual, layer, *settings)
        require_close(case, actual, expected, shape.dtype)


def rotate_and_store(given: Specimens, reference: Ops) -> None:
    caches = _Caches(given, reference, 64, reads_back=False)
    _, actual, expected = caches.store(
        1, Stretch(1, 13, 20), Stretch(0, 40, 1, TREE), only_queries=given.shape.shares_kv
    )
    require_close("the queries", actual, expected, given.shape.dtype)


def attend(given: Specimens, reference: Ops) -> None:
    caches = _Caches(given, reference, _LONG_CONTEXT + 16)
    caches.store(1, Stretch(0, 0, _LONG_CONTEXT), Stretch(1, 0, 37))
    caches.compare_attention("a prefill", 1, Stretch(2, 0, 5), Stretch(1, 37, 40))
    caches.compare_attention("a decode on a long context", 1, Stretch(0, _LONG_CONTEXT, 1))
    trees = Stretch(0, _LONG_CONTEXT + 1, 1, TREE), Stretch(1, 77, 1), Stretch(2, 5, 1, TREE)
    caches.compare_attention("draft trees beside a decode", 1, *trees)
    if given.shape.looks_ahead:
        caches.compare_attention("an image", 1, Stretch(1, 78, 70, TREE), image=range(83, 140))


def compact_kv(given: Specimens, reference: Ops) -> None:
    caches = _Caches(given, reference, 16)
    size = 1 + len(TREE)
    for layer in range(_LAYERS):
        caches.store(layer, Stretch(0, 0, 2), Stretch(1, 0, 2))
        layout, _, _ = caches.store(layer, Stretch(0, 2, 1, TREE), Stretch(1, 2, 1, TREE))
    trees = Trees(layout.row_starts, given.ints([*range(size)] * 2), given.ints([-1, *TREE] * 2), layout.slots)
    paths = given.ints([0, 2, 5, 6, -1, -1, -1, -1, 0, 1, 3, 7, -1, -1, -1, -1])
    given.ops.compact_kv(caches.actual, trees, paths)
    reference.compact_kv(caches.expected, trees, paths)
    for layer in range(_LAYERS):
        caches.compare_attention("attention over the accepted paths", layer, Stretch(0, 6, 2), Stretch(1, 6, 2))
