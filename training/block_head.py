"""A DFlash drafter in training. Every scored row is the anchor of a block.

Its inputs and its prediction are scaled channel by channel, which `export.py` folds into its weights.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from .batch import TrainingBatch
from .recipe import HeadShape
from .rotation import rotated, turns_at


class BlockHead(nn.Module):
    """Its parameters have the names of a checkpoint."""

    tap_sizes: Tensor
    final_whitening: Tensor
    final_colouring: Tensor  # its inverse

    def __init__(self, shape: HeadShape, embedding: Tensor) -> None:
        super().__init__()
        self.shape = shape
        self.mask_token_id = len(embedding) - 1  # any will do: only masks follow an anchor
        self._embedding = embedding
        self.fc = nn.Linear(len(shape.taps) * shape.hidden, shape.hidden, bias=False)
        self.hidden_norm, self.norm = (nn.RMSNorm(shape.hidden, shape.norm_eps) for _ in range(2))
        self.layers = nn.ModuleList(_BlockLayer(shape) for _ in range(shape.layers))
        self.register_buffer("tap_sizes", torch.ones(self.fc.in_features))
        for name in ("final_whitening", "final_colouring"):
            self.register_buffer(name, torch.eye(shape.hidden))

    @torch.no_grad()
    def measure_inputs(self, batches: Iterable[TrainingBatch]) -> None:
        states = torch.cat([torch.cat([one.tapped[one.scored].flatten(1), one.finals], 1) for one in batches])
        sizes = states.float().square().mean(0).add(self.shape.norm_eps).sqrt()
        tap_sizes, final_sizes = sizes.tensor_split([-self.shape.hidden])
        self.tap_sizes.copy_(tap_sizes)
        self.final_colouring.copy_(final_sizes.diag())
        self.final_whitening.copy_(final_sizes.reciprocal().diag())

    def forward(self, batch: TrainingBatch, depth: int) -> Iterator[Tensor]:
        """As `Head.forward`."""
        shape = self.shape
        context = self.hidden_norm(self.fc(batch.tapped.flatten(1) / self.tap_sizes).float())
        tokens = functional.pad(batch.tokens[batch.scored, None], (0, shape.block_size - 1), value=self.mask_token_id)
        positions = batch.positions[batch.scored, None] + 1 + torch.arange(shape.block_size, device=tokens.device)
        turns = turns_at(torch.cat([batch.positions, positions.flatten()]), shape)
        states = self._embedding[tokens.flatten()].float()
        for layer in self.layers:
            states = layer(states, context, turns, batch)
        blocks = self.norm(states).unflatten(0, tokens.shape)
        for level in range(depth):
            yield blocks[:, level + 1].roll(level, 0)


class _BlockLayer(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self._shape = shape
        hidden = shape.hidden
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(hidden, shape.norm_eps) for _ in range(2))
        projections = {f"{name}_proj": nn.Linear(hidden, hidden, bias=False) for name in "qkvo"}
        norms = {f"{name}_norm": nn.RMSNorm(shape.head_dim, shape.norm_eps) for name in "qk"}
        self.self_attn = nn.ModuleDict({**projections, **norms})
        self.mlp = nn.ModuleDict(
            {name: nn.Linear(hidden, shape.inner, bias=False) for name in ("gate_proj", "up_proj")}
        )
        self.mlp["down_proj"] = nn.Linear(shape.inner, hidden, bias=False)

    def forward(self, states: Tensor, context: Tensor, turns: Tensor, batch: TrainingBatch) -> Tensor:
        attention = self.self_attn
        mlp = self.mlp
        x = self.input_layernorm(states)
        joined = torch.cat([context, x])
        queries, keys, values = (
            attention[f"{name}_proj"](rows).unflatten(1, (self._shape.heads, -1)).float()
            for name, rows in (("q", x), ("k", joined), ("v", joined))
        )
        queries = rotated(attention["q_norm"](queries), turns[len(context) :])
        keys_and_values = torch.stack([rotated(attention["k_norm"](keys), turns), values], 1)
        states = states + attention["o_proj"](_attend(queries, keys_and_values, batch, self._shape.block_size))
        x = self.post_attention_layernorm(states)
        return states + mlp["down_proj"](functional.silu(mlp["gate_proj"](x)) * mlp["up_proj"](x))


def _attend(queries: Tensor, keys_and_values: Tensor, batch: TrainingBatch, block_size: int) -> Tensor:
    """A block's rows see the context up to its anchor's row, and one another."""
    sizes = [count * block_size for count in batch.scored_counts]
    of_texts = keys_and_values.split([*batch.row_counts, *sizes])
    results = []
    for text_queries, context, blocks in zip(queries.split(sizes), of_texts, of_texts[len(sizes) :], strict=False):
        owners = torch.arange(len(blocks), device=queries.device) // block_size
        anchors = len(context) - len(blocks) // block_size + owners
        rows = torch.arange(len(context), device=queries.device)
        visible = torch.cat([rows <= anchors[:, None], owners == owners[:, None]], 1)
        keys, values = torch.cat([context, blocks]).permute(1, 2, 0, 3)[:, None]
        mixed = functional.scaled_dot_product_attention(text_queries.transpose(0, 1)[None], keys, values, visible)
        results.append(mixed[0].transpose(0, 1).flatten(1))
    return torch.cat(results)
