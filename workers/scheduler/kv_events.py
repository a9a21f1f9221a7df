"""What a KV connector asks of the scheduler. It changes no sequence itself."""

from dataclasses import dataclass
from typing import Literal

from ..core.draft_tree import DraftTree
from ..core.outputs import RequestUpdate
from ..core.request import Request
from ..core.scheduler_output import KVImport

HandoffOutcome = Literal["done", "not_needed", "ended_at_first_token", "given_up"]


@dataclass(frozen=True)
class Admit:
    """Queue a request."""

    request: Request
    waited: float = 0.0  # seconds since it arrived
    min_remote_tokens: int | None = None  # with so many uncached tokens, it waits for their KV


@dataclass(frozen=True)
class FirstTokenReceived:
    """The prefill replica has sampled it. The prompt's KV may still be on its way."""

    output: RequestUpdate


@dataclass(frozen=True)
class BlocksLoaded:
    """The next step begins by loading blocks, after which the request's first `num_tokens` have KV."""

    kv_import: KVImport  # the scheduler fills in its `window_blocks`
    num_tokens: int


@dataclass(frozen=True)
class DrafterLoaded:
    """The loaded blocks hold the drafter's KV too, from `start` to `end`."""

    request_id: str
    start: int
    end: int
    drafts: DraftTree  # for its first step here


@dataclass(frozen=True)
class HandoffEnded:
    """No more KV will come. If the request is still here, it computes what it lacks."""

    request_id: str
    outcome: HandoffOutcome


@dataclass(frozen=True)
class HoldBlocks:
    """The request's prefill is done: run it no further, and keep its blocks while they are sent."""

    request_id: str


@dataclass(frozen=True)
class FreeRequest:
    """The prefill replica has no more use for it."""

    request_id: str


KVEvent = Admit | FirstTokenReceived | BlocksLoaded | DrafterLoaded | HandoffEnded | HoldBlocks | FreeRequest
