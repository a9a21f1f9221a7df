"""Loads a rank's model and drafter onto kernels that have passed their checks."""

from collections.abc import Callable

from ...kernels.checks.findings import CheckResult
from ...kernels.interface import Ops
from ...kernels.ops import missing_compiler, ops_for
from ...kernels.reference import ReferenceOps
from ...parallel.mesh import Mesh
from ...parallel.topology import usable_cores
from ..batch.graphs import CudaGraphBackend, GraphBackend
from ..checkpoint.checkpoint import Checkpoint
from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..lora.slots import LoRAManager
from ..models.decoder import Decoder
from ..models.loading import load_decoder, model_dtype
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
        findings = require_sound_kernels(
            ops, kernel_shape(config, checkpoint, model_dtype(config, checkpoint), mesh), mesh
        )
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


def _pick_ops(config: EngineConfig, mesh: Mesh) -> Ops:
    if config.deterministic and (compiler := missing_compiler(mesh.device)):
        raise StartupError(
            f"the kernels need {compiler}, which is not installed. Install it, or turn deterministic off "
            "to run on plain torch, which is slow and whose tokens depend on the batch"
        )
    return ops_for(mesh.device, _cpu_threads(config, mesh), config.deterministic)


def _cpu_threads(config: EngineConfig, mesh: Mesh) -> int:
    return config.cpu_threads or (max(1, usable_cores() // mesh.ranks_on_node) if mesh.device.type == "cpu" else 1)
