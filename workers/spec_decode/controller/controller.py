"""Spends draft rows only where the measured cost of a step says that they pay."""

import logging
import time

from ...core.config import SpeculativeConfig
from ...core.draft_tree import MAX_NODES, NO_DRAFT, DraftTree
from ...core.request import Request
from ...core.running_mean import RunningMean
from ...core.scheduler_output import NO_DRAFTS, BatchLimits, DraftPlan, ModelRunnerOutput, SchedulerOutput
from ...scheduler.sequence import ScheduledSequence, Sequence
from ..proposer import HostProposer
from .costs import StepCosts
from .model_planner import ModelPlanner, Outlook, Step
from .pricing import PricedDrafts, StepPrices, rows_by_sequence

logger = logging.getLogger(__name__)

_FIXED_NODES = 5  # with `adaptive` off and no cap given
_PROBE_EVERY = 16  # steps
_LONGEST_REST = 2048
_PROBE_SHARE = 0.01  # of the time, for finding that the proposer still does not pay
_PROBE_LOSS = 0.05  # the share of its speed that a probing step may give up
_PROFIT_RATE = 0.02
_LEAST_GRAFT = 0.05  # the path probability below which a grammar's draft is not worth its mask


class SpeculationController:
    """`proposer` drafts on the host, and `planner` speaks for the drafter on the device. Either may be absent.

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
        return self._will_propose(len(running)) and any(map(_awaits_tokens, running))

    def draft(self, scheduled: list[ScheduledSequence]) -> list[DraftPlan]:
        """Drafts for each sequence: as many of all their nodes, best first, as give the most tokens a second."""
        probing = self._will_probe(len(scheduled))
        proposing = self._will_propose(len(scheduled))
        if proposing and self._overlap and any(_awaits_tokens(entry.sequence) for entry in scheduled):
            # The batch has shrunk since `needs_tokens` let this step overlap, so the probe waits for the next.
            probing = proposing = False
        self._until_probe = _PROBE_EVERY if probing else self._until_probe - 1
        steering = self._steers and _any_brings_drafts(scheduled)
        if not ((self._planner and self._planner.begin_step(len(scheduled))) or proposing or steering):
            return [NO_DRAFTS] * len(scheduled)
        rows = sum(entry.num_new_tokens for entry in scheduled)
        spare_rows = min(self._limits.rows - rows, self._limits.sampled_rows - len(scheduled))
        if spare_rows <= 0 or not any(map(self._nodes_allowed, scheduled)):
            return [NO_DRAFTS] * len(scheduled)

        start = time.perf_counter()
        prices = StepPrices(self._costs, scheduled, spare_rows)
        max_nodes = min(self._max_nodes, spare_rows)
        min_probs = prices.min_probs(max_nodes) if self._adaptive else [0.0] * max_nodes
        trees = [self._propose(entry, min_probs, proposing) for entry in scheduled]
        nodes = prices.ranked(tree.path_probs for tree in trees)
        host_only = PricedDrafts(1.0, 1.0)
        best = 1.0
        if self._adaptive and (proposing or steering):
            outcomes = prices.outcomes(nodes)
            speedups = [outcome.speedup for outcome in outcomes]
            best = max(speedups)
            self._judged_batch = len(scheduled)
            # A probe takes more rows than seem best, so that a cost which was once overrated gets measured again.
            enough = best * (1 - _PROBE_LOSS) if probing else best
            del nodes[max(count for count, speedup in enumerate(speedups) if speedup >= enough) :]
            host_only = outcomes[len(nodes)]
        price = (time.perf_counter() - start + self._wait_seconds.value) / prices.plain_seconds

        kept = rows_by_sequence(nodes)
        drafter_plans = {}
        choice = None
        if self._planner:
            outlooks = [
                Outlook(entry.sequence, tree, min(max_nodes, self._nodes_allowed(entry)))
                for entry, tree in zip(scheduled, trees, strict=True)
            ]
            if choice := self._planner.choose(Step(outlooks, prices, min_probs, host_only)):
                kept = choice.rows
                drafter_plans = self._planner.assign(outlooks, choice)
        if self._adaptive and proposing:  # beside the drafter's tokens, the proposer's count for less
            self._note_profit((best - 1) / (choice.outcome.tokens if choice else 1), price)
        return [
            DraftPlan(tree.best(kept[index]), drafter_plans.get(index))
            if kept[index] or index in drafter_plans
            else NO_DRAFTS
            for index, tree in enumerate(trees)
        ]

    def observe_feedback(self, scheduled: list[ScheduledSequence], runner_output: ModelRunnerOutput) -> None:
        if self._planner:
            sampling = [entry.sequence for entry in scheduled if entry.should_sample]
            for sequence, sampled in zip(sampling, runner_output.accepted, strict=True):
                if sampled.feedback and not sequence.is_finished:
                    self._planner.observe_feedback(sequence.request, sampled.feedback)

    def observe_step(
        self, scheduler_output: SchedulerOutput, runner_output: ModelRunnerOutput, idle_seconds: float | None
    ) -> None:
        """`idle_seconds` is how long the device waited for the host, in a step that did not overlap."""
        if scheduler_output.only_decodes:  # prefill rows are cheaper: they have no logits
            seconds = runner_output.score_seconds + runner_output.sample_seconds
            if not self._overlap:
                seconds += idle_seconds or 0.0
            elif idle_seconds is not None:
                self._wait_seconds.add(min(idle_seconds, seconds), 1)
            keys = self._costs.keys_in([req.start + 1 for req in scheduler_output.scheduled_reqs])
            keys += sum(
                draft.rows * self._costs.keys_seen(scheduler_output.scheduled_reqs[index].start + 1)
                for index, draft in scheduler_output.drafted
            )
            self._costs.observe(scheduler_output.rows, keys, seconds)
        if self._planner:
            self._planner.observe_step(scheduler_output, runner_output.draft_seconds)

    def observe_end(self, request: Request, tokens: list[int]) -> None:
        if self._planner:
            self._planner.observe_end(request, tokens)
        try:
            if self._proposer:
                self._proposer.observe(request, tokens)
        except Exception:
            logger.exception("the proposer failed at the end of request %s", request.id)

    def _will_probe(self, batch_size: int) -> bool:
        return self._until_probe <= 1 or 2 * batch_size <= self._judged_batch

    def _will_propose(self, batch_size: int) -> bool:
        return self._proposer is not None and (self._profit >= 0 or not self._adaptive or self._will_probe(batch_size))

    def _note_profit(self, gain: float, price: float) -> None:
        """Both are shares of a step's time."""
        # One bad step, such as indexing a long prompt, must not rest the proposer; one good probe wakes it.
        rate = 0.5 if self._profit < 0 else _PROFIT_RATE
        self._profit += rate * (max(gain - price, -0.1 * self._judged_batch**0.5) - self._profit)
        if self._profit < 0:
            rest = min(int(price / _PROBE_SHARE), _PROBE_EVERY * self._judged_batch, _LONGEST_REST)
            self._until_probe = max(_PROBE_EVERY, rest)
            self._profit = max(self._profit, -0.1)

    def _nodes_allowed(self, entry: ScheduledSequence) -> int:
        sequence = entry.sequence
        if not entry.should_sample or sequence.min_tokens_left <= 1:
            return 0
        if sequence.grammar_matcher and not sequence.grammar_matcher.takes_drafts:
            return 0
        cap = sequence.request.max_drafts
        return self._max_nodes if cap is None else cap

    def _propose(self, entry: ScheduledSequence, min_probs: list[float], proposing: bool) -> DraftTree:
        """A grammar drops the drafts that it forbids, and adds the tokens that it forces or makes likely."""
        sequence = entry.sequence
        min_probs = min_probs[: self._nodes_allowed(entry)]
        if sequence.in_flight.num_placeholders or not min_probs:
            return NO_DRAFT
        try:
            tree = NO_DRAFT
            depth = sequence.tokens_left - 1
            if proposing and self._proposer:
                tree = self._proposer.propose(sequence.request, sequence.tokens, min_probs, depth).best(len(min_probs))
            remote_drafts = sequence.remote_kv.drafts
            if self._steers and remote_drafts and sum(remote_drafts.path_probs) > sum(tree.path_probs):
                tree = remote_drafts.best(min(depth, len(min_probs)))
            if sequence.grammar_matcher and self._steers:
                worthwhile = max(1, sum(min_prob < 1 for min_prob in min_probs))
                tree = sequence.grammar_matcher.steer(
                    tree, worthwhile, min(depth, len(min_probs)), max(min_probs[0], _LEAST_GRAFT)
                )
            return tree
        except Exception:
            logger.exception("the proposer failed for request %s, which goes on without drafts", sequence.request.id)
            return NO_DRAFT


def _awaits_tokens(sequence: Sequence) -> bool:
    """Whether it may draft, but its newest tokens are still on the device."""
    return sequence.in_flight.num_placeholders > 0 and sequence.request.max_drafts != 0


def _any_brings_drafts(scheduled: list[ScheduledSequence]) -> bool:
    """From a prefill replica, or from a grammar."""
    for entry in scheduled:
        sequence = entry.sequence
        if sequence.remote_kv.drafts or (sequence.grammar_matcher and sequence.is_constrained):
            return True
    return False
