"""The messages between an ingress and a rank: length-prefixed MessagePack on one TCP connection.

A Ray call for each step would take a millisecond or more from the cores and the GIL that the step needs.
"""

import struct
from dataclasses import dataclass

import msgspec

from ..core.block_hasher import BlockHasher
from ..core.config import Role
from ..core.input_processor import InputProcessor
from ..core.metrics import EngineMetrics
from ..core.outputs import EngineStats, RequestUpdate
from ..core.request import Request
from ..kv_transfer.messages import PeerInfo, Route
from .repeats import Repeats

HEADER = struct.Struct("<I")
SECRET_BYTES = 32


@dataclass(frozen=True)
class Endpoint:
    """Travels through Ray, so only members of the cluster learn the secret that opens a connection."""

    host: str
    port: int
    secret: bytes
    input_processor: InputProcessor
    fingerprint: str
    vocabulary: str
    block_hasher: BlockHasher
    is_hybrid: bool  # then a cached prefix counts only as far as its last checkpoint
    partner: PeerInfo | None  # if it takes part in hand-offs


@dataclass(frozen=True)
class RankInfo:
    node_id: str
    host: str
    pid: int
    gpu: int | None
    machine: str  # ranks with the same one have the same temporary folder


@dataclass(frozen=True)
class ReplicaInfo:
    id: str
    role: Role
    sites: list[RankInfo]  # by rank
    endpoints: list[Endpoint]  # by DP rank


class Submit(msgspec.Struct, tag=True):
    requests: list[Request]
    sent_at: float  # wall-clock time; the rank reads only between steps, and that wait is part of the queueing
    routes: dict[str, Route]  # of those whose prompts a prefill replica is to compute
    repeated: dict[str, list[str]] = msgspec.field(default_factory=dict)  # by request: what `Repeats` has left out


class Prefill(msgspec.Struct, tag=True):
    request: Request
    route: Route
    repeated: list[str] = msgspec.field(default_factory=list)


class Recall(msgspec.Struct, tag=True):
    """Cancels these requests' hand-offs, since their prefill replica has been lost."""

    ids: list[str]


class Abort(msgspec.Struct, tag=True):
    ids: list[str]


class Profile(msgspec.Struct, tag=True):
    steps: int  # with none, it only calls the last one off


class EngineOutputs(msgspec.Struct):
    updates: list[RequestUpdate]
    stats: EngineStats
    others: int  # requests from other ingresses
    draining: bool
    cached: dict[int, bool]  # blocks that have joined or left the prefix cache
    engine_metrics: EngineMetrics | None
    traces: list[bytes]


Command = Submit | Prefill | Recall | Abort | Profile
decode_command = msgspec.msgpack.Decoder(Command).decode
decode_outputs = msgspec.msgpack.Decoder(EngineOutputs).decode


def pack(command: Command, repeats: Repeats) -> Command:
    """Leaves out of its requests what the other end has just had."""
    match command:
        case Submit(requests, sent_at, routes):
            packed = [repeats.leave_out(request) for request in requests]
            repeated = {request.id: paths for request, paths in packed}
            return Submit([request for request, _ in packed], sent_at, routes, repeated)
        case Prefill(request, route):
            request, paths = repeats.leave_out(request)
            return Prefill(request, route, paths)
    return command


def unpack(command: Command, repeats: Repeats) -> Command:
    match command:
        case Submit(requests, sent_at, routes, repeated):
            whole = [repeats.put_back(request, repeated.get(request.id, [])) for request in requests]
            return Submit(whole, sent_at, routes)
        case Prefill(request, route, paths):
            return Prefill(repeats.put_back(request, paths), route)
    return command


def frame(message: Command | EngineOutputs) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
