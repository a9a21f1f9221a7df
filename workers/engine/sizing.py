"""How large a step and the KV pool may be."""

import torch

from ...parallel.mesh import Mesh
from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..core.scheduler_output import BatchLimits

_DRAFT_ROWS = 192  # rows with logits that a step may have beyond one for each request
_CPU_KV_BYTES = 2 << 30  # a CPU shares its memory with the user's other work, so the pool is no larger than needed


def step_limits(config: EngineConfig, device: torch.device) -> BatchLimits:
    max_num_seqs, rows = (256, 8192) if device.type == "cuda" else (64, 256)
    max_num_seqs = config.max_num_seqs or max_num_seqs
    rows = config.max_num_batched_tokens or max(rows, max_num_seqs)
    return BatchLimits(min(max_num_seqs, rows), rows, min(rows, max_num_seqs + _DRAFT_ROWS), config.adapter_slots)


def pool_blocks(config: EngineConfig, mesh: Mesh, memory: int, block_bytes: int, max_model_len: int) -> int:
    """The same on every rank, though their memory and their shares of a block differ."""
    fitting = min(
        mesh.world.all_gather_object(max(0, memory) // block_bytes - 1, "free memory")
    )  # less the scratch block
    if config.kv_cache_tokens:
        blocks = config.kv_cache_tokens // config.block_size
        if blocks > fitting:
            room = max(0, fitting) * config.block_size
            raise StartupError(f"kv_cache_tokens is {config.kv_cache_tokens}, but the free memory holds {room} tokens")
        return blocks
    blocks = fitting
    if mesh.device.type != "cuda":
        whole_block_bytes = sum(mesh.tp.all_gather_object(block_bytes, "block sizes"))
        blocks = min(fitting // 2, max(_CPU_KV_BYTES // whole_block_bytes, max_model_len // config.block_size + 1))
    if blocks < 1:
        raise StartupError(
            "no memory is left for the KV cache; lower max_num_batched_tokens, raise gpu_memory_utilization, "
            "or use a smaller model"
        )
    return min(blocks, 2**24 // config.block_size)  # a tiny model would otherwise get many millions
