"""`outrider generate`: offline generation from prompts or a JSONL file, in this process or across a cluster."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ...workers.core.errors import CommandError
from ...workers.core.params import SamplingParams
from ..console.progress import progress_bar
from ..console.terminal import printable, say, stage
from ..deploy.cluster import ray_at
from ..jobs.backlog import Answer, Backlog, Line
from ..jobs.jsonl import read_jsonl
from ..jobs.origin_file import OriginFile
from ..jobs.results_file import open_results, result_line
from ..settings.options import ServerConfig, flag_of, read_options
from .application import fetch_model, share_cores
from .flags import OFFLINE_SETTINGS, given_settings, with_settings


@with_settings([*OFFLINE_SETTINGS, "reasoning_parser", "ray_address", "num_replicas", "placement_timeout"])
def generate(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a GGUF file.")],
    prompt: Annotated[list[str] | None, typer.Option(help="A text to complete; may be repeated.")] = None,
    input: Annotated[Path | None, typer.Option(help="JSONL with `prompt` or `messages` on each line.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write JSONL results to this new file.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on where --output ends, if it exists.")] = False,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's message.")] = False,
    pass_through: Annotated[
        list[str] | None, typer.Option(help="A column of your own that is named like an API field; may be repeated.")
    ] = None,
    max_tokens: int = 256,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    stop: list[str] | None = None,
    **settings: Any,
) -> None:
    """Generate with no server."""
    from ..jobs.input_lines import LineReader  # it needs FastAPI, which other commands should not wait for

    if bool(prompt) == bool(input):
        raise CommandError("give either --prompt or --input")
    if resume and not output:
        raise CommandError("--resume needs --output")
    config = read_options(given_settings(context, settings) | {"model": model})
    if config.tasks:
        raise CommandError("--system-prompts is for `outrider serve`; put the system message in each line's messages")
    if config.engine.data_parallel_size > 1:
        raise CommandError("--data-parallel-size is for `outrider serve`; here, use --num-replicas")
    flags: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "stop": stop or None,
    }
    SamplingParams(**flags)  # so that no line is blamed for a flag
    reader = LineReader(
        model=model,
        adapters=[entry.partition("=")[0] for entry in config.engine.lora_modules],
        flags=flags,
        chat=chat,
        pass_through=pass_through or (),
    )
    records = read_jsonl(input) if input else (("--prompt", {"prompt": text}) for text in prompt or ())
    lines = [reader.read(place, record) for place, record in records]
    if not lines:
        raise CommandError(f"{input} holds no prompts")

    with open_results(output, lines, resume, model) if output else contextlib.nullcontext() as results:
        kept, failures = (results.kept, results.failures) if results else (0, [])
        emit = results.append if results else partial(print, flush=True)
        origin = results.origin if results else None
        if origin:
            own = flags | {"chat": chat, "pass_through": sorted(reader.pass_through)}
            config = _check_origin(origin, config, own)

        def write(line: Line, answer: Answer) -> None:
            emit(result_line(line, answer) if input or output else printable(answer.fields["outputs"][0]["text"]))
            if answer.error:
                failures.append(f"{line.place}: {answer.error}")

        if kept:
            say(f"{output} already holds {kept} of {len(lines)}")
        if rest := lines[kept:]:
            on_ray = config.ray_address or config.num_replicas > 1
            engines = _across_ray(config, origin) if on_ray else _here(config, rest)
            bar = progress_bar(len(lines), kept, live=bool(output) or not sys.stdout.isatty())
            with engines as work_off, bar if input else contextlib.nullcontext(lambda _: None) as advance:
                work_off(Backlog(rest, write, advance))
    if failures:
        raise CommandError(f"{len(failures)} replies ended early, the first at {failures[0]}")


def _check_origin(origin: OriginFile, config: ServerConfig, flags: dict[str, Any]) -> ServerConfig:
    """Returns the settings with the revision pinned, so that the model that was checked is the one that loads."""
    from ...workers.checkpoint.checkpoint import Checkpoint
    from ..jobs.origin import settings_facts, weights_facts

    checkpoint = Checkpoint(config.engine)
    config = replace(config, engine=replace(config.engine, revision=checkpoint.revision))
    origin.require_settings(settings_facts(config, checkpoint) | {flag_of(name): flags[name] for name in flags})
    is_here = all(files.is_local for files in (checkpoint, checkpoint.drafter) if files)
    if is_here or not config.ray_address:  # or else only the cluster's nodes download them
        origin.require_weights(weights_facts(config.engine))
    return config


@contextlib.contextmanager
def _here(config: ServerConfig, lines: list[Line]) -> Iterator[Callable[[Backlog], None]]:
    for notice in config.notices:
        say(f"notice: {notice}")
    with stage("Loading the model"):
        from ..jobs.batch_worker import BatchWorker

        batch_worker = BatchWorker(config)
    say(f"Engine: {batch_worker.engine.summary}")
    batch_worker.check(lines)
    yield batch_worker.work_off


@contextlib.contextmanager
def _across_ray(config: ServerConfig, origin: OriginFile | None) -> Iterator[Callable[[Backlog], None]]:
    config = fetch_model(config if config.ray_address else share_cores(config))
    with ray_at(config.ray_address, config.ranks * (config.engine.cpu_threads or 1)):
        from ..jobs.actor_pool import ActorPool

        require_weights = origin.require_weights if origin else None
        yield lambda backlog: asyncio.run(ActorPool(config, backlog, say, require_weights).work_off())
