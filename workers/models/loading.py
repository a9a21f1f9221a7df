"""Loads a checkpoint's model onto one rank."""

from typing import cast

import torch

from ...kernels.interface import Ops
from ...parallel.mesh import Mesh
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.weights import open_weights
from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..layers.precision import precision_for
from ..layers.weight_loader import WeightLoader
from .decoder import Decoder


def load_decoder(config: EngineConfig, checkpoint: Checkpoint, ops: Ops, mesh: Mesh) -> Decoder:
    precision = precision_for(config.quantization, model_dtype(config, checkpoint), ops.device)
    if checkpoint.fp8 and mesh.world.rank == 0:
        precision.warn_of_widening()
    weights = open_weights(checkpoint, config.load_format)
    return Decoder(checkpoint.model_config, WeightLoader(weights, ops, precision, mesh), checkpoint.max_model_len)


def model_dtype(config: EngineConfig, checkpoint: Checkpoint) -> torch.dtype:
    name = checkpoint.model_config.dtype if config.dtype == "auto" else config.dtype
    if (dtype := getattr(torch, name, None)) not in (torch.bfloat16, torch.float16, torch.float32):
        raise StartupError(f"the checkpoint's dtype {name} is not supported; set dtype to bfloat16, float16 or float32")
    return cast(torch.dtype, dtype)
