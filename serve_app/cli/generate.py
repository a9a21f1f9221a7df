"""`outrider generate`: offline generation from prompts or a file, in this process or across a cluster."""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...workers.core.errors import CommandError
from ...workers.core.params import SamplingParams
from ..console.progress import progress_bar
from ..console.terminal import printable, say, stage
from ..deploy.cluster import ray_at
from ..jobs.backlog import Answer, Backlog
from ..jobs.origin_file import OriginFile
from ..jobs.records import Record, open_records
from ..jobs.results_file import open_results
from ..jobs.tally import Tally
from ..settings.options import ServerConfig, flag_of, read_options
from .application import fetch_model, share_cores
from .flags import OFFLINE_SETTINGS, given_settings, typed_flags, with_settings

if TYPE_CHECKING:
    from ..jobs.input_lines import LineReader

_SETTINGS = [
    *OFFLINE_SETTINGS,
    *("served_model_name", "default_chat_template_kwargs", "system_prompts", "allowed_media_domains"),
    *("reasoning_parser", "tool_call_parser", "ray_address", "num_replicas", "placement_timeout"),
]


@with_settings(_SETTINGS)
def generate(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a GGUF file.")],
    prompt: Annotated[list[str] | None, typer.Option(help="A text to complete; may be repeated.")] = None,
    input: Annotated[Path | None, typer.Option(help="Prompts, chats, ShareGPT or OpenAI's Batch format.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write JSONL results to this new file.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on where --output ends, if it exists.")] = False,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's message.")] = False,
    pass_through: Annotated[
        list[str] | None, typer.Option(help="A column of your own that is named like an API field; may be repeated.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Default: 256; in the Batch format, the API's.")] = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    stop: list[str] | None = None,
    **settings: Any,
) -> None:
    """Generate with no server."""
    from ..jobs.survey import survey  # it needs FastAPI, which other commands should not wait for

    if bool(prompt) == bool(input):
        raise CommandError("give either --prompt or --input")
    if resume and not output:
        raise CommandError("--resume needs --output")
    config = read_options(given_settings(context, settings) | {"model": model}, typed_flags(context))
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

    with contextlib.ExitStack() as files:
        records: Iterable[Record] = [Record("--prompt", {"prompt": text}) for text in prompt or ()]
        if input:
            records = files.enter_context(open_records(input))
        reader, size = survey(records, config, flags, chat, pass_through or ())
        if not size:
            raise CommandError(f"{input} holds no prompts")
        tally = Tally()
        origin = None
        emit: Callable[[str], None] = partial(print, flush=True) if input else _print_text
        if output:
            results = files.enter_context(open_results(output, records, resume, model))
            tally = results.kept
            origin = results.origin
            emit = results.append
        if origin:
            own = {**reader.flags, "chat": chat, "pass_through": sorted(reader.pass_through)}
            reader = replace(reader, config=_check_origin(origin, config, own))

        def write(answer: Answer) -> None:
            emit(answer.result)
            tally.add(answer)

        kept = tally.num_lines
        if kept:
            say(f"{output} already holds {kept} of {size}")
        started_at = time.monotonic()
        try:
            if kept < size:
                on_ray = config.ray_address or config.num_replicas > 1
                engines = _across_ray(reader, origin) if on_ray else _here(reader)
                bar = progress_bar(size, kept, live=bool(output) or not sys.stdout.isatty())
                with engines as work_off, bar if input else contextlib.nullcontext(lambda _: None) as advance:
                    started_at = time.monotonic()
                    work_off(Backlog(islice(records, kept, None), size - kept, write, advance))
        except KeyboardInterrupt:
            how = "the same command with --resume goes on from there" if origin else "only an --output file can resume"
            say(f"stopped after {tally.num_lines} of {size} lines; {how}")
            raise
    if input:
        say(tally.summary(time.monotonic() - started_at))
    _report_failures(tally)


def _print_text(result: str) -> None:
    output = json.loads(result)["outputs"][0]
    if output["text"] or "error" not in output:
        print(printable(output["text"]), flush=True)


def _report_failures(tally: Tally) -> None:
    for failure in tally.first_failures:
        say(" ".join(failure.split()))
    if tally.num_failed:
        raise CommandError(f"{tally.num_failed} of {tally.num_lines} lines failed")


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
def _here(reader: "LineReader") -> Iterator[Callable[[Backlog], None]]:
    for notice in reader.config.notices:
        say(f"notice: {notice}")
    with stage("Loading the model"):
        from ..jobs.batch_worker import BatchWorker

        batch_worker = BatchWorker(reader)
    with contextlib.closing(batch_worker):
        say(f"Engine: {batch_worker.engine.summary}")
        yield batch_worker.work_off


@contextlib.contextmanager
def _across_ray(reader: "LineReader", origin: OriginFile | None) -> Iterator[Callable[[Backlog], None]]:
    config = fetch_model(reader.config if reader.config.ray_address else share_cores(reader.config))
    reader = replace(reader, config=config)
    with ray_at(config.ray_address, config.ranks * (config.engine.cpu_threads or 1)):
        from ..jobs.actor_pool import ActorPool

        require_weights = origin.require_weights if origin else None
        yield lambda backlog: asyncio.run(ActorPool(reader, backlog, say, require_weights).work_off())
