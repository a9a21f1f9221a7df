"""Biases and penalties. A node's history is its request's tokens and then its ancestors, so nothing is updated.

Only the scores of tokens in the history are touched. Where several entries add to one score they add the same value,
so the order in which a GPU takes them does not show.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ..batch.packed_inputs import upload
from ..batch.sampling_metadata import SamplingMetadata
from ..core.draft_tree import MAX_NODES
from ..core.request import LogitBias, Penalties

_BARRED = -1e30  # finite, so that a grammar which allows nothing else still has its way
_HISTORY_TOKENS = 1 << 22  # of all the rows that are worked on at once


def add_biases(scores: Tensor, rows: SamplingMetadata) -> None:
    """`logit_bias`. The trees of one call share theirs, so it reaches the device once."""
    biases: dict[int, LogitBias] = {}
    trees: dict[int, list[int]] = defaultdict(list)
    for tree, penalties in _penalties(rows).items():
        if penalties.logit_bias:
            biases[id(penalties.logit_bias)] = penalties.logit_bias
            trees[id(penalties.logit_bias)].append(tree)
    for key, bias in biases.items():
        tokens = upload(np.array(bias.token_ids, np.int64), scores.device)
        values = upload(np.array(bias.values, np.float32), scores.device)
        scores[rows.of_trees(trees[key])[:, None], tokens] += values


def suppress(scores: Tensor, rows: SamplingMetadata) -> None:
    """The model's `suppress_tokens`."""
    trees: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for tree, penalties in _penalties(rows).items():
        if penalties.suppressed:
            trees[penalties.suppressed].append(tree)
    for suppressed, tree_indices in trees.items():
        tokens = upload(np.array(suppressed, np.int64), scores.device)
        scores[rows.of_trees(tree_indices)[:, None], tokens] += _BARRED


def bar_early_tokens(scores: Tensor, rows: SamplingMetadata) -> None:
    """The end tokens that `min_tokens` bars, and the model's `begin_suppress_tokens`."""
    parts = []
    for tree, penalties in _penalties(rows).items():
        for bar in penalties.bars:
            if rows.most_lengths[tree] - MAX_NODES < bar.until:
                row_indices = np.arange(rows.tree_starts[tree], rows.tree_starts[tree + 1])
                parts.append(np.reshape(np.meshgrid(row_indices, bar.token_ids, bar.until), (3, -1)))
    if parts:
        at, tokens, until = upload(np.hstack(parts), scores.device)
        is_early = rows.positions[at] < until
        scores.view(-1).index_add_(0, at * scores.shape[1] + tokens, is_early * _BARRED)


def penalize(scores: Tensor, rows: SamplingMetadata) -> None:
    wanted = {
        tree: penalties
        for tree, penalties in _penalties(rows).items()
        if penalties.repetition != 1 or penalties.presence or penalties.frequency or penalties.no_repeat_ngram_size
    }
    if not wanted:
        return
    trees = list(wanted)
    sizes = np.diff(rows.tree_starts)[trees]
    length = min(int((rows.most_lengths[trees] + sizes).max()), rows.known_tokens.shape[1])
    columns = [
        (
            penalties.repetition,
            penalties.presence,
            penalties.frequency,
            penalties.no_repeat_ngram_size,
            penalties.output_start,
        )
        for penalties in wanted.values()
    ]
    settings = upload(np.array(columns, np.float32).repeat(sizes, 0), scores.device)
    at_once = max(1, _HISTORY_TOKENS // length)
    for row_indices, values in zip(rows.of_trees(trees).split(at_once), settings.split(at_once), strict=True):
        history = _History(scores, rows, row_indices, length, int(sizes.max()) - 1)
        repetition, presence, frequency, ngram_size, output_start = values.T[..., None]
        if any(penalties.repetition != 1 for penalties in wanted.values()):
            history.scale_seen(repetition)
        if any(penalties.presence or penalties.frequency for penalties in wanted.values()):
            history.lower_replied(presence, frequency, output_start)
        if longest := max(penalties.no_repeat_ngram_size for penalties in wanted.values()):
            history.bar_repeats(ngram_size, longest)


def _penalties(rows: SamplingMetadata) -> dict[int, Penalties]:
    return {tree: sampling.penalties for tree, sampling in rows.settings.items() if sampling.penalties}


class _History:
    """Of the rows `own`, as [rows, length]. What lies past a row's own length is stale."""

    def __init__(
        self, scores: Tensor, rows: SamplingMetadata, row_indices: Tensor, length: int, most_nodes: int
    ) -> None:
        self._scores = scores.view(-1)
        self._size = scores.shape[1]
        self._firsts = row_indices[:, None] * scores.shape[1]
        self._tokens = rows.known_tokens[:, :length][rows.req_indices[row_indices]]
        if most_nodes:
            nodes = torch.arange(most_nodes, device=row_indices.device)
            roots = rows.roots[row_indices, None]
            is_ancestor = rows.ancestors[rows.rows[row_indices], None] >> nodes & 1
            path = roots + (1 + nodes) * is_ancestor  # the root stands in for the other nodes
            self._tokens.scatter_(1, rows.positions[path].long() - 1, rows.trees.tokens[path])
        self._places = torch.arange(length, device=row_indices.device)
        self._lengths = rows.positions[row_indices, None].long()
        self._known = self._places < self._lengths
        self._last = self._tokens.gather(1, self._lengths - 1)

    def scale_seen(self, repetition: Tensor) -> None:
        entries = self._firsts + torch.where(self._known, self._tokens, self._last)
        seen = self._scores[entries]
        self._scores[entries] = torch.where(seen < 0, seen * repetition, seen / repetition)

    def lower_replied(self, presence: Tensor, frequency: Tensor, output_start: Tensor) -> None:
        replied = self._known & (self._places >= output_start)
        self._add(replied, -frequency)
        entries = self._firsts + torch.where(replied, self._tokens, self._last)
        self._scores[entries] -= presence * (self._lengths > output_start)

    def bar_repeats(self, ngram_size: Tensor, longest: int) -> None:
        """A token is barred if the tokens before it, as far as an n-gram goes, are the row's last ones."""
        repeats = self._known & (self._places >= ngram_size - 1) & (ngram_size > 0)
        for back in range(1, min(longest, self._tokens.shape[1])):
            wanted = self._tokens.gather(1, (self._lengths - back).clamp(min=0))
            repeats[:, back:] &= (self._tokens[:, :-back] == wanted) | (ngram_size <= back)
        self._add(repeats, _BARRED)

    def _add(self, chosen: Tensor, value: Tensor | float) -> None:
        # The other entries add 0, and are spread out, so that a GPU's atomic adds do not queue on one score.
        entries = self._firsts + torch.where(chosen, self._tokens, self._places % self._size)
        self._scores.index_add_(0, entries.flatten(), (chosen * value).flatten())
