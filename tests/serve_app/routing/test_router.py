"""Routing and resumption, on the bare app."""

import openai
import pytest

from tests.ranks import in_thread
from tests.servers import bare_server, wait_until
from tests.tiny import random_prompt, save_model, save_tokenizer

BODY = {"prompt": random_prompt(40), "max_tokens": 120, "seed": 1, "ignore_eos": True, "speculation": False}
QUICK = {"kv_cache_tokens": 4096, "max_num_batched_tokens": 64, "speculative_config": {"method": "none"}}


def running(server):
    return [status["running"] for status in server.statuses()]


def test_requests_go_to_the_least_loaded_and_the_samples_of_a_prompt_stay_together(tiny_model):
    with bare_server(tiny_model, num_replicas=2, **QUICK) as server:
        server.step_delay = 0.1
        with server.open_request(BODY | {"n": 3}):
            wait_until(lambda: sorted(running(server)) == [0, 3])
            with server.open_request(BODY | {"prompt": [[1], [2], [3]]}):
                wait_until(lambda: running(server) == [3, 3])
        wait_until(lambda: running(server) == [0, 0])


def test_replies_go_on_exactly_on_the_other_replica_and_on_a_restarted_one(tiny_model):
    with bare_server(tiny_model, num_replicas=2, **QUICK) as server:
        expected, whole_reply = server.stream(BODY)(), server.call("/v1/completions", BODY | {"n": 2})[1]
        server.step_delay = 0.02
        streamed = server.stream(BODY)
        unstreamed = in_thread(server.call, "/v1/completions", BODY | {"n": 2, "cache_salt": "new"})
        wait_until(lambda: sorted(running(server)) == [1, 2])
        server.replicas[0].kill()
        wait_until(lambda: running(server)[0] == 3)
        assert server.call("/health")[0] == 200
        server.replicas[1].kill()
        wait_until(lambda: server.call("/health")[0] == 503)
        assert server.call("/v1/completions", BODY)[0] == 503
        server.step_delay = 0
        server.start_replica()
        assert streamed() == expected
        reply = unstreamed.result(60)[1]
        assert reply["choices"] == whole_reply["choices"]
        assert reply["usage"] == whole_reply["usage"] | {"prompt_tokens_details": {"cached_tokens": 0}}
        assert [status["state"] for status in server.statuses()] == ["ready", "restarting"]
        server.wait_until_clean()


def test_scores_come_once_and_a_search_moves_as_one_when_a_replica_is_lost(tiny_model):
    scored = BODY | {"max_tokens": 30, "echo": True, "logprobs": 1, "return_loss": True}
    bodies = [scored, scored | {"num_beams": 4, "n": 3}]
    with bare_server(tiny_model, **QUICK) as server:
        expected, server.step_delay = [server.call("/v1/completions", body)[1]["choices"] for body in bodies], 0.05
        replies = [in_thread(server.call, "/v1/completions", body) for body in bodies]
        wait_until(lambda: server.load() == (5, 0))
        server.step_delay = 0.5  # so that they are still running when the other two are ready
        server.start_replica()
        server.start_replica()
        wait_until(lambda: len(server.statuses()) == 3)
        server.step_delay = 0.03
        server.replicas[0].kill()
        wait_until(lambda: sorted(running(server)[:2]) == [1, 4])
        assert [reply.result(60)[1]["choices"] for reply in replies] == expected


def test_a_reply_never_goes_on_under_other_weights_but_one_not_yet_begun_may(tiny_model, tmp_path):
    save_model(tmp_path, intermediate_size=96)
    save_tokenizer(tmp_path)
    with bare_server(tiny_model, max_num_seqs=1, **QUICK) as server:
        server.step_delay = 0.05
        begun, queued = server.stream(BODY), in_thread(server.call, "/v1/completions", BODY)
        wait_until(lambda: server.load() == (1, 1))
        server.replicas[0].kill()
        server.step_delay = 0
        server.start_replica(model=str(tmp_path))
        with pytest.raises(openai.APIError, match="other weights"):
            begun()
        assert queued.result(60)[1]["usage"]["completion_tokens"] == 120


def test_a_reply_ends_at_the_length_that_a_smaller_pool_holds(tiny_model):
    with bare_server(tiny_model, **QUICK) as server:
        expected, server.step_delay = server.stream(BODY)(), 0.05
        whole = server.stream(BODY)
        server.replicas[0].kill()
        server.step_delay = 0
        server.start_replica(kv_cache_tokens=128)
        assert whole()[1] == expected[1][: 128 - 40]


def test_a_request_that_kills_replicas_ends_in_an_error_and_takes_no_other_with_it(tiny_model):
    with bare_server(tiny_model, poison=(6, 6, 6), **QUICK) as server:
        expected, server.step_delay = server.stream(BODY)(), 0.02
        innocent = server.stream(BODY)
        killer = in_thread(server.call, "/v1/completions", BODY | {"prompt": [6, 6, 6]})
        for _ in range(4):
            wait_until(lambda: not server.replicas[-1].alive)
            server.start_replica()
        status, body, headers = killer.result(60)
        assert (status, body["error"]["code"], headers["X-Should-Retry"]) == (500, "replicas_lost", "false")
        server.step_delay = 0
        assert innocent() == expected and server.replicas[-1].alive


def test_the_wait_for_a_replica_is_bounded_and_a_client_may_leave_during_it(tiny_model):
    with bare_server(tiny_model, resume_timeout=4, **QUICK) as server:
        server.step_delay = 0.1
        patient, hurried = (in_thread(server.call, "/v1/completions", BODY | {"timeout": s}) for s in (None, 3))
        with server.open_request(BODY):
            wait_until(lambda: server.load() == (3, 0))
            server.replicas[0].kill()
            wait_until(lambda: server.call("/health")[0] == 503)
        assert [hurried.result(60)[0], patient.result(60)[0]] == [504, 503]
        assert "not back within 4 s" in patient.result()[1]["error"]["message"]
        server.start_replica()
        wait_until(server.answers)
        assert (server.load(), server.status()["steps_per_minute"]) == ((0, 0), 0)


def test_a_hybrids_next_turn_goes_to_its_checkpoint_and_its_reply_outlives_a_replica(tmp_path):
    save_model(tmp_path, "Qwen3_5Text")
    save_tokenizer(tmp_path)
    first = random_prompt(100)

    def cached_tokens(prompt):
        _, reply, _ = server.call("/v1/completions", BODY | {"prompt": prompt, "max_tokens": 2})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with bare_server(tmp_path, num_replicas=2, **QUICK) as server:
        assert cached_tokens(first + random_prompt(40, 1)) == 0
        assert cached_tokens(first) == 0  # the first replica has its KV but no state, so it goes to the other
        assert [replica.engine.stats().steps > 0 for replica in server.replicas] == [True, True]
        assert [cached_tokens(first[:-4] + random_prompt(9, seed)) for seed in (2, 3)] == [80, 96]
        expected, server.step_delay = server.stream(BODY)(), 0.02
        streamed = server.stream(BODY)
        next(replica for replica in server.replicas if replica.engine.stats().running).kill()
        server.step_delay = 0
        assert streamed() == expected
