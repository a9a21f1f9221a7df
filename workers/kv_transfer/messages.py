"""What the two sides tell each other. A hand-off goes by its request's id.

    prefill                             decode
       | -- Reserve -------------------> |   only from the prefill entrance
       | <----------------- KVRequest -- |   once it holds the blocks
       | == KVChunk, ChunkReceived ====> |   for each chunk of KV, from rank to rank
       | -- FirstToken ----------------> |   which commits it, and streams it at once
       | == KVChunk, ChunkReceived ====> |
       | -- TransferDone --------------> |   once the drafter is done too

Either may send `Cancel` at any time. The decode side then computes what it still lacks, if it still has the request.
"""

from dataclasses import dataclass
from typing import Any, Literal

from ..core.draft_tree import DraftTree
from ..core.outputs import RequestUpdate
from ..core.request import Request

Entrance = Literal["prefill", "decode"]
Heads = tuple[tuple[int, int], ...]
"""For each of a rank's pools, the start and the end of the KV heads that it holds."""


@dataclass(frozen=True)
class PeerInfo:
    """One TP group, as the other side needs to know it."""

    identity: str  # KV passes only between groups that have the same
    addresses: tuple[str, ...]  # by TP rank
    heads: tuple[Heads, ...]
    longest_prompt: int
    memory_domains: tuple[str, ...] = ()

    @property
    def leader(self) -> str:
        """The address of TP rank 0, which runs the connector."""
        return self.addresses[0]

    def can_share(self, other: "PeerInfo", num_prompt_tokens: int) -> bool:
        return self.identity == other.identity and num_prompt_tokens <= min(self.longest_prompt, other.longest_prompt)


@dataclass(frozen=True)
class Route:
    """What the ingress has chosen for a request."""

    partner: PeerInfo
    entrance: Entrance
    min_tokens: int  # with fewer uncached ones, the decode side computes them itself
    timeout: float  # seconds with no progress


@dataclass(frozen=True)
class Reserve:
    id: str


@dataclass(frozen=True)
class KVRequest:
    request: Request
    route: Route  # back to the decode side
    num_cached_blocks: int

    @property
    def id(self) -> str:
        return self.request.id


@dataclass(frozen=True)
class KVChunk:
    """One rank's part of a chunk for one other: by pool, the first head and [planes, blocks, heads]."""

    id: str
    first_block: int
    pools: dict[int, tuple[int, Any]]  # an array of bytes, or an `OnDevice`


@dataclass(frozen=True)
class ChunkReceived:
    """One of a chunk's parts is with its rank. The sender reports that to the decode side's leader."""

    id: str
    first_block: int
    num_blocks: int
    num_parts: int


@dataclass(frozen=True)
class FirstToken:
    update: RequestUpdate

    @property
    def id(self) -> str:
        return self.update.id


@dataclass(frozen=True)
class TransferDone:
    id: str
    num_drafter_tokens: int  # that the drafter's KV is valid for
    drafts: DraftTree


@dataclass(frozen=True)
class Cancel:
    id: str


Message = Reserve | KVRequest | ChunkReceived | FirstToken | TransferDone | Cancel
