"""A `CausalLM` around transformers' model, which gets the flat batch as one sequence with explicit positions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...checkpoint.model_config import HFConfig, ModelConfig
from ...core.cache_spec import AttentionSpec, CacheSpec
from ...core.errors import StartupError
from ...layers.embedding import load_embedding_and_head
from ...layers.forward_batch import ForwardBatch
from ...layers.kv_cache import ModelCache
from ...layers.linear import Linear
from ...layers.weight_loader import WeightLoader
from ..interfaces import ModelOutput
from . import probe, trial
from .names import UNUSED, renamer_for
from .parts import load_parts
from .skeleton import ATTENTION, Skeleton


class TransformersForCausalLM:
    renamer_for = staticmethod(renamer_for)
    rope_axes: Tensor | None = None

    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        self.model_config = model
        self.loader = loader
        self.max_length = loader.max_length
        self.linears: list[Linear] = []
        self.embedding, self.head = load_embedding_and_head(model, loader)
        self._attentions = model.attentions
        self.cache_specs: dict[str, CacheSpec] = {
            layer.prefix: AttentionSpec(attention.num_kv_heads, attention.head_dim, loader.dtype_name, attention.window)
            for layer, attention in zip(model.layers, self._attentions, strict=True)
        }
        device = loader.ops.device
        self.cos_sin = loader.rotary_tables.cos_sin(self._attentions[0].rope, max(self.max_length, 32), device)

        activation_dtype = self.embedding.embed(torch.zeros(1, dtype=torch.int32, device=device)).dtype
        skeleton = self._skeleton = Skeleton(model.hf_config, activation_dtype, device)
        load_parts(skeleton, loader)
        loader.weights.leave(UNUSED)
        skeleton.put(skeleton.embedding_name, lambda _: self._embedded[None] * skeleton.embedding_scale)
        skeleton.put(skeleton.head_name, self._keep_final)
        skeleton.attend_with(self._attend)
        with _blaming(model.hf_config):
            self.is_batch_invariant = probe.is_batch_invariant(self, self._run_eagerly)

    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        with _blaming(hf_config):
            return trial.describe(hf_config)

    def allocate_cache(
        self, num_blocks: int, block_size: int, num_window_blocks: int = 0, num_state_slots: int = 0, num_nodes: int = 0
    ) -> ModelCache:
        return ModelCache(self.cache_specs, self.loader, num_blocks, block_size, num_window_blocks)

    def forward(self, hidden: Tensor, batch: ForwardBatch, tap_layers: tuple[int, ...] = ()) -> ModelOutput:
        if tap_layers:
            raise StartupError("a model that runs through transformers gives no inner states for an EAGLE-3 head")
        assert batch.tokens is not None
        self._embedded = hidden
        self._batch = batch
        self._num_calls = 0
        self._skeleton.run(batch.tokens, batch.layout.positions, ATTENTION)
        return ModelOutput(self._final, {})

    def _run_eagerly(self, tokens: Tensor) -> Tensor:
        self._embedded = self.embedding.embed(tokens)
        self._skeleton.run(tokens, torch.arange(len(tokens), device=tokens.device), "eager")
        return self._final

    def _keep_final(self, states: Tensor) -> Tensor:
        """Our head runs later, and only on the rows that are sampled."""
        self._final = states[0].to(self._embedded.dtype).contiguous()
        return states[..., :0]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, *_: None, s_aux: Tensor | None = None, **__: Any
    ) -> Tensor:
        """From [1, heads, rows, size] to [1, rows, heads, size]. Calls come in the same order in every pass."""
        ops = self.loader.ops
        batch = self._batch
        config = self._attentions[self._num_calls]
        cache, index = batch.cache.layers[self.model_config.layers[self._num_calls].prefix]
        self._num_calls += 1
        layout = batch.window_layout if config.window and batch.window_layout else batch.layout
        parts = [_padded(part[0].transpose(0, 1), config.head_dim) for part in (query, key, value)]
        qkv = torch.cat(parts, 1).flatten(1).to(self._embedded.dtype).contiguous()
        queries = ops.rotate_and_store(qkv, self.cos_sin, None, layout, cache, index)
        sinks = None if s_aux is None else s_aux.float()
        attended = ops.attend(queries, layout, cache, index, config.window, config.scale, sinks)
        return attended.view(1, len(qkv), config.num_heads, -1)[..., : value.shape[-1]]


def _padded(heads: Tensor, size: int) -> Tensor:
    return heads if heads.shape[-1] == size else functional.pad(heads, (0, size - heads.shape[-1]))


@contextmanager
def _blaming(hf_config: HFConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises many kinds
        reason = str(error) if isinstance(error, StartupError) else f"it fails with {error!r:.200}"
        raise StartupError(
            f"the model_type {hf_config['model_type']!r} is not supported, nor through transformers' model: {reason}"
        ) from None
