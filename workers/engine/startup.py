"""Builds a rank from its settings, and on each TP rank 0 the engine."""

import contextlib
import ctypes
import gc
import hashlib
from dataclasses import dataclass, replace

import torch

from ...kernels.checks.findings import CheckResult
from ...kernels.interface import Ops
from ...parallel.mesh import Mesh
from ...parallel.sync import StepSync
from ...parallel.transport import Transport
from ..batch.hidden_states import HiddenStateListener
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.vocabulary import vocabulary_digest
from ..core.block_hasher import BlockHasher
from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..core.input_processor import InputProcessor
from ..core.scheduler_output import BatchLimits
from ..kv_transfer.connector import KVConnector, NullConnector
from ..kv_transfer.decode import DecodeConnector
from ..kv_transfer.identity import kv_identity
from ..kv_transfer.prefill import PrefillConnector
from ..kv_transfer.worker import KVConnectorWorker
from ..runner.model_runner import ModelRunner, Models
from ..scheduler.block_pool import BlockPool
from ..scheduler.encoder_cache import EncoderCacheManager
from ..scheduler.kv_cache_manager import KVCacheManager
from ..scheduler.scheduler import Scheduler
from ..scheduler.state_manager import StateManager
from ..scheduler.window_manager import SlidingWindowManager
from ..spec_decode.controller.controller import SpeculationController
from ..spec_decode.controller.costs import Costs, StepCosts, unmeasured
from ..spec_decode.controller.model_planner import ModelPlanner
from ..spec_decode.lookup.proposer import LookupProposer
from ..spec_decode.proposer import HostProposer
from ..spec_decode.proposer_spec import ProposerSpec
from ..structured_output.manager import StructuredOutputManager
from .capturing import capture_steps
from .engine import Engine, Provenance
from .loading import NewGraphBackend, Overrides, ProposerLoader, load_image_feed, load_models
from .safety import graphs_are_sound
from .sizing import BlockCost, max_window_blocks, pool_blocks, pool_states, step_limits
from .warmup import Warmup

_TOWER_BYTES = 2 << 30  # for the activations of a large image, which no warm-up step has


@dataclass(frozen=True)
class LoadedRank:
    models: Models
    runner: ModelRunner
    kv_worker: KVConnectorWorker | None
    limits: BatchLimits
    blocks: int
    window_blocks: int  # with 0, sliding-window layers have no pool of their own
    state_slots: int  # 0 unless the model is a hybrid
    costs: StepCosts | None  # with speculation off, none are measured
    planner: ModelPlanner | None
    proposer_spec: ProposerSpec | None  # of a model drafter
    fingerprint: str
    findings: list[CheckResult]
    images: EncoderCacheManager | None


def start_engine(
    config: EngineConfig,
    checkpoint: Checkpoint,
    mesh: Mesh,
    ops: Ops | None = None,
    proposer: HostProposer | None = None,
    new_graph_backend: NewGraphBackend | None = None,
    transport: Transport | None = None,
    *,
    load_proposer: ProposerLoader | None = None,
    listener: HiddenStateListener | None = None,
    costs: Costs | None = None,
) -> Engine:
    model_config = checkpoint.model_config
    max_model_len = checkpoint.max_model_len
    token_bytes = checkpoint.token_bytes  # before the weights: a broken tokenizer should fail at once
    overrides = Overrides(
        ops=ops, new_graph_backend=new_graph_backend, load_proposer=load_proposer, listener=listener, costs=costs
    )
    loaded = load_rank(config, checkpoint, mesh, overrides, transport)
    speculation = config.speculative_config
    controller = None
    overlap = _overlaps(config, mesh)
    if loaded.costs:
        proposer = proposer or (LookupProposer() if speculation.uses_lookup else None)
        controller = SpeculationController(proposer, loaded.planner, loaded.costs, loaded.limits, speculation, overlap)
    pool = BlockPool(loaded.blocks)
    limits = loaded.limits
    pinned = config.pinned_prompts
    window_manager = None
    if loaded.window_blocks:
        window_pool = BlockPool(loaded.window_blocks)
        window_manager = SlidingWindowManager(window_pool, config.block_size, model_config.mixed_window)
    state_manager = None
    if loaded.state_slots:
        state_manager = StateManager(BlockPool(loaded.state_slots), config.block_size, config.enable_prefix_caching)
    kv_cache_manager = KVCacheManager(
        pool,
        config.block_size,
        model_config.kv_window,
        config.enable_prefix_caching,
        pinned,
        window_manager,
        state_manager,
    )
    if max(map(len, pinned), default=0) >= kv_cache_manager.longest_sequence(max_model_len):
        raise StartupError("the system prompts leave no room for a request; raise kv_cache_tokens or max_model_len")
    on_end = controller.observe_end if controller else lambda *_: None
    scheduler = Scheduler(
        kv_cache_manager,
        limits,
        StructuredOutputManager(checkpoint.tokenizer_folder, token_bytes, checkpoint.defaults.eos_token_ids),
        token_bytes,
        on_end,
        pinned_prompts=pinned,
        prefill_only=config.role == "prefill",
        encoder_cache=loaded.images,
        adapter_is_read=loaded.models.adapters.has_read if loaded.models.adapters else lambda _: True,
    )
    longest = kv_cache_manager.longest_sequence(max_model_len)
    input_processor = InputProcessor(
        vocab_size=model_config.vocab_size,
        max_model_len=max_model_len,
        max_length=longest,
        max_num_seqs=limits.max_num_seqs,
        defaults=checkpoint.defaults,
        generates=model_config.has_head,
        remember_replies=speculation.remember_replies,
    )
    summary = _summary(config, checkpoint, loaded, mesh, uses_lookup=controller is not None and proposer is not None)
    provenance = Provenance(loaded.fingerprint, vocabulary_digest(token_bytes), loaded.findings, summary)
    connector: KVConnector = NullConnector()
    if loaded.kv_worker and config.role == "decode":
        connector = DecodeConnector(scheduler, loaded.kv_worker, config.block_size)
    elif loaded.kv_worker:
        # The drafter's last step here would take a recurrent state past the prompt. It catches up on the other side.
        proposer_spec = None if model_config.is_hybrid else loaded.proposer_spec
        connector = PrefillConnector(scheduler, loaded.kv_worker, config.block_size, proposer_spec)
    return Engine(connector, scheduler, loaded.runner, controller, StepSync(mesh), input_processor, provenance, overlap)


def pick_device(config: EngineConfig, gpu: int | None = None) -> torch.device:
    """Also makes a GPU the calling thread's current one."""
    if config.device == "cpu" or not torch.cuda.is_available():
        if config.device == "cuda":
            cause = "check the NVIDIA driver" if torch.backends.cuda.is_built() else "install its CUDA build"
            raise StartupError(
                f"this rank is to run on a GPU, but torch {torch.__version__} finds none: {cause}, or set device to cpu"
            )
        return torch.device("cpu")
    if gpu is not None:
        if gpu >= torch.cuda.device_count():
            raise StartupError(f"the layout needs {gpu + 1} GPUs, and torch finds {torch.cuda.device_count()}")
        torch.cuda.set_device(gpu)
    return torch.device("cuda", torch.cuda.current_device())


def load_rank(
    config: EngineConfig,
    checkpoint: Checkpoint,
    mesh: Mesh,
    overrides: Overrides,
    transport: Transport | None,
) -> LoadedRank:
    """All ranks call this together."""
    limits = step_limits(config, mesh.device, checkpoint.undivided_tokens)
    models, findings = load_models(config, checkpoint, mesh, limits, overrides)
    loader = models.target.loader
    speculation = config.speculative_config
    images = load_image_feed(config, checkpoint, models.target, mesh)
    settings = config.hf_overrides, loader.dtype, config.rounding, mesh.device.type, config.deterministic
    description = repr((checkpoint.config, *settings, loader.kv_dtype))
    fingerprint = _fingerprint(description, loader.weights.checksums, models.ops, mesh)

    warmup = Warmup(models, mesh, limits, config.block_size, _overlaps(config, mesh))
    if models.new_graph_backend:
        findings.append(warmup.check_graphs())
        if not graphs_are_sound(findings[-1], mesh):
            models = replace(models, new_graph_backend=None)
            warmup = Warmup(models, mesh, limits, config.block_size, _overlaps(config, mesh))
    warmup.compile_kernels()
    memory = warmup.memory_for_kv(config.gpu_memory_utilization) - _TOWER_BYTES * (images is not None)
    state_slots, limits = pool_states(config, mesh, limits, memory, warmup.state_bytes)
    memory -= state_slots * warmup.state_bytes
    window_blocks = max_window_blocks(config, limits, checkpoint.model_config.mixed_window)
    block_cost = BlockCost(warmup.block_bytes, warmup.window_block_bytes, window_blocks)
    blocks = pool_blocks(config, mesh, memory, block_cost, checkpoint.max_model_len)
    if window_blocks >= blocks:  # a second pool would save nothing
        window_blocks = 0
    costs = None
    planner = None
    proposer_spec = models.drafter.spec if models.drafter else None
    if models.speculates and config.role != "prefill":
        costs, drafter_costs = overrides.costs or _measure_costs(config, checkpoint, models, warmup)
        if proposer_spec and drafter_costs:
            planner = ModelPlanner(drafter_costs, proposer_spec, speculation)
    del warmup  # its KV cache and its graphs go before the real ones come
    _return_freed_memory()
    runner = ModelRunner(models, mesh, limits, blocks, config.block_size, window_blocks, state_slots)
    if models.pad_context and config.role != "prefill":
        capture_steps(runner, limits, models.speculates, planner.usual_plans() if planner else ())
    kv_worker = None
    if transport and config.role != "mixed":
        # Blocks behind a window are freed as a prefill goes, so they could not all be held on both sides.
        held = min(checkpoint.max_model_len, checkpoint.model_config.kv_window or checkpoint.max_model_len)
        pinned = len(BlockHasher.pinning(config.pinned_prompts, config.block_size).pinned)
        longest = min(held, (blocks - pinned) * config.block_size) - 2
        identity = kv_identity(config, checkpoint, description, runner.pools, mesh)
        kv_worker = runner.kv_worker = KVConnectorWorker(transport, runner.pools, mesh.tp, identity, longest)
    return LoadedRank(
        models=models,
        runner=runner,
        kv_worker=kv_worker,
        limits=limits,
        blocks=blocks,
        window_blocks=window_blocks,
        state_slots=state_slots,
        costs=costs,
        planner=planner,
        proposer_spec=proposer_spec if proposer_spec and proposer_spec.reads_context else None,
        fingerprint=fingerprint,
        findings=findings,
        images=images,
    )


def _measure_costs(config: EngineConfig, checkpoint: Checkpoint, models: Models, warmup: Warmup) -> Costs:
    if not config.speculative_config.adaptive:
        return unmeasured()
    target = warmup.step_costs(checkpoint.model_config.kv_window)
    return Costs(target, warmup.drafter_costs(target) if models.drafter else None)


def _summary(config: EngineConfig, checkpoint: Checkpoint, loaded: LoadedRank, mesh: Mesh, uses_lookup: bool) -> str:
    models = loaded.models
    device = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else "CPU"
    dtype = models.target.loader.dtype_name
    kv_cache = f"{loaded.blocks * config.block_size:,} tokens"
    if kv_dtype := models.target.loader.kv_dtype:
        kv_cache += " in fp8" if kv_dtype.is_floating_point else " in int8"
    if loaded.state_slots:
        kv_cache += f", and {loaded.state_slots} recurrent states for up to {loaded.limits.max_num_seqs} requests"
    weight_types = checkpoint.gguf.types if checkpoint.gguf and config.load_format != "dummy" else []
    if config.rounding != "none":
        weight_types = [config.rounding]
    drafters = ["lookup"] if uses_lookup else []
    if models.drafter:
        drafters.append(models.drafter.name)
    facts = {
        "device": device if mesh.layout.ranks == 1 else f"{mesh.layout.ranks} x {device}",
        "dtype": f"{dtype}, with {', '.join(weight_types)} weights" if weight_types else dtype,
        "kernels": f"{models.ops.name}, in graphs" if models.new_graph_backend else models.ops.name,
        "KV cache": kv_cache,
        "drafters": ", ".join(drafters) or "none",
    }
    return "; ".join(f"{name}: {fact}" for name, fact in facts.items())


def _overlaps(config: EngineConfig, mesh: Mesh) -> bool:
    return mesh.device.type == "cuda" if config.async_scheduling is None else config.async_scheduling


def _fingerprint(description: str, checksums: list[int], ops: Ops, mesh: Mesh) -> str:
    """Stands for every byte of the weights that the replica loaded, and for how it runs them."""
    everyone = mesh.world.all_gather_object((hashlib.sha256(description.encode()).digest(), *checksums), "checksums")
    copied = [rank[:2] if mesh.layout.expert_parallel else rank for rank in everyone]  # from one DP rank to the next
    if len({rank[0] for rank in everyone}) > 1 or copied != copied[: mesh.layout.tp] * mesh.layout.dp:
        raise StartupError("the ranks loaded different models; the checkpoint must be the same on every node")
    back_ends = mesh.world.all_gather_object(ops.name, "back ends")
    return hashlib.sha256(repr((everyone, back_ends)).encode()).hexdigest()[:16]


def _return_freed_memory() -> None:
    """glibc would keep the loader's and the warm-up's scratch memory, some 200 MB, for ever."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
