"""Checks the collectives between two processes on this machine, over loopback. Both are children, so a hang can end."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import torch

from .... import __file__ as _package_file
from ....kernels.checks.findings import CheckResult
from ....parallel.group import Group
from ....parallel.heartbeat import Heartbeat
from ....parallel.layout import ParallelConfig
from ....parallel.rendezvous import Member, Rendezvous, join

_LOOPBACK = "127.0.0.1"
_PATIENCE_SECONDS = 120


def check_collectives(device: torch.device) -> CheckResult:
    on_gpus = device.type == "cuda" and torch.cuda.device_count() > 1
    name = f"collectives of two {'GPU' if on_gpus else 'CPU'} ranks"
    address = Rendezvous(_LOOPBACK, one_machine=True).address
    search_path = os.pathsep.join(filter(None, [str(Path(_package_file).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "GLOO_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        stack.callback(Path(address).unlink, missing_ok=True)
        logs = [stack.enter_context(TemporaryFile("w+", errors="replace")) for _ in range(2)]
        ranks = []
        for rank, log in enumerate(logs):
            command = [sys.executable, "-P", "-m", __name__, address, str(rank), f"cuda:{rank}" if on_gpus else "cpu"]
            ranks.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=environment)))
            stack.callback(ranks[-1].kill)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (codes := [rank.poll() for rank in ranks]) != [0, 0]:
            for rank, (code, log) in enumerate(zip(codes, logs, strict=True)):
                if code:
                    log.seek(0)
                    last_words = log.read().strip().rpartition("\n")[2] or f"it ended with the code {code}"
                    return CheckResult(name, False, f"rank {rank}: {last_words}")
            if time.monotonic() > deadline:
                return CheckResult(name, False, f"they did not finish in {_PATIENCE_SECONDS} s")
            time.sleep(0.05)
    return CheckResult(name, True, "give the known results")


def wrong_collectives(pair: Group, device: torch.device) -> list[str]:
    """The numbers are whole and small, so every sum is exact."""
    base = torch.arange(4 * 1000, dtype=torch.float32, device=device).view(4, 1000)
    parts = [base + 1, 2 * base]
    local = parts[pair.rank]
    total = parts[0] + parts[1]
    results = {
        "all_reduce": (pair.all_reduce(local.clone()), total),
        "broadcast": (pair.broadcast(local.clone()), parts[0]),
        "all_gather": (pair.all_gather(local, 1), torch.cat(parts, 1)),
        "reduce_scatter": (pair.reduce_scatter(local), total.chunk(2)[pair.rank]),
    }
    return [name for name, (actual, expected) in results.items() if not torch.equal(actual, expected)]


def _run_rank(address: str, rank: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    mesh = join(address, ParallelConfig(tp=2), Member(rank, _LOOPBACK, "here", device), Heartbeat())
    wrong = wrong_collectives(mesh.tp, device)
    mesh.world.all_gather_object(0, "farewells")  # neither leaves while the other still reads
    if wrong:
        print(f"wrong results from {', '.join(wrong)}", flush=True)
    os._exit(bool(wrong))  # NCCL's teardown can wait for a rank that has gone


if __name__ == "__main__":
    _run_rank(sys.argv[1], int(sys.argv[2]), torch.device(sys.argv[3]))
