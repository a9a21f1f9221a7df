"""Gemma 4's assistant: a few narrow layers that have only queries, and read the target's own KV."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..checkpoint.model_config import AttentionConfig, HFConfig, LayerConfig, ModelConfig
from ..core.errors import StartupError
from ..layers.embedding import LMHead
from ..layers.forward_batch import ForwardBatch
from ..layers.linear import ReplicatedLinear
from ..layers.norm import hidden_norm
from ..layers.quantization.base import Shard
from ..layers.weight_loader import WeightLoader
from ..models.gemma3 import root_in_dtype
from ..models.gemma4 import Gemma4DecoderLayer, Gemma4ForCausalLM
from ..models.interfaces import CausalLM

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


class AssistantModel:
    def __init__(self, config: HFConfig, target: CausalLM, loader: WeightLoader) -> None:
        model = _describe(config, target.model_config)
        model.fit(loader.mesh.layout)
        self._ops = loader.ops
        self._embedding = target.embedding
        self.state_size = target.model_config.hidden_size
        self._embedding_scale = root_in_dtype(self.state_size, loader)
        self._pre_projection = ReplicatedLinear("pre_projection", 2 * self.state_size, model.hidden_size, loader)
        self._layers = [Gemma4DecoderLayer(model, index, loader) for index in range(model.num_layers)]
        self._norm = hidden_norm("model.norm", model, loader)
        self._post_projection = ReplicatedLinear("post_projection", model.hidden_size, self.state_size, loader)
        name = "lm_head" if loader.weights.has_module("lm_head") else "model.embed_tokens"
        if config.get("use_ordered_embeddings"):
            self._logits = _ClusteredHead(name, config, model, loader).logits
        else:
            self._logits = LMHead(name, model.vocab_size, model.hidden_size, loader).logits
        loader.weights.leave("model.embed_tokens.")
        loader.weights.check_all_taken()

    def forward(self, tokens: Tensor, before: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """From each token and the state that it came from: the logits of the next, and that one's state."""
        embedded = self._embedding.embed(tokens)
        self._ops.add_and_scale(embedded, None, self._embedding_scale)
        residual = self._pre_projection(torch.cat([embedded, before.to(embedded)], 1))
        for layer in self._layers:
            layer.forward(layer.input_norm(residual), residual, batch)
        final = self._norm(residual)
        return self._logits(final), self._post_projection(final)


@dataclass(frozen=True)
class Assistant:
    model: AssistantModel
    max_length: int
    name: str = "an assistant"


class _ClusteredHead:
    """It scores only the tokens of the likeliest clusters. Every rank has all of it."""

    def __init__(self, name: str, config: HFConfig, model: ModelConfig, loader: WeightLoader) -> None:
        num_clusters = config.get("num_centroids", 2048)
        self._num_chosen = config.get("centroid_intermediate_top_k", 32)
        self._centroids = ReplicatedLinear("masked_embedding.centroids", model.hidden_size, num_clusters, loader)
        ordering = loader.weights.take_ids("masked_embedding.token_ordering", model.vocab_size)
        is_permutation = torch.equal(ordering.sort().values, torch.arange(model.vocab_size))
        if not is_permutation or model.vocab_size % num_clusters or not 0 < self._num_chosen <= num_clusters:
            raise StartupError("its token_ordering and its centroids do not part the vocabulary into equal clusters")
        self._tokens = ordering.view(num_clusters, -1).to(loader.ops.device)
        weight = loader.matrix(Shard(name, (model.vocab_size, model.hidden_size)))
        self._weight = weight.to(loader.ops.device)[self._tokens]

    def logits(self, hidden: Tensor) -> Tensor:
        clusters = self._centroids(hidden).topk(self._num_chosen).indices
        scores = self._weight[clusters].flatten(1, 2).to(hidden) @ hidden[:, :, None]
        logits = hidden.new_full((len(hidden), self._tokens.numel()), -torch.inf)
        return logits.scatter_(1, self._tokens[clusters].flatten(1), scores[:, :, 0])


def load_assistant(config: HFConfig, target: CausalLM, loader: WeightLoader) -> Assistant:
    return Assistant(AssistantModel(config, target, loader), target.max_length)


def _describe(config: HFConfig, target: ModelConfig) -> ModelConfig:
    own = config["text_config"] | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    model = Gemma4ForCausalLM.describe(own)
    sizes = config.get("backbone_hidden_size"), model.vocab_size
    if not target.hf_config["model_type"].startswith("gemma4") or sizes != (target.hidden_size, target.vocab_size):
        raise StartupError(f"it was made for a Gemma 4 of hidden size {sizes[0]} and {sizes[1]} tokens")
    return replace(model, layers=tuple(_reading(layer, target) for layer in model.layers))


def _reading(layer: LayerConfig, target: ModelConfig) -> LayerConfig:
    """The layer, on the KV of the target's last of its own type."""
    assert isinstance(layer.attention, AttentionConfig)
    for other in reversed(target.layers):
        donor = other.attention
        assert isinstance(donor, AttentionConfig)
        fits = donor.head_dim == layer.attention.head_dim and layer.attention.num_heads % donor.num_kv_heads == 0
        if fits and bool(donor.window) == bool(layer.attention.window):
            source = donor.kv_source or f"{other.prefix}.{donor.name}"
            attention = replace(layer.attention, kv_source=source, num_kv_heads=donor.num_kv_heads, window=donor.window)
            return replace(layer, attention=attention)
    raise StartupError(f"the model has no KV that fits the heads of its {layer.prefix}")
