"""A block scores each level without knowing the token before it. These heads add what that token tells."""

from typing import Protocol

import torch
from torch import Tensor

from ...layers.embedding import LMHead, VocabParallelEmbedding
from ...layers.linear import ReplicatedLinear
from ...layers.weight_loader import WeightLoader
from ..head_config import refuse_unless
from .config import BlockDrafterConfig


class Rescorer(Protocol):
    def rescore(
        self, logits: Tensor, states: Tensor, parents: Tensor, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """`logits` and `states` have a row for each tree, and `parents` the tokens of its frontier.

        Returns the logits after each parent, and what each one's children get as their `memory`.
        """


class MarkovHead:
    """DSpark's: a low-rank table from one token to the next, which the block's state may gate."""

    def __init__(self, config: BlockDrafterConfig, draft_vocab_size: int, loader: WeightLoader) -> None:
        refuse_unless(config.settings, "markov_head_type", "vanilla", "gated", "rnn")
        rank = config.settings["markov_rank"]
        size = config.model.hidden_size + rank
        kind = config.settings.get("markov_head_type")
        self._from_token = VocabParallelEmbedding("markov_head.markov_w1", config.model.vocab_size, rank, loader)
        self._to_logits = LMHead("markov_head.markov_w2", draft_vocab_size, rank, loader)
        self._gate = (
            ReplicatedLinear("markov_head.gate_proj", size, rank, loader, bias=True) if kind == "gated" else None
        )
        self._cell = None
        if kind == "rnn":
            self._cell = ReplicatedLinear("markov_head.joint_proj", size + rank, 3 * rank, loader, bias=True)

    def rescore(
        self, logits: Tensor, states: Tensor, parents: Tensor, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        x = self._from_token.embed(parents.flatten())
        if self._gate:
            x = x * self._gate(torch.cat([for_each_place(states, parents), x], 1)).sigmoid()
        elif self._cell:
            memory = torch.zeros_like(x) if memory is None else memory
            kept, new, output = self._cell(torch.cat([memory, x, for_each_place(states, parents)], 1)).chunk(3, 1)
            memory = torch.lerp(new.tanh(), memory, kept.sigmoid())
            x = output.tanh()
        return self._to_logits.logits(x) + for_each_place(logits, parents), memory


class CandidateSelector:
    """DFlash2's: it scores the pairs of a parent and one of the level's best tokens, and rules out the rest."""

    def __init__(self, config: BlockDrafterConfig, loader: WeightLoader) -> None:
        model = config.model
        rank = config.settings.get("selector_rank", 256)
        self._top_k = min(config.settings.get("selector_top_k", 16), model.vocab_size)
        self._projection = ReplicatedLinear("candidate_selector.hidden_projection", model.hidden_size, rank, loader)
        self._predecessors, self._successors = (
            loader.weights.take(f"candidate_selector.{name}_codebook", (model.vocab_size, rank)).to(
                loader.ops.device, loader.dtype, copy=True
            )
            for name in ("predecessor", "successor")
        )

    def rescore(
        self, logits: Tensor, states: Tensor, parents: Tensor, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        best, candidates = logits.topk(self._top_k)
        queries = self._predecessors[parents].float() * self._projection(states)[:, None]
        scores = best[:, None] + (queries[:, :, None] * self._successors[candidates][:, None]).sum(3)
        rescored = logits.new_full((parents.numel(), logits.shape[1]), -torch.inf)
        return rescored.scatter_(1, for_each_place(candidates, parents), scores.flatten(0, 1).to(logits.dtype)), None


def load_rescorer(config: BlockDrafterConfig, draft_vocab_size: int, loader: WeightLoader) -> Rescorer | None:
    if config.settings.get("markov_rank"):
        return MarkovHead(config, draft_vocab_size, loader)
    if loader.weights.has_module("candidate_selector.hidden_projection"):
        return CandidateSelector(config, loader)
    return None


def for_each_place(by_tree: Tensor, frontier: Tensor) -> Tensor:
    """Repeats each tree's row for every place of its frontier."""
    return by_tree[:, None].expand(*frontier.shape, *by_tree.shape[1:]).flatten(0, 1).contiguous()
