"""The ingress's connections to one replica: one for each of its DP ranks."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ...workers.core.outputs import RequestUpdate
from ...workers.rank.protocol import ReplicaInfo
from .rank_client import RankClient


class ReplicaClient:
    def __init__(self, info: ReplicaInfo) -> None:
        self.info = info
        self.ranks = [RankClient(endpoint) for endpoint in info.endpoints]

    @property
    def load(self) -> int:
        return sum(rank.load for rank in self.ranks)

    @property
    def draining(self) -> bool:
        return any(rank.draining for rank in self.ranks)

    async def serve(self, on_ready: Callable[[], None], deliver: Callable[[RequestUpdate], None]) -> None:
        """Runs until any one connection fails, since the ranks stand or fall together."""
        try:
            for rank in self.ranks:
                await rank.open()
            on_ready()
            async with asyncio.TaskGroup() as relays:
                for rank in self.ranks:
                    relays.create_task(rank.relay(deliver))
        finally:
            for rank in self.ranks:
                rank.close()

    def status(self, state: str) -> dict[str, Any]:
        """From the last reports, so it answers while a rank hangs."""
        dp_ranks = [rank.status() for rank in self.ranks]
        latest = max(self.ranks, key=lambda rank: rank.last_step_at)
        tp = len(self.info.sites) // len(self.ranks)
        return {
            "id": self.info.id,
            "role": self.info.role,
            "state": state,
            "last_step_age_s": round(time.monotonic() - latest.last_step_at, 3),
            **{name: sum(status[name] for status in dp_ranks) for name in dp_ranks[0]},
            "step_latency_ms": round(latest.stats.last_step.total, 3),
            "step_phases_ms": {phase: round(ms, 3) for phase, ms in asdict(latest.stats.last_step).items()},
            "dp_ranks": dp_ranks,
            "ranks": [
                {"tp_rank": rank % tp, "dp_rank": rank // tp, "node_id": site.node_id, "pid": site.pid, "gpu": site.gpu}
                for rank, site in enumerate(self.info.sites)
            ],
        }
