"""The interface of a drafter on the device. Like a host proposer, it can change only the speed of a reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..batch.hidden_states import HiddenStateTap
from ..batch.request_states import RequestStates
from ..batch.sampling_metadata import SamplingMetadata
from ..core.scheduler_output import NewRequestData
from ..layers.kv_cache import ModelCache, Pool
from .proposer_spec import ProposerSpec
from .tree.builder import TreeBuilder
from .tree.draft_batch import DraftBatch


@dataclass(frozen=True, slots=True)
class VerifyOutput:
    """What the target's pass found."""

    slots: Tensor  # of every row, padding included
    hidden_states: Tensor | None  # likewise, if the pass tapped them
    rope_shifts: Tensor | None = None  # [rows, 3] from each row's index to its rotary position, if that has axes
    sampled: SamplingMetadata | None = None
    logits: Tensor | None = None
    accepted_rows: Tensor | None = None  # for each sampled row: the one whose KV has moved to its slot, or its root


class DeviceProposer(Protocol):
    pools: list[Pool]  # what it keeps under the KV pool's block ids

    def add_request(self, new_req: NewRequestData) -> None: ...

    def propose(self, batch: DraftBatch, tree: TreeBuilder) -> list[Tensor]:
        """Add `batch.form.depth` levels to the trees. Returns each level's logits if they are to be kept.

        It is captured, so it neither reads from the device nor takes anything but `batch.shape` from the host.
        """

    def observe(self, verified: VerifyOutput) -> None: ...


@dataclass(frozen=True)
class ProposerFactory:
    """A drafter whose weights are loaded. Each runner makes its own proposer, since the warm-up has a runner too."""

    name: str
    spec: ProposerSpec
    create: Callable[[RequestStates, ModelCache], DeviceProposer]  # beside the target's cache
    tap: HiddenStateTap | None = None
    token_ids: Tensor | None = None  # of the logits that it keeps, if its vocabulary is reduced
