"""What the commands print."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's or a server's text must not steer the terminal."""
    return _CONTROL.sub("", text)


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


@contextmanager
def stage(name: str) -> Iterator[None]:
    say(f"{name} ...")
    with Console(stderr=True).status(""):
        yield
