"""The optimiser's steps. Every worker has the same head, and brings samples of its own."""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from ..parallel.group import Group
from ..workers.core.errors import StartupError
from .acceptance import DEPTH, HeadAcceptance, count_steps
from .batch import TrainingBatch, batch_of, grouped
from .block_head import BlockHead
from .first_fit import fit_linear_head
from .head import Head
from .recipe import Recipe
from .store import SampleStore
from .target_tables import TargetTables
from .work_folder import replacing

_REGRESSION_WEIGHT = 1.0  # the whole state says more than its likeliest tokens, which counts when text is scarce
_RARE_TOKENS = 384  # drawn anew for each step's softmax
_WARM_UP_STEPS = 8
_DECAY_SHARE = 0.7  # of the time, at the end
_NORM_RATE = 10  # times the matrices', whose entries are much smaller
_FITTING_BATCH_TOKENS = 4096


class Trainer:
    def __init__(
        self, recipe: Recipe, tables: TargetTables, store: SampleStore, team: Group, draft_tokens: int
    ) -> None:
        self._recipe = recipe
        self._output = tables.output
        self._logit_cap = tables.logit_cap
        self._store = store
        self._team = team
        self._device = tables.output.device
        self._draft_tokens = draft_tokens
        self._autocast = torch.autocast(self._device.type, torch.bfloat16, enabled=recipe.dtype == torch.bfloat16)
        self.head = (BlockHead if recipe.shape.block_size else Head)(recipe.shape, tables.embedding).to(self._device)
        groups = [
            {"params": [parameter for parameter in self.head.parameters() if parameter.dim() == dim], "scale": scale}
            for dim, scale in ((2, 1), (1, _NORM_RATE))
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)
        self.steps = 0
        self.tokens = 0
        self.seconds = 0.0

    @property
    def vocabulary(self) -> Tensor:
        """The target's ids of the tokens that the head drafts, in rising order."""
        return self._ranking[: self._draft_tokens].sort().values

    def start_round(self) -> None:
        """Call when the store has changed. All workers call this together, as they do `step` and `evaluate`."""
        counts = self._team.all_reduce(self._store.token_counts(len(self._output)).to(self._device, torch.float32))
        self._ranking = counts.argsort(descending=True, stable=True)  # among equals, tokenizers list common ones first
        self._batches = self._endless_batches(random.Random(f"{self._team.rank} {self.steps}"))
        if not self.steps:
            if isinstance(self.head, BlockHead):
                self.head.measure_inputs(self._fitting_batches(_FITTING_BATCH_TOKENS))
            elif self._team.rank == 0:
                fit_linear_head(self.head, self._fitting_batches, self._autocast)
            for tensor in self.head.state_dict().values():
                self._team.broadcast(tensor)

    def step(self, progress: float) -> float:
        """`progress` is the share of the training time that has passed. Returns the first level's divergence."""
        batch = next(self._batches)
        depths = self._recipe.depths
        with self._autocast:
            loss, divergence = self._loss(batch, depths[self.steps % len(depths)])
        (loss / self._team.size).backward()
        gradients = [
            self._team.all_reduce(parameter.grad) for parameter in self.head.parameters() if parameter.grad is not None
        ]
        self.steps, self.tokens = self.steps + 1, self.tokens + len(batch.labels)
        rate = self._recipe.learning_rate * min(1, self.steps / _WARM_UP_STEPS, (1 - progress) / _DECAY_SHARE)
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["scale"]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise StartupError("training has diverged; if the model's states overflow in float16, set --dtype bfloat16")
        self._optimizer.step()
        self._optimizer.zero_grad()
        return divergence

    @torch.no_grad()
    def evaluate(self) -> HeadAcceptance:
        vocabulary = self.vocabulary
        replies = []
        output = self._output[vocabulary].to(self._recipe.dtype)
        for samples in grouped(self._store.held_out(), self._recipe.batch_tokens):
            batch = batch_of(samples, self._device, as_served=True)
            with self._autocast:
                drafts = [self._logits(level, output).argmax(1) for level in self.head(batch, DEPTH)]
            right = vocabulary[torch.stack(drafts)] == batch.labels
            replies += [count_steps(text.tolist()) for text in right.split(batch.scored_counts, 1)]
        everyone = self._team.all_gather_object(torch.tensor(replies).sum(0).tolist(), "acceptance")
        return HeadAcceptance(torch.tensor(everyone).sum(0).tolist())

    def save(self, path: Path) -> None:
        state = {"head": self.head.state_dict(), "optimizer": self._optimizer.state_dict()}
        with replacing(path) as partial, partial.open("wb") as file:
            torch.save(state | {"progress": (self.steps, self.tokens, self.seconds)}, file)

    def load(self, path: Path) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            self.head.load_state_dict(state["head"])
            self._optimizer.load_state_dict(state["optimizer"])
            self.steps, self.tokens, self.seconds = state["progress"]
        except Exception as error:  # torch raises many kinds
            advice = "remove it to train anew on the same replies"
            raise StartupError(f"{path} is damaged or from another kind of device; {advice}") from error

    def _loss(self, batch: TrainingBatch, depth: int) -> tuple[Tensor, float]:
        """The softmax covers the common tokens, the batch's own and some others, for a fraction of the whole's cost."""
        common = self._ranking[: self._recipe.common_tokens]
        drafted = self._ranking[: self._draft_tokens]
        others = drafted[torch.randint(len(drafted), (_RARE_TOKENS,), device=self._device)]
        output = self._output[torch.cat([common, batch.labels, others]).unique()].to(self._recipe.dtype)
        finals = batch.finals.to(self._recipe.dtype)
        logits = (finals @ output.T).float()
        if self._logit_cap:
            logits = self._logit_cap * (logits / self._logit_cap).tanh()
        teacher = logits.softmax(1)
        wanted = (finals @ self.head.final_whitening).float()
        losses = []
        divergence = 0.0
        for level, predicted in enumerate(self.head(batch, depth)):
            surprise = functional.cross_entropy(self._logits(predicted, output).float(), teacher, reduction="none")
            error = (predicted.float() - wanted).square().mean(1)
            weight = self._recipe.level_weight**level
            losses.append(weight * ((surprise + _REGRESSION_WEIGHT * error) * (batch.places >= level)))
            if level == 0:
                divergence = (surprise.detach() - torch.special.entr(teacher).sum(1)).mean().item()
        return torch.stack(losses).sum(0).mean(), divergence

    def _logits(self, predicted: Tensor, output: Tensor) -> Tensor:
        return predicted @ self.head.final_colouring @ output.T

    def _endless_batches(self, rng: random.Random) -> Iterator[TrainingBatch]:
        while True:
            for samples in grouped(self._store.shuffled(rng), self._recipe.batch_tokens):
                yield batch_of(samples, self._device)

    def _fitting_batches(self, tokens: int) -> Iterator[TrainingBatch]:
        groups = grouped(self._store.shuffled(random.Random(0)), _FITTING_BATCH_TOKENS)
        return (batch_of(samples, self._device) for samples in islice(groups, -(-tokens // _FITTING_BATCH_TOKENS)))
