"""A line now and then on what the whole deployment is doing."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence

from .rank_client import RankClient
from .router import Router

logger = logging.getLogger(__name__)
PERIOD_S = 10.0


async def log_stats(router: Router) -> None:
    """It runs for ever, and is silent while the server is idle."""
    before = _counts_by_rank(router)
    then = time.monotonic()
    while True:
        await asyncio.sleep(PERIOD_S)
        counts = _counts_by_rank(router)
        now = time.monotonic()
        # By rank, since a rank's counts go when it goes.
        gained = sum((total - before.get(rank, Counter()) for rank, total in counts.items()), Counter[str]())
        ranks = list(counts)
        if gained or any(rank.stats.running or rank.stats.waiting for rank in ranks):
            logger.info(_line(gained, now - then, ranks))
        before = counts
        then = now


def _counts_by_rank(router: Router) -> dict[RankClient, Counter[str]]:
    """A prefill replica's requests are those of a decode replica, and would count twice."""
    replicas = (replica for replica in router.replicas if replica.info.role != "prefill")
    return {rank: _counts_of(rank) for replica in replicas for rank in replica.ranks}


def _counts_of(rank: RankClient) -> Counter[str]:
    metrics = rank.engine_metrics
    return Counter(
        prompt=metrics.prompt_tokens,
        cached=metrics.cached_tokens,
        generated=metrics.generation_tokens,
        drafted=sum(metrics.drafted),
        accepted=sum(map(sum, metrics.accepted)),
    )


def _line(gained: Counter[str], seconds: float, ranks: Sequence[RankClient]) -> str:
    stats = [rank.stats for rank in ranks]
    kv_use = _share(sum(one.kv_blocks_used for one in stats), sum(one.kv_blocks_total for one in stats))
    return (
        f"prompt {gained['prompt'] / seconds:.1f} tokens/s, generation {gained['generated'] / seconds:.1f} tokens/s, "
        f"running {sum(one.running for one in stats)}, waiting {sum(one.waiting for one in stats)}, "
        f"KV cache {kv_use}, prefix hits {_share(gained['cached'], gained['prompt'])}, "
        f"drafts accepted {_share(gained['accepted'], gained['drafted'])}"
    )


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"
