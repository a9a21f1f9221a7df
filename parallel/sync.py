"""The protocol that keeps a replica's ranks in step. Every rank issues the same collectives because of three rules:

1. A step begins with each TP rank 0 broadcasting its plan and flags to its TP group.
   Every rank then all-gathers the flags with its peers in the other DP ranks, so that all hold the same list.
2. The step's forward passes follow from that list alone.
3. If nobody in the list has work, every rank falls asleep and counts a new epoch. The first to get work rings all the
   others with that number. A ring is kept until it is read, so one that comes while a rank is falling asleep wakes it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .mesh import Mesh


class StepFlags(NamedTuple):
    """What one DP rank means to do in a step."""

    tokens: int = 0  # rows of the target's pass
    disable_speculation: bool = True  # its step has no drafts
    skip_propose: bool = True  # or none from the model drafter
    need_hidden_states: bool = False  # a head or a trainer will read the states of its pass
    draft_tokens: tuple[int, ...] = ()  # rows of each pass of the model drafter
    decodes: int = 0  # its sequences, if none of them is in prefill
    trees: tuple[int, ...] = ()  # their number and form, so that ranks can capture their graphs together

    @property
    def has_work(self) -> bool:
        return self.tokens > 0

    @property
    def draft_depth(self) -> int:
        return 0 if not self.has_work or self.disable_speculation or self.skip_propose else len(self.draft_tokens)


class ForwardPass(NamedTuple):
    tokens: int  # this rank's own; with none, it runs a dummy batch for the sake of the others
    group_tokens: int  # the most that any rank in the pass has, to which their exchanges are padded


class ForwardPlan(NamedTuple):
    """What this rank runs in a step, in order."""

    drafts: tuple[ForwardPass, ...] = ()
    target: ForwardPass | None = None
    need_hidden_states: bool = False
    partners: tuple[StepFlags, ...] = ()


def plan_forward(local: StepFlags, partners: list[StepFlags]) -> ForwardPlan:
    """`partners` are the DP ranks whose passes need each other, this one included."""
    working = [flags for flags in partners if flags.has_work]
    if not working:
        return ForwardPlan()

    def draft_tokens(flags: StepFlags, depth: int) -> int:
        return flags.draft_tokens[depth] if depth < flags.draft_depth else 0

    drafts = tuple(
        ForwardPass(draft_tokens(local, depth), max(draft_tokens(flags, depth) for flags in working))
        for depth in range(max(flags.draft_depth for flags in working))
    )
    target = ForwardPass(local.tokens, max(flags.tokens for flags in working))
    return ForwardPlan(drafts, target, any(flags.need_hidden_states for flags in working), tuple(partners))


class StepSync:
    def __init__(self, mesh: Mesh) -> None:
        self.asleep = True
        self._mesh = mesh
        self._epoch = 0

    def wake(self, has_work: bool, wait: bool = False) -> bool:
        """Returns whether the group is awake. If so, this rank must begin a step, whether or not it has work."""
        if self.asleep and has_work:
            self._mesh.wakeup.ring(self._epoch)
        self.asleep = self.asleep and not has_work and not self._mesh.wakeup.has_rung(self._epoch, wait)
        return not self.asleep

    def lead(self, flags: StepFlags, plan: Callable[[], Any]) -> ForwardPlan:
        """Begin a step on TP rank 0."""
        if self._mesh.tp.size > 1:
            self._mesh.tp.broadcast_object((tuple(flags), plan()), "the plan")
        return self._agree(flags)

    def follow(self) -> tuple[Any, ForwardPlan]:
        """Begin a step on another TP rank. Returns the plan too."""
        flags, plan = self._mesh.tp.broadcast_object(None, "the plan")
        return plan, self._agree(StepFlags(*flags))

    def _agree(self, local: StepFlags) -> ForwardPlan:
        everyone = [StepFlags(*flags) for flags in self._mesh.dp.all_gather_object(tuple(local), "the step flags")]
        if not any(flags.has_work for flags in everyone):
            self.asleep, self._epoch = True, self._epoch + 1
        return plan_forward(local, everyone if self._mesh.layout.passes_are_collective else [local])
