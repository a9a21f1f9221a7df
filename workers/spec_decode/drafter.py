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
from ..checkpoint.model_config import ModelConfig
from ..checkpoint.rope import Rope
from ..core.errors import StartupError
from ..layers.decoder_layer import AnyAttention, cache_specs_of
from ..layers.embedding import VocabParallelEmbedding
from ..layers.forward_batch import ForwardBatch
from ..layers.kv_cache import ModelCache
from ..layers.rotary import column_axes
from ..layers.weight_loader import WeightLoader
from ..models.interfaces import CausalLM


class Module(Protocol):
    def forward(self, embedded: Tensor, before: Tensor, batch: ForwardBatch) -> Tensor:
        """Each row's state, from its token and, for a head, the state at the position `before`. Both may be changed."""

    def logits(self, states: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Drafter:
    modules: Sequence[Module]  # level i of a tree comes from module i, and deeper ones from the last
    embedding: VocabParallelEmbedding
    allocate_cache: Callable[[int, int], ModelCache] | None  # for so many blocks of a size; None shares the target's
    max_length: int
    tap: HiddenStateTap | None = None  # a draft model reads only tokens
    token_ids: Tensor | None = None  # of a reduced vocabulary
    name: str = "a model drafter"
    rope_with_axes: tuple[Tensor, Tensor] | None = None  # as `CausalLM.cos_sin` and `rope_axes`, if it follows images


def cache_allocator(attentions: Sequence[AnyAttention], loader: WeightLoader) -> Callable[[int, int], ModelCache]:
    """`Drafter.allocate_cache` for a head with these layers."""
    return partial(ModelCache, cache_specs_of(attentions), loader)


def rope_with_axes(rope: Rope, target: CausalLM) -> tuple[Tensor, Tensor] | None:
    """`Drafter.rope_with_axes` for a head that rotates so."""
    loader = target.loader
    axes = column_axes(rope, loader.ops.device)
    if axes is None or target.rope_axes is None:
        return None
    return loader.rotary_tables.cos_sin(rope, loader.max_length, loader.ops.device), axes


def refuse_recurrent(model: ModelConfig) -> None:
    """A drafter may read a token twice, which would count twice in a state."""
    if model.is_hybrid:
        raise StartupError("a model with recurrent layers cannot draft; use the target's own MTP module, or a head")
