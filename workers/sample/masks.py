"""Rules out what a grammar or a thinking budget forbids. The host works the masks out while the target's pass runs."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..batch.packed_inputs import upload
from ..batch.sampling_metadata import SamplingMetadata


def apply_masks(scores: Tensor, rows: SamplingMetadata) -> None:
    if not rows.grammars:
        return
    size = scores.shape[1]
    start = 0
    masks = np.empty((sum(1 + len(tree) for _, tree in rows.grammars.values()), -(-size // 32)), np.int32)
    for grammar_matcher, tree in rows.grammars.values():
        end = start + 1 + len(tree)  # the root, then each node
        grammar_matcher.masks(tree.tokens, tree.parents, out=masks[start:end])
        start = end
    octets = upload(masks.view(np.uint8), scores.device).int()
    addends = functional.embedding(octets, _addends(scores.device)).flatten(1)
    scores.index_add_(0, rows.of_trees(rows.grammars), addends[:, :size])


@cache
def _addends(device: torch.device) -> Tensor:
    """For each value of a byte, 0 where it has a bit and -inf where not."""
    allowed = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(allowed, 0, -np.inf).astype(np.float32), device)
