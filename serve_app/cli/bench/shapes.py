"""The benchmarks on built-in model shapes. Each loads torch only once it runs, so that other commands start fast."""

import json
from collections.abc import Iterable
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from ....benchmarks.measures import Measure
from ....benchmarks.shapes import REFERENCE_SHAPE, SHAPES, ModelShape, shape_named
from ....benchmarks.sheet import Sheet
from ....workers.core.config import EngineConfig
from ....workers.core.errors import CommandError
from ...console.terminal import say
from ...settings.options import read_options

Shape = Annotated[str, typer.Argument(help=f"One of {', '.join(SHAPES)}.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
Output = Annotated[Path | None, typer.Option(help="Write the results here as JSON.")]


def bench_kernels(shape: Shape = REFERENCE_SHAPE.name, device: Device = "auto", output: Output = None) -> None:
    """Time the hot operations at a built-in model shape, against torch's own."""
    sizes = shape_named(shape)
    config = read_options({"model": shape, "device": device}).engine
    from ....benchmarks.kernel_speeds import measure_kernels
    from ....workers.engine.startup import pick_device

    _report(sizes, config, measure_kernels(sizes, pick_device(config)), output)


def bench_engine_shape(shape: ModelShape, config: EngineConfig, output: Path | None) -> None:
    from ....benchmarks.engine_speeds import measure_engine
    from ....benchmarks.host_cost import measure_host_cost

    _report(shape, config, chain(measure_engine(shape, config), measure_host_cost(shape, config.device)), output)


def bench_host(shape: Shape = REFERENCE_SHAPE.name, device: Device = "auto", output: Output = None) -> None:
    """Measure what a step of 256 requests costs the host, with the model stubbed out."""
    load = shape_named(shape)
    config = read_options({"model": shape, "device": device}).engine
    from ....benchmarks.host_cost import measure_host_cost

    _report(load, config, measure_host_cost(load, config.device), output)


def require_folder_of(output: Path | None) -> None:
    if output and not output.parent.is_dir():
        raise CommandError(f"cannot write {output}: there is no folder {output.parent}")


def _report(shape: ModelShape, config: EngineConfig, coming: Iterable[Measure], output: Path | None) -> None:
    require_folder_of(output)
    from ....benchmarks.machine import describe
    from ....workers.engine.startup import pick_device

    values = {field: getattr(config, field.name) for field in fields(config) if field.name != "model"}
    changed = {field.name: value for field, value in values.items() if value != field.default}
    sheet = Sheet(describe(pick_device(config)), shape.name, changed)
    measures = []
    say(f"{shape.name} on {sheet.machine['device']} ...")
    for measure in coming:
        print(sheet.line_for(measure), flush=True)
        measures.append(measure)
    if output:
        try:
            output.write_text(json.dumps(sheet.document(measures), indent=2) + "\n")
        except OSError as error:
            raise CommandError(f"cannot write {output}: {error.strerror}") from None
    if failed := [measure for measure in measures if measure.error]:
        raise CommandError(f"{len(failed)} measures failed, the first with: {failed[0].error}")
