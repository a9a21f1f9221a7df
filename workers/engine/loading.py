"""Loads a rank's model and drafter onto kernels that have passed their checks."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ...kernels.checks.findings import CheckResult
from ...kernels.interface import Ops
from ...kernels.ops import missing_compiler, ops_for
from ...kernels.reference import ReferenceOps
from ...parallel.mesh import Mesh
from ...parallel.topology import usable_cores
from ..batch.graphs import CudaGraphBackend, GraphBackend
from ..batch.hidden_states import HiddenStateListener
from ..checkpoint.checkpoint import Checkpoint
from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..core.scheduler_output import BatchLimits
from ..lora.slots import LoRAManager
from ..models.interfaces import CausalLM
from ..models.loading import kv_dtype, load_decoder, model_dtype
from ..runner.model_runner import Models
from ..sample.acceptance import acceptance_for
from ..scheduler.encoder_cache import EncoderCacheManager
from ..spec_decode.assistant import Assistant
from ..spec_decode.block.model import BlockDrafter
from ..spec_decode.controller.costs import Costs
from ..spec_decode.device_proposer import ProposerFactory
from ..spec_decode.loading import AnyDrafter, find_drafter
from ..spec_decode.recycling import recycling_factory
from ..spec_decode.self_draft import copy_fits, load_copy, suits_a_copy
from ..spec_decode.tree.autoregressive import autoregressive_factory
from ..spec_decode.tree.blocks import block_factory
from ..spec_decode.tree.frozen_kv import assistant_factory
from .safety import kernel_shapes, require_sound_block_kernels, require_sound_kernels

logger = logging.getLogger(__name__)

NewGraphBackend = Callable[[], GraphBackend]
ProposerLoader = Callable[[CausalLM, int, int], ProposerFactory]  # for the target, its block size and a pass's tokens


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """Parts that a caller brings, in place of those that the settings would choose."""

    ops: Ops | None = None
    new_graph_backend: NewGraphBackend | None = None
    load_proposer: ProposerLoader | None = None
    listener: HiddenStateListener | None = None
    costs: Costs | None = None  # every rank must be given them, or none: timing a step takes them all


def load_models(
    config: EngineConfig, checkpoint: Checkpoint, mesh: Mesh, limits: BatchLimits, overrides: Overrides
) -> tuple[Models, list[CheckResult]]:
    load_drafter = find_drafter(config, checkpoint)  # first, so that a wrong one is refused before the long wait
    ops = overrides.ops or _pick_ops(config, mesh)
    fast_gpu = ops.device.type == "cuda" and not isinstance(ops, ReferenceOps)  # the reference reads from the device
    checks = []
    if fast_gpu:
        shapes = kernel_shapes(config, checkpoint, model_dtype(config, checkpoint), mesh, kv_dtype(config, ops))
        checks = require_sound_kernels(ops, shapes, mesh)
    target = load_decoder(config, checkpoint, ops, mesh)

    speculation = config.speculative_config
    acceptance = acceptance_for(speculation)
    drafter = None
    speculates = speculation.method != "none"
    if speculates and config.deterministic and not target.is_batch_invariant:
        logger.warning(
            "this model's last bits depend on its batch, so speculation is off and a seed may not fix a reply"
        )
        speculates = False
    elif overrides.load_proposer:
        drafter = overrides.load_proposer(target, config.block_size, limits.rows)
    elif load_drafter:
        drafter = _factory_for(load_drafter(target), ops, config, limits, acceptance.needs_draft_logits)
    elif not overrides.listener and _wants_a_copy(config, checkpoint, mesh):
        drafter = _factory_for(load_copy(config, checkpoint, target), ops, config, limits, keep_logits=False)
    elif speculation.method == "recycling" or (speculation.method == "auto" and fast_gpu):
        vocab_size = target.model_config.vocab_size
        drafter = recycling_factory(ops, vocab_size, target.max_length, config.block_size, limits.rows)
    if fast_gpu:
        checks += require_sound_block_kernels(ops, shapes, mesh)

    new_graph_backend = overrides.new_graph_backend
    if fast_gpu and mesh.tp.capturable and mesh.dp.capturable:
        new_graph_backend = new_graph_backend or CudaGraphBackend
    pads_graphs = new_graph_backend is not None
    if not pads_graphs and mesh.tp.size == 1 and not mesh.layout.passes_are_collective:
        new_graph_backend = getattr(ops, "new_graph_backend", None)  # the CPU's, which holds no collectives
    models = Models(
        ops=ops,
        target=target,
        acceptance=acceptance,
        speculates=speculates,
        drafter=drafter,
        listener=overrides.listener,
        adapters=LoRAManager(target, config.adapter_slots, config.max_lora_rank) if config.adapter_slots else None,
        new_graph_backend=None if config.enforce_eager or target.model_config.is_foreign else new_graph_backend,
        pads_graphs=pads_graphs,
    )
    return models, checks


def _factory_for(
    drafter: AnyDrafter, ops: Ops, config: EngineConfig, limits: BatchLimits, keep_logits: bool
) -> ProposerFactory:
    settings = ops, config.block_size, limits.rows, keep_logits
    match drafter:
        case Assistant():
            return assistant_factory(drafter, *settings)
        case BlockDrafter():
            return block_factory(drafter, *settings)
    return autoregressive_factory(drafter, *settings)


def _wants_a_copy(config: EngineConfig, checkpoint: Checkpoint, mesh: Mesh) -> bool:
    """Only costs that are measured can tell when it pays."""
    speculation = config.speculative_config
    if speculation.method != "auto" or not speculation.adaptive or config.role == "prefill":
        return False
    return suits_a_copy(config, checkpoint, mesh.device) and copy_fits(config, checkpoint, mesh)


def load_image_feed(
    config: EngineConfig, checkpoint: Checkpoint, target: CausalLM, mesh: Mesh
) -> EncoderCacheManager | None:
    """Only TP rank 0 has the vision tower. The others get the states with the plan."""
    if checkpoint.vision is None or mesh.tp.rank:
        return None
    from ..multimodal.encoder import Encoder  # it needs Pillow, and takes seconds to import

    encoder = Encoder(checkpoint, config.load_format, target.loader, _cpu_threads(config, mesh))
    return EncoderCacheManager(encoder.start, looks_ahead=checkpoint.undivided_tokens > 0)


def _pick_ops(config: EngineConfig, mesh: Mesh) -> Ops:
    # Numba comes with the package, but Triton only with some builds of torch.
    if config.deterministic and mesh.device.type == "cuda" and (compiler := missing_compiler(mesh.device)):
        raise StartupError(
            f"the kernels need {compiler}, which is not installed. Install it, or turn deterministic off "
            "to run on plain torch, which is slow and whose tokens depend on the batch"
        )
    return ops_for(mesh.device, _cpu_threads(config, mesh), config.deterministic)


def _cpu_threads(config: EngineConfig, mesh: Mesh) -> int:
    return config.cpu_threads or (max(1, usable_cores() // mesh.ranks_on_node) if mesh.device.type == "cpu" else 1)
