"""The collectives on device tensors, as far as one GPU can show."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from outrider.parallel.heartbeat import Heartbeat
from outrider.parallel.layout import ParallelConfig
from outrider.parallel.rendezvous import Member, Rendezvous, join
from tests.ranks import lone_nccl_group

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = torch.device("cuda", 0)


def every_collective(group, x):
    return [group.all_reduce(x.clone()), group.reduce_scatter(x), group.broadcast(x.clone()), group.all_gather(x, 1)]


@pytest.mark.parametrize("ordered", [False, True])
def test_a_graph_replays_the_collectives_of_nccl(ordered):
    group, x = lone_nccl_group(DEVICE, ordered), torch.zeros(4, 64, dtype=torch.bfloat16, device=DEVICE)
    every_collective(group, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog polls from another thread
        results = every_collective(group, x)
    x.normal_()
    graph.replay()
    assert all(torch.equal(result, x) for result in results)


@pytest.mark.parametrize("ordered", [False, True])
def test_two_ranks_share_the_gpu(ordered):
    address = Rendezvous("127.0.0.1", one_machine=True).address
    parts = torch.randn(2, 4, 64, device=DEVICE).bfloat16()

    def run(rank):
        mesh = join(
            address,
            ParallelConfig(tp=2),
            Member(rank, "127.0.0.1", "a", DEVICE, ordered, shares_device=True),
            Heartbeat(),
        )
        return mesh, every_collective(mesh.tp, parts[rank])

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(run, range(2)))
    total = parts[0] + parts[1]
    for rank, (_, results) in enumerate(ranks):
        torch.testing.assert_close(results, [total, total.chunk(2)[rank], parts[0], torch.cat(list(parts), 1)])
