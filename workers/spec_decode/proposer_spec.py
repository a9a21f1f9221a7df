"""What a device proposer can do, whatever it costs. The host plans with this alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..core.draft_tree import MAX_NODES, MAX_WIDTH
from ..core.scheduler_output import DrafterPlan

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
