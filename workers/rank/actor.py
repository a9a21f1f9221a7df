"""The Ray actor that hosts a rank. Ray places and watches it; requests reach it over a socket of its own.

The replica imports this module only to name the class, and should not pay for torch: hence the late imports.
"""

import gc
import os
import tempfile
import threading
from typing import TYPE_CHECKING, Any

import ray

from ...parallel.heartbeat import Heartbeat
from ...parallel.transport import QueuedTransport
from ..checkpoint.checkpoint import Checkpoint
from ..core.config import EngineConfig
from ..core.outputs import EngineStats
from .protocol import Endpoint, RankInfo
from .ray_transport import deliver_to_actor
from .watchdog import RankHealth, read_health

if TYPE_CHECKING:
    from .loop import RankLoop

CONCURRENCY_GROUPS = {"watch": 1, "kv_transfer": 2}  # threads beside the loop's
# NCCL wants the ranks of a node to see each other's GPUs.
RUNTIME_ENV = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
# A chunk costs Serve some 3 ms on the kernels' cores, and a reader sees no more than 20 of them a second.
_CPU_STREAM_INTERVAL_S = 0.05


class RankActor:
    def __init__(self, name: str) -> None:
        self._heartbeat = Heartbeat()
        self._transport = QueuedTransport(name, deliver_to_actor)
        self._loop: RankLoop | None = None
        self._loop_thread: int | None = None

    def locate(self) -> RankInfo:
        return current_rank_info()

    def open_rendezvous(self, one_machine: bool) -> str:
        from ...parallel.rendezvous import Rendezvous

        self._rendezvous = Rendezvous(self.locate().host, one_machine)
        return self._rendezvous.address

    def start(self, config: EngineConfig, rank: int, rendezvous: str | None) -> Endpoint | None:
        """Each TP rank 0 returns where it takes requests."""
        from ...parallel.mesh import lone_mesh
        from ...parallel.rendezvous import Member, join
        from ..engine.startup import pick_device, start_engine
        from .follower import start_follower
        from .loop import RankLoop

        self._loop_thread = threading.get_ident()
        info = self.locate()
        checkpoint = Checkpoint(config)
        device = pick_device(config, info.gpu)
        if rendezvous is None:
            mesh = lone_mesh(device, self._heartbeat)
        else:
            member = Member(rank, info.host, info.node_id, device, ordered=config.deterministic)
            mesh = join(rendezvous, checkpoint.layout, member, self._heartbeat)
        if mesh.tp.rank:
            self._run = start_follower(config, checkpoint, mesh, transport=self._transport).run
            return None
        engine = start_engine(config, checkpoint, mesh, transport=self._transport)
        self._summary = engine.summary
        self._loop = RankLoop(engine, mesh, info.host, _CPU_STREAM_INTERVAL_S if device.type == "cpu" else 0.0)
        self._run = self._loop.run
        return self._loop.endpoint

    def summary(self) -> str:
        return self._summary

    def run(self) -> None:
        gc.collect()
        gc.freeze()  # or a full collection would walk all of torch's objects in the middle of a stream
        self._run()

    @ray.method(concurrency_group="watch")
    def health(self) -> RankHealth:
        return read_health(self._heartbeat, self._loop_thread)

    @ray.method(concurrency_group="watch")
    def stats(self) -> EngineStats | None:
        return self._loop.stats if self._loop else None

    @ray.method(concurrency_group="watch")
    def drain(self) -> bool:
        """Returns whether it is done."""
        return self._loop is None or self._loop.drain()

    @ray.method(concurrency_group="kv_transfer")
    def deliver(self, message: Any) -> None:
        self._transport.receive(message)


def current_rank_info() -> RankInfo:
    node_id = ray.get_runtime_context().get_node_id()
    host = ray.util.get_node_ip_address()
    folder = os.stat(tempfile.gettempdir())
    return RankInfo(node_id, host, os.getpid(), _assigned_gpu(), f"{host} {folder.st_dev} {folder.st_ino}")


def _assigned_gpu() -> int | None:
    """As torch counts: Ray's id is an entry of any outer mask, and torch wants the position in it."""
    if not (assigned := ray.get_gpu_ids()):
        return None
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    return mask.split(",").index(str(assigned[0])) if mask else int(assigned[0])
