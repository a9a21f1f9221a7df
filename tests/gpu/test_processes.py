"""A rank's loop in a process of its own, spoken to as an ingress does; and a hand-off on one card."""

import multiprocessing
import pickle
import socket
import time

import pytest
import torch

from outrider.parallel.mesh import lone_mesh
from outrider.parallel.transport import QueuedTransport
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.engine.startup import pick_device, start_engine
from outrider.workers.kv_transfer import worker
from outrider.workers.kv_transfer.device_memory import OnDevice
from outrider.workers.kv_transfer.messages import KVChunk, Route
from tests.gpu.test_engine import JOBS, PLAIN, SMALL, started
from tests.tiny import answers, config_for, requests_of, run

SPAWN = multiprocessing.get_context("spawn")


def serve(model, device, pipe):
    from outrider.workers.rank.loop import RankLoop

    config = config_for(model, device=device, **SMALL)
    mesh = lone_mesh(pick_device(config))
    loop = RankLoop(start_engine(config, Checkpoint(config), mesh), mesh, "127.0.0.1")
    pipe.send(loop.endpoint)
    loop.run()


def test_a_rank_answers_over_its_socket(tiny_model, gpu):
    pytest.importorskip("msgspec")
    from outrider.workers.rank.protocol import HEADER, Submit, decode_outputs, frame

    ours, theirs = SPAWN.Pipe()
    (rank := SPAWN.Process(target=serve, args=(tiny_model, gpu.type, theirs), daemon=True)).start()
    theirs.close()
    try:
        expected, endpoint, replies = run(started(tiny_model, gpu, **PLAIN), *JOBS), ours.recv(), {}
        requests = [request for job in JOBS for request in endpoint.input_processor.requests(*job)]
        with socket.create_connection((endpoint.host, endpoint.port), 60) as line, line.makefile("rb") as incoming:
            line.sendall(endpoint.secret + frame(Submit(requests, time.time(), {})))
            while sum(bool(reply.finish) for reply in replies.values()) < len(requests):
                (size,) = HEADER.unpack(incoming.read(HEADER.size))
                for update in decode_outputs(incoming.read(size)).updates:
                    update.merge_into(replies)
    finally:
        rank.kill()
    assert [replies[request.id].tokens for request in requests] == [reply.tokens for reply in expected]


def add_up(handle, pipe):
    pipe.send(pickle.loads(handle).tensor.sum().item())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU's memory has such handles")
def test_another_process_reads_a_chunk_through_its_handle(gpu):
    chunk, (ours, theirs) = OnDevice(torch.ones(1 << 20, device=gpu)), SPAWN.Pipe()
    torch.cuda.synchronize()
    handle = pickle.dumps(chunk)
    SPAWN.Process(target=add_up, args=(handle, theirs), daemon=True).start()
    theirs.close()
    assert len(handle) < 4096 and ours.recv() == 1 << 20


def test_a_handoff_between_two_engines_stays_on_the_device(tiny_model, gpu, monkeypatch):
    if gpu.type == "cpu":
        monkeypatch.setattr(worker, "memory_domain", lambda device: "here")
    transports, carried, engines, replies = {}, [], {}, {}

    def deliver(address, message):
        carried.append(message)
        transports[address].receive(message)

    for role in ("prefill", "decode"):
        config, transports[role] = (
            config_for(tiny_model, device=gpu.type, role=role, **SMALL),
            QueuedTransport(role, deliver),
        )
        engines[role] = start_engine(config, Checkpoint(config), lone_mesh(gpu), transport=transports[role])
    requests = [request for job in JOBS[1:] for request in requests_of(engines["decode"], job)]
    for request in requests:
        engines["decode"].add(request, route=Route(engines["prefill"].connector.peer_info, "decode", 1, 60))
    while sum(bool(reply.finish) for reply in replies.values()) < len(requests):
        engines["prefill"].step()
        for update in engines["decode"].step():
            update.merge_into(replies)
    assert answers(replies[request.id] for request in requests) == answers(
        run(started(tiny_model, gpu, **PLAIN), *JOBS[1:])
    )
    assert all(reply.finish.metrics.disaggregated for reply in replies.values())
    parts = [part for chunk in carried if isinstance(chunk, KVChunk) for _, part in chunk.pools.values()]
    assert parts and all(isinstance(part, OnDevice) for part in parts)
