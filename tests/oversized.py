"""Requests that are far past each stated limit, for a server of a vision model under a memory cap."""

import contextlib
import json

import psutil
from PIL import Image

from tests.images.pictures import file_of, message, noise, part_of, save_qwen_vl
from tests.servers import real_server

SPARE_BYTES = 1 << 30
KEY = "secret"


def _with(field, text):
    return b'{"messages": [{"role": "user", "content": "hello"}], "%s": %s}' % (field.encode(), text)


def _many(item, count):
    return b"[" + (item + b",") * count + item + b"]"


def _chat(*pieces):
    return json.dumps({"messages": message(*pieces)}).encode()


# What makes the body, and what the refusal must say.
OVERSIZED = {
    "body size": (lambda: iter([b" " * (1 << 20)] * 73), "larger than 72 MiB"),
    "nesting": (lambda: _with("user", b"[" * 100_000 + b"]" * 100_000), "128 levels"),
    "lists": (lambda: _with("user", _many(b"[]", 20_000_000)), "262144 lists"),
    "values": (lambda: _with("stop", _many(b'"ab"', 12_000_000)), "4194304 values"),
    "keys": (lambda: _with("logit_bias", b"{%s}" % b",".join(b'"%d":1' % n for n in range(2_000_000))), "524288 keys"),
    "UTF-16": (lambda: _with("user", _many(b"[]", 10_000_000)).decode().encode("utf-16"), "UTF-8"),
    "prompt": (lambda: _chat("a" * 60_000_000), "context length"),
    "n": (lambda: _with("n", b"1000000000"), "128"),
    "stops": (lambda: _with("stop", _many(b'"ab"', 4_000_000)), "64"),
    "a stop's length": (lambda: _with("stop", b'"%s"' % (b"a" * 60_000_000)), "1024"),
    "schema": (lambda: _with("guided_json", b'{"enum": %s}' % _many(b"1.5", 4_000_000)), "262144"),
    "images": (lambda: _chat(*[part_of(noise(8, 8))] * 30_000), "64 images"),
    "image bytes": (lambda: _chat(part_of(bytes(49 << 20))), "48 MiB"),
    "escaped image bytes": (lambda: _chat(part_of("data:image/png;base64," + "%41" * 20_000_000)), "image 1"),
    "pixels": (lambda: _chat(part_of(file_of(Image.new("1", (13_000, 13_000))))), "67108864 pixels"),
}


@contextlib.contextmanager
def capped_server(folder):
    """Once it has answered, none of its processes may take more than SPARE_BYTES of further memory."""
    save_qwen_vl(folder / "model")
    flags = ["--api-key", KEY, "--max-num-seqs", "1", "--max-num-queued-reqs", "127", "--kv-cache-tokens", "4096"]
    with real_server(folder / "log", folder / "model", *flags, key=KEY) as server:
        assert server.call("/v1/chat/completions", _chat(noise(56, 56), "?"))[0] == 200
        for process in server.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES, psutil.RLIM_INFINITY))
        yield server
