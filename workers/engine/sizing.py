"""How large a step and the pools of KV and of recurrent states may be."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch

from ...parallel.mesh import Mesh
from ..core.block_hasher import BlockHasher
from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..core.scheduler_output import BatchLimits
from ..scheduler.window_manager import num_window_blocks

logger = logging.getLogger(__name__)

_DRAFT_ROWS = 192  # rows with logits that a step may have beyond one for each request
_CPU_KV_BYTES = 2 << 30  # a CPU shares its memory with the user's other work, so the pool is no larger than needed
_CPU_STATE_BYTES = 2 << 30
_FEW_STATES = 16  # that a CPU keeps even if they are larger


class BlockCost(NamedTuple):
    """What the KV cache takes of one rank's memory."""

    block_bytes: int  # in all layers
    window_block_bytes: int  # the part in layers that have a window
    max_window_blocks: int  # those layers never need more; with 0, they need as many as the others

    def num_blocks_in(self, memory: int) -> int:
        num_blocks = memory // self.block_bytes
        num_window_blocks = self.max_window_blocks + 1  # with the scratch block
        if not self.max_window_blocks or num_blocks <= num_window_blocks:
            return num_blocks
        return (memory - num_window_blocks * self.window_block_bytes) // (self.block_bytes - self.window_block_bytes)


def step_limits(config: EngineConfig, device: torch.device, undivided_tokens: int = 0) -> BatchLimits:
    """An image of `undivided_tokens` must fit a step beside every decode, whatever the settings say."""
    max_num_seqs, rows = (256, 8192) if device.type == "cuda" else (64, 256)
    max_num_seqs = config.max_num_seqs or max_num_seqs
    rows = config.max_num_batched_tokens or max(rows, max_num_seqs)
    max_num_seqs = min(max_num_seqs, rows)
    rows = max(rows, max_num_seqs + undivided_tokens)
    return BatchLimits(max_num_seqs, rows, min(rows, max_num_seqs + _DRAFT_ROWS), config.adapter_slots)


def max_window_blocks(config: EngineConfig, limits: BatchLimits, mixed_window: int) -> int:
    """The size of the sliding-window layers' own pool, or 0 if they can have none."""
    if not mixed_window or config.role == "prefill":  # which keeps a whole prompt's blocks until they are sent
        return 0
    num_pinned_blocks = len(BlockHasher.pinning(config.pinned_prompts, config.block_size).pinned)
    return num_window_blocks(mixed_window, config.block_size, limits, num_pinned_blocks)


def pool_states(
    config: EngineConfig, mesh: Mesh, limits: BatchLimits, memory: int, state_bytes: int
) -> tuple[int, BatchLimits]:
    """The slots for recurrent states, and the limits with no more requests than leave a quarter for checkpoints."""
    if not state_bytes:
        return 0, limits
    shares = mesh.tp.all_gather_object(state_bytes, "state sizes")
    is_gpu = mesh.device.type == "cuda"
    budget = max(0, memory) // (2 if is_gpu else 4)
    num_pinned = len(config.pinned_prompts)
    slots = min(mesh.world.all_gather_object(budget // state_bytes, "free memory")) - num_pinned
    slots = min(slots, max(2 * limits.max_num_seqs, _FEW_STATES))
    if not (is_gpu or config.max_num_seqs):
        slots = min(slots, max(_CPU_STATE_BYTES // sum(shares), _FEW_STATES))
    if slots < 1:
        raise StartupError(
            f"no memory is left for a request's recurrent state of {state_bytes >> 20} MiB; "
            "raise gpu_memory_utilization, or use a smaller model"
        )
    max_num_seqs = min(limits.max_num_seqs, slots - slots // 4)
    if config.max_num_seqs and max_num_seqs < limits.max_num_seqs and mesh.world.rank == 0:
        logger.warning("max_num_seqs is %d, but the memory holds the states of %d", config.max_num_seqs, max_num_seqs)
    return slots + num_pinned, replace(limits, max_num_seqs=max_num_seqs)


def pool_blocks(config: EngineConfig, mesh: Mesh, memory: int, cost: BlockCost, max_model_len: int) -> int:
    """The same on every rank, though their memory and their shares of a block differ."""
    fitting = min(
        mesh.world.all_gather_object(cost.num_blocks_in(max(0, memory)) - 1, "free memory")
    )  # less the scratch block
    if config.kv_cache_tokens:
        blocks = config.kv_cache_tokens // config.block_size
        if blocks > fitting:
            room = max(0, fitting) * config.block_size
            raise StartupError(f"kv_cache_tokens is {config.kv_cache_tokens}, but the free memory holds {room} tokens")
        return blocks
    blocks = fitting
    if mesh.device.type != "cuda":
        shares = mesh.tp.all_gather_object((cost.block_bytes, cost.window_block_bytes), "block sizes")
        block_bytes, window_block_bytes = map(sum, zip(*shares, strict=True))
        whole_cost = BlockCost(block_bytes, window_block_bytes, cost.max_window_blocks)
        blocks = min(fitting // 2, max(whole_cost.num_blocks_in(_CPU_KV_BYTES), max_model_len // config.block_size + 1))
    if blocks < 1:
        raise StartupError(
            "no memory is left for the KV cache; lower max_num_batched_tokens, raise gpu_memory_utilization, "
            "or use a smaller model"
        )
    return min(blocks, 2**24 // config.block_size)  # a tiny model would otherwise get many millions
