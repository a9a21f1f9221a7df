"""A 4-bit copy of the model drafts for it, from the model's own KV."""

from dataclasses import dataclass, fields

import torch

from ...kernels.quantizing import INT4_GROUP
from ...parallel.mesh import Mesh
from ...parallel.topology import spare_host_memory
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.footprint import bits_of_a_weight, footprint_of, num_parameters
from ..checkpoint.opening import open_weights
from ..core.config import EngineConfig
from ..layers.quantization.base import LinearMethod
from ..layers.weight_loader import WeightLoader
from ..models.interfaces import CausalLM
from ..models.loading import build_model
from .draft_model import DraftModel
from .drafter import Drafter

NAME = "a 4-bit copy of the model"
_COPY_BITS = 4 + 16 / INT4_GROUP
_FEWEST_PARAMETERS = 200_000_000  # in a smaller model, a step's time goes to other things than weights
_MEMORY_SHARE = 0.25  # of what the model and a given KV cache leave


@dataclass(frozen=True)
class _CopyLoader(WeightLoader):
    """It rounds the tables too, since nothing here can change an answer."""

    def head_method_for(self, name: str) -> LinearMethod:
        return self.method_for(name)

    def embedding_method_for(self, name: str) -> LinearMethod:
        return self.method_for(name)


def why_no_copy(config: EngineConfig, checkpoint: Checkpoint) -> str | None:
    model = checkpoint.model_config
    if model.is_hybrid:
        return "its recurrent layers cannot read a token twice"
    if model.is_foreign:
        return "it runs through transformers"
    if not model.has_head:
        return "it has no output head"
    if bits_of_a_weight(config, checkpoint) < 7:
        return "its weights are nearly as small as a copy's"
    return None


def suits_a_copy(config: EngineConfig, checkpoint: Checkpoint, device: torch.device) -> bool:
    """Beside 8-bit weights it is too dear to win much. On a GPU, token recycling fills the free rows more cheaply."""
    if device.type != "cpu" or why_no_copy(config, checkpoint):
        return False
    return num_parameters(checkpoint.model_config) >= _FEWEST_PARAMETERS and bits_of_a_weight(config, checkpoint) > 12


def copy_fits(config: EngineConfig, checkpoint: Checkpoint, mesh: Mesh) -> bool:
    """All ranks call this together, once the model is loaded."""
    tp = mesh.tp.size
    kv_bytes = (config.kv_cache_tokens or 0) * footprint_of(checkpoint, reads_fp8=False).kv_per_token / tp
    copy_bytes = num_parameters(checkpoint.model_config) * _COPY_BITS / 8 / tp
    fits = copy_bytes <= _MEMORY_SHARE * (spare_host_memory() / mesh.ranks_on_node - kv_bytes)
    return all(mesh.world.all_gather_object(fits, "room for a copy"))


def load_copy(config: EngineConfig, checkpoint: Checkpoint, target: CausalLM) -> Drafter:
    settings = {field.name: getattr(target.loader, field.name) for field in fields(WeightLoader)}
    settings |= {"weights": open_weights(checkpoint, config.load_format), "quantization": "int4"}
    copy = build_model(checkpoint, _CopyLoader(**settings))
    return Drafter(
        modules=[DraftModel(copy, target.model_config.vocab_size)],
        embedding=target.embedding,
        allocate_cache=None,
        max_length=target.max_length,
        name=NAME,
        rope_with_axes=None if target.rope_axes is None else (target.cos_sin, target.rope_axes),
    )
