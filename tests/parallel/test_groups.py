"""Each transport against plain torch on the same tensors."""

import gc
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed

from outrider.parallel import rendezvous, shared_memory
from outrider.parallel.layout import Layout
from outrider.parallel.pulse import Pulse, RankLost
from outrider.parallel.rendezvous import Member, Rendezvous, join
from tests.ranks import in_thread, meshes_for, together

ROWS = [3, 6, 1200]  # the last does not fit a slot of the shared memory


@pytest.fixture(scope="module", params=["aaa", "aab"], ids=["shared memory", "gloo"])
def groups(request):
    return [mesh.tp for mesh in meshes_for(Layout(tp=3), request.param)]


def tensors(rows):
    return list(torch.randn(3, rows, 250, generator=torch.Generator().manual_seed(rows)))


def every_collective(group, parts):
    own = parts[group.rank]
    gathered = [group.all_gather(own, dim) for dim in (0, 1)]
    return [group.all_reduce(own.clone()), group.reduce_scatter(own), group.broadcast(own.clone()), *gathered]


def expected(rank, parts):
    total = parts[0] + parts[1] + parts[2]
    return [total, total.chunk(3)[rank], parts[0], torch.cat(parts), torch.cat(parts, 1)]


@pytest.mark.parametrize("rows", ROWS)
def test_sums_are_in_the_order_of_the_ranks(groups, rows):
    parts = tensors(rows)
    for rank, results in enumerate(together(lambda group: every_collective(group, parts), groups)):
        assert all(map(torch.equal, results, expected(rank, parts)))


def test_the_calls_that_nccl_gets_are_right_on_gloo():
    store, parts = distributed.HashStore(), tensors(6)
    backends = together(lambda rank: rendezvous._gloo(store, "127.0.0.1", rank, 3), range(3))
    groups = [
        rendezvous.Group("TP", rendezvous.Pulse(), rank, 3, rendezvous.Links(backend.exchange, backend))
        for rank, backend in enumerate(backends)
    ]
    for rank, results in enumerate(together(lambda group: every_collective(group, parts), groups)):
        torch.testing.assert_close(results, expected(rank, parts))


def groups_that_share_a_device(ordered):
    address = Rendezvous("127.0.0.1", one_machine=True).address
    members = [Member(rank, "127.0.0.1", "a", torch.device("cpu"), ordered, shares_device=True) for rank in range(3)]
    return together(lambda member: join(address, Layout(tp=3), member, Pulse()).tp, members)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_ordered_sums_on_a_device_are_wide_and_in_the_order_of_the_ranks(dtype):
    parts = [(100 * part).to(dtype) for part in tensors(6)]
    groups = groups_that_share_a_device(ordered=True)
    for rank, results in enumerate(together(lambda group: every_collective(group, parts), groups)):
        exact = [one.to(dtype) for one in expected(rank, [part.float() for part in parts])]
        torch.testing.assert_close(results, exact, rtol=0, atol=0)


def test_ranks_that_share_a_device_use_gloo_which_no_graph_can_hold():
    groups, parts = groups_that_share_a_device(ordered=False), [part.bfloat16() for part in tensors(6)]
    assert not any(group.capturable for group in groups)
    for rank, results in enumerate(together(lambda group: every_collective(group, parts), groups)):
        torch.testing.assert_close(results, expected(rank, parts), rtol=0.02, atol=0.05)


def test_the_file_that_nccl_needs_is_removed_at_exit(tmp_path):
    script = """
import ctypes, os, torch
from outrider.parallel import layout, pulse, rendezvous
address = rendezvous.Rendezvous("127.0.0.1", one_machine=True).address
member = rendezvous.Member(0, "127.0.0.1", "a", torch.device("cuda"))
mesh = rendezvous.join(address, layout.Layout(), member, pulse.Pulse())
held = torch.distributed.FileStore(address)  # as NCCL's threads hold theirs, past the end
ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))
print(os.path.exists(address))
import time; time.sleep(0.5)  # a gloo thread that still holds a tensor at exit can abort the process
"""
    root, environment = Path(__file__).parents[2], {**os.environ, "TMPDIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=root, env=environment, text=True, timeout=120)
    assert (output.split()[-1], list(tmp_path.glob("outrider-*"))) == ("True", [])


def test_a_fast_rank_never_overwrites_what_a_slow_one_is_reading(groups):
    def count(group):
        return [group.all_reduce(torch.full((500,), float(turn + group.rank))).mean().item() for turn in range(300)]

    assert together(count, groups) == [[3.0 * turn + 3 for turn in range(300)]] * 3


def test_messages_of_any_length(groups):
    values = [None, (1, [2.5, "three"]), b"x" * 3_000_000]
    assert together(lambda group: group.share(values[group.rank], "a test"), groups) == [values] * 3


def test_a_rank_that_has_gone_is_noticed_in_a_collective_and_in_sleep():
    *survivors, lost = meshes_for(Layout(tp=1, dp=3))
    del lost
    gc.collect()
    with pytest.raises(RankLost):
        in_thread(survivors[0].doorbell.has_rung, 0, True).result(30)
    for waiting in [in_thread(mesh.dp.all_reduce, torch.ones(1)) for mesh in survivors]:
        with pytest.raises(RankLost):
            waiting.result(30)


def test_no_file_is_left_and_gloo_stands_in_where_memory_cannot_be_shared(tmp_path, monkeypatch, caplog):
    for folder, warnings in ((tmp_path, 0), (tmp_path / "missing", 2)):
        monkeypatch.setattr(shared_memory, "_FOLDER", folder)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        with caplog.at_level(logging.WARNING):
            meshes = meshes_for(Layout(tp=2))
        assert together(lambda mesh: mesh.tp.all_reduce(torch.ones(1)).item(), meshes) == [2, 2]
        assert (len(caplog.records), list(tmp_path.iterdir())) == (warnings, [])


def test_on_one_machine_nccl_and_gloo_are_given_only_loopback(monkeypatch):
    interfaces = []
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    monkeypatch.setattr(rendezvous, "_nccl", lambda *_: interfaces.append(os.environ["NCCL_SOCKET_IFNAME"]))
    address = Rendezvous("no host", one_machine=True).address
    members = [Member(rank, "no host", "node", torch.device("cuda", rank)) for rank in range(2)]
    together(lambda member: join(address, Layout(tp=2), member, Pulse()), members)
    assert interfaces == ["=lo", "=lo"]
