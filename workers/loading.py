"""Loads a rank's model and drafter onto kernels that have passed their checks."""

from collections.abc import Callable
from typing import cast

import torch

from ..kernels.checks.findings import Finding
from ..kernels.interface import Ops
from ..kernels.ops import missing_compiler, ops_for
from ..kernels.reference import ReferenceOps
from ..parallel.mesh import Mesh
from ..parallel.topology import usable_cores
from .adapters.slots import AdapterSlots
from .config import EngineConfig
from .drafting.drafter import Drafter
from .drafting.loading import find_drafter
from .drafting.recycling import Recycling
from .errors import StartupError
from .graphs import CudaRecorder, Recorder
from .model.checkpoint import Checkpoint
from .model.decoder import Decoder
from .model.parameters import Parameters
from .model.precision import precision_for
from .model.weights import open_weights
from .runner import Models
from .safety import kernel_shape, require_sound_kernels
from .sampling.acceptance import acceptance_for
from .scheduling.image_feed import ImageFeed

NewRecorder = Callable[[], Recorder]


def load_models(
    config: EngineConfig, checkpoint: Checkpoint, mesh: Mesh, ops: Ops | None, new_recorder: NewRecorder | None
) -> tuple[Models, list[Finding]]:
    load_drafter = find_drafter(config, checkpoint)  # first, so that a wrong one is refused before the long wait
    ops = ops or _pick_ops(config, mesh)
    fast_gpu = ops.device.type == "cuda" and not isinstance(ops, ReferenceOps)  # the reference reads from the device
    findings = []
    if fast_gpu:
        findings = require_sound_kernels(ops, kernel_shape(config, checkpoint, _dtype(config, checkpoint), mesh), mesh)
    target, speculation = load_decoder(config, checkpoint, ops, mesh), config.speculative_config
    drafter: Drafter | Recycling | None = load_drafter(target) if load_drafter else None
    if speculation.method == "recycling" or (speculation.method == "auto" and fast_gpu and not drafter):
        drafter = Recycling(target.architecture.vocab_size, target.max_length)
    if fast_gpu and mesh.tp.capturable and mesh.dp.capturable:
        new_recorder = new_recorder or CudaRecorder
    new_recorder = None if config.enforce_eager else new_recorder
    adapters = AdapterSlots(target, config.adapter_slots, config.max_lora_rank) if config.adapter_slots else None
    return Models(ops, target, drafter, acceptance_for(speculation), new_recorder, adapters), findings


def load_image_feed(config: EngineConfig, checkpoint: Checkpoint, target: Decoder, mesh: Mesh) -> ImageFeed | None:
    """Only TP rank 0 has the vision tower. The others get the states with the plan."""
    if checkpoint.vision is None or mesh.tp.rank:
        return None
    from .vision.encoder import Encoder  # it needs Pillow, and takes seconds to import

    return ImageFeed(Encoder(checkpoint, config.load_format, target.parameters, _cpu_threads(config, mesh)).start)


def load_decoder(config: EngineConfig, checkpoint: Checkpoint, ops: Ops, mesh: Mesh) -> Decoder:
    precision = precision_for(config.quantization, _dtype(config, checkpoint), ops.device)
    if checkpoint.fp8 and mesh.world.rank == 0:
        precision.warn_of_widening()
    weights = open_weights(checkpoint, config.load_format)
    return Decoder(checkpoint.architecture, Parameters(weights, ops, precision, mesh), checkpoint.max_model_len)


def _pick_ops(config: EngineConfig, mesh: Mesh) -> Ops:
    # Numba comes with the package, but Triton only with some builds of torch.
    if config.deterministic and mesh.device.type == "cuda" and (compiler := missing_compiler(mesh.device)):
        raise StartupError(
            f"the kernels need {compiler}, which is not installed. Install it, or turn deterministic off "
            "to run on plain torch, which is slow and whose tokens depend on the batch"
        )
    return ops_for(mesh.device, _cpu_threads(config, mesh), config.deterministic)


def _dtype(config: EngineConfig, checkpoint: Checkpoint) -> torch.dtype:
    name = checkpoint.architecture.dtype if config.dtype == "auto" else config.dtype
    if (dtype := getattr(torch, name, None)) not in (torch.bfloat16, torch.float16, torch.float32):
        raise StartupError(f"the checkpoint's dtype {name} is not supported; set dtype to bfloat16, float16 or float32")
    return cast(torch.dtype, dtype)


def _cpu_threads(config: EngineConfig, mesh: Mesh) -> int:
    return config.cpu_threads or (max(1, usable_cores() // mesh.ranks_on_node) if mesh.device.type == "cpu" else 1)
