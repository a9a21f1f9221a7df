"""Loads a rank's model and drafter onto kernels that have passed their checks."""

from collections.abc import Callable
from typing import cast

import torch

from ...kernels.checks.findings import CheckResult
from ...kernels.interface import Ops
from ...kernels.ops import missing_compiler, ops_for
from ...kernels.reference import ReferenceOps
from ...parallel.mesh import Mesh
from ...parallel.topology import usable_cores
from ..batch.graphs import CudaGraphBackend, GraphBackend
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.weights import open_weights
from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..layers.precision import precision_for
from ..layers.weight_loader import WeightLoader
from ..lora.slots import LoRAManager
from ..models.decoder import Decoder
from ..runner.model_runner import Models
from ..sample.acceptance import acceptance_for
from ..scheduler.encoder_cache import EncoderCacheManager
from ..spec_decode.drafter import Drafter
from ..spec_decode.loading import find_drafter
from ..spec_decode.recycling import Recycling
from .safety import kernel_shape, require_sound_kernels

NewGraphBackend = Callable[[], GraphBackend]


def load_models(
    config: EngineConfig, checkpoint: Checkpoint, mesh: Mesh, ops: Ops | None, new_graph_backend: NewGraphBackend | None
) -> tuple[Models, list[CheckResult]]:
    load_drafter = find_drafter(config, checkpoint)  # first, so that a wrong one is refused before the long wait
    ops = ops or _pick_ops(config, mesh)
    fast_gpu = ops.device.type == "cuda" and not isinstance(ops, ReferenceOps)  # the reference reads from the device
    findings = []
    if fast_gpu:
        findings = require_sound_kernels(ops, kernel_shape(config, checkpoint, _dtype(config, checkpoint), mesh), mesh)
    target = load_decoder(config, checkpoint, ops, mesh)
    speculation = config.speculative_config
    drafter: Drafter | Recycling | None = load_drafter(target) if load_drafter else None
    if speculation.method == "recycling" or (speculation.method == "auto" and fast_gpu and not drafter):
        drafter = Recycling(target.model_config.vocab_size, target.max_length)
    if fast_gpu and mesh.tp.capturable and mesh.dp.capturable:
        new_graph_backend = new_graph_backend or CudaGraphBackend
    new_graph_backend = None if config.enforce_eager else new_graph_backend
    adapters = LoRAManager(target, config.adapter_slots, config.max_lora_rank) if config.adapter_slots else None
    return Models(ops, target, drafter, acceptance_for(speculation), new_graph_backend, adapters), findings


def load_image_feed(
    config: EngineConfig, checkpoint: Checkpoint, target: Decoder, mesh: Mesh
) -> EncoderCacheManager | None:
    """Only TP rank 0 has the vision tower. The others get the states with the plan."""
    if checkpoint.vision is None or mesh.tp.rank:
        return None
    from ..multimodal.encoder import Encoder  # it needs Pillow, and takes seconds to import

    return EncoderCacheManager(Encoder(checkpoint, config.load_format, target.loader, _cpu_threads(config, mesh)).start)


def load_decoder(config: EngineConfig, checkpoint: Checkpoint, ops: Ops, mesh: Mesh) -> Decoder:
    precision = precision_for(config.quantization, _dtype(config, checkpoint), ops.device)
    if checkpoint.fp8 and mesh.world.rank == 0:
        precision.warn_of_widening()
    weights = open_weights(checkpoint, config.load_format)
    return Decoder(checkpoint.model_config, WeightLoader(weights, ops, precision, mesh), checkpoint.max_model_len)


def _pick_ops(config: EngineConfig, mesh: Mesh) -> Ops:
    if config.deterministic and (compiler := missing_compiler(mesh.device)):
        raise StartupError(
            f"the kernels need {compiler}, which is not installed. Install it, or turn deterministic off "
            "to run on plain torch, which is slow and whose tokens depend on the batch"
        )
    return ops_for(mesh.device, _cpu_threads(config, mesh), config.deterministic)


def _dtype(config: EngineConfig, checkpoint: Checkpoint) -> torch.dtype:
    name = checkpoint.model_config.dtype if config.dtype == "auto" else config.dtype
    if (dtype := getattr(torch, name, None)) not in (torch.bfloat16, torch.float16, torch.float32):
        raise StartupError(f"the checkpoint's dtype {name} is not supported; set dtype to bfloat16, float16 or float32")
    return cast(torch.dtype, dtype)


def _cpu_threads(config: EngineConfig, mesh: Mesh) -> int:
    return config.cpu_threads or (max(1, usable_cores() // mesh.ranks_on_node) if mesh.device.type == "cpu" else 1)
