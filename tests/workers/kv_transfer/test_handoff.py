"""Prefill and decode replicas behind the bare app, with a transport whose messages the tests can hold up and lose."""

import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from outrider.workers.kv_transfer import worker as kv_worker
from outrider.workers.kv_transfer.messages import ChunkReceived, FirstToken, KVChunk, KVRequest, Reserve, TransferDone
from outrider.workers.scheduler.sequence import SequenceStatus
from tests.ranks import in_thread
from tests.servers import bare_server, wait_until
from tests.tiny import random_prompt, save_model, save_tokenizer
from tests.workers.spec_decode.test_equivalence import twin

SMALL = {"kv_cache_tokens": 384, "max_num_batched_tokens": 32, "cpu_threads": 1}
SPLIT = SMALL | {"prefill_replicas": 1, "pd_min_prompt_tokens": 20}
PLAIN = {"speculative_config": {"method": "none"}}
BODY = {"prompt": random_prompt(100), "max_tokens": 30, "seed": 1, "logprobs": 2, "return_token_ids": True}
ENTRANCES = ("decode", "prefill")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return twin(tmp_path_factory.mktemp("pair"), 0.05, sliding_window=200)


@pytest.fixture(scope="module")
def single(pair):
    with bare_server(pair[0], **SMALL, **PLAIN) as server:
        yield lambda body: server.call("/v1/completions", body)[1]["choices"]


@pytest.fixture(scope="module", params=ENTRANCES)
def shared(request, pair):
    speculation = {"model": str(pair[1]), "adaptive": False}
    overlap = request.param == "prefill"
    with bare_server(
        pair[0], **SPLIT, pd_entrance=request.param, speculative_config=speculation, async_scheduling=overlap
    ) as server:
        yield server


@pytest.fixture
def split(shared):
    shared.transport.carried.clear()
    yield shared
    shared.transport.tamper, shared.step_delay = lambda message: None, 0
    shared.wait_until_clean()
    wait_until(lambda: not any(replica.engine.connector.num_handoffs for replica in shared.replicas))
    wait_until(lambda: not shared.replicas[0].engine.connector._worker._staged)


def fresh(body=BODY, **changes):
    return body | {"cache_salt": secrets.token_hex(4)} | changes


def ask(server, body):
    status, reply, _ = server.call("/v1/completions", body)
    assert status == 200, reply
    return reply


def sent(server, kind):
    return [message for message in server.transport.carried if isinstance(message, kind)]


def hold(server, kind):
    """Stops the transport at the first message of a kind. Returns the events that say so, and that let it go on."""
    held, released = threading.Event(), threading.Event()

    def tamper(message):
        if isinstance(message, kind):
            held.set()
            released.wait(30)

    server.transport.tamper = tamper
    return held, released


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0, "speculation": False},
        {"n": 3},
        {"echo": True, "n": 2, "return_logits": [1, 2], "return_hidden_states": True},
        {"structured_outputs": {"regex": "[a-f]{3}: [0-9]{12}"}},
        {"presence_penalty": 1, "repetition_penalty": 1.3, "min_tokens": 5},
        {"prompt": random_prompt(96)},
        {"prompt": random_prompt(97)},
        {"max_tokens": 2},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_the_reply_is_that_of_a_single_replica(split, single, fields):
    before = split.replicas[0].engine.stats().steps
    reply = ask(split, body := fresh(**fields))
    assert reply["choices"] == single(body) and reply["metrics"]["disaggregated"]
    assert len(sent(split, TransferDone)) == 1
    ordered_at_once = split.config.pd_entrance == "decode"  # else the whole prompt may be ready by then
    assert len(sent(split, KVChunk)) >= (2 if ordered_at_once else 1)
    if "n" not in fields:  # decode made no step but for tokens
        assert split.replicas[0].engine.stats().steps - before <= reply["metrics"]["steps"]


def test_the_first_step_verifies_the_drafts_that_came(split):
    handed = 0
    for seed in range(4):
        split.transport.carried.clear()
        reply = ask(split, fresh(prompt=random_prompt(50, seed), temperature=0, return_token_sources=True))["choices"][
            0
        ]
        [done] = sent(split, TransferDone)
        if done.drafts.tokens[0] == reply["token_ids"][1]:
            assert [entry["source"] for entry in reply["token_sources"][:2]] == ["target", "draft_model"]
            handed += 1
    assert handed


def test_only_missing_blocks_cross_and_some_prompts_stay(split, single):
    body = fresh()
    ask(split, body)
    split.transport.carried.clear()
    longer = body | {"prompt": BODY["prompt"] + random_prompt(40, 1)}
    assert ask(split, longer)["choices"] == single(longer)
    assert min(chunk.first_block for chunk in sent(split, KVChunk)) == 6
    split.transport.carried.clear()
    past_the_window = fresh(prompt=random_prompt(210))
    for stays in (longer, fresh(prompt=[1] * 19), fresh(num_beams=2, max_tokens=3), past_the_window):
        reply = ask(split, stays)
        assert reply["choices"] == single(stays) and not reply["metrics"]["disaggregated"]
    assert not split.transport.carried


def test_a_request_that_ends_on_its_first_token_transfers_nothing(split, single):
    short = fresh(prompt=random_prompt(30), temperature=0)
    for body in (fresh(max_tokens=1, n=2), short | {"stop_token_ids": single(short)[0]["token_ids"][:1]}):
        reply = ask(split, body)
        assert reply["choices"] == single(body) and reply["metrics"]["disaggregated"]
    assert not sent(split, KVChunk)


def test_the_first_token_does_not_wait_for_a_late_draft(split, single):
    held, released = hold(split, TransferDone)
    whole = split.stream(body := fresh())
    assert held.wait(30) and split.load() == (1, 0)
    steps = split.replicas[0].engine.stats().steps
    time.sleep(0.3)
    assert split.replicas[0].engine.stats().steps == steps
    assert ask(split, fresh(prompt=[1, 2]))["usage"]["completion_tokens"]  # others go on meanwhile
    released.set()
    assert whole()[1] == single(body)[0]["token_ids"]


@pytest.mark.parametrize("stage", [KVRequest, KVChunk, ChunkReceived, FirstToken, TransferDone])
def test_a_client_that_leaves_frees_both_sides(split, stage):
    held, released = hold(split, stage)
    with split.open_request(fresh(n=2, stream=True)):
        assert held.wait(30)
    split.wait_until_clean()
    released.set()


def test_many_at_once_through_preemption(split, single):
    bodies = [fresh(prompt=random_prompt(60 + 9 * seed, seed), max_tokens=90, ignore_eos=True) for seed in range(8)]
    with ThreadPoolExecutor(len(bodies)) as clients:
        replies = list(clients.map(lambda body: ask(split, body), bodies))
    assert [reply["choices"] for reply in replies] == list(map(single, bodies))
    assert split.status()["preemptions"] > 0 and sum(reply["metrics"]["disaggregated"] for reply in replies) > 3


def has_third_block(message):
    """Where a chunk begins depends on how far prefill had come when it was asked."""
    if isinstance(message, ChunkReceived):
        return 0 <= 2 - message.first_block < message.num_blocks
    return isinstance(message, KVChunk) and 0 <= 2 - message.first_block < message.pools[0][1].shape[1]


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_decode_computes_whatever_does_not_come(pair, single, entrance):
    lookup = {"speculative_config": {"adaptive": False}}
    with bare_server(pair[0], **SPLIT, **lookup, pd_entrance=entrance, pd_timeout=1) as server:
        scored = fresh(echo=True)
        assert ask(server, scored)["choices"] == single(scored)
        for lost in (has_third_block, lambda message: isinstance(message, FirstToken)):
            server.transport.tamper = lambda message, lost=lost: not lost(message)
            assert ask(server, fresh(scored))["choices"] == single(scored)
            server.wait_until_clean()
        assert server.replicas[0].engine.engine_metrics.handoffs == {"done": 1, "given_up": 2}


@pytest.mark.parametrize(("entrance", "stage"), [("decode", ChunkReceived), ("prefill", TransferDone)])
def test_a_prefill_replica_that_is_killed_absent_or_has_other_weights(pair, single, tmp_path, entrance, stage):
    with bare_server(pair[0], **SPLIT, **PLAIN, pd_entrance=entrance, pd_timeout=600) as server:
        held, released = hold(server, stage)
        reply = in_thread(ask, server, fresh())
        assert held.wait(30)
        server.replicas[1].kill()
        assert reply.result(60)["choices"] == single(BODY) == ask(server, fresh())["choices"]
        released.set()
        assert server.call("/health")[0] == 200

        save_tokenizer(tmp_path)
        (tmp_path / "config.json").write_text((pair[0] / "config.json").read_text())
        weights = bytearray((pair[0] / "model.safetensors").read_bytes())
        weights[-2] ^= 1
        (tmp_path / "model.safetensors").write_bytes(weights)
        for model, disaggregated in ((tmp_path, False), (pair[0], True)):
            server.start_replica(server.config.prefill_engine, model=str(model))
            wait_until(lambda: len(server.router.replicas) == len(server.replicas) - 1)
            assert ask(server, fresh())["metrics"]["disaggregated"] == disaggregated
        server.wait_until_clean()


def test_a_decode_replica_that_is_lost_frees_the_prefill_side(pair, single):
    with bare_server(pair[0], **SPLIT, **PLAIN, pd_entrance="prefill", num_replicas=2, pd_timeout=600) as server:
        held, released = hold(server, KVRequest)
        reply = in_thread(ask, server, fresh())
        assert held.wait(30)
        next(replica for replica in server.replicas if replica.engine.stats().running).kill()
        assert reply.result(60)["choices"] == single(BODY)
        server.wait_until_clean()
        released.set()


@pytest.mark.parametrize(
    ("family", "decode_tp", "prefill_tp"), [("Llama", 2, 3), ("Llama", 3, 1), ("Qwen3_5Text", 2, 3)]
)
def test_kv_is_split_anew_between_tp_sizes(tmp_path, family, decode_tp, prefill_tp):
    save_model(tmp_path, family)
    save_tokenizer(tmp_path)
    sizes = {"tensor_parallel_size": decode_tp, "prefill_tensor_parallel_size": prefill_tp}
    with bare_server(tmp_path, **SPLIT, **PLAIN, **sizes) as server:
        handed = ask(server, fresh())
        server.replicas[1].kill()
        wait_until(lambda: len(server.router.replicas) == 1)
        [local], [choice] = ask(server, fresh())["choices"], handed["choices"]
        assert handed["metrics"]["disaggregated"] and choice["token_ids"] == local["token_ids"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(local["logprobs"]["token_logprobs"], abs=1e-4)


def test_a_stuck_receiver_holds_up_exports_and_a_cancel_drops_what_is_queued(pair, single, monkeypatch):
    monkeypatch.setattr(kv_worker, "_CHUNK_BYTES", 1)  # so that a chunk is one block
    monkeypatch.setattr(kv_worker, "_MAX_CHUNKS_IN_TRANSIT", 3)
    with bare_server(pair[0], **SPLIT, **PLAIN, pd_timeout=600) as server:
        prefill = server.replicas[1].engine

        def queued_chunks():
            queues = prefill.connector._worker.transport._queues.values()
            return sum(isinstance(queued.message, KVChunk) for queue in queues for queued in list(queue))

        for client_leaves in (False, True):
            server.transport.carried.clear()
            held, released = hold(server, KVChunk)
            with server.open_request(fresh()) as client:
                assert held.wait(30)
                wait_until(
                    lambda: any(
                        sequence.status is SequenceStatus.SENDING_KV for sequence in prefill._scheduler.queues.running
                    )
                )
                wait_until(lambda: queued_chunks() == 2)
                time.sleep(0.5)
                assert queued_chunks() == 2  # and a third is held, of the prompt's seven
                if not client_leaves:
                    released.set()
                    assert b"200 OK" in client.recv(100)
            wait_until(lambda: not queued_chunks())
            released.set()
            server.wait_until_clean()
            wait_until(lambda: not prefill.connector._worker._blocks_in_transit)
            assert len(sent(server, KVChunk)) == (1 if client_leaves else 7)
        reply = ask(server, fresh())
        assert reply["choices"] == single(BODY)
        assert server.replicas[0].engine.engine_metrics.handoffs == {"done": 2, "given_up": 1}


def test_an_urgent_hand_off_preempts_no_sequence_in_flight(pair, single):
    settings = SPLIT | PLAIN | {"kv_cache_tokens": 1024, "max_num_seqs": 2}
    with bare_server(pair[0], **settings, async_scheduling=True, pd_entrance="prefill") as server:
        server.step_delay = 0.01
        long = [fresh(prompt=random_prompt(19, seed), max_tokens=190, ignore_eos=True) for seed in (1, 2)]
        streams = [server.stream(body) for body in long]
        held, released = hold(server, Reserve)  # so that it is the message that queues the request
        urgent = in_thread(ask, server, fresh(priority=-1))
        assert held.wait(30)
        wait_until(lambda: server.replicas[0].engine.connector.num_handoffs)
        released.set()
        assert urgent.result(60)["choices"] == single(BODY)
        server.step_delay = 0
        assert [whole()[1] for whole in streams] == [single(body)[0]["token_ids"] for body in long]
        assert server.status()["preemptions"] > 0
