"""An image on its way through the vision tower."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Encoding:
    """The work on it stops once nothing refers to it."""

    states: Future[Any]  # a tensor on the device, with a row for each placeholder
