"""The one sampler: process the logits, draw a token at every row of every tree, then walk down to accept drafts."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import NO_TOKEN, Ops
from ...parallel.group import Group
from ..batch.async_output import AsyncOutput, bits, floats
from ..batch.sampling_metadata import SamplingMetadata
from ..core.scheduler_output import BeamCandidate, ModelRunnerOutput, SampledTokens
from .acceptance import Acceptance, DraftLogits
from .logprobs import logprob_table, read_logprobs
from .masks import apply_masks
from .penalties import add_biases, bar_early_tokens, penalize, suppress

Processor = Callable[[Tensor, SamplingMetadata], None]
"""Changes the float32 scores of the trees that ask for it, in place. A row's result depends on its own path alone."""

_PROCESSORS: tuple[Processor, ...] = (add_biases, suppress, bar_early_tokens, penalize, apply_masks)


class Sampler:
    def __init__(self, ops: Ops, rule: Acceptance, tp: Group) -> None:
        self._ops = ops
        self._rule = rule
        self._tp = tp

    def sample(
        self, logits: Tensor, rows: SamplingMetadata, drafted: DraftLogits | None, output: AsyncOutput
    ) -> Tensor:
        """Returns what `read_paths` reads: each row's token, and the paths. `output` gets any logprobs."""
        ops = self._ops
        scores = self._scores(logits, rows)
        tokens = ops.sample(scores, rows.table, rows.req_indices, rows.positions)
        # The first rank's word holds, whatever another computed. Only it has the penalties and the masks.
        outcome = self._tp.broadcast(torch.stack(self._rule.accept(ops, scores, rows, tokens, drafted)))
        if tops := {
            tree: settings.logprobs for tree, settings in rows.settings.items() if settings.logprobs is not None
        }:
            wanted = rows.of_trees(tops)
            output.add(logprob_table(ops, logits[wanted], outcome[0][wanted]), partial(_read_logprobs, rows, tops))
        for count in {settings.candidates for settings in rows.settings.values()} - {0}:
            trees = [tree for tree, settings in rows.settings.items() if settings.candidates == count]
            wanted = rows.of_trees(trees)
            output.add(self._candidates(logits[wanted], scores[wanted], count), partial(_read_candidates, trees))
        return outcome

    def _scores(self, logits: Tensor, rows: SamplingMetadata) -> Tensor:
        beams = [tree for tree, settings in rows.settings.items() if settings.candidates]
        if not (beams or rows.grammars or any(settings.penalties for settings in rows.settings.values())):
            return logits
        scores = logits.to(torch.float32, copy=True)
        if beams:  # their penalties apply to logprobs, as in transformers
            wanted = rows.of_trees(beams)
            scores[wanted] -= self._ops.log_normalizers(logits[wanted])[:, None]
        for process in _PROCESSORS:
            process(scores, rows)
        return scores

    def _candidates(self, logits: Tensor, scores: Tensor, count: int) -> Tensor:
        top = scores.topk(count)
        logprobs = logits.gather(1, top.indices).float() - self._ops.log_normalizers(logits)[:, None]
        return torch.stack([top.indices.int(), bits(top.values), bits(logprobs)], 1)


def read_paths(tree_starts: np.ndarray, outcome: np.ndarray, result: ModelRunnerOutput) -> None:
    tokens, paths = outcome.tolist()
    for start, end in pairwise(tree_starts.tolist()):
        if end - start == 1:
            sampled = SampledTokens([tokens[start]])
        else:
            path = [row for row in paths[start:end] if row >= 0]
            sampled = SampledTokens([tokens[start + row] for row in path], [row - 1 for row in path[1:]])
        if sampled.tokens[-1] == NO_TOKEN:
            sampled.tokens.pop()
            sampled.failed = True
        result.accepted.append(sampled)


def _read_logprobs(rows: SamplingMetadata, tops: dict[int, int], table: np.ndarray, result: ModelRunnerOutput) -> None:
    for tree, top in tops.items():
        accepted = result.accepted[tree]
        path = [0, *(node + 1 for node in accepted.nodes)][: len(accepted.tokens)]
        accepted.logprobs = [read_logprobs(table[row], top) for row in path]
        table = table[rows.tree_starts[tree + 1] - rows.tree_starts[tree] :]


def _read_candidates(trees: list[int], table: np.ndarray, result: ModelRunnerOutput) -> None:
    for tree, (tokens, scores, logprobs) in zip(trees, table, strict=True):
        found = map(BeamCandidate, tokens.tolist(), floats(scores), floats(logprobs))
        result.accepted[tree].candidates = [candidate for candidate in found if math.isfinite(candidate.score)]
