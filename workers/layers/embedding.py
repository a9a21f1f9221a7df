"""The embedding and the output head, each split over a TP group by token id."""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.interface import Matrix, Quantized, Weight
from ...kernels.quantizing import dequantize
from ...parallel.group import Group
from ..checkpoint.model_config import ModelConfig
from .weight_loader import WeightLoader

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class TokenTable:
    """The shards are equal, with rows of zeros after the last token, so that their logits join into one row."""

    def __init__(self, shard: Weight, tokens: int, loader: WeightLoader, is_head: bool) -> None:
        """Only a head is read whole in every step, so a table that is just looked up in stays wide."""
        self._ops = loader.ops
        self._tp = loader.mesh.tp
        self._tokens = tokens
        own = _own_tokens(tokens, self._tp)
        self._first = own.start
        shard = loader.precision.convert(shard) if is_head else dequantize(shard, loader.dtype)
        if isinstance(shard, Quantized):
            shard = replace(shard, values=_padded(shard.values, len(own)), scales=_padded(shard.scales, len(own)))
        else:
            shard = _padded(shard, len(own))
        self._matrix: Matrix = self._ops.prepare_matrix(shard)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._tp.all_reduce(self._ops.embed(tokens, self._matrix, self._first))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._tp.all_gather(self._ops.linear(hidden, self._matrix), 1)
        return logits if logits.shape[1] == self._tokens else logits[:, : self._tokens].contiguous()


def _padded(table: Tensor, rows: int) -> Tensor:
    return table if len(table) == rows else torch.cat([table, table.new_zeros(rows - len(table), table.shape[1])])


def _own_tokens(tokens: int, tp: Group) -> range:
    """Padding included."""
    width = -(-tokens // tp.size)
    return range(tp.rank * width, (tp.rank + 1) * width)


def _take_shard(name: str, tokens: int, hidden: int, loader: WeightLoader) -> Weight:
    own = _own_tokens(tokens, loader.mesh.tp)
    return loader.stored(name, (tokens, hidden), range(tokens)[own.start : own.stop])


def load_token_table(name: str, tokens: int, hidden: int, loader: WeightLoader, is_head: bool) -> TokenTable:
    return TokenTable(_take_shard(name, tokens, hidden, loader), tokens, loader, is_head)


def embedding_and_head(model: ModelConfig, loader: WeightLoader) -> tuple[TokenTable, TokenTable]:
    """A tied checkpoint may store either or both. If both and they differ, each is used, as in transformers."""
    names = [_EMBEDDING, _HEAD]
    if model.tied_embeddings:
        names = [name for name in names if name in loader.weights] or [_EMBEDDING]
    shards = [_take_shard(name, model.vocab_size, model.hidden_size, loader) for name in names]
    head = TokenTable(shards[-1], model.vocab_size, loader, is_head=True)
    if len(shards) == 1 or (model.tied_embeddings and torch.equal(*(dequantize(one, loader.dtype) for one in shards))):
        return head, head
    return TokenTable(shards[0], model.vocab_size, loader, is_head=False), head
