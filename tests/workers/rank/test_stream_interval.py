"""A rank that shares its cores with the server sends its tokens in fewer messages."""

from functools import partial

from outrider.workers.rank.loop import RankLoop
from tests import servers
from tests.servers import bare_server, wait_until
from tests.tiny import random_prompt

BODY = {"prompt": random_prompt(20), "seed": 1, "ignore_eos": True, "return_token_ids": True}


def test_only_a_first_token_an_arrival_or_an_end_cuts_the_interval_short(tiny_model, monkeypatch):
    monkeypatch.setattr(servers, "RankLoop", partial(RankLoop, stream_interval=3600))
    with bare_server(tiny_model, kv_cache_tokens=1024, speculative_config={"method": "none"}) as server:

        def stream(count):
            chunks = server.client.completions.create(
                model="", prompt="", stream=True, max_tokens=count, extra_body=BODY
            )
            return (chunk.choices[0].token_ids for chunk in chunks)

        server.step_delay = 0.02
        long = stream(200)
        first = next(long)
        wait_until(lambda: server.replicas[0].engine.stats().steps > len(first) + 10)
        short = stream(30)
        held = next(long)
        assert 9 <= len(held) < 190

        short_chunks = list(short)
        server.step_delay = 0
        tokens = [token for chunk in (first, held, *long) for token in chunk]
        assert len(short_chunks) == 2
        assert len(tokens) == 200 and tokens[:30] == short_chunks[0] + short_chunks[1]
