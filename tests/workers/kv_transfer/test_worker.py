import torch
from hypothesis import given
from hypothesis import strategies as st

from outrider.parallel.layout import shard_heads
from outrider.parallel.mesh import lone_mesh
from outrider.workers.kv_transfer.worker import KVConnectorWorker, split_heads
from outrider.workers.layers.kv_cache import Pool
from tests.workers.kv_transfer.fake_transport import FakeTransport, SeededNetwork


@given(st.integers(1, 8), st.integers(1, 4), st.data())
def test_each_rank_gets_each_of_its_heads_once_from_a_rank_that_has_it(kv_heads, group, data):
    def holdings():
        size = data.draw(st.integers(1, kv_heads * group))
        spans = [shard_heads(kv_heads * group, kv_heads, rank, size)[1] for rank in range(size)]
        return tuple(((span.start, span.stop), (0, 1)) for span in spans)

    senders, receivers = holdings(), holdings()
    got = [[] for _ in receivers]
    for (sender, receiver), parts in split_heads(senders, receivers).items():
        for pool, heads in parts:
            assert set(heads) <= set(range(*senders[sender][pool]))
            got[receiver] += [(pool, head) for head in heads]
    assert [sorted(one) for one in got] == [
        [(pool, head) for pool, span in enumerate(held) for head in range(*span)] for held in receivers
    ]


def test_exporting_some_of_the_heads_reads_only_their_blocks():
    pages = torch.arange(8.0).view(1, 1, 2, 4).expand(2, 2**40, 2, 4)  # no machine could copy it
    transport = FakeTransport(SeededNetwork(), "here")
    worker = KVConnectorWorker(transport, [Pool(pages)], lone_mesh(pages.device).tp, "identity", 100)
    exported = worker._gather(0, range(1, 2), torch.tensor([5]), to_host=True)
    assert exported.data.flatten().tolist() == [4, 5, 6, 7] * 2
