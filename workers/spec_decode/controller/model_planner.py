"""Decides before a step whether the model drafter runs: for which sequences, how deep, and for how many rows.

Time is priced at the pace that the requests keep overall, not at this step's. Where lookup is sure of most of a text,
the tokens that the drafter adds in between would soon have come cheaply anyway.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from ...core.config import SpeculativeConfig
from ...core.draft_tree import MAX_NODES, DraftTree
from ...core.request import Request
from ...core.scheduler_output import DrafterPlan, DraftFeedback, SchedulerOutput
from ...scheduler.sequence import Sequence
from ..drafter_context import first_key_position, max_draft_depth, num_catch_up_tokens, num_unread_tokens
from ..proposer_spec import ProposerSpec
from .acceptance_stats import AcceptanceStats
from .costs import DrafterCosts
from .pricing import PricedDrafts, StepPrices, rows_by_sequence

_MARGIN = 0.04  # of a step's time that it must promise to save, since a forecast can be wrong
_DEEPEST = 10
_CHOICES = 3  # children of a node, if the tree is no wider than that
_PROBE_SHARE = 0.01  # of the time, for trying a drafter that has done badly again
_PROBE_EVERY = 16  # steps
_LONGEST_REST = 512  # steps
_SEARCH_SHARE = 0.005  # of the time, for finding that it does not pay


@dataclass(frozen=True, slots=True)
class Outlook:
    """A chunk, as far as drafts go."""

    sequence: Sequence
    host_drafts: DraftTree
    nodes_allowed: int


@dataclass(frozen=True, slots=True)
class Step:
    outlooks: list[Outlook]
    prices: StepPrices
    min_probs: list[float]
    host_outcome: PricedDrafts  # with the drafts alone


@dataclass(frozen=True, slots=True)
class DrafterChoice:
    depth: int
    width: int = 1
    joined: list[int] = field(default_factory=list)  # the chunks that the drafter runs for
    rows: Counter[int] = field(default_factory=Counter)  # of drafts, for every chunk
    outcome: PricedDrafts = PricedDrafts(0.0, 1.0)
    saving: float = -1.0  # in plain steps, over the drafts alone

    @property
    def pays(self) -> bool:
        return bool(self.joined) and self.saving > _MARGIN * self.outcome.time


class ModelPlanner:
    def __init__(self, costs: DrafterCosts, proposer_spec: ProposerSpec, config: SpeculativeConfig) -> None:
        self._costs = costs
        self._proposer_spec = proposer_spec
        self._config = config
        self._records = AcceptanceStats()
        self._pays_by_level = not proposer_spec.block_rows
        usual_depth = _DEEPEST if config.adaptive and self._pays_by_level else MAX_NODES
        self._deepest = min(config.tree_depth or usual_depth, proposer_spec.max_depth)
        self._fixed_width = config.fixed_width and min(config.fixed_width, proposer_spec.max_width)
        self._depth = min(3, self._deepest)  # the best one lately, around which the search goes
        self._steps = self._rest_until = self._probe_at = self._chosen_at = 0
        self._judged_batch = 0  # the size of the batch for which it last found that the drafter does not pay
        self._probe_seconds = 0.0

    def begin_step(self, batch: int) -> bool:
        """Returns whether `choose` may have anything to say."""
        self._steps += 1
        if 2 * batch <= self._judged_batch:
            self._rest_until = self._judged_batch = 0
        return not self._config.adaptive or self._steps >= min(self._rest_until, self._probe_at)

    def choose(self, step: Step) -> DrafterChoice | None:
        """Returns None unless the drafter is to run."""
        able = [index for index, outlook in enumerate(step.outlooks) if self._depth_allowed(outlook) > 0]
        if not (able and self._config.adaptive):
            return self._fixed(step, able)
        steps = min(self._steps - self._chosen_at, _LONGEST_REST)
        self._chosen_at = self._steps
        choice = self._search(step, able) if self._steps >= self._rest_until else None
        if choice is None:
            self._probe_seconds += _PROBE_SHARE * steps * step.prices.plain_seconds
            choice = self._probe(step, able)
        for index in able:
            sequence = step.outlooks[index].sequence
            spent = choice.outcome.time if choice else step.host_outcome.time
            self._records.of(sequence.request).note_step(self._steps, sequence.length, spent)
        return choice

    def assign(self, outlooks: list[Outlook], choice: DrafterChoice) -> dict[int, DrafterPlan]:
        """A sequence that is too far behind for one pass only catches up."""
        plans: dict[int, DrafterPlan] = {}
        proposer_spec = self._proposer_spec
        budget = self._proposer_spec.max_num_tokens
        width = choice.width
        choices = self._fixed_width or max(width, _CHOICES)
        for index in sorted(
            choice.joined, key=lambda index: num_unread_tokens(proposer_spec, outlooks[index].sequence)
        ):
            if not budget or len(plans) == proposer_spec.max_trees(width):
                break
            outlook = outlooks[index]
            sequence = outlooks[index].sequence
            nodes = choice.rows[index]
            first_key = first_key_position(proposer_spec, sequence)
            tokens = num_catch_up_tokens(proposer_spec, sequence)
            if tokens is None or tokens > budget:
                unread = num_unread_tokens(proposer_spec, sequence)
                plans[index] = DrafterPlan(
                    sequence.length - unread, min(unread, budget), first_key, 0, 0, width, choices
                )
            else:
                depth = min(choice.depth, self._depth_allowed(outlook), proposer_spec.deepest(nodes, width))
                nodes = min(nodes, len(outlook.host_drafts) + choices * (1 + (depth - 1) * width))
                trust = self._records.of(sequence.request).trust
                plans[index] = DrafterPlan(
                    sequence.length - tokens,
                    tokens,
                    first_key,
                    depth,
                    nodes,
                    width,
                    choices,
                    trust,
                    proposer_spec.block_rows,
                )
            budget -= plans[index].tokens
        return plans

    def usual_plans(self) -> list[DrafterPlan]:
        """One of each shape that it may choose where steps are padded, for a sequence of one token."""
        spec = self._proposer_spec
        widths = (
            [self._fixed_width] if self._fixed_width else [width for width in (8, 4, 2, 1) if width <= spec.max_width]
        )
        if not self._config.adaptive:
            widths = widths[-1:]
        return [
            DrafterPlan(0, 1, 0, depth, depth, width, self._fixed_width or max(width, _CHOICES))
            for width in widths
            for depth in range(
                min(self._deepest, self._config.num_speculative_tokens or MAX_NODES, spec.deepest(MAX_NODES, width)),
                0,
                -1,
            )
        ]

    def observe_feedback(self, request: Request, feedback: Iterable[DraftFeedback]) -> None:
        self._records.of(request).learn(list(feedback))

    def observe_step(self, scheduler_output: SchedulerOutput, seconds: float) -> None:
        plans = [plan for _, plan in scheduler_output.drafter_plans]
        if plans and all(plan.depth and plan.tokens <= max(_DEEPEST, self._deepest + 1) for plan in plans):
            num_tokens = sum(plan.tokens for plan in plans)
            depth = max(plan.depth for plan in plans)
            passes = self._proposer_spec.priced_passes(num_tokens, len(plans), depth, plans[0].width)
            self._costs.observe(passes, fmean(plan.end for plan in plans), seconds)

    def observe_end(self, request: Request, tokens: list[int]) -> None:
        self._records.close(request, len(tokens))

    def _fixed(self, step: Step, able: list[int]) -> DrafterChoice | None:
        wanted = [
            outlook.nodes_allowed if index in able else len(outlook.host_drafts)
            for index, outlook in enumerate(step.outlooks)
        ]
        rows = rows_by_sequence(step.prices.ranked([1 / (1 + node) for node in range(count)] for count in wanted))
        joined = [index for index in able if rows[index]]
        return DrafterChoice(self._deepest, self._fixed_width or 1, joined, rows) if joined else None

    def _search(self, step: Step, able: list[int]) -> DrafterChoice | None:
        start = time.perf_counter()
        depths = range(max(1, self._depth - 1), min(self._depth + 1, self._deepest) + 1)
        if not self._pays_by_level:
            depths = range(self._deepest, self._deepest + 1)
        best = max((self._weigh(step, able, depth) for depth in depths), key=lambda choice: choice.saving)
        self._depth = best.depth if best.joined else self._depth
        # Catching up is paid once, so it is judged by all that the drafter would have saved the request so far.
        worthwhile = []
        for index in able:
            sequence = step.outlooks[index].sequence
            record = self._records.of(sequence.request)
            if best.pays and index in best.joined:
                record.saving.add(best.saving * step.prices.plain_seconds / len(best.joined), best.outcome.tokens)
                if self._backlog_seconds(sequence, best.depth) <= self._records.saving_to_come(sequence):
                    worthwhile.append(index)
            else:
                tokens = 1 + sum(step.outlooks[index].host_drafts.path_probs)
                record.saving.add(-self._costs.catch_up_seconds(tokens, len(sequence.tokens)), tokens)
        if len(worthwhile) < len(best.joined):
            best = self._weigh(step, worthwhile, best.depth)
        if best.pays:
            return best
        self._rest_until = self._steps + _rest_after(start, step)
        self._judged_batch = len(step.outlooks)
        return None

    def _probe(self, step: Step, able: list[int]) -> DrafterChoice | None:
        """Runs a drafter that would pay if its record were not so bad, as far as the time set aside for that goes."""
        if self._steps < self._probe_at:
            return None
        start = time.perf_counter()
        depths = (1, 2) if self._pays_by_level else (self._deepest,)
        probe = max((self._weigh(step, able, depth, hopeful=True) for depth in depths), key=lambda one: one.saving)
        self._probe_at = self._steps + max(_PROBE_EVERY, _rest_after(start, step))
        seconds = (probe.outcome.time - step.host_outcome.time) * step.prices.plain_seconds
        seconds += sum(self._backlog_seconds(step.outlooks[index].sequence, probe.depth) for index in probe.joined)
        if not probe.pays or seconds > self._probe_seconds:
            return None
        self._probe_seconds -= seconds
        return probe

    def _weigh(self, step: Step, able: list[int], depth: int, hopeful: bool = False) -> DrafterChoice:
        """The best step in which the drafter grows `depth` levels, for those of `able` that gain by it."""
        path_probs = [outlook.host_drafts.path_probs for outlook in step.outlooks]
        joined = []
        fixed_width = self._fixed_width
        for index in able:
            outlook = step.outlooks[index]
            record = self._records.of(outlook.sequence.request)
            levels = min(depth, self._depth_allowed(outlook))
            forecast = record.forecast(outlook.host_drafts, levels, fixed_width != 1, step.min_probs[0], hopeful)
            del forecast[outlook.nodes_allowed :]
            if _worth(forecast, step.min_probs) > _worth(path_probs[index], step.min_probs):
                path_probs[index] = forecast
                joined.append(index)
        if not joined:
            return DrafterChoice(depth)

        sequences = [step.outlooks[index].sequence for index in joined]
        pace = fmean(self._records.of(sequence.request).pace for sequence in sequences)
        nodes = step.prices.ranked(path_probs)
        outcomes = step.prices.outcomes(nodes)
        count = max(range(len(outcomes)), key=lambda count: outcomes[count].gain(pace))
        rows = rows_by_sequence(nodes[:count])
        if not (joined := [index for index in joined if rows[index]]):
            return DrafterChoice(depth)
        rows_a_tree = fmean(rows[index] for index in joined)
        useful_width = math.ceil(rows_a_tree / depth if self._pays_by_level else rows_a_tree)
        if self._costs.is_padded:  # so that few shapes come
            useful_width = 1 << (useful_width - 1).bit_length()
        width = fixed_width or min(self._proposer_spec.max_width, useful_width)
        first_rows = sum(
            min(num_unread_tokens(self._proposer_spec, step.outlooks[index].sequence), depth + 1) for index in joined
        )
        passes = self._proposer_spec.priced_passes(first_rows, len(joined), depth, width)
        length = fmean(len(sequence.tokens) for sequence in sequences)
        drafting = self._costs.seconds(passes, length) / step.prices.plain_seconds
        outcome = PricedDrafts(outcomes[count].tokens, outcomes[count].time + drafting)
        return DrafterChoice(depth, width, joined, rows, outcome, outcome.gain(pace) - step.host_outcome.gain(pace))

    def _backlog_seconds(self, sequence: Sequence, depth: int) -> float:
        """The tokens of the last step are part of any first pass."""
        return self._costs.catch_up_seconds(
            max(0, num_unread_tokens(self._proposer_spec, sequence) - depth - 1), len(sequence.tokens)
        )

    def _depth_allowed(self, outlook: Outlook) -> int:
        return min(outlook.nodes_allowed, max_draft_depth(self._proposer_spec, outlook.sequence))


def _rest_after(start: float, step: Step) -> int:
    """Enough steps that the time spent on deciding since `start` is a small share of theirs."""
    rest = int((time.perf_counter() - start) / (_SEARCH_SHARE * step.prices.plain_seconds))
    return min(rest, _PROBE_EVERY * len(step.outlooks), _LONGEST_REST)


def _worth(path_probs: list[float], min_probs: list[float]) -> float:
    """Tokens gained, less the price of their rows."""
    return sum(max(0.0, path_prob - min_prob) for path_prob, min_prob in zip(path_probs, min_probs, strict=False))
