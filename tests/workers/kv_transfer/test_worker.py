from hypothesis import given
from hypothesis import strategies as st

from outrider.parallel.layout import shard_heads
from outrider.workers.kv_transfer.worker import split_heads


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
