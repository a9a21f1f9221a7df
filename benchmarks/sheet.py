"""Measures beside their targets, as JSON and as text."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from .measures import HOST_COST_DEFAULT, HOST_COST_PLAIN, TARGETS, TARGETS_ARE_FOR, Measure
from .shapes import REFERENCE_SHAPE

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Sheet:
    machine: dict[str, str]
    shape: str
    settings: dict[str, Any] = field(default_factory=dict)  # of the engine, where they are not the defaults

    def document(self, measures: Iterable[Measure]) -> dict[str, Any]:
        rows = [asdict(measure) | {"target": _bounds(measure), "met": self._met(measure)} for measure in measures]
        return {"format_version": FORMAT_VERSION, **asdict(self), "targets_are_for": TARGETS_ARE_FOR, "measures": rows}

    def line_for(self, measure: Measure) -> str:
        if (met := self._met(measure)) is None:
            return str(measure)
        return f"{measure}  [target: {TARGETS[measure.name]}, {'met' if met else 'MISSED'}]"

    def _met(self, measure: Measure) -> bool | None:
        """None where no target applies, as to a smaller model."""
        if measure.name not in TARGETS or measure.value is None or self.shape != REFERENCE_SHAPE.name:
            return None
        as_targeted = "cuda" in self.machine and not self.settings.keys() & {"dtype", "quantization", "hf_overrides"}
        applies = as_targeted or measure.name in (HOST_COST_PLAIN, HOST_COST_DEFAULT)
        return TARGETS[measure.name].met_by(measure.value) if applies else None


def _bounds(measure: Measure) -> dict[str, float] | None:
    target = TARGETS.get(measure.name)
    return {name: bound for name, bound in asdict(target).items() if bound is not None} if target else None
