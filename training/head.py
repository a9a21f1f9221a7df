"""An EAGLE-3 head in the form that trains fastest.

A model's states and embeddings lie mostly along a few directions, which slows an optimiser down. So the head works on
whitened inputs and predicts a whitened state, which the target's own output head then reads. All of that is linear, and
`export.py` folds it into the weights of a standard head.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from .batch import TrainingBatch
from .recipe import HeadShape
from .rotation import rotated, turns_at


class Head(nn.Module):
    tap_whitening: Tensor
    embedding_whitening: Tensor
    final_whitening: Tensor
    final_colouring: Tensor  # its inverse

    def __init__(self, shape: HeadShape, embedding: Tensor) -> None:
        super().__init__()
        self.shape = shape
        self._embedding = embedding
        hidden = shape.hidden
        self.fc = nn.Linear(len(shape.taps) * hidden, hidden, bias=False)
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(2 * hidden, hidden, bias=False) for _ in range(3))
        self.o_proj, self.readout = (nn.Linear(hidden, hidden, bias=False) for _ in range(2))
        self.gate_proj, self.up_proj = (nn.Linear(hidden, shape.inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(shape.inner, hidden, bias=False)
        self.hidden_norm, self.mlp_norm, self.norm = (nn.RMSNorm(hidden, shape.norm_eps) for _ in range(3))
        self.register_buffer("tap_whitening", torch.eye(hidden).repeat(len(shape.taps), 1, 1))
        for name in ("embedding_whitening", "final_whitening", "final_colouring"):
            self.register_buffer(name, torch.eye(hidden))

    def inputs(self, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        """Each row's joined taps and its embedding, normalised and whitened."""
        taps = self._normalised(batch.tapped).unbind(1)
        joined = torch.cat([tap @ whitening for tap, whitening in zip(taps, self.tap_whitening, strict=True)], 1)
        return joined, self._normalised(self._embedding[batch.tokens]) @ self.embedding_whitening

    def forward(self, batch: TrainingBatch, depth: int) -> Iterator[Tensor]:
        """For each level d from 0, each scored row's whitened prediction of the target's state.

        At level d a row reads what the row before it gave at level d - 1, so its draft has its root d rows back. That
        leaves a text's first d scored rows with no meaning.
        """
        joined, embedded = self.inputs(batch)
        states = self.fc(joined).float()
        x = torch.cat([embedded, self.hidden_norm(states).to(embedded.dtype)], 1)
        turns = turns_at(batch.positions, self.shape)
        known = self._keys_and_values(x, turns)
        x, states, embedded, turns = (rows[batch.scored] for rows in (x, states, embedded, turns))
        drafted: list[Tensor] = []
        for level in range(depth):
            if level:
                states = states.roll(1, 0)
                x = torch.cat([embedded, self.hidden_norm(states).to(embedded.dtype)], 1)
                drafted.append(self._keys_and_values(x, turns))
            queries = rotated(self.q_proj(x).unflatten(1, (self.shape.heads, -1)), turns)
            states = states + self.o_proj(_attend(queries, known, drafted, batch))
            x = self.mlp_norm(states).to(embedded.dtype)
            states = self.norm(states + self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x)))
            yield self.readout(states)

    def _keys_and_values(self, x: Tensor, turns: Tensor) -> Tensor:
        """[rows, 2, heads, head_dim]"""
        keys, values = (project(x).unflatten(1, (self.shape.heads, -1)) for project in (self.k_proj, self.v_proj))
        return torch.stack([rotated(keys, turns), values], 1)

    def _normalised(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], eps=self.shape.norm_eps)


def _attend(queries: Tensor, known: Tensor, drafted: list[Tensor], batch: TrainingBatch) -> Tensor:
    """A row sees the known rows up to its draft's root, and one row of each level on the way from there to itself."""
    level = len(drafted)
    results = []
    of_texts = (rows.split(batch.scored_counts) for rows in (queries, *drafted))
    for text_known, text_queries, *text_drafted in zip(known.split(batch.row_counts), *of_texts, strict=True):
        positions = torch.arange(len(text_known), device=queries.device)
        back = positions[-len(text_queries) :, None] - positions
        on_the_way = [back[:, -len(text_queries) :] == level - earlier for earlier in range(1, level + 1)]
        keys, values = torch.cat([text_known, *text_drafted]).permute(1, 2, 0, 3)[:, None]
        visible = torch.cat([back >= level, *on_the_way], 1)
        mixed = functional.scaled_dot_product_attention(text_queries.transpose(0, 1)[None], keys, values, visible)
        results.append(mixed[0].transpose(0, 1).flatten(1))
    return torch.cat(results)
