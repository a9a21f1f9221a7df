"""The interface of a model drafter. Like a proposer, it can change only the speed of a request.

A head pairs the state at position i with token i + 1. We keep that pair at position i + 1, not i: then its KV depends
on no later token, and a cached block is valid whatever follows it. Rotary embeddings see only distances, so nothing
else changes, except that the first position has no KV.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor

from ..batch.hidden_states import HiddenStateTap
from ..layers.attention import Attention
from ..layers.decoder_layer import cache_specs_of
from ..layers.embedding import VocabParallelEmbedding
from ..layers.forward_batch import ForwardBatch
from ..layers.kv_cache import ModelCache
from ..layers.weight_loader import WeightLoader


class Module(Protocol):
    def forward(self, embedded: Tensor, before: Tensor, batch: ForwardBatch) -> Tensor:
        """Each row's state, from its token and, for a head, the state at the position `before`. Both may be changed."""

    def logits(self, states: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Drafter:
    modules: Sequence[Module]  # level i of a tree comes from module i, and deeper ones from the last
    embedding: VocabParallelEmbedding
    allocate_cache: Callable[[int, int], ModelCache]  # for a number of blocks, and their size
    max_length: int
    tap: HiddenStateTap | None = None  # a draft model reads only tokens
    token_ids: Tensor | None = None  # of a reduced vocabulary
    name: str = "a model drafter"


def cache_allocator(attentions: Sequence[Attention], loader: WeightLoader) -> Callable[[int, int], ModelCache]:
    """`Drafter.allocate_cache` for a head with these layers."""
    return partial(ModelCache, cache_specs_of(attentions), loader)
