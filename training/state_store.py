"""Keeps the target's hidden states while the engine writes, which saves a second pass over every text.

They are kept under the slots of their KV, so a cached prefix brings its states along. Steps must have no drafts, no
padding and no overlap.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..workers.batch.hidden_states import HiddenStateTap
from ..workers.batch.input_batch import Rows
from ..workers.batch.request_states import RequestStates
from ..workers.models.interfaces import ModelOutput


class StateStore:
    def __init__(self, layers: tuple[int, ...], hidden_size: int, num_slots: int, device: torch.device) -> None:
        self.tap = HiddenStateTap((len(layers) + 1) * hidden_size, layers, self._join)
        self._states = torch.empty(num_slots, len(layers) + 1, hidden_size, dtype=torch.bfloat16, device=device)
        self._tokens = torch.full((num_slots,), -1, dtype=torch.int32, device=device)
        self._last_pass: tuple[Rows, RequestStates] | None = None

    def keep(self, rows: Rows, hidden_states: Tensor, req_states: RequestStates) -> None:
        slots = rows.slots.long()
        self._states[slots] = hidden_states.view(len(slots), *self._states.shape[1:])
        self._tokens[slots] = rows.tokens
        self._last_pass = rows, req_states

    def states_of(self, tokens: Sequence[int]) -> Tensor | None:
        """Of a sequence that had just these tokens at the end of the last pass, if there was one."""
        assert self._last_pass is not None
        rows, req_states = self._last_pass
        wanted = torch.tensor(tokens, device=req_states.device)
        positions = torch.arange(len(tokens), device=req_states.device)
        candidates = rows.req_indices[rows.positions == len(tokens) - 1]
        slots = req_states.slots(candidates[:, None], positions).long()
        matching = slots[(self._tokens[slots] == wanted).all(1)]
        return self._states[matching[0]].cpu() if len(matching) else None

    def _join(self, output: ModelOutput) -> Tensor:
        states = [*(output.tapped[layer] for layer in self.tap.layers), output.final]
        return torch.cat([state.bfloat16() for state in states], 1)
