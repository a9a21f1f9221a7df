"""A progress bar: redrawn on a terminal, and a line now and then in a log, such as a Ray job's."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, Task, TimeRemainingColumn

from .terminal import say

_LOG_PERIOD_S = 10
_WIDTH = 30


@contextmanager
def progress_bar(total: int, done: int, live: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function that adds to what is done."""
    console = Console(stderr=True)
    columns = BarColumn(_WIDTH), MofNCompleteColumn(), TimeRemainingColumn()
    hidden = not (live and console.is_terminal)
    bar = Progress(*columns, console=console, disable=hidden, redirect_stdout=False, speed_estimate_period=300)
    task = bar.add_task("", total=total, completed=done)
    logged = -math.inf

    def advance(count: int) -> None:
        nonlocal logged
        bar.advance(task, count)
        if hidden and count and (bar.finished or time.monotonic() - logged >= _LOG_PERIOD_S):
            say(_as_text(bar.tasks[0]))
            logged = time.monotonic()

    with bar:
        yield advance


def _as_text(task: Task) -> str:
    filled = "#" * int(task.percentage / 100 * _WIDTH)
    left = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
    return f"[{filled:-<{_WIDTH}}] {task.completed:.0f} of {task.total:.0f} done{left}"
