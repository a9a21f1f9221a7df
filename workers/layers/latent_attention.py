"""Multi-head latent attention, split over a TP group by head. Every rank caches the whole latent.

Keys and values are never expanded: each head's query is taken into the latent's space, and its result out of it.
Expanding would be cheaper for a prompt, but would give its rows other bits than decoding does.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.interface import HEAD_OUTPUT_MULTIPLE, Matrix
from ...parallel.layout import scaled, shard
from ..checkpoint.model_config import LatentAttentionConfig, ModelConfig
from ..core.cache_spec import AttentionSpec
from .forward_batch import ForwardBatch
from .linear import MergedColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from .norm import RMSNorm
from .quantization.base import Shard
from .weight_loader import Partition, WeightLoader

_NORM_EPS = 1e-6  # as in transformers, whatever the config says


class LatentAttention:
    def __init__(self, model: ModelConfig, config: LatentAttentionConfig, prefix: str, loader: WeightLoader) -> None:
        """`prefix` is the layer's."""
        self.name = self.cache_name = name = f"{prefix}.{config.name}"
        self._ops = loader.ops
        self._tp = loader.mesh.tp
        self._config = config
        self._heads = heads = shard(config.num_heads, self._tp.rank, self._tp.size)
        self.cache_spec = AttentionSpec(1, config.head_dim, loader.dtype_name, latent_dim=config.latent_dim)
        self._cos_sin = loader.rotary_tables.cos_sin(config.rope, loader.max_length, loader.ops.device)
        hidden = model.hidden_size

        self._q_a_proj = None
        if rank := config.query_rank:
            self._q_a_proj = ReplicatedLinear(f"{name}.q_a_proj", hidden, rank, loader, config.qkv_bias)
            self._q_norm = RMSNorm(f"{name}.q_a_layernorm", rank, _NORM_EPS, loader)
        queries = {
            f"{name}.{'q_b_proj' if rank else 'q_proj'}": self._rotating(config.num_heads, heads, config.plain_dim)
        }
        self._q_proj = MergedColumnParallelLinear(rank or hidden, queries, loader, bias=False)
        latent = {f"{name}.kv_a_proj_with_mqa": self._rotating(1, range(1), config.latent_dim)}
        self._kv_proj = MergedColumnParallelLinear(hidden, latent, loader, config.qkv_bias)
        self._kv_norm = loader.vector(f"{name}.kv_a_layernorm.weight", config.latent_dim)
        self._into_latent, self._out_of_latent = map(self._prepare, self._read_kv_b(loader))
        values = Partition(config.num_heads * config.value_dim, scaled(heads, config.value_dim))
        self._o_proj = RowParallelLinear(f"{name}.o_proj", values, hidden, loader, config.output_bias)
        self.linears = [*filter(None, (self._q_a_proj, self._q_proj, self._kv_proj, self._o_proj))]

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        ops = self._ops
        config = self._config
        cache, index = batch.cache.layers[self.name]
        by_head = len(x), len(self._heads)
        latent = self._kv_proj(x, batch.adapters)
        if self._q_a_proj:
            x = self._q_norm(self._q_a_proj(x, batch.adapters))
        plain, positional = self._q_proj(x, batch.adapters).view(*by_head, -1).tensor_split([config.plain_dim], 2)
        queries = x.new_empty(*by_head, config.head_dim)
        absorbed, rotated = queries.tensor_split([config.latent_dim], 2)
        ops.linear_by_head(plain, self._into_latent, absorbed)
        rotation = positional, rotated, self._cos_sin
        ops.rotate_and_store_latent(latent, self._kv_norm, _NORM_EPS, *rotation, batch.layout, cache, index)
        attended = ops.attend(queries.flatten(1), batch.layout, cache, index, 0, config.scale)
        values = x.new_empty(*by_head, config.value_dim)
        ops.linear_by_head(attended.view(*by_head, -1), self._out_of_latent, values)
        return self._tp.all_reduce(self._o_proj(values.flatten(1), batch.adapters))

    def _rotating(self, num_heads: int, heads: range, plain_dim: int) -> Partition:
        """Of heads that end in a rotated part. With its even rows before its odd ones, it pairs as our kernels do."""
        width = plain_dim + self._config.rotary_dim
        rows = torch.arange(len(heads) * width).view(-1, width)
        order = torch.cat([rows[:, :plain_dim], rows[:, plain_dim::2], rows[:, plain_dim + 1 :: 2]], 1).flatten()
        return Partition(num_heads * width, scaled(heads, width), order if self._config.rotates_neighbours else None)

    def _read_kv_b(self, loader: WeightLoader) -> tuple[Tensor, Tensor]:
        """[heads, latent, plain] and [heads, value, latent]. A GGUF file may have them so."""
        config = self._config

        def read(name: str, outputs: int, inputs: int) -> Tensor:
            part = Shard(f"{self.name}.{name}", (config.num_heads * outputs, inputs), scaled(self._heads, outputs))
            return loader.matrix(part).view(-1, outputs, inputs)

        if loader.weights.has_module(f"{self.name}.k_b_proj"):
            return read("k_b_proj", config.latent_dim, config.plain_dim), read(
                "v_b_proj", config.value_dim, config.latent_dim
            )
        joined = read("kv_b_proj", config.plain_dim + config.value_dim, config.latent_dim)
        return joined[:, : config.plain_dim].mT, joined[:, config.plain_dim :]

    def _prepare(self, matrices: Tensor) -> Matrix:
        padded = functional.pad(matrices, (0, 0, 0, -matrices.shape[1] % HEAD_OUTPUT_MULTIPLE))
        return self._ops.prepare_matrix(padded.flatten(0, 1))
