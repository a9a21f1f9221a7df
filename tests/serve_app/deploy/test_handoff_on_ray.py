"""Prefill and decode replicas as real actors, behind two ingresses."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from outrider import SamplingParams
from tests.adapters import save_adapter
from tests.heads.trained import TRAINED_KINDS, prompt, train_drafter
from tests.servers import real_server, wait_until
from tests.tiny import engine_for, run

LAYOUTS = [("decode", 1, 2), ("prefill", 2, 1)]
QUICK = ("eagle3", *LAYOUTS[0])
CASES = [
    pytest.param(kind, *layout, marks=[] if (kind, *layout) == QUICK else [pytest.mark.slow])
    for kind in (*TRAINED_KINDS, "lookup")
    for layout in LAYOUTS
]


@pytest.mark.parametrize(("kind", "entrance", "decode_tp", "prefill_tp"), CASES)
def test_from_the_first_step_to_the_last_stream(tmp_path, kind, entrance, decode_tp, prefill_tp):
    drafter = train_drafter("eagle" if kind == "lookup" else kind, tmp_path)
    target, speculation = drafter.target, {"adaptive": False, "num_speculative_tokens": 3}
    if kind != "lookup":
        head = drafter.head
        speculation |= {"method": kind if head else "mtp", "model": head and str(head), "tree_width": 1}
    flags = ["--prefill-replicas", "1", "--pd-entrance", entrance, "--pd-min-prompt-tokens", "1"]
    flags += ["-tp", str(decode_tp), "--prefill-tensor-parallel-size", str(prefill_tp), "--num-ingress-replicas", "2"]
    flags += ["--speculative-config", json.dumps(speculation), "--max-num-batched-tokens", "24"]
    save_adapter(target, tmp_path / "adapter", spread=1)
    flags += ["--lora-dir", str(tmp_path)]
    fields = {"temperature": 0, "max_tokens": 5, "logprobs": 1}  # one step, if its drafts are right
    jobs = [(prompt(seed), SamplingParams(**fields)) for seed in range(8)]
    expected = run(engine_for(target, speculation={"method": "none"}), *jobs)

    with real_server(tmp_path / "log", target, *flags) as server, ThreadPoolExecutor(4) as clients:

        def ask(text, **changes):
            status, reply, _ = server.call(
                "/v1/completions", fields | {"prompt": text, "return_token_ids": True} | changes
            )
            assert status == 200, reply
            return reply

        wait_until(lambda: all(len(server.statuses()) == 2 for _ in range(20)))  # both ingresses have found both
        replies = list(clients.map(ask, [text for text, _ in jobs]))
        for reply, alone in zip(replies, expected, strict=True):
            [choice], logprobs = reply["choices"], [one.logprob for one in alone.logprobs]
            assert reply["metrics"]["disaggregated"] and choice["token_ids"] == alone.tokens
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-3)
        assert kind == "lookup" or sum(one["metrics"]["steps"] == 2 for one in replies) >= 4

        assert server.call("/v1/load_lora_adapter", {"lora_name": "mine", "lora_path": "adapter"})[0] == 200
        adapted = list(clients.map(lambda _: ask(prompt(0), model="mine")["choices"][0]["token_ids"], range(8)))
        assert adapted == adapted[:1] * 8 and adapted[0] != expected[0].tokens  # whichever ingress took it

        guided = {"n": 2, "temperature": 1, "seed": 1, "max_tokens": 20, "structured_outputs": {"regex": "[a-f]{9}"}}
        handed = ask(prompt(9), **guided)
        assert server.call("/v1/unload_lora_adapter", {"lora_name": "mine"})[0] == 200
        assert [one.id for one in server.client.models.list()] == [str(target)]
        server.wait_until_clean()
        [prefill] = [one for one in server.statuses() if one["role"] == "prefill"]
        psutil.Process(prefill["ranks"][0]["pid"]).kill()
        alone = ask(prompt(9), **guided, cache_salt="fresh")
        assert (handed["metrics"]["disaggregated"], alone["metrics"]["disaggregated"]) == (True, False)
        assert [one["text"] for one in handed["choices"]] == [one["text"] for one in alone["choices"]]

        [decode] = [psutil.Process(one["ranks"][0]["pid"]) for one in server.statuses() if one["role"] == "decode"]
        whole = server.stream({"prompt": prompt(10), "max_tokens": 200, "ignore_eos": True, "speculation": False})
        decode.suspend()  # or the stream would end before the signal
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.call("/health")[0] == 503)
        decode.resume()
        assert len(whole()[1]) == 200
        wait_until(lambda: server.process.status() == psutil.STATUS_ZOMBIE)
