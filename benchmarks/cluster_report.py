"""A sweep of layouts and loads on a cluster, as JSON and as one HTML page that loads nothing else."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2

from .. import __version__
from . import charts
from .charts import Chart, Point, Series
from .draft_counts import DraftCounts
from .load import Load
from .report import Result

FORMAT_VERSION = 1
_TEMPLATE = Path(__file__).with_suffix(".html")


@dataclass
class Node:
    id: str
    address: str
    cpus: float
    gpus: float
    requests_sent: int = 0  # by its load generator


@dataclass(frozen=True)
class Round:
    """One workload at one load."""

    speculation_on: Result
    speculation_off: Result
    acceptance: DraftCounts

    @property
    def load(self) -> Load:
        return Load(self.speculation_on.concurrency, self.speculation_on.request_rate)

    @property
    def both(self) -> tuple[Result, Result]:
        return self.speculation_on, self.speculation_off


@dataclass
class LayoutRun:
    name: str
    settings: dict[str, Any]
    rank_nodes: list[list[str]] = field(default_factory=list)  # of each replica, the node id of each rank
    rounds: list[Round] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Sweep:
    model: str
    started: str
    request_body: dict[str, Any]
    nodes: list[Node]
    layouts: list[LayoutRun] = field(default_factory=list)

    def document(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "outrider_version": __version__} | asdict(self)

    def page(self) -> str:
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        workloads = dict.fromkeys(
            measured.speculation_on.workload for layout in self.layouts for measured in layout.rounds
        )
        sections = {name: _Section(self.layouts, name) for name in workloads}
        return environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
            sweep=self,
            sections=sections,
            node_numbers={node.id: number for number, node in enumerate(self.nodes, 1)},
            version=__version__,
            size=(charts.WIDTH, charts.HEIGHT),
        )


class _Section:
    """What the page shows of one workload."""

    def __init__(self, layouts: list[LayoutRun], workload: str) -> None:
        self.layouts = [
            (layout.name, [measured for measured in layout.rounds if measured.speculation_on.workload == workload])
            for layout in layouts
        ]
        throughput = "output tokens/s, all streams"
        self.charts = [
            Chart("Time for each token", throughput, "median, ms", list(self._latency(lambda result: result.tpot_ms))),
            Chart(
                "Time to the first token", throughput, "median, ms", list(self._latency(lambda result: result.ttft_ms))
            ),
            Chart("Acceptance by depth", "depth", "% of drafts accepted that far", list(self._depths()), whole_x=True),
        ]
        gains = (
            measured.speculation_off.first_target_over_this.get("output") for _, all in self.layouts for measured in all
        )
        self.highest_gain = max([1.0, *(gain.value for gain in gains if gain)])

    def _latency(self, spread_of: Callable[[Result], dict[str, float]]) -> Iterator[Series]:
        for colour, (name, rounds) in enumerate(self.layouts):
            for off in (False, True):
                for by_rate in (False, True):  # a line joins loads of one kind
                    loads = sorted(rounds, key=lambda measured: measured.load.rate or measured.load.concurrency or 0)
                    points = [
                        Point(result.output_tokens_per_s, spread["p50"], f"{name}, {result.target}, {measured.load}")
                        for measured in loads
                        if bool(measured.load.rate) == by_rate
                        and (spread := spread_of(result := measured.both[off]))
                        and result.output_tokens_per_s
                    ]
                    yield Series(colour, off, points)

    def _depths(self) -> Iterator[Series]:
        for colour, (name, rounds) in enumerate(self.layouts):
            if drafts := sum(measured.acceptance.drafts for measured in rounds):
                totals = map(
                    sum, zip_longest(*(measured.acceptance.accepted_at_depth for measured in rounds), fillvalue=0)
                )
                points = [
                    Point(depth, 100 * count / drafts, f"{name}: {count} of {drafts} drafts")
                    for depth, count in enumerate(totals, 1)
                ]
                yield Series(colour, False, points)
