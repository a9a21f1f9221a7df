"""Lays out line charts. The report's template draws them, and escapes their text."""

import math
from dataclasses import dataclass

WIDTH = 480
HEIGHT = 300
_LEFT = 56
_RIGHT = WIDTH - 18
_TOP = 12
_BOTTOM = HEIGHT - 44


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    note: str


@dataclass(frozen=True)
class Series:
    colour: int
    dashed: bool
    points: list[Point]


class Axis:
    """From zero to a round number."""

    def __init__(self, label: str, values: list[float], start: float, end: float, least_step: float = 0) -> None:
        highest = max(values, default=0) or 1
        unit = 10 ** math.floor(math.log10(highest / 5))
        step = max(least_step, next(unit * times for times in (1, 2, 5, 10) if highest / (unit * times) <= 6))
        self.label = label
        self.start = start
        self.end = end
        self.ticks = [step * count for count in range(math.ceil(highest / step) + 1)]

    def place(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / self.ticks[-1], 1)


class Chart:
    def __init__(self, title: str, x_label: str, y_label: str, series: list[Series], whole_x: bool = False) -> None:
        points = [point for line in series for point in line.points]
        self.title = title
        self.series = series
        self.is_empty = not points
        self.x = Axis(x_label, [point.x for point in points], _LEFT, _RIGHT, least_step=whole_x)
        self.y = Axis(y_label, [point.y for point in points], _BOTTOM, _TOP)
