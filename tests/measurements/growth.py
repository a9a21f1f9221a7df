"""How the host's time and memory grow with ten times the load: ingress, rank and client, on stubbed kernels."""

import asyncio
import gc
import re
import secrets
import tempfile
import time
import tracemalloc
from unittest.mock import patch

import torch

from outrider.benchmarks.stub_ops import StubOps
from tests.measurements.streams import session, unseen_prompt
from tests.servers import bare_server
from tests.tiny import TOOL_TEMPLATE, save_model, save_tokenizer

REPLY_TOKENS = 64
LIMITS = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "kv_cache_tokens": 1 << 20}


class RandomOps(StubOps):
    """Its replies differ, so that each adds to the memory of replies, and lookup finds drafts."""

    def sample(self, logits, table, req_indices, positions):
        return torch.randint(30, 60, positions.shape, dtype=torch.int32)


def body_of(prompt, turns, tools):
    """A completion, or an agent's turn through Anthropic's protocol."""
    if not (turns or tools):
        return "/v1/completions", {"prompt": unseen_prompt(prompt)}
    messages = [
        {"role": ("user", "assistant")[turn % 2], "content": secrets.token_hex(10)} for turn in range(2 * turns + 1)
    ]
    schemas = [{"type": "object", "properties": {secrets.token_hex(4): {"type": "integer"}}} for _ in range(tools)]
    shown = [
        {"name": f"tool_{number}", "input_schema": schema, "strict": True} for number, schema in enumerate(schemas)
    ]
    return "/v1/messages", {"messages": messages, "tools": shown}


async def send(url, prompt, streams, replies, turns=0, tools=0):
    salt, room = secrets.token_hex(), asyncio.Semaphore(streams)

    async def one(http):
        async with room:
            route, body = body_of(prompt, turns, tools)
            body |= {"max_tokens": REPLY_TOKENS, "stream": True, "cache_salt": salt}
            async with http.post(url + route, json=body, raise_for_status=True) as response:
                assert len(re.findall(rb'_reason":"(length|max_tokens)"', await response.read())) == 1

    async with session() as http:
        await asyncio.gather(*(one(http) for _ in range(replies)))


def cost(model, load):
    """Seconds of CPU, and the peak of Python's bytes. Each is from a new server, since tracing is slow."""
    found = []
    for traced in (False, True):
        with bare_server(model, **LIMITS) as server:
            asyncio.run(send(server.url, 100, 4, 4))
            gc.collect()
            if traced:
                tracemalloc.start()
            start = time.process_time()
            asyncio.run(send(server.url, **load))
            found.append(tracemalloc.get_traced_memory()[1] if traced else time.process_time() - start)
            tracemalloc.stop()
    return found


def main(model):
    save_model(model, num_hidden_layers=1, head_dim=2, max_position_embeddings=32_768)
    save_tokenizer(model, TOOL_TEMPLATE)
    cases = {
        "prompt length": lambda times: {"prompt": 2000 * times, "streams": 4, "replies": 16},
        "turns": lambda times: {"prompt": 0, "turns": 40 * times, "streams": 4, "replies": 16},
        "tools": lambda times: {"prompt": 0, "tools": 30 * times, "streams": 4, "replies": 16},
        "streams": lambda times: {"prompt": 200, "streams": 24 * times, "replies": 24 * times},
        "remembered replies": lambda times: {"prompt": 200, "streams": 8, "replies": 80 * times},
    }
    for name, load in cases.items():
        (seconds, peak), (more_seconds, higher_peak) = cost(model, load(1)), cost(model, load(10))
        print(f"{name}: time x{more_seconds / seconds:.1f} of {seconds:.2f} s,", end=" ")
        print(f"memory x{higher_peak / peak:.1f} of {peak / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch("outrider.workers.engine.loading.ops_for", lambda device, *_: RandomOps(device)),
    ):
        main(scratch)
