"""The target's hidden states, for a head or a trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..models.interfaces import ModelOutput
from .input_batch import Rows
from .request_states import RequestStates


@dataclass(frozen=True)
class HiddenStateTap:
    """What to keep of each row of the target's pass."""

    width: int
    layers: tuple[int, ...] = ()  # whose input it wants
    join: Callable[[ModelOutput], Tensor] = lambda states: states.final


class HiddenStateListener(Protocol):
    """Gets the tapped states of every pass."""

    tap: HiddenStateTap

    def keep(self, rows: Rows, hidden_states: Tensor, req_states: RequestStates) -> None: ...
