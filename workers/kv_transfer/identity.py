"""Tells whether two replicas' KV means the same, whatever their TP sizes."""

import hashlib
import zlib

from ... import __version__
from ...parallel.mesh import Mesh
from ..checkpoint.checkpoint import Checkpoint
from ..core.config import EngineConfig
from ..layers.kv_cache import Pool

_RANGE_BYTES = 16 << 20


def kv_identity(config: EngineConfig, checkpoint: Checkpoint, description: str, pools: list[Pool], mesh: Mesh) -> str:
    """Covers every byte of the weights' files, which the ranks take turns to read. They all call this together."""
    sources = [] if config.load_format == "dummy" else filter(None, (checkpoint, checkpoint.drafter))
    files = [file for source in sources for file in sorted(source.weight_files(source is not checkpoint))]
    ranges = [(file, offset) for file in files for offset in range(0, file.stat().st_size, _RANGE_BYTES)]
    rank_checksums = []
    for index in range(mesh.tp.rank, len(ranges), mesh.tp.size):
        file, offset = ranges[index]
        with file.open("rb") as stream:
            stream.seek(offset)
            rank_checksums.append((index, zlib.crc32(stream.read(_RANGE_BYTES))))
        mesh.heartbeat.beat()
    by_rank = mesh.tp.all_gather_object(rank_checksums, "the files' checksums")
    checksums = sorted(entry for entries in by_rank for entry in entries)
    drafter = len(pools) > 1 and checkpoint.drafter and checkpoint.drafter.config
    pages = [(len(pool.pages), pool.pages.shape[3:], pool.pages.dtype) for pool in pools]  # they vary with the CPU
    facts = __version__, description, config.block_size, pages, drafter, checksums
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
