"""What a device proposer can do, whatever it costs. The host plans with this alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.draft_tree import MAX_NODES, MAX_WIDTH
from ..core.scheduler_output import DrafterPlan

_MOST_BLOCK_ROWS = 1024  # of one pass. Nearly all have logits, for which no memory is set aside.


@dataclass(frozen=True, kw_only=True)
class ProposerSpec:
    max_length: int
    block_size: int
    max_num_tokens: int  # that one pass reads
    max_depth: int = MAX_NODES
    max_width: int = MAX_WIDTH
    reads_context: bool = True  # and not just the last token
    num_state_readers: int = 0  # modules that read hidden states; each has its first KV one position later
    block_rows: int = 0  # if not 0, one pass with so many rows for each tree gives all its levels
    borrows_slots: bool = False  # it writes to the target's own KV slots, which the verifying pass then overwrites

    def max_trees(self, width: int) -> int:
        return max(1, _MOST_BLOCK_ROWS // self.block_rows if self.block_rows else self.max_num_tokens // width)

    def deepest(self, nodes: int, width: int) -> int:
        """For a tree of which so many nodes are verified."""
        if self.block_rows:
            return nodes
        depth = min(nodes, MAX_NODES // width)
        return min(depth, nodes // width + 1) if self.borrows_slots else depth

    def passes_for(self, plans: Sequence[DrafterPlan]) -> tuple[int, ...]:
        """The rows of each pass, less any blocks. The first catches up, and its last rows give the first level."""
        if not plans:
            return ()
        num_tokens = sum(plan.tokens for plan in plans)
        if self.block_rows:
            return (num_tokens,)
        return self.priced_passes(num_tokens, len(plans), max(plan.depth for plan in plans), plans[0].width)

    def priced_passes(self, num_tokens: int, num_trees: int, depth: int, width: int) -> tuple[int, ...]:
        """In the rows that the warm-up timed, where a block counts as one."""
        return (num_trees,) if self.block_rows else (num_tokens, *[num_trees * width] * (depth - 1))
