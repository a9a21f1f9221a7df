"""How many replicas the load needs. The policy runs in Serve's controller, so this module imports no torch."""

from typing import Any

from ...workers.core.outputs import EngineStats

PRESSURE = "pressure"
_KV_SHARE = 0.8  # of a pool. Beyond it, requests begin to wait for blocks and to be preempted.
_SEAT_SHARE = 0.75
_PREFILL_REQUESTS = 2  # one at work and one behind it keep a prefill replica busy some two thirds of the time
_IN_USE = 0.01


def target_requests(role: str, max_num_seqs: int, given: float | None) -> float:
    return _PREFILL_REQUESTS if role == "prefill" else given or _SEAT_SHARE * max_num_seqs


def pressure_of(stats: EngineStats, earlier: EngineStats | None, requests: float, block_size: int) -> float:
    """1 is a rank's fair load. Steps since the last look count too, or short requests could slip between two."""
    by_queue = (stats.running + stats.waiting) / requests
    by_kv = (stats.kv_blocks_used + stats.backlog_tokens / block_size) / (_KV_SHARE * stats.kv_blocks_total)
    return max(by_queue, min(by_kv, stats.running + stats.waiting), _IN_USE * (stats.steps != (earlier or stats).steps))


def wanted_replicas(context: Any) -> tuple[float, dict[str, Any]]:
    """Serve rounds it up, and applies the bounds and the delays. It starts the first replica by itself."""
    pressures = (context.aggregated_metrics or {}).get(PRESSURE, {})
    if not context.running_replicas or any(replica not in pressures for replica in context.running_replicas):
        return context.target_num_replicas, {}
    return sum(pressures[replica] for replica in context.running_replicas), {}
