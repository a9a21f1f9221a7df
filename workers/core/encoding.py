"""An image on its way through the vision tower."""

from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Encoding:
    """The work on it stops once nothing refers to it."""

    states: Future[np.ndarray]
