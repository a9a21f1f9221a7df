"""`outrider bench`."""

import asyncio
import json
import math
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from ....benchmarks import report, workloads
from ....benchmarks.agent import agent_turns
from ....benchmarks.client import ChatClient, ServerError
from ....benchmarks.load import Load, Target, run_load
from ....benchmarks.shapes import SHAPES
from ....workers.core.errors import CommandError
from ....workers.core.params import SamplingParams
from ....workers.core.request import Request
from ...console.terminal import say, stage
from ...jobs.prompt_formats import read_file_prompts
from ...settings.options import flag_of, read_options
from ..chat import DEFAULT_URL, ApiKey, Model, Url
from ..flags import OFFLINE_SETTINGS, given_settings, typed_flags, with_settings
from .shapes import Output, bench_engine_shape, require_folder_of

Round = tuple[str, Load, list[workloads.Prompt]]
_FIXED_FOR_SHAPES = (
    "dataset",
    "workload",
    "num_prompts",
    "concurrency",
    "max_tokens",
    "temperature",
    "extra_body",
    "compare_speculation",
    "speculative_config",
    "deterministic",
)
Datasets = Annotated[list[Path] | None, typer.Option(help="A file of prompts. Default: built-in ones.")]
Workload = Annotated[
    str | None, typer.Option(help="Reported apart: any of chat,maths,summary,edit,agent, or a dataset's categories.")
]
NumPrompts = Annotated[
    int | None, typer.Option(min=1, max=10**6, help="Per workload. Default: each once, or enough to fill the streams.")
]
Concurrency = Annotated[str | None, typer.Option(help="Streams kept open, such as 1,4,16. Default: 1.")]
RequestRate = Annotated[str | None, typer.Option(help="Poisson arrivals a second, such as 0.5,2.")]
MaxTokens = Annotated[int, typer.Option(min=1)]
ExtraBody = Annotated[str, typer.Option(help="JSON added to every request; null removes a field.")]
Compare = Annotated[bool, typer.Option("--compare-speculation", help="Also run with speculation off, taking turns.")]


def bench_serve(
    url: Url = DEFAULT_URL,
    model: Model = None,
    api_key: ApiKey = None,
    dataset: Datasets = None,
    workload: Workload = None,
    num_prompts: NumPrompts = None,
    concurrency: Concurrency = None,
    request_rate: RequestRate = None,
    max_tokens: MaxTokens = 128,
    temperature: float = 0.0,
    extra_body: ExtraBody = "{}",
    compare_speculation: Compare = False,
    baseline_url: Annotated[list[str] | None, typer.Option(help="Another server to run, taking turns.")] = None,
    baseline_api_key: str | None = None,
    output: Output = None,
) -> None:
    """Measure the latency and throughput of any OpenAI-style server."""
    rounds = plan_rounds(dataset, workload, num_prompts, concurrency, request_rate, output)
    body = {"max_tokens": max_tokens, "temperature": temperature} | json_object(extra_body)
    targets = [Target(url, ChatClient(url, model, api_key), body)]
    if compare_speculation:
        targets.append(Target("speculation off", ChatClient(url, model, api_key), body | {"speculation": False}))
    targets += [Target(other, ChatClient(other, None, baseline_api_key), body) for other in baseline_url or ()]
    _measure(targets, rounds, body, output)


@with_settings(OFFLINE_SETTINGS)
def bench_engine(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help=f"A hub id, a folder, or a built-in shape: {', '.join(SHAPES)}.")],
    dataset: Datasets = None,
    workload: Workload = None,
    num_prompts: NumPrompts = None,
    concurrency: Concurrency = None,
    max_tokens: MaxTokens = 128,
    temperature: float = 0.0,
    extra_body: ExtraBody = "{}",
    compare_speculation: Compare = False,
    output: Output = None,
    **settings: Any,
) -> None:
    """Measure the engine alone, in this process."""
    config = read_options(given_settings(context, settings) | {"model": model}, typed_flags(context))
    for notice in config.notices:
        say(f"notice: {notice}")
    if model in SHAPES and not Path(model).is_dir():
        if fixed := [flag_of(name) for name in _FIXED_FOR_SHAPES if _was_given(context, name)]:
            raise CommandError(f"a built-in shape runs fixed loads and engines, so it takes no {', '.join(fixed)}")
        bench_engine_shape(SHAPES[model], config.engine, output)
        return
    rounds = plan_rounds(dataset, workload, num_prompts, concurrency, None, output)
    body = {"max_tokens": max_tokens, "temperature": temperature} | json_object(extra_body)
    if unknown := body.keys() - {field.name for field in fields(SamplingParams) if field.name != "n"}:
        raise CommandError(f"--extra-body takes the fields of SamplingParams but n, and not {', '.join(unknown)}")
    with stage("Loading the model"):
        from ....benchmarks.engine_client import EngineClient
        from ...offline.engine import OfflineEngine

        offline = OfflineEngine(config.engine, config.chat_template)

    def request_for(sent: dict[str, Any]) -> Request:
        params = {name: value for name, value in sent.items() if name != "messages" and value is not None}
        return offline.prepare_chat(sent["messages"], SamplingParams(**params))[0]

    client = EngineClient(model, offline.engine, request_for)
    rule = config.engine.speculative_config.acceptance
    targets = [Target("engine" if rule == "exact" else f"engine, {rule.upper()} acceptance", client, body)]
    if compare_speculation:
        targets.append(Target("speculation off", client, body | {"speculation": False}))
    _measure(targets, rounds, body, output)


def _was_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def plan_rounds(
    dataset: list[Path] | None,
    workload: str | None,
    num_prompts: int | None,
    concurrency: str | None,
    request_rate: str | None,
    output: Path | None,
) -> list[Round]:
    loads = [Load(concurrency=streams) for streams in _numbers("--concurrency", concurrency, int)]
    loads += [Load(rate=rate) for rate in _numbers("--request-rate", request_rate, float)]
    if num_prompts and any(num_prompts < (load.concurrency or 0) for load in loads):
        raise CommandError("--num-prompts must be at least the highest --concurrency")
    require_folder_of(output)
    try:
        prompts = [
            workloads.prompt_of(found.content, found.category)
            for path in dataset or [workloads.BUILT_IN]
            for found in read_file_prompts(path)
        ]
        return [
            (name, load, _prompts_of(name, prompts, load, num_prompts))
            for name in dict.fromkeys(map(str.strip, (workload or "all").split(",")))
            for load in loads or [Load(concurrency=1)]
        ]
    except (workloads.DatasetError, OSError) as error:
        raise CommandError(str(error)) from None


def _prompts_of(name: str, prompts: list[workloads.Prompt], load: Load, count: int | None) -> list[workloads.Prompt]:
    if name == workloads.AGENT and all(prompt.category != name for prompt in prompts):
        return agent_turns(count, num_agents=load.concurrency or 1)
    distinct = workloads.select(prompts, name)
    return workloads.take(distinct, count or max(len(distinct), load.prompts_to_fill))


def _measure(targets: list[Target], rounds: list[Round], body: dict[str, Any], output: Path | None) -> None:
    results = []
    try:
        for name, load, prompts in rounds:
            with stage(f"{name}: {len(prompts)} prompts, {load}"):
                results += report.summarise(name, load, asyncio.run(run_load(targets, prompts, load)))
            if output:
                output.write_text(json.dumps(report.document(results, body), indent=2) + "\n")
    except (ServerError, OSError) as error:
        raise CommandError(str(error)) from None
    show(results)


def show(results: list[report.Result]) -> None:
    """Prints the table, and then fails if any request did."""
    console = Console()
    console.width = max(console.width, 180)
    console.print(report.table(results))
    if failures := [result for result in results if result.failed]:
        count = sum(result.failed for result in failures)
        raise CommandError(f"{count} requests failed, the first with: {failures[0].first_error}")


def _numbers(flag: str, text: str | None, kind: Any) -> list[Any]:
    try:
        numbers = [kind(word) for word in text.split(",")] if text else []
    except ValueError:
        numbers = [math.nan]
    if not all(0 < number <= 10_000 for number in numbers):
        raise CommandError(f"{flag} takes numbers above 0 and up to 10000, with commas between")
    return numbers


def json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise CommandError("--extra-body must be a JSON object") from None
