"""Picks the rank for a prompt: where it has the least to compute and to wait for. Costs are in tokens of prefill."""

from statistics import fmean
from typing import NamedTuple

from ...workers.core.block_hasher import BlockHasher, short_name
from ...workers.core.request import Request
from .rank_client import MOST_BLOCKS, RankClient
from .replica_client import ReplicaClient

_TOKENS_PER_REQUEST = 64  # what sharing the steps with one more request costs
_MISS_WEIGHT = 2  # a token that is computed again also holds up the requests behind it, and evicts another's
_LEAST_SHARE = 1 / 8  # of a prompt. A shorter match is the chat template, and would draw everything to one rank.


class RoutingDecision(NamedTuple):
    rank: RankClient
    missing_tokens: int
    missing_blocks: list[int]


def blocks_of(request: Request, block_hasher: BlockHasher) -> list[int]:
    hashes = list[bytes]()
    count = (len(request.prompt) - 1) // block_hasher.block_size
    block_hasher.extend(hashes, request.prompt, request, min(count, MOST_BLOCKS))
    return [short_name(digest) for digest in hashes]


def choose(places: list[tuple[RankClient, ReplicaClient]], length: int, blocks: list[int]) -> RoutingDecision:
    """Of equals, the one whose cache has gone longest without a new prompt, so that all the caches fill."""
    usual_ms = fmean([rank.step_ms for rank, _ in places if rank.load and rank.step_ms] or [0.0])

    def decision_for(rank: RankClient) -> RoutingDecision:
        cached = rank.cached_blocks(blocks)
        return RoutingDecision(rank, length - cached * rank.endpoint.block_hasher.block_size, blocks[cached:])

    def cost(decision: RoutingDecision, replica: ReplicaClient) -> tuple[bool, float, int, float]:
        rank = decision.rank
        missing = decision.missing_tokens
        free = (rank.stats.kv_blocks_total - rank.stats.kv_blocks_used) * rank.endpoint.block_hasher.block_size
        must_queue = rank.load >= rank.endpoint.input_processor.max_num_seqs or (rank.load > 0 and missing > free)
        slowness = min(2.0, max(0.5, rank.step_ms / usual_ms)) if usual_ms and rank.step_ms else 1.0
        work = missing if length - missing >= _LEAST_SHARE * length else length
        waiting = rank.backlog_tokens + rank.load * _TOKENS_PER_REQUEST * slowness
        return must_queue, _MISS_WEIGHT * work + waiting, replica.load, rank.last_miss_at

    return min(((decision_for(rank), replica) for rank, replica in places), key=lambda pair: cost(*pair))[0]
