"""A replica's ranks as threads of the test, joined by the real collectives."""

import contextlib
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import torch
from torch import distributed

from outrider.parallel import rendezvous, shared_memory
from outrider.parallel.group import Group, Links
from outrider.parallel.heartbeat import Heartbeat, RankLost
from outrider.parallel.rendezvous import Member, Rendezvous, join
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.engine.startup import start_engine
from outrider.workers.rank.follower import start_follower
from tests.tiny import config_for, requests_of

shared_memory._SPIN_S = 0  # a thread that spins only keeps the GIL from the peer that it waits for


def in_thread(function, *arguments):
    """A daemon, so that a test that deadlocks fails and the run goes on."""
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def together(function, items):
    return [future.result(180) for future in [in_thread(function, item) for item in items]]


def meshes_for(layout, nodes=None, device="cpu", **options):
    """`nodes` has a letter for each rank."""
    address, nodes = Rendezvous("127.0.0.1", one_machine=True).address, nodes or "a" * layout.ranks
    members = [Member(rank, "127.0.0.1", node, torch.device(device), **options) for rank, node in enumerate(nodes)]
    return together(lambda member: join(address, layout, member, Heartbeat()), members)


class Replica:
    def __init__(self, model, proposer=None, nodes=None, ops_of=lambda rank: None, recorder=None, **settings):
        config = config_for(model, **{"cpu_threads": 1, "max_num_batched_tokens": 32} | settings)
        checkpoint = Checkpoint(config)
        self.meshes = meshes_for(checkpoint.layout, nodes, config.device, shares_device=config.device == "cuda")

        def start(mesh):
            ops = ops_of(mesh.world.rank)
            if mesh.tp.rank:
                return start_follower(config, checkpoint, mesh, ops, recorder)
            return start_engine(config, checkpoint, mesh, ops, proposer, recorder)

        ranks, tp = together(start, self.meshes), config.tensor_parallel_size
        self.engines = ranks[::tp]
        self.followed = {rank: [] for rank in range(len(ranks)) if rank % tp}  # each follower's accepted tokens
        for rank, accepted in self.followed.items():
            in_thread(_follow, ranks[rank], accepted)

    def run(self, *jobs_by_dp_rank):
        """Returns the replies in the order of the jobs, once the group is asleep again and clean."""
        replies = {}
        batches = [
            [request for job in jobs for request in requests_of(self.engines[0], job)] for jobs in jobs_by_dp_rank
        ]

        def drive(dp_rank):
            engine = self.engines[dp_rank]
            for request in batches[dp_rank]:
                engine.add(request)
            while not engine.has_work:  # until it is woken
                engine.step()
            while engine.has_work:
                for update in engine.step():
                    update.merge_into(replies)
            assert engine.stats().kv_blocks_used == 0

        together(drive, range(len(self.engines)))
        return [replies[request.id] for batch in batches for request in batch]


def _follow(follower, accepted):
    with contextlib.suppress(RankLost):
        while True:
            accepted += [one.tokens for one in follower.runner.collect(follower.step()).accepted]


def lone_nccl_group(device, ordered=False):
    """A group of one whose tensors do go through NCCL, so that one GPU is enough to check the collectives."""
    rendezvous._keep_nccl_on_loopback()
    tensors = rendezvous._nccl(distributed.HashStore(), device, 0, 1, ordered)
    hosts = SimpleNamespace(all_gather_bytes=lambda own: own[None], broadcast_bytes=lambda data: data)
    return Group("TP", Heartbeat(), links=Links(hosts, tensors, capturable=True))
