"""Records the usual shapes of padded steps before any request comes. The steps are all padding."""

from collections.abc import Iterator, Sequence

from ...parallel.sync import StepFlags, plan_forward
from ..batch.buckets import BUCKETS, bucket
from ..core.draft_tree import MAX_NODES
from ..core.scheduler_output import BatchLimits, DrafterPlan, DraftPlan, ScheduledRequest, SchedulerOutput
from ..runner.model_runner import ModelRunner

_DRAFTING_REQUESTS = (1, 2, 4)  # each stands for all counts up to the next
_GROWN_TREES = (1, 2)


def capture_steps(runner: ModelRunner, limits: BatchLimits, speculates: bool, plans: Sequence[DrafterPlan]) -> None:
    """The largest go first, so that the others share their memory. A shape is recorded when it comes again."""
    for rows, num_requests in sorted(set(_sizes(limits, speculates)), reverse=True):
        for need_hidden_states in (True, False) if runner.tap and rows == num_requests else (bool(runner.tap),):
            flags = StepFlags(rows, need_hidden_states=need_hidden_states, decodes=num_requests)
            for _ in range(2):
                runner.collect(runner.launch(SchedulerOutput([], []), plan_forward(StepFlags(), [flags])))
    for num_trees in reversed(_GROWN_TREES[: limits.max_num_seqs]):
        for plan in plans:
            request = ScheduledRequest(runner.req_states.scratch, 0, 1, True, DraftPlan(model=plan))
            scheduled = SchedulerOutput([], [request] * num_trees)
            flags = runner.flags(scheduled)
            for _ in range(2):
                runner.collect(runner.launch(scheduled, plan_forward(flags, [flags])._replace(target=None)))


def _sizes(limits: BatchLimits, speculates: bool) -> Iterator[tuple[int, int]]:
    """Of the rows and the requests."""
    for count in range(1, min(limits.max_num_seqs, BUCKETS[-1]) + 1):
        yield bucket(count), bucket(count)
    for count in _DRAFTING_REQUESTS if speculates else ():
        most_rows = bucket(min(limits.sampled_rows, count * (MAX_NODES + 1)))
        yield from ((rows, count) for rows in BUCKETS if count < rows <= most_rows and count <= limits.max_num_seqs)
