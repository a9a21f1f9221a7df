"""Who can draft from whose replies."""

import pytest

from outrider import LLM, SamplingParams
from tests.servers import bare_server
from tests.tiny import random_prompt

SETTINGS = {"kv_cache_tokens": 512, "max_num_batched_tokens": 32}
FIELDS = {"max_tokens": 40, "seed": 1, "temperature": 2, "ignore_eos": True}  # a reply that does not repeat itself


@pytest.mark.parametrize(
    ("remember_replies", "sharing"),
    [(None, ["salt"]), (True, ["none", "empty", "salt"]), (False, [])],
)
def test_a_server_shares_replies_only_where_it_is_told_to(tiny_model, remember_replies, sharing):
    pairs = {
        "none": [("one", None), ("one", None)],
        "empty": [("one", ""), ("one", "")],
        "salt": [("one", "a"), ("one", "a")],
        "other salt": [("one", "b"), ("one", "c")],
        "other key": [("one", "d"), ("two", "d")],
    }
    speculation = {"adaptive": False, "remember_replies": remember_replies}
    with bare_server(tiny_model, api_key=["one", "two"], speculative_config=speculation, **SETTINGS) as server:

        def second_sees_first(seed, callers):
            for key, salt in callers:
                body = FIELDS | {"prompt": random_prompt(8, seed), "cache_salt": salt, "return_token_sources": True}
                [choice] = server.call("/v1/completions", body | {"seed": seed}, key)[1]["choices"]
            return sum(token["source"] == "lookup" for token in choice["token_sources"]) > 20

        assert [name for seed, name in enumerate(pairs) if second_sees_first(seed, pairs[name])] == sharing


def test_llm_remembers_its_replies(tiny_model):
    llm = LLM(tiny_model, speculative_config={"adaptive": False}, **SETTINGS)
    first, second = (llm.generate("abc", SamplingParams(**FIELDS))[0].outputs[0] for _ in range(2))
    assert first.metrics.accepted_tokens < 5 and second.metrics.accepted_tokens > 20
