"""Checks of the operations on the KV cache. Its layout is a back end's own, so only attention shows what it holds."""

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
        if reads_back and given.shape.kv_dtype:
            # Keys that differed in their last bit could round to codes a whole step apart. These turn exactly.
            self._rotations = self._rotations.round()
            self._norms = None
        shape = given.shape.kv_shape(_LAYERS)
        blocks = self._tables.numel()
        self.actual = given.ops.allocate_kv(shape, blocks)
        self.expected = reference.allocate_kv(shape, blocks)

    def store(self, layer: int, *stretches: Stretch) -> tuple[AttentionMetadata, Tensor, Tensor]:
        """Returns the back end's queries, and then the reference's."""
        given = self._given
        layout = self._given.layout(stretches, self._tables)
        qkv = given.activations(len(layout.positions), given.shape.qkv_width, _SHARPNESS)
        common = (self._rotations, self._norms, layout)
        expected = self._reference.rotate_and_store(qkv.to(torch.float32, copy=True), *common, self.expected, layer)
        return layout, given.ops.rotate_and_store(qkv, *common, self.actual, layer), expected

    def compare_attention(self, case: str, layer: int, *stretches: Stretch) -> None:
        layout, _, queries = self.store(layer, *stretches)
        queries = queries.to(self._given.activation_dtype)
        shape = self._given.shape
        expected = self._reference.attend(queries.float(), layout, self.expected, layer, shape.window, shape.scale)
        actual = self._given.ops.attend(queries, layout, self.actual, layer, shape.window, shape.scale)
        require_close(case, actual, expected, shape.dtype)


def rotate_and_store(given: Specimens, reference: Ops) -> None:
    caches = _Caches(given, reference, 64, reads_back=False)
    _, actual, expected = caches.store(1, Stretch(1, 13, 20), Stretch(0, 40, 1, TREE))
    require_close("the queries", actual, expected, given.shape.dtype)


def attend(given: Specimens, reference: Ops) -> None:
    caches = _Caches(given, reference, _LONG_CONTEXT + 16)
    caches.store(1, Stretch(0, 0, _LONG_CONTEXT), Stretch(1, 0, 37))
    caches.compare_attention("a prefill", 1, Stretch(2, 0, 5), Stretch(1, 37, 40))
    caches.compare_attention("a decode on a long context", 1, Stretch(0, _LONG_CONTEXT, 1))
    trees = Stretch(0, _LONG_CONTEXT + 1, 1, TREE), Stretch(1, 77, 1), Stretch(2, 5, 1, TREE)
    caches.compare_attention("draft trees beside a decode", 1, *trees)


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
