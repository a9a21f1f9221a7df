"""The target's hidden states, for a head or a trainer."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..models.decoder import ModelOutput


@dataclass(frozen=True)
class HiddenStateTap:
    """What to keep of each row of the target's pass."""

    width: int
    layers: tuple[int, ...] = ()  # whose input it wants
    join: Callable[[ModelOutput], Tensor] = lambda states: states.final
