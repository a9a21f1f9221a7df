"""The Ray actor that hosts a rank. Ray places and watches it; requests reach it over its own channel.

The replica imports this module only to name the class, and should not pay for torch: hence the late imports.
"""

import gc
import os
import tempfile
import threading
from typing import TYPE_CHECKING, Any

import ray

from ...parallel.heartbeat import Pulse
from ...parallel.transport import Post
from ..checkpoint.checkpoint import Checkpoint
from ..core.config import EngineConfig
from ..core.outputs import EngineStats
from .protocol import Endpoint, RankSite
from .ray_transport import deliver_to_actor
from .watchdog import Vitals, read_vitals

if TYPE_CHECKING:
    from .loop import RankLoop

CONCURRENCY_GROUPS = {"watch": 1, "post": 2}  # threads beside the loop's
# NCCL wants the ranks of a node to see each other's GPUs.
RUNTIME_ENV = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


class RankActor:
    def __init__(self, name: str) -> None:
        self._pulse = Pulse()
        self._post = Post(name, deliver_to_actor)
        self._loop: RankLoop | None = None
        self._thread: int | None = None

    def locate(self) -> RankSite:
        return own_site()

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

        self._thread, site, checkpoint = threading.get_ident(), self.locate(), Checkpoint(config)
        device = pick_device(config, site.gpu)
        if rendezvous is None:
            mesh = lone_mesh(device, self._pulse)
        else:
            member = Member(rank, site.host, site.node_id, device, ordered=config.deterministic)
            mesh = join(rendezvous, checkpoint.layout, member, self._pulse)
        if mesh.tp.rank:
            self._run = start_follower(config, checkpoint, mesh, post=self._post).run
            return None
        engine = start_engine(config, checkpoint, mesh, post=self._post)
        self._summary = engine.summary
        self._loop = RankLoop(engine, mesh, site.host)
        self._run = self._loop.run
        return self._loop.endpoint

    def summary(self) -> str:
        return self._summary

    def run(self) -> None:
        gc.collect()
        gc.freeze()  # or a full collection would walk all of torch's objects in the middle of a stream
        self._run()

    @ray.method(concurrency_group="watch")
    def vitals(self) -> Vitals:
        return read_vitals(self._pulse, self._thread)

    @ray.method(concurrency_group="watch")
    def stats(self) -> EngineStats | None:
        return self._loop.stats if self._loop else None

    @ray.method(concurrency_group="watch")
    def drain(self) -> bool:
        """Returns whether it is done."""
        return self._loop is None or self._loop.drain()

    @ray.method(concurrency_group="post")
    def deliver(self, message: Any) -> None:
        self._post.receive(message)


def own_site() -> RankSite:
    node_id, host = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
    folder = os.stat(tempfile.gettempdir())
    return RankSite(node_id, host, os.getpid(), _assigned_gpu(), f"{host} {folder.st_dev} {folder.st_ino}")


def _assigned_gpu() -> int | None:
    """As torch counts: Ray's id is an entry of any outer mask, and torch wants the position in it."""
    if not (assigned := ray.get_gpu_ids()):
        return None
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    return mask.split(",").index(str(assigned[0])) if mask else int(assigned[0])
