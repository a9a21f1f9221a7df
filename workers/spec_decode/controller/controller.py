"""Spends draft rows only where the measured cost of a step says that they pay."""

import logging
import time

from ...core.config import SpeculativeConfig
from ...core.draft_tree import MAX_NODES, NO_DRAFT, DraftTree
from ...core.request import Request
from ...core.running_mean import RunningMean
from ...core.scheduler_output import NO_DRAFTS, BatchLimits, DraftPlan, ModelRunnerOutput, SchedulerOutput
from ...scheduler.scheduler import ScheduledSequence
from ...scheduler.sequence import Sequence
from ..proposer import HostProposer
from .costs import StepCosts
from .model_planner import ModelPlanner, Outlook, Step
from .pricing import PricedDrafts, StepPrices, rows_by_chunk

logger = logging.getLogger(__name__)

_FIXED_NODES = 5  # with `adaptive` off and no cap given
_PROBE_EVERY = 16  # steps
_LONGEST_REST = 2048
_PROBE_SHARE = 0.01  # of the time, for finding that the proposer still does not pay
_PROBE_LOSS = 0.05  # the share of its speed that a probing step may give up
_PROFIT_RATE = 0.02
_LEAST_GRAFT = 0.05  # the survival below which a guide's guess is not worth its mask


class SpeculationController:
    """`proposer` guesses on the host, and `planner` speaks for the drafter on the device. Either may be absent.

    Where steps `overlap`, the proposer needs the newest tokens, so the device idles while the host prepares the step.
    """

    def __init__(
        self,
        proposer: HostProposer | None,
        planner: ModelPlanner | None,
        costs: StepCosts,
        limits: BatchLimits,
        config: SpeculativeConfig,
        overlap: bool = False,
    ) -> None:
        self._proposer = proposer
        self._planner = planner
        self._overlap = overlap
        self._costs = costs
        self._limits = limits
        self._adaptive = config.adaptive
        self._max_nodes = config.num_speculative_tokens or (MAX_NODES if config.adaptive else _FIXED_NODES)
        self._steers = config.acceptance != "rejection"  # which must verify just what the drafter drew
        self._until_probe = _PROBE_EVERY
        self._profit = 0.05  # a running mean of the share of a step's time that drafting wins back, net of its own
        self._judged_batch = 0  # the size of the batch that it was last measured on
        self._wait_seconds = RunningMean(0.0, 1, 20)  # that a step loses by not overlapping

    def needs_tokens(self, running: list[Sequence]) -> bool:
        """Whether the next step should wait for the one in flight."""
        return self._will_guess(len(running)) and any(one.owed and one.request.max_drafts != 0 for one in running)

    def draft(self, chunks: list[ScheduledSequence]) -> list[DraftPlan]:
        """Drafts for each chunk: the prefix of all their nodes, best first, that gives the most tokens a second."""
        probing = self._will_probe(len(chunks))
        guessing = self._will_guess(len(chunks))
        self._until_probe = _PROBE_EVERY if probing else self._until_probe - 1
        offered = (one.sequence for one in chunks if one.sequence.grammar_matcher or one.sequence.handed_drafts)
        steering = self._steers and any(one.handed_drafts or one.is_constrained for one in offered)
        if not ((self._planner and self._planner.begin_step(len(chunks))) or guessing or steering):
            return [NO_DRAFTS] * len(chunks)
        rows = sum(chunk.count for chunk in chunks)
        spare_rows = min(self._limits.rows - rows, self._limits.sampled_rows - len(chunks))
        if spare_rows <= 0 or not any(map(self._nodes_allowed, chunks)):
            return [NO_DRAFTS] * len(chunks)

        start = time.perf_counter()
        prices = StepPrices(self._costs, chunks, spare_rows)
        most = min(self._max_nodes, spare_rows)
        min_probs = prices.min_probs(most) if self._adaptive else [0.0] * most
        trees = [self._propose(chunk, min_probs, guessing) for chunk in chunks]
        nodes = prices.ranked(tree.path_probs for tree in trees)
        guessed = PricedDrafts(1.0, 1.0)
        best = 1.0
        if self._adaptive and (guessing or steering):
            outcomes = prices.outcomes(nodes)
            speedups = [outcome.speedup for outcome in outcomes]
            best = max(speedups)
            self._judged_batch = len(chunks)
            # A probe takes more rows than seem best, so that a cost which was once overrated gets measured again.
            enough = best * (1 - _PROBE_LOSS) if probing else best
            del nodes[max(count for count, speedup in enumerate(speedups) if speedup >= enough) :]
            guessed = outcomes[len(nodes)]
        price = (time.perf_counter() - start + self._wait_seconds.value) / prices.plain_seconds

        kept = rows_by_chunk(nodes)
        works = {}
        choice = None
        if self._planner:
            outlooks = [
                Outlook(chunk.sequence, tree, min(most, self._nodes_allowed(chunk)))
                for chunk, tree in zip(chunks, trees, strict=True)
            ]
            if choice := self._planner.choose(Step(outlooks, prices, min_probs, guessed)):
                kept = choice.rows
                works = self._planner.assign(outlooks, choice)
        if self._adaptive and guessing:  # beside the drafter's tokens, the proposer's count for less
            self._note_profit((best - 1) / (choice.outcome.tokens if choice else 1), price)
        return [
            DraftPlan(tree.best(kept[index]), works.get(index)) if kept[index] or index in works else NO_DRAFTS
            for index, tree in enumerate(trees)
        ]

    def observe_feedback(self, chunks: list[ScheduledSequence], result: ModelRunnerOutput) -> None:
        if self._planner:
            for chunk, accepted in zip((one for one in chunks if one.samples), result.accepted, strict=True):
                if accepted.feedback and not chunk.sequence.ended:
                    self._planner.observe_feedback(chunk.sequence.request, accepted.feedback)

    def observe_step(self, plan: SchedulerOutput, result: ModelRunnerOutput, idle_seconds: float | None) -> None:
        """`idle_seconds` is how long the device waited for the host, in a step that did not look ahead."""
        if plan.only_decodes:  # prefill rows are cheaper: they have no logits
            seconds = result.score_seconds + result.sample_seconds
            if not self._overlap:
                seconds += idle_seconds or 0.0
            elif idle_seconds is not None:
                self._wait_seconds.add(min(idle_seconds, seconds), 1)
            keys = self._costs.keys_in([segment.start + 1 for segment in plan.scheduled_reqs])
            keys += sum(
                draft.rows * self._costs.keys_seen(plan.scheduled_reqs[at].start + 1) for at, draft in plan.drafted
            )
            self._costs.observe(plan.rows, keys, seconds)
        if self._planner:
            self._planner.observe_step(plan, result.draft_seconds)

    def observe_end(self, request: Request, tokens: list[int]) -> None:
        if self._planner:
            self._planner.observe_end(request, tokens)
        try:
            if self._proposer:
                self._proposer.observe(request, tokens)
        except Exception:
            logger.exception("the proposer failed at the end of request %s", request.id)

    def _will_probe(self, batch: int) -> bool:
        return self._until_probe <= 1 or 2 * batch <= self._judged_batch

    def _will_guess(self, batch: int) -> bool:
        return self._proposer is not None and (self._profit >= 0 or not self._adaptive or self._will_probe(batch))

    def _note_profit(self, gain: float, price: float) -> None:
        """Both are shares of a step's time."""
        # One bad step, such as indexing a long prompt, must not rest the proposer; one good probe wakes it.
        rate = 0.5 if self._profit < 0 else _PROFIT_RATE
        self._profit += rate * (max(gain - price, -0.1 * self._judged_batch**0.5) - self._profit)
        if self._profit < 0:
            rest = min(int(price / _PROBE_SHARE), _PROBE_EVERY * self._judged_batch, _LONGEST_REST)
            self._until_probe, self._profit = max(_PROBE_EVERY, rest), max(self._profit, -0.1)

    def _nodes_allowed(self, chunk: ScheduledSequence) -> int:
        grammar_matcher = chunk.sequence.grammar_matcher
        if not chunk.samples or chunk.sequence.room <= 1 or (grammar_matcher and not grammar_matcher.takes_drafts):
            return 0
        cap = chunk.sequence.request.max_drafts
        return self._max_nodes if cap is None else cap

    def _propose(self, chunk: ScheduledSequence, min_probs: list[float], guessing: bool) -> DraftTree:
        """A guide drops the guesses that it forbids, and adds the tokens that it forces or makes likely."""
        sequence = chunk.sequence
        min_probs = min_probs[: self._nodes_allowed(chunk)]
        if sequence.owed or not min_probs:
            return NO_DRAFT
        try:
            tree = NO_DRAFT
            depth = sequence.tokens_left - 1
            if guessing and self._proposer:
                tree = self._proposer.propose(sequence.request, sequence.tokens, min_probs, depth)
            if self._steers and (handed := sequence.handed_drafts) and sum(handed.path_probs) > sum(tree.path_probs):
                tree = handed.best(min(depth, len(min_probs)))
            if sequence.grammar_matcher and self._steers:
                worthwhile = max(1, sum(min_prob < 1 for min_prob in min_probs))
                tree = sequence.grammar_matcher.steer(
                    tree, worthwhile, min(depth, len(min_probs)), max(min_probs[0], _LEAST_GRAFT)
                )
            return tree
        except Exception:
            logger.exception("the proposer failed for request %s, which goes on without drafts", sequence.request.id)
            return NO_DRAFT
