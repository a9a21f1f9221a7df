"""`outrider train-draft`: trains an EAGLE-3 head or a block drafter for a model."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from ...workers.core.errors import CommandError
from ..console.terminal import printable, say
from ..jobs.prompt_formats import read_file_prompts
from ..settings.options import read_options
from .flags import given_settings, with_settings

_SETTINGS = [
    *("revision", "download_dir", "device", "dtype", "quantization", "hf_overrides", "tokenizer", "chat_template"),
    *("max_model_len", "max_num_seqs", "kv_cache_tokens", "cpu_threads", "tensor_parallel_size"),
]


@with_settings(_SETTINGS)
def train_draft(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a GGUF file.")],
    output: Annotated[Path, typer.Option(help="A new folder for the head.")],
    data: Annotated[Path | None, typer.Option(help="A file of prompts. Default: the model writes its own.")] = None,
    minutes: Annotated[float, typer.Option(help="For the whole run, over all its resumptions.")] = 30,
    method: Annotated[str, typer.Option(help="eagle3, or dflash for a block drafter, which wants a GPU.")] = "eagle3",
    work_dir: Annotated[Path | None, typer.Option(help="For replies and checkpoints. Default: OUTPUT.work.")] = None,
    max_disk_gb: Annotated[float, typer.Option(help="For the replies and their states.")] = 20,
    max_tokens: Annotated[int, typer.Option(help="Of each reply.")] = 256,
    draft_vocab_size: Annotated[int | None, typer.Option(help="Default: 8192 on a CPU, 32000 on a GPU.")] = None,
    num_workers: Annotated[int, typer.Option(help="Several run under Ray Train, each on one device.")] = 1,
    ray_address: Annotated[str | None, typer.Option(help="Run the workers on this Ray cluster.")] = None,
    **settings: Any,
) -> None:
    """Train a draft head for a model. After an interruption, the same command goes on."""
    from ...training.config import TrainingConfig
    from ...training.prompts import read_prompts

    given = given_settings(context, settings)
    options = read_options(given | {"model": model})
    if foreign := sorted(given.keys() - _SETTINGS):
        raise CommandError(f"train-draft takes no --{foreign[0].replace('_', '-')}")
    output = output.expanduser().resolve()
    config = TrainingConfig(
        engine=options.engine,
        chat_template=options.chat_template,
        output=output,
        work_dir=work_dir.expanduser().resolve() if work_dir else Path(f"{output}.work"),
        minutes=minutes,
        method=method,
        max_disk_gb=max_disk_gb,
        max_tokens=max_tokens,
        draft_vocab_size=draft_vocab_size,
        num_workers=num_workers,
    )
    prompts = read_prompts(read_file_prompts(data), str(data)) if data else None
    if ray_address is None and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:  # under `ray job submit`
        ray_address = "auto"

    from ...training.run import train_head

    try:
        result = train_head(config, prompts, ray_address)
    except KeyboardInterrupt:
        say("stopped; the same command goes on from the last save")
        raise
    speedup = result.speedup
    flag = shlex.quote(json.dumps({"model": str(output)}, ensure_ascii=False))
    say(f"{config.work_dir} can be removed, or kept to go on with more --minutes and a new --output")
    print(result.acceptance)
    print(
        f"with the head and lookup, one stream decodes {speedup.ratio:.2f} times as fast as with speculation off, "
        f"at {speedup.tokens_per_step:.2f} tokens a step ({speedup.prompts} held-out prompts)"
    )
    print(printable(f"outrider serve {shlex.quote(model)} --speculative-config {flag}"))
