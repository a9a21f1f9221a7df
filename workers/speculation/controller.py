"""Spends draft rows only where the measured cost of a step says that they pay."""

import logging
import time
from collections import Counter
from itertools import accumulate

from ..config import SpeculativeConfig
from ..plan import StepLimits, StepPlan
from ..request import Request
from ..scheduling.scheduler import Chunk
from .costs import StepCosts
from .proposer import Proposer
from .tree import MAX_NODES, NO_DRAFT, DraftTree

logger = logging.getLogger(__name__)

_FIXED_NODES = 5  # with `adaptive` off and no cap given
_PROBE_EVERY = 16  # steps
_PROBE_LOSS = 0.05  # the share of its speed that a probing step may give up
_PROFIT_RATE = 0.02


class Controller:
    def __init__(self, proposer: Proposer, costs: StepCosts, limits: StepLimits, config: SpeculativeConfig) -> None:
        self._proposer, self._costs, self._limits, self._adaptive = proposer, costs, limits, config.adaptive
        self._max_nodes = config.num_speculative_tokens or (MAX_NODES if config.adaptive else _FIXED_NODES)
        self._steps = 0
        self._profit = 0.05  # a running mean of the share of a step's time that drafting wins back, net of its own
        self._judged_batch = 0  # the size of the batch that it was last measured on

    def draft(self, chunks: list[Chunk]) -> list[DraftTree]:
        """A tree for each chunk: the prefix of all their nodes, best first, that gives the most tokens a second."""
        self._steps += 1
        probing = self._steps % _PROBE_EVERY == 0 or 2 * len(chunks) <= self._judged_batch
        resting = self._adaptive and self._profit < 0 and not probing
        rows = sum(chunk.count for chunk in chunks)
        spare_rows = min(self._limits.rows - rows, self._limits.sampled_rows - len(chunks))
        if resting or spare_rows <= 0 or not any(map(self._nodes_allowed, chunks)):
            return [NO_DRAFT] * len(chunks)

        start = time.perf_counter()
        step = _Step(self._costs, chunks, rows)
        most = min(self._max_nodes, spare_rows)
        floors = step.floors(most) if self._adaptive else [0.0] * most
        trees = [self._propose(chunk, floors) for chunk in chunks]
        nodes = [(survival, index) for index, tree in enumerate(trees) for survival in tree.survivals]
        nodes.sort(key=lambda node: -node[0])
        del nodes[spare_rows:]
        if self._adaptive:
            speedups = step.speedups(nodes)
            best, self._judged_batch = max(speedups), len(chunks)
            self._note_profit(best - 1 - (time.perf_counter() - start) / step.plain_seconds)
            # A probe takes more rows than seem best, so that a cost which was once overrated gets measured again.
            enough = best * (1 - _PROBE_LOSS) if probing else best
            del nodes[max(count for count, speedup in enumerate(speedups) if speedup >= enough) :]
        kept = Counter(index for _, index in nodes)
        return [tree.best(kept[index]) for index, tree in enumerate(trees)]

    def observe_step(self, plan: StepPlan, seconds: float) -> None:
        if all(len(segment.tokens) == 1 for segment in plan.segments):  # prefill rows are cheaper: they have no logits
            sizes = [(1 + len(segment.draft), self._costs.keys_seen(segment.start + 1)) for segment in plan.segments]
            self._costs.observe(sum(rows for rows, _ in sizes), sum(rows * keys for rows, keys in sizes), seconds)

    def observe_end(self, request: Request, tokens: list[int]) -> None:
        try:
            self._proposer.observe(request, tokens)
        except Exception:
            logger.exception("the proposer failed at the end of request %s", request.id)

    def _note_profit(self, profit: float) -> None:
        # One bad step, such as indexing a long prompt, must not rest the proposer; one good probe wakes it.
        rate = 0.5 if self._profit < 0 else _PROFIT_RATE
        self._profit += rate * (max(profit, -0.1) - self._profit)

    def _nodes_allowed(self, chunk: Chunk) -> int:
        if not chunk.samples or chunk.sequence.tokens_left == 1:
            return 0
        cap = chunk.sequence.request.max_drafts
        return self._max_nodes if cap is None else cap

    def _propose(self, chunk: Chunk, floors: list[float]) -> DraftTree:
        sequence, floors = chunk.sequence, floors[: self._nodes_allowed(chunk)]
        if not floors:
            return NO_DRAFT
        try:
            return self._proposer.propose(sequence.request, sequence.tokens, floors, sequence.tokens_left - 1)
        except Exception:
            logger.exception("the proposer failed for request %s, which goes on without drafts", sequence.request.id)
            return NO_DRAFT


class _Step:
    """Prices drafts for one step. Prefill rows make drafts dearer, but are not time that drafts could save."""

    def __init__(self, costs: StepCosts, chunks: list[Chunk], rows: int) -> None:
        self._costs, self._rows = costs, rows
        self._keys = [costs.keys_seen(len(chunk.sequence.tokens)) for chunk in chunks]
        sampling = [keys for keys, chunk in zip(self._keys, chunks, strict=True) if chunk.samples]
        self._plain_tokens = len(sampling)
        self._without_drafts = costs.seconds(rows, 0)
        self.plain_seconds = costs.seconds(len(sampling), sum(sampling))

    def floors(self, count: int) -> list[float]:
        """The least survival at which the batch's n-th draft could pay, even with the help of cheap rows after it."""
        keys, token_seconds = min(self._keys), self.plain_seconds / self._plain_tokens
        added = [self._added_seconds(nodes, nodes * keys) for nodes in range(count + 1)]
        floors, end = [], count
        for node in reversed(range(count)):
            # The cheapest run of rows from here ends with this one or where the next one's does.
            alone, together = added[node + 1] - added[node], (added[end] - added[node]) / (end - node)
            if alone < together:
                end = node + 1
            floors.append(min(alone, together) / token_seconds)
        return list(accumulate(reversed(floors), max, initial=0.01))[1:]

    def speedups(self, nodes: list[tuple[float, int]]) -> list[float]:
        """Expected tokens per second with each prefix of `nodes`, over that with none."""
        speedups, tokens, keys = [1.0], float(self._plain_tokens), 0
        for count, (survival, index) in enumerate(nodes, 1):
            tokens, keys = tokens + survival, keys + self._keys[index]
            seconds = self.plain_seconds + self._added_seconds(count, keys)
            speedups.append(tokens / self._plain_tokens * self.plain_seconds / seconds)
        return speedups

    def _added_seconds(self, nodes: int, keys: int) -> float:
        return self._costs.seconds(self._rows + nodes, keys) - self._without_drafts
