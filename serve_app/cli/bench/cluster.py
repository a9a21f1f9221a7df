"""`outrider bench cluster`: deploys each layout in turn, and loads it from every node."""

import asyncio
import json
import secrets
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from ....benchmarks import report
from ....benchmarks.client import ChatClient, ServerError
from ....benchmarks.cluster_report import LayoutRun, Round, Sweep
from ....benchmarks.draft_counts import DraftCounts
from ....benchmarks.load import Load, Run, TakeTurn, Target, Turn, run_load
from ....benchmarks.workloads import Prompt
from ....workers.core.errors import CommandError, StartupError
from ...console.terminal import say, stage
from ...deploy.cluster import ray_at
from ...settings.options import SETTINGS, ServerConfig, flag_of, name_of, read_server_options
from ..application import application_at_head, fetch_model, running_applications, share_cores
from ..flags import given_settings, with_settings
from . import load as bench

_CHOSEN_HERE = ("host", "port", "api_key", "admin_key", "allow_unauthenticated", "served_model_name")
_MOST_LAYOUTS = 64
_FINDING_TIMEOUT_S = 60
_REPORT_DELAY_S = 0.5  # a rank reports its counts when it falls idle, just after its last reply
_Layout = Annotated[
    list[str] | None, typer.Option(help="Settings to run with, such as tp=2,num_replicas=4; may be repeated.")
]


@with_settings([name for name in SETTINGS if name not in _CHOSEN_HERE])
def bench_cluster(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a GGUF file.")],
    output: Annotated[Path, typer.Option(help="Write the results here as JSON, and a report beside it as .html.")],
    layout: _Layout = None,
    dataset: bench.Datasets = None,
    workload: bench.Workload = None,
    num_prompts: bench.NumPrompts = None,
    concurrency: bench.Concurrency = None,
    request_rate: bench.RequestRate = None,
    max_tokens: bench.MaxTokens = 128,
    temperature: float = 0.0,
    extra_body: bench.ExtraBody = "{}",
    **settings: Any,
) -> None:
    """Sweep layouts and loads on a Ray cluster, with speculation on and off."""
    if output.suffix.lower() == ".html" or output.is_dir():
        raise CommandError("--output names the JSON file; the report is written beside it, as .html")
    if len(layout or ()) > _MOST_LAYOUTS:
        raise CommandError(f"--layout may be given up to {_MOST_LAYOUTS} times")
    rounds = bench.plan_rounds(dataset, workload, num_prompts, concurrency, request_rate, output)
    body = {"max_tokens": max_tokens, "temperature": temperature} | bench.json_object(extra_body)
    common = given_settings(context, settings) | {"model": model}
    layouts = [LayoutRun(text or "default", _read_layout(text)) for text in dict.fromkeys(layout or [""])]
    configs = [_config_of(layout, common) for layout in layouts]
    sweep = Sweep(model, datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"), body, nodes=[])

    cpus = max(config.ranks * (config.engine.cpu_threads or 1) for config in configs)
    with ray_at(configs[0].ray_address, cpus):
        if others := running_applications():
            raise CommandError(f"the cluster serves {', '.join(others)}; a benchmark needs it to itself")
        _save(sweep, output)  # a file that cannot be written is found before the first deployment
        for one, config in zip(layouts, configs, strict=True):
            sweep.layouts.append(one)
            try:
                _measure(one, config, rounds, sweep, lambda: _save(sweep, output))
            except (StartupError, ServerError) as error:
                one.error = " ".join(str(error).split())
                say(f"The layout {one.name} failed: {one.error}")
                _save(sweep, output)
    results = [result for layout in layouts for done in layout.rounds for result in _named(done, layout.name)]
    say(f"Wrote {output} and {output.with_suffix('.html')}")
    bench.show(results)
    if failed := [layout for layout in layouts if layout.error]:
        raise CommandError(f"{len(failed)} layout(s) failed, the first, {failed[0].name}, with: {failed[0].error}")


def _read_layout(text: str) -> dict[str, Any]:
    pairs = [part.strip().partition("=") for part in text.split(",") if text]
    if not all(name and value for name, _, value in pairs):
        raise CommandError(f"--layout takes name=value with commas between, such as tp=2,num_replicas=4; not {text!r}")
    return {name_of(name): value for name, _, value in pairs}


def _config_of(layout: LayoutRun, common: dict[str, Any]) -> ServerConfig:
    fixed = (layout.settings.keys() & {*_CHOSEN_HERE, "model", "ray_address"}) | (common.keys() & set(_CHOSEN_HERE))
    if fixed:
        raise CommandError(f"the layout {layout.name} cannot have its own {', '.join(map(flag_of, sorted(fixed)))}")
    try:
        key = secrets.token_hex(16)  # the port is open to the cluster's network
        config = read_server_options(common | layout.settings | {"api_key": key, "admin_key": key})
        return fetch_model(config if config.ray_address else share_cores(config))
    except StartupError as error:
        raise CommandError(f"the layout {layout.name}: {error}" if layout.settings else str(error)) from None


def _measure(
    layout: LayoutRun, config: ServerConfig, rounds: list[bench.Round], sweep: Sweep, save: Callable[[], None]
) -> None:
    from ...jobs.load_generators import load_generators

    with (
        application_at_head(config, f"Deploying the layout {layout.name}") as url,
        load_generators(sweep.nodes) as load,
    ):
        server = ChatClient(url, None, config.api_key[0])
        layout.rank_nodes = asyncio.run(_rank_nodes(server, config.size.least + config.prefill_size.least))
        for workload, level, prompts in rounds:
            targets = [
                Target(name, ChatClient(url, None, config.api_key[0]), sweep.request_body | change)
                for name, change in (("speculation on", {}), ("speculation off", {"speculation": False}))
            ]
            with stage(f"{layout.name}, {workload}: {len(prompts)} prompts, {level}"):
                runs, acceptance = asyncio.run(_run_round(targets, prompts, level, load.take_turn, server))
            on, off = report.summarise(workload, level, runs)
            layout.rounds.append(Round(on, off, acceptance))
            save()


async def _run_round(
    targets: list[Target], prompts: list[Prompt], load: Load, take_turn: TakeTurn, server: ChatClient
) -> tuple[list[Run], DraftCounts]:
    before = None

    async def read_metrics() -> str:
        await asyncio.sleep(_REPORT_DELAY_S)
        return await server.page("/metrics")

    async def counted_turn(run: Run, prompts: list[Prompt], load: Load) -> Turn:
        nonlocal before
        before = before or await read_metrics()  # after the warm-up, whose drafts must not count
        return await take_turn(run, prompts, load)

    async with server:
        runs = await run_load(targets, prompts, load, counted_turn)
        return runs, DraftCounts.between(before or "", await read_metrics())


async def _rank_nodes(server: ChatClient, replicas: int) -> list[list[str]]:
    """Waits until the ingress has found them all: it answers as soon as it has one."""
    async with server:
        for _ in range(_FINDING_TIMEOUT_S):
            statuses = json.loads(await server.page("/worker_status"))["replicas"]
            if len(ready := [status for status in statuses if status["state"] == "ready"]) >= replicas:
                return [[rank["node_id"] for rank in replica["ranks"]] for replica in ready]
            await asyncio.sleep(1)
    raise ServerError(f"only {len(ready)} of {replicas} replicas are ready")


def _named(done: Round, layout: str) -> list[report.Result]:
    return [replace(result, target=f"{layout}, {result.target}") for result in done.both]


def _save(sweep: Sweep, output: Path) -> None:
    """After each round, so that an interruption loses no more."""
    texts = {output: json.dumps(sweep.document(), indent=2) + "\n", output.with_suffix(".html"): sweep.page()}
    for path, text in texts.items():
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise CommandError(f"cannot write {path}: {error.strerror}") from None
