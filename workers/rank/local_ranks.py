"""Tensor parallelism with no Ray: the caller's process is rank 0, and the other ranks are its children."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ... import __file__ as _package_file
from ...parallel.heartbeat import Heartbeat, RankLost
from ...parallel.mesh import Mesh
from ...parallel.rendezvous import Member, Rendezvous, join
from ..checkpoint.checkpoint import Checkpoint
from ..core.config import EngineConfig
from ..core.errors import StartupError
from ..engine.startup import pick_device
from .follower import start_follower

_READY = b"ready\n"


class LocalRanks:
    """The children end with this object, or with the process."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        for rank in reversed(range(checkpoint.layout.ranks)):
            pick_device(config, rank)  # fails here, with nothing started, if a GPU is missing
        rendezvous = Rendezvous("127.0.0.1", one_machine=True)
        children: list[subprocess.Popen[bytes]] = []
        self.close = weakref.finalize(self, _kill, children)
        search_path = os.pathsep.join([str(Path(_package_file).parents[1]), os.environ.get("PYTHONPATH", "")])
        for rank in range(1, checkpoint.layout.ranks):
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": search_path.rstrip(os.pathsep), "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )
            children.append(child)
            assert child.stdin
            pickle.dump((config, checkpoint, rendezvous.address, rank), child.stdin)
            child.stdin.flush()
        if not all(child.stdout and _READY in child.stdout for child in children):
            raise StartupError("a tensor-parallel rank did not start; its error is printed above")
        self.mesh = _join(config, checkpoint, rendezvous.address, 0)
        for child in children:
            threading.Thread(target=_after, args=(child.wait, self.mesh.tp.abort), daemon=True).start()


def _join(config: EngineConfig, checkpoint: Checkpoint, address: str, rank: int) -> Mesh:
    member = Member(rank, "127.0.0.1", "here", pick_device(config, rank), ordered=config.deterministic)
    return join(address, checkpoint.layout, member, Heartbeat())


def _after(wait: Callable[[], object], action: Callable[[], object]) -> None:
    wait()
    action()


def _kill(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        with child:
            child.kill()


def _run_child() -> None:
    config, checkpoint, address, rank = pickle.load(sys.stdin.buffer)
    parent_gone = partial(os.read, sys.stdin.fileno(), 1)
    threading.Thread(target=_after, args=(parent_gone, partial(os._exit, 0)), daemon=True).start()
    pick_device(config, rank)
    os.write(sys.stdout.fileno(), _READY)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe from here on
    with contextlib.suppress(RankLost):
        mesh = _join(config, checkpoint, address, rank)
        start_follower(config, checkpoint, mesh).run()


if __name__ == "__main__":
    _run_child()
