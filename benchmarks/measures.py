"""One measured figure, and the figures that Outrider aims for."""

from dataclasses import dataclass, field

ONE_STREAM = "one stream, no speculation"
VERIFY = "verifying 8 rows, over a plain step"
EAGLE3_ROUND = "an EAGLE-3 round of depth 4, over a plain step"
BLOCK_ROUND = "a block drafter's round with 32 nodes, over a plain step"
ONE_STREAM_FP8 = "one stream, FP8 weights"
ONE_STREAM_INT4 = "one stream, 4-bit weights"
MANY_STREAMS = "many streams, no speculation"
PREFILL_ATTENTION = "prefill attention, speed over torch's flash attention"
DETERMINISTIC_ONE_STREAM = "deterministic over not, one stream"
DETERMINISTIC_MANY_STREAMS = "deterministic over not, many streams"
HOST_COST_PLAIN = "host cost of a step, speculation off"
HOST_COST_DEFAULT = "host cost of a step, default speculation"


@dataclass(frozen=True)
class Measure:
    name: str
    value: float | None = None
    unit: str = ""
    details: dict[str, float] = field(default_factory=dict)  # by their units
    error: str | None = None  # why there is no value

    def __str__(self) -> str:
        if self.value is None:
            return f"{self.name:<56} FAILED: {self.error}"
        details = ", ".join(f"{_rounded(value)} {unit}" for unit, value in self.details.items())
        return f"{self.name:<56} {_rounded(self.value):>9} {self.unit:<8} {details}".rstrip()


@dataclass(frozen=True)
class Goal:
    at_least: float | None = None
    at_most: float | None = None

    def met_by(self, value: float) -> bool:
        return (self.at_least is None or value >= self.at_least) and (self.at_most is None or value <= self.at_most)

    def __str__(self) -> str:
        return f"at least {self.at_least:g}" if self.at_most is None else f"at most {self.at_most:g}"


TARGETS = {
    ONE_STREAM: Goal(at_least=175),
    ONE_STREAM_FP8: Goal(at_least=240),
    ONE_STREAM_INT4: Goal(at_least=300),
    VERIFY: Goal(at_most=1.08),
    EAGLE3_ROUND: Goal(at_most=1.2),
    BLOCK_ROUND: Goal(at_most=1.4),
    MANY_STREAMS: Goal(at_least=8200),
    PREFILL_ATTENTION: Goal(at_least=0.95),
    DETERMINISTIC_ONE_STREAM: Goal(at_least=0.85),
    DETERMINISTIC_MANY_STREAMS: Goal(at_least=0.85),
    HOST_COST_PLAIN: Goal(at_most=3),
    HOST_COST_DEFAULT: Goal(at_most=3),
}
TARGETS_ARE_FOR = "llama-3.1-8b on an H100"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 or value == int(value) else f"{value:#.3g}".rstrip(".")
