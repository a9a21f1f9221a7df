"""The peak memory of `outrider generate` as its input grows tenfold, on a tiny model with two tokens a line."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.servers import OUTRIDER
from tests.tiny import save_model, save_tokenizer

FORMATS = {  # a line, and what stands before, between and after them
    "lines": (lambda text: {"prompt": text}, "", "\n", ""),
    "sharegpt": (lambda text: {"conversations": [{"from": "human", "value": text}]}, "[", ",", "]"),
    "batch": (lambda text: {"custom_id": text, "url": "/v1/completions", "body": {"prompt": text}}, "", "\n", ""),
}


def peak_of(folder):
    """In MiB, with the seconds that it took."""
    command = [*OUTRIDER, "generate", folder / "model", "--input", folder / "in", "--output", folder / "out"]
    command += ["--resume", "--max-tokens", "2", "--kv-cache-tokens", "8192", "--cpu-threads", "1"]
    start = time.monotonic()
    process, peak = psutil.Popen(command, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    assert process.returncode == 0
    return f"{peak >> 20} MiB in {time.monotonic() - start:.0f} s"


def measure(kind, size):
    line, start, between, end = FORMATS[kind]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(folder / "model")
        save_tokenizer(folder / "model")
        with (folder / "in").open("w") as file:
            file.writelines((between if number else start) + json.dumps(line(str(number))) for number in range(size))
            file.write(end)
        whole = peak_of(folder)
        os.truncate(folder / "out", (folder / "out").stat().st_size - 9)
        print(f"{kind}, {size:,}: {whole}; resuming its last line: {peak_of(folder)}", flush=True)


if __name__ == "__main__":
    for size in map(int, sys.argv[2:] or (100_000, 1_000_000)):
        measure(sys.argv[1] if sys.argv[1:] else "lines", size)
