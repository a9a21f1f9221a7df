"""How long the refusal of each oversized request takes under a memory cap, its upload included."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.oversized import OVERSIZED, capped_server

if __name__ == "__main__":
    with TemporaryDirectory() as folder, capped_server(Path(folder)) as server:
        for name, (make, _) in OVERSIZED.items():
            body, start = make(), time.perf_counter()
            status, reply, _ = server.call("/v1/chat/completions", body)
            print(f"{name:<20} {status} in {time.perf_counter() - start:.2f} s: {str(reply)[:140]}")
