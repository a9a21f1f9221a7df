"""Loads a checkpoint's model onto one rank."""

import logging
from typing import cast

import torch

from ...kernels.interface import Ops
from ...parallel.mesh import Mesh
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.opening import open_weights
from ..checkpoint.vision_families import TOWER_PREFIXES
from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..layers.weight_loader import WeightLoader
from .interfaces import CausalLM

logger = logging.getLogger(__name__)


def load_decoder(config: EngineConfig, checkpoint: Checkpoint, ops: Ops, mesh: Mesh) -> CausalLM:
    dtype = model_dtype(config, checkpoint)
    if config.rounding == "fp8" and not ops.reads_fp8:
        raise StartupError("quantization fp8 needs a GPU; on a CPU, use int8")
    runs_as_stored = checkpoint.quant_config and config.rounding == "none"
    if runs_as_stored and mesh.world.rank == 0 and (warning := checkpoint.quant_config.warning(ops, dtype)):
        logger.warning(warning)
    kv_type = kv_dtype(config, ops)
    if kv_type == torch.int8 and config.kv_cache_dtype.startswith("fp8") and mesh.world.rank == 0:
        logger.warning("kv_cache_dtype is %s, which needs a GPU: using int8, which is as small", config.kv_cache_dtype)
    weights = open_weights(checkpoint, config.load_format)
    loader = WeightLoader(weights, ops, mesh, dtype, checkpoint.max_model_len, config.rounding, kv_type)
    return build_model(checkpoint, loader)


def build_model(checkpoint: Checkpoint, loader: WeightLoader) -> CausalLM:
    """Every tensor of the checkpoint must find its place."""
    model_config = checkpoint.model_config
    model = checkpoint.family.model_class()(model_config, loader)
    mtp_prefixes = model_config.mtp.prefixes if model_config.mtp else []
    loader.weights.leave(*(f"{prefix}." for prefix in mtp_prefixes), *TOWER_PREFIXES)
    loader.weights.check_all_taken()
    return model


def model_dtype(config: EngineConfig, checkpoint: Checkpoint) -> torch.dtype:
    name = checkpoint.model_config.dtype if config.dtype == "auto" else config.dtype
    if (dtype := getattr(torch, name, None)) not in (torch.bfloat16, torch.float16, torch.float32):
        raise StartupError(f"the checkpoint's dtype {name} is not supported; set dtype to bfloat16, float16 or float32")
    return cast(torch.dtype, dtype)


def kv_dtype(config: EngineConfig, ops: Ops) -> torch.dtype | None:
    """The 8-bit type of the KV cache, or None if it has the model's dtype."""
    if config.kv_cache_dtype == "auto":
        return None
    return torch.float8_e4m3fn if config.kv_cache_dtype.startswith("fp8") and ops.reads_fp8 else torch.int8
