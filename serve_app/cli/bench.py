"""`outrider bench`."""

import asyncio
import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from ...benchmarks import report, workloads
from ...benchmarks.client import ChatClient, ServerError
from ...benchmarks.load import Load, Target, run_load
from .chat import DEFAULT_URL, ApiKey, Model, Url
from .jsonl import read_jsonl
from .terminal import CommandError, stage


def bench_serve(
    url: Url = DEFAULT_URL,
    model: Model = None,
    api_key: ApiKey = None,
    dataset: Annotated[list[Path] | None, typer.Option(help="JSONL prompts. Default: built-in ones.")] = None,
    workload: Annotated[
        str | None, typer.Option(help="Reported apart: any of chat,maths,summary,edit, or a dataset's categories.")
    ] = None,
    num_prompts: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, help="Per workload. Default: each once, or enough to fill the streams."),
    ] = None,
    concurrency: Annotated[str | None, typer.Option(help="Streams kept open, such as 1,4,16. Default: 1.")] = None,
    request_rate: Annotated[str | None, typer.Option(help="Poisson arrivals a second, such as 0.5,2.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: float = 0.0,
    extra_body: Annotated[str, typer.Option(help="JSON added to every request; null removes a field.")] = "{}",
    compare_speculation: Annotated[
        bool, typer.Option("--compare-speculation", help="Also run with speculation off, taking turns.")
    ] = False,
    baseline_url: Annotated[list[str] | None, typer.Option(help="Another server to run, taking turns.")] = None,
    baseline_api_key: str | None = None,
    output: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
) -> None:
    """Measure the latency and throughput of any OpenAI-style server."""
    loads = [Load(concurrency=streams) for streams in _numbers("--concurrency", concurrency, int)]
    loads += [Load(rate=rate) for rate in _numbers("--request-rate", request_rate, float)]
    if num_prompts and any(num_prompts < (load.concurrency or 0) for load in loads):
        raise CommandError("--num-prompts must be at least the highest --concurrency")
    body = {"max_tokens": max_tokens, "temperature": temperature} | _json_object(extra_body)
    if output and not output.parent.is_dir():
        raise CommandError(f"cannot write {output}: there is no folder {output.parent}")
    targets = [Target(url, ChatClient(url, model, api_key), body)]
    if compare_speculation:
        targets.append(Target("speculation off", ChatClient(url, model, api_key), body | {"speculation": False}))
    targets += [Target(other, ChatClient(other, None, baseline_api_key), body) for other in baseline_url or ()]

    results = []
    try:
        prompts = [
            workloads.read_prompt(*line) for path in dataset or [workloads.BUILT_IN] for line in read_jsonl(path)
        ]
        for name, distinct in workloads.select(prompts, workload).items():
            for load in loads or [Load(concurrency=1)]:
                chosen = workloads.take(distinct, num_prompts or max(len(distinct), load.prompts_to_fill))
                with stage(f"{name}: {len(chosen)} prompts, {load}"):
                    results += report.summarise(name, load, asyncio.run(run_load(targets, chosen, load)))
                if output:
                    output.write_text(json.dumps(report.document(results, body), indent=2) + "\n")
    except (workloads.DatasetError, ServerError, OSError) as error:
        raise CommandError(str(error)) from None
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


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise CommandError("--extra-body must be a JSON object") from None
