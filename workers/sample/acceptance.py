"""Which drafts are accepted. Only the exact rule keeps the promise of the same tokens; the others are opt-in.

A rule may change the token of any row, and then lets the one walk down the trees find the paths.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from ...kernels.interface import NO_TOKEN, Ops, SamplingTable
from ..batch.sampling_metadata import SamplingMetadata
from ..core.config import SpeculativeConfig

_NO_MATCH = -2  # no sampled token equals it


@dataclass(frozen=True, slots=True)
class DraftLogits:
    nodes: Tensor  # among the sampled rows
    logits: Tensor  # from which each was drawn, over the target's vocabulary


class Acceptance(Protocol):
    needs_draft_logits: bool  # then the drafter draws with noise of its own, not the target's

    def accept(
        self, ops: Ops, logits: Tensor, rows: SamplingMetadata, sampled: Tensor, drafted: DraftLogits | None
    ) -> tuple[Tensor, Tensor]:
        """Each row's token, and the paths as `Ops.accept` gives them."""


def acceptance_for(config: SpeculativeConfig) -> Acceptance:
    if config.acceptance_threshold is not None:
        return Threshold(config.acceptance_threshold)
    if config.simulated_length is not None:
        return Simulated(config.simulated_length)
    return Rejection() if config.acceptance == "rejection" else Exact()


class Exact:
    """A draft is accepted if it is the token that was sampled."""

    needs_draft_logits = False

    def accept(
        self, ops: Ops, logits: Tensor, rows: SamplingMetadata, sampled: Tensor, drafted: DraftLogits | None
    ) -> tuple[Tensor, Tensor]:
        return sampled, ops.accept(rows.trees, sampled)


class Rejection:
    """Accept a draft x with probability min(1, p(x) / q(x)), or else draw from max(0, p - q). That keeps p."""

    needs_draft_logits = True

    def accept(
        self, ops: Ops, logits: Tensor, rows: SamplingMetadata, sampled: Tensor, drafted: DraftLogits | None
    ) -> tuple[Tensor, Tensor]:
        if drafted is not None:
            parents = _parent_rows(rows)[drafted.nodes]
            drafts = rows.trees.tokens[drafted.nodes].long()[:, None]
            req_indices = rows.req_indices[parents]
            table = rows.table
            p, q = (_distribution(scores, table, req_indices) for scores in (logits[parents], drafted.logits))
            taken = (p.gather(1, drafts) / q.gather(1, drafts)).nan_to_num(0, 0).clamp(max=1)
            residual = (p - q).clamp(min=0)
            # Both decisions are one draw, from the mixture of their outcomes.
            mixture = (
                ((1 - taken) * residual / residual.sum(1, keepdim=True)).nan_to_num(0).scatter_add(1, drafts, taken)
            )
            ones = torch.ones_like(table.top_p)
            plain = SamplingTable(ones, torch.zeros_like(table.top_k), ones, ones - 1, table.noise_keys)
            drawn = ops.sample(mixture.log(), plain, req_indices, rows.positions[parents])
            sampled[parents] = torch.where(drawn == NO_TOKEN, sampled[parents], drawn)
        return sampled, ops.accept(rows.trees, sampled)


@dataclass
class Threshold:
    """Where no draft is the sampled token, take the first that the model gives at least this probability."""

    least: float
    needs_draft_logits = False

    def accept(
        self, ops: Ops, logits: Tensor, rows: SamplingMetadata, sampled: Tensor, drafted: DraftLogits | None
    ) -> tuple[Tensor, Tensor]:
        parents = _parent_rows(rows)
        drafts = rows.trees.tokens
        probabilities = (logits[parents, drafts.long()].float() - ops.log_normalizers(logits)[parents]).exp()
        likely = _first_child(rows, probabilities >= self.least, sampled)
        tokens = torch.where(_first_child(rows, drafts == sampled[parents], likely) == sampled, sampled, likely)
        return tokens, ops.accept(rows.trees, tokens)


@dataclass
class Simulated:
    """A step gives this many tokens on average, as far as its tree is deep, whatever the logits say."""

    length: float
    needs_draft_logits = False

    def accept(
        self, ops: Ops, logits: Tensor, rows: SamplingMetadata, sampled: Tensor, drafted: DraftLogits | None
    ) -> tuple[Tensor, Tensor]:
        roots = rows.roots.long()
        deepest = (self.length - 1 + torch.rand(len(roots), device=roots.device)).floor()[roots]
        allowed = rows.positions - rows.positions[roots] <= deepest
        tokens = _first_child(rows, allowed, sampled)
        return tokens, ops.accept(
            replace(rows.trees, tokens=torch.where(allowed, rows.trees.tokens, _NO_MATCH)), tokens
        )


def _parent_rows(rows: SamplingMetadata) -> Tensor:
    """A root stands for its own parent."""
    return (rows.roots + rows.trees.parents.clamp(min=0)).long()


def _first_child(rows: SamplingMetadata, eligible: Tensor, otherwise: Tensor) -> Tensor:
    """The token of each row's first child that is eligible."""
    count = len(otherwise)
    children = torch.where(eligible & (rows.trees.parents >= 0), torch.arange(count, device=eligible.device), count)
    first = torch.full_like(children, count).scatter_reduce(0, _parent_rows(rows), children, "amin")
    return torch.where(first < count, rows.trees.tokens[first.clamp(max=count - 1)], otherwise)


def _distribution(logits: Tensor, table: SamplingTable, req_indices: Tensor) -> Tensor:
    """The probabilities with which `Ops.sample` picks each token."""
    temperature, top_k, top_p, min_p = (
        column[req_indices.long(), None] for column in (table.temperature, table.top_k, table.top_p, table.min_p)
    )
    logits, size = logits.float(), logits.shape[1]
    scores = (logits - logits.amax(1, keepdim=True)) / temperature.clamp(min=1e-20)
    ranked = scores.sort(descending=True).values
    kth = ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=size), size).long() - 1)
    shares = ranked.masked_fill(ranked < kth, -torch.inf).softmax(1)
    kept = ((shares.cumsum(1) - shares < top_p) | (top_p == 1)).sum(1, keepdim=True).clamp(min=1)
    cutoff = torch.maximum(torch.maximum(kth, ranked.gather(1, kept - 1)), min_p.log())
    filtered = scores.masked_fill(scores < cutoff, -torch.inf).softmax(1)
    greedy = torch.zeros_like(filtered).scatter(1, logits.argmax(1, keepdim=True), 1.0)
    return torch.where(temperature > 0, filtered, greedy)
