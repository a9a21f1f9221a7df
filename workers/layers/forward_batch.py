"""All that a forward pass reads beside its hidden states."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...kernels.interface import AttentionMetadata
from ...kernels.states import StateTables
from .kv_cache import ModelCache


class ImageStates(NamedTuple):
    rows: Tensor  # of the placeholders
    states: Tensor  # [rows, parts, hidden]: the first layer's input, and then what DeepStack adds after each layer


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    layout: AttentionMetadata
    cache: ModelCache
    group_rows: int  # the largest batch among the DP ranks that share experts
    adapters: Tensor | None = None  # each token's LoRA slot, or -1
    rotations: tuple[Tensor, AttentionMetadata] | None = None  # if they do not follow from the layout's positions
    window_layout: AttentionMetadata | None = None  # for layers with a window, if they have a pool of their own
    state_tables: StateTables | None = None  # for recurrent layers
    images: ImageStates | None = None
    last_keys: Tensor | None = None  # as in the layout, for the layers in which an image looks ahead
    tokens: Tensor | None = None  # of the rows, for a model that embeds them more than once
    num_context_rows: int = 0  # before the layout's own: they only store KV, where the `rotations` say
    layer_inputs: Tensor | None = None  # [layers, rows, size]: what such a model has made of them
