"""What a device proposer can do for a sequence, whatever it costs. The host plans with this alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..core.draft_tree import MAX_NODES, MAX_WIDTH
from ..core.scheduler_output import DrafterPlan
from ..scheduler.sequence import Sequence

PassSizes = Callable[[int, int, int, int], tuple[int, ...]]
"""The rows of each pass, from the known tokens that it reads, and the number, depth and width of the trees."""


def one_pass_a_level(num_tokens: int, num_trees: int, depth: int, width: int) -> tuple[int, ...]:
    """The first catches up, and its last rows give the trees' first level."""
    return (num_tokens, *[num_trees * width] * (depth - 1))


@dataclass(frozen=True, kw_only=True)
class ProposerSpec:
    max_length: int
    block_size: int
    max_num_tokens: int  # that one pass reads
    max_depth: int = MAX_NODES
    max_width: int = MAX_WIDTH
    pass_sizes: PassSizes = one_pass_a_level
    reads_context: bool = True  # and not just the last token
    num_state_readers: int = 0  # modules that read hidden states; each has its first KV one position later

    def passes_for(self, plans: Iterable[DrafterPlan]) -> tuple[int, ...]:
        plans = list(plans)
        if not plans:
            return ()
        num_tokens = sum(plan.tokens for plan in plans)
        return self.pass_sizes(num_tokens, len(plans), max(plan.depth for plan in plans), plans[0].width)

    def depth(self, sequence: Sequence) -> int:
        """A sequence that is still in prefill has no hidden state to draft from, and its first token must not wait."""
        if sequence.pending > 1 or sequence.length < self.first_key(sequence) + max(1, self.num_state_readers):
            return 0
        return min(self.max_depth, sequence.room - 1, self.max_length - sequence.length - sequence.slack + 1)

    def first_key(self, sequence: Sequence) -> int:
        """A head pairs each token with the state before it, so the first token that has a state has no KV."""
        if not self.num_state_readers:
            return sequence.first_block * self.block_size
        return max(sequence.first_block, sequence.first_state_block) * self.block_size + 1

    def unread(self, sequence: Sequence) -> int:
        if not self.reads_context:
            return 1
        return max(1, sequence.length - max(sequence.drafted, self.first_key(sequence)))

    def to_newest(self, sequence: Sequence) -> int | None:
        """How many of the newest tokens surely hold all that is unread, or None if it cannot read so many.

        If the step in flight accepts fewer drafts than it might, some are read again, which does no harm.
        """
        num_tokens = self.unread(sequence)
        if self.reads_context:
            num_tokens += sequence.slack
        return num_tokens if sequence.length - num_tokens >= self.first_key(sequence) else None
