"""Pairs a long prompt with a prefill replica. The two replicas do the hand-off between themselves."""

from dataclasses import dataclass

from ...workers.core.outputs import RequestUpdate
from ...workers.core.request import Request
from ...workers.kv_transfer.messages import Entrance, Route
from ...workers.rank.protocol import Prefill, Recall
from .policy import RoutingDecision, choose
from .rank_client import RankClient
from .replica_client import ReplicaClient
from .replica_pool import ReplicaDiscovery, ReplicaPool


@dataclass(frozen=True)
class HandoffTerms:
    entrance: Entrance
    min_tokens: int
    timeout: float


class Prefills:
    def __init__(self, discovery: ReplicaDiscovery, vocabulary: str, terms: HandoffTerms) -> None:
        self.pool = ReplicaPool(discovery, vocabulary, self)
        self._terms = terms
        self._pairs: dict[str, tuple[RankClient, RankClient]] = {}  # the prefill and the decode side, to the end

    def arrange(self, samples: list[Request], decode: RoutingDecision, blocks: list[int]) -> dict[str, Route]:
        """The decode side's routes for samples of one prompt. The later ones need theirs only if the first ends."""
        first = samples[0]
        decode_peer = decode.rank.endpoint.partner
        terms = self._terms
        if decode_peer is None or first.beams or first.reply or decode.missing_tokens < terms.min_tokens:
            return {}
        self.pool.wake()
        peers = {place: place[0].endpoint.partner for place in self.pool.places}
        able = [place for place, peer in peers.items() if peer and peer.can_share(decode_peer, len(first.prompt))]
        if not able:
            return {}
        rank, tokens, missing_blocks = choose(able, len(first.prompt), blocks)
        assert rank.endpoint.partner is not None
        rank.unfinished[first.id] = 1
        rank.expect(first.id, tokens, missing_blocks)
        self._pairs |= dict.fromkeys((request.id for request in samples), (rank, decode.rank))
        if terms.entrance == "prefill":
            rank.send(Prefill(first, Route(decode_peer, "prefill", terms.min_tokens, terms.timeout)))
        routes = {}
        for sample in samples:
            entrance = terms.entrance if sample is first else "decode"
            routes[sample.id] = Route(rank.endpoint.partner, entrance, terms.min_tokens, terms.timeout)
        return routes

    def release(self, update: RequestUpdate) -> None:
        """Once the decode side answers, the request no longer counts as load on the prefill side."""
        pair = self._pairs.get(update.id)
        if pair is None:
            return
        prefill, _ = pair
        prefill.forget(update.id)
        if update.finish:
            del self._pairs[update.id]

    def abort(self, request_id: str) -> None:
        if pair := self._pairs.pop(request_id, None):
            pair[0].abort([request_id])

    def replica_ready(self, replica: ReplicaClient) -> None:
        """Nothing waits for one."""

    def replica_lost(self, replica: ReplicaClient) -> None:
        for request_id, (prefill, decode) in list(self._pairs.items()):
            if prefill in replica.ranks:
                del self._pairs[request_id]
                decode.send(Recall([request_id]))

    def deliver(self, update: RequestUpdate) -> None:
        """Tokens come from the decode side alone."""
