"""Builds an engine from its settings."""

import contextlib
import ctypes

import torch

from ..kernels.interface import Ops
from ..kernels.ops import ops_for
from ..parallel.topology import local_device, usable_cores
from .config import EngineConfig
from .engine import Engine
from .errors import StartupError
from .model.batch import BatchBuilder
from .model.checkpoint import Checkpoint
from .model.decoder import Decoder, Parameters
from .model.weights import DummyWeights, StoredWeights
from .plan import StepLimits
from .request import RequestRules
from .runner import Runner
from .scheduling.allocator import Allocator
from .scheduling.blocks import BlockPool
from .scheduling.scheduler import Scheduler
from .speculation.controller import Controller
from .speculation.lookup import LookupProposer
from .speculation.proposer import Proposer
from .warmup import Warmup

_DRAFT_ROWS = 192  # rows with logits that a step may have beyond one for each seat
_CPU_KV_BYTES = 2 << 30  # a CPU shares its memory with the user's other work, so the pool is no larger than needed


def start_engine(
    config: EngineConfig, checkpoint: Checkpoint, ops: Ops | None = None, proposer: Proposer | None = None
) -> Engine:
    ops = ops or _pick_ops(config)
    architecture, max_model_len = checkpoint.architecture, checkpoint.max_model_len
    token_bytes = checkpoint.token_bytes  # before the weights: a broken tokenizer should fail at once
    model = load_decoder(config, checkpoint, ops)
    limits, shape = _step_limits(config, ops.device), model.kv_shape(config.block_size)

    warmup = Warmup(model, ops, shape, limits, max_model_len)
    warmup.compile_kernels()
    memory = warmup.memory_for_kv(config.gpu_memory_utilization)
    blocks = _pool_blocks(config, ops.device, memory, warmup.block_bytes, max_model_len)
    speculation, controller = config.speculative_config, None
    if speculation.method != "none":
        proposer = proposer or LookupProposer(speculation.remember_replies)
        controller = Controller(proposer, warmup.step_costs(architecture.kv_window), limits, speculation)
    del warmup  # its KV cache goes before the real one comes
    _return_freed_memory()

    batches = BatchBuilder(ops.device, limits.seats, max_model_len, config.block_size)
    runner = Runner(model, ops, ops.allocate_kv(shape, blocks), batches)
    allocator = Allocator(BlockPool(blocks), config.block_size, architecture.kv_window, config.enable_prefix_caching)
    scheduler = Scheduler(allocator, limits, token_bytes, controller.observe_end if controller else lambda *_: None)
    longest = allocator.longest_sequence(max_model_len)
    rules = RequestRules(architecture.vocab_size, max_model_len, longest, limits.seats, checkpoint.defaults)
    return Engine(scheduler, runner, controller, rules)


def load_decoder(config: EngineConfig, checkpoint: Checkpoint, ops: Ops) -> Decoder:
    name = checkpoint.architecture.dtype if config.dtype == "auto" else config.dtype
    dtype = getattr(torch, name, None)
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise StartupError(f"the checkpoint's dtype {name} is not supported; set dtype to bfloat16, float16 or float32")
    weights = DummyWeights(dtype) if config.load_format == "dummy" else StoredWeights(checkpoint.weight_files())
    return Decoder(checkpoint.architecture, Parameters(weights, ops, dtype), checkpoint.max_model_len)


def _pick_ops(config: EngineConfig) -> Ops:
    device = local_device(allow_gpu=config.device != "cpu")
    if config.device == "cuda" and device.type != "cuda":
        raise StartupError("device is cuda, but torch finds no GPU")
    return ops_for(device, config.cpu_threads or (usable_cores() if device.type == "cpu" else 1))


def _return_freed_memory() -> None:
    """glibc would keep the loader's and the warm-up's scratch memory, some 200 MB, for ever."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _step_limits(config: EngineConfig, device: torch.device) -> StepLimits:
    seats, rows = (256, 8192) if device.type == "cuda" else (64, 256)
    seats = config.max_num_seqs or seats
    rows = config.max_num_batched_tokens or max(rows, seats)
    return StepLimits(min(seats, rows), rows, min(rows, seats + _DRAFT_ROWS))


def _pool_blocks(config: EngineConfig, device: torch.device, memory: int, block_bytes: int, max_model_len: int) -> int:
    fitting = max(0, memory) // block_bytes
    if config.kv_cache_tokens:
        blocks = config.kv_cache_tokens // config.block_size
        if blocks > fitting:
            room = fitting * config.block_size
            raise StartupError(f"kv_cache_tokens is {config.kv_cache_tokens}, but the free memory holds {room} tokens")
        return blocks
    blocks = fitting
    if device.type != "cuda":
        blocks = min(fitting // 2, max(_CPU_KV_BYTES // block_bytes, max_model_len // config.block_size + 1))
    if not blocks:
        raise StartupError(
            "no memory is left for the KV cache; lower max_num_batched_tokens, raise gpu_memory_utilization, "
            "or use a smaller model"
        )
    return min(blocks, 2**24 // config.block_size)  # a tiny model would otherwise get many millions
