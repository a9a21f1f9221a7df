"""`outrider bench soak`: starts a server of its own, and so may kill parts of it."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import psutil
import typer

from ....benchmarks.soak.replies import Refused
from ....benchmarks.soak.traffic import Soak, SoakOutcome, SoakPlan
from ....parallel.ports import free_port
from ....workers.core.errors import CommandError
from ...console.terminal import printable, say, stage
from ...settings.keys import KEY_VARIABLES
from ...settings.options import SETTINGS, read_options
from ..flags import given_settings, with_settings

FORMAT_VERSION = 1
_CHOSEN_HERE = ("host", "port", "api_key", "admin_key", "ray_address")
_DEFAULTS = {"num_replicas": 2, "num_ingress_replicas": 2, "kv_cache_tokens": 512}
_REPORT_PERIOD_S = 30


@with_settings([name for name in SETTINGS if name not in _CHOSEN_HERE])
def bench_soak(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a GGUF file.")],
    minutes: Annotated[float, typer.Option(min=0, max=10_000)] = 20,
    requests: Annotated[int, typer.Option(min=1, max=10**8, help="It goes on until it has sent so many, too.")] = 2000,
    clients: Annotated[int, typer.Option(min=1, max=256)] = 16,
    kill_every: Annotated[
        float, typer.Option(min=1, help="Seconds between kills of a rank, a replica or an ingress.")
    ] = 90,
    seed: int = 0,
    output: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
    **settings: Any,
) -> None:
    """Check every answer of a server under mixed requests, bad clients and killed replicas."""
    given = given_settings(context, settings)
    if fixed := given.keys() & set(_CHOSEN_HERE):
        raise CommandError(f"a soak starts a private server, so it takes no {', '.join(sorted(fixed))}")
    scales = given.keys() & {"min_replicas", "max_replicas"}
    options = _DEFAULTS | ({"num_replicas": 1} if scales else {}) | given | {"model": model}
    read_options(options)
    if output and not output.parent.is_dir():
        raise CommandError(f"cannot write {output}: there is no such folder")
    plan = SoakPlan(60 * minutes, requests, clients, kill_every, seed)
    with _own_server(options) as (url, server):
        try:
            outcome, memory = asyncio.run(_soak(url, plan, server))
        except (Refused, aiohttp.ClientError, TimeoutError) as error:
            raise CommandError(f"the soak cannot go on: {error or 'the server does not answer'}") from None
    if output:
        document = {"format_version": FORMAT_VERSION, "settings": options, "plan": asdict(plan), "memory_mb": memory}
        output.write_text(json.dumps(document | vars(outcome), indent=2) + "\n", encoding="utf-8")
    print(_summary(outcome), *map(printable, outcome.faults), sep="\n")
    if outcome.fault_count:
        raise CommandError(f"{outcome.fault_count} fault(s)")


async def _soak(url: str, plan: SoakPlan, server: psutil.Process) -> tuple[SoakOutcome, list[dict[str, int]]]:
    def kill(replica: dict[str, Any]) -> None:
        """In turn a rank, and a replica's own actor, which takes its ranks with it."""
        family = server.children(recursive=True)
        ranks = [process for process in family if process.pid == replica["ranks"][-1]["pid"]]
        with contextlib.suppress(psutil.NoSuchProcess):
            owners = [process for process in family if _title(process).endswith(":Engine")]
            (owners if owners and soak.outcome.kills % 2 else ranks)[0].kill()

    def kill_ingress() -> bool:
        """The oldest is spared, so that its memory shows the whole run."""
        with contextlib.suppress(psutil.NoSuchProcess):
            ingresses = [process for process in server.children(recursive=True) if ":Ingress" in _title(process)]
            if len(ingresses) > 1:
                max(ingresses, key=psutil.Process.create_time).kill()
                return True
        return False

    async def watch() -> None:
        while True:
            memory.append(_memory_mb(server))
            say(f"{_summary(soak.outcome)}; MB: {', '.join(f'{name} {size}' for name, size in memory[-1].items())}")
            await asyncio.sleep(_REPORT_PERIOD_S)

    soak = Soak(url, plan, kill, kill_ingress)
    memory = list[dict[str, int]]()
    watchers = []
    say("Running each request alone ...")
    return await soak.run(lambda: watchers.append(asyncio.create_task(watch()))), memory


def _summary(outcome: SoakOutcome) -> str:
    return f"{outcome.sent.total()} requests, {outcome.kills} kills, {outcome.fault_count} faults"


def _memory_mb(server: psutil.Process) -> dict[str, int]:
    """Resident, of the largest process of each kind."""
    kinds = {"ingress": ":Ingress", "proxy": "ProxyActor", "rank": "RankActor"}
    largest = dict[str, int]()
    for process in server.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            for kind in (kind for kind, mark in kinds.items() if mark in _title(process)):
                largest[kind] = max(largest.get(kind, 0), process.memory_info().rss >> 20)
    return dict(sorted(largest.items()))


def _title(process: psutil.Process) -> str:
    return next(iter(process.cmdline()), "")


@contextlib.contextmanager
def _own_server(options: dict[str, Any]) -> Iterator[tuple[str, psutil.Process]]:
    port = free_port("127.0.0.1")
    config = (folder := Path(tempfile.mkdtemp(prefix="outrider-soak-"))) / "config.json"
    log = folder / "server.log"
    config.write_text(json.dumps(options | {"port": port}, ensure_ascii=False), encoding="utf-8")
    command = [sys.executable, "-m", "outrider", "serve", "--config", str(config)]
    key_variables = {variable for variables in KEY_VARIABLES.values() for variable in variables}
    env = {name: value for name, value in os.environ.items() if name not in key_variables}
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out, env=env) as process:
        try:
            with stage(f"Starting a server, whose log is {log}"):
                while "is serving" not in (text := log.read_text(errors="replace")):
                    if process.poll() is not None:
                        raise CommandError(f"the server did not start: {text.strip().rpartition(chr(10))[2]}")
                    time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()
