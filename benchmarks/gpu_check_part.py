"""One benchmark of `make gpu-check`, in a process of its own. Each measure is saved at once, to outlive a crash."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import cast

from ..workers.core.config import Device, EngineConfig
from ..workers.engine.startup import pick_device
from .engine_speeds import measure_engine
from .host_cost import measure_host_cost
from .kernel_speeds import measure_kernels
from .machine import measure_ceilings
from .measures import Measure
from .shapes import ModelShape, shape_named


def _measures(part: str, shape: ModelShape, config: EngineConfig) -> Iterator[Measure]:
    if part == "kernels":
        yield from measure_ceilings(pick_device(config))
        yield from measure_kernels(shape, pick_device(config))
    elif part == "engine":
        yield from measure_engine(shape, config)
    else:
        yield from measure_host_cost(shape, config.device)


def main(part: str, shape: str, device: str, output: str) -> None:
    with open(output, "w") as lines:
        for measure in _measures(part, shape_named(shape), EngineConfig(model=shape, device=cast(Device, device))):
            print(json.dumps(asdict(measure)), file=lines, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
