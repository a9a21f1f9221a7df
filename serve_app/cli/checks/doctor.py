"""`outrider doctor`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from ....benchmarks.shapes import REFERENCE_SHAPE, SHAPES, TINY_SHAPE, ModelShape, shape_named
from ....workers.core.config import EngineConfig
from ....workers.core.errors import CommandError, StartupError
from ...console.terminal import printable
from ...settings.options import read_options
from ..bench.shapes import Device

if TYPE_CHECKING:
    from ....kernels.checks.findings import CheckResult

_SHAPE_HELP = f"Check the kernels of one of {', '.join(SHAPES)}. Default: the first on a GPU, tiny on a CPU."


def doctor(
    model: Annotated[str | None, typer.Argument(help="Say whether this model is served here, and how.")] = None,
    shape: Annotated[str | None, typer.Option(help=_SHAPE_HELP)] = None,
    device: Device = "auto",
    quantization: Annotated[str, typer.Option(help="Check the kernels for int8 or fp8 weights.")] = "none",
    deterministic: Annotated[bool, typer.Option(help="Which of a GPU's two sets of kernels to check.")] = True,
) -> None:
    """Check this machine's kernels against the reference, and its collectives; or a model, with no weights."""
    if model:
        if shape or quantization != "none":
            raise CommandError("--shape and --quantization are for the check of the kernels, which takes no model")
        _report_on(read_options({"model": model, "device": device}).engine)
        return
    chosen = shape_named(shape) if shape else None
    settings = {"model": "built-in", "device": device, "quantization": quantization, "deterministic": deterministic}
    config = read_options(settings).engine
    from ....benchmarks.machine import describe, measure_ceilings
    from ....workers.engine.startup import pick_device

    found = pick_device(config)
    if found.type != "cuda" and config.rounding == "fp8":
        raise StartupError("fp8 needs a GPU; on a CPU, use int8")
    for name, fact in describe(found).items():
        print(f"{name:<14}{fact}")
    chosen = chosen or (REFERENCE_SHAPE if found.type == "cuda" else TINY_SHAPE)
    failed = []
    print(f"\nChecks, at the shape {chosen.name}:", flush=True)
    for finding in _findings(chosen, config):
        print(printable(f"{'ok' if finding.ok else 'FAILED':<8}{finding.name}: {finding.detail}"), flush=True)
        failed += [] if finding.ok else [finding.name]
    if failed:  # a kernel may have spoiled the device, so nothing more runs on it
        raise CommandError(f"these checks failed: {', '.join(failed)}")
    print("", *measure_ceilings(found), sep="\n")


def _report_on(config: EngineConfig) -> None:
    from ....workers.checkpoint.checkpoint import Checkpoint
    from ....workers.engine.startup import pick_device
    from .model_report import model_facts

    checkpoint = Checkpoint(config)
    notices = [("notice", notice) for notice in checkpoint.notices]
    for name, fact in [*model_facts(checkpoint, pick_device(config)).items(), *notices]:
        print(printable(f"{name:<14}{fact}"))


def _findings(shape: ModelShape, config: EngineConfig) -> Iterator["CheckResult"]:
    from ....benchmarks.back_ends import back_end, kernel_shape
    from ....benchmarks.stepping import start
    from ....kernels.checks.findings import CheckResult, check_kernels, one_line
    from ....workers.engine.startup import pick_device
    from .two_ranks import check_collectives

    device = pick_device(config)
    kernels = check_kernels(back_end(device, config.deterministic), kernel_shape(shape, config.rounding))
    yield from kernels
    if device.type == "cuda":  # an engine compares a graph's replay with an eager run as it starts
        try:
            with TINY_SHAPE.folders() as (model, _):
                engine = start(replace(config, model=model, load_format="dummy", max_num_seqs=8, kv_cache_tokens=1024))
            reported = {finding.name for finding in kernels}
            yield from (finding for finding in engine.findings if finding.name not in reported or not finding.ok)
        except Exception as error:
            yield CheckResult("starting an engine", False, one_line(error))
    yield check_collectives(device)
