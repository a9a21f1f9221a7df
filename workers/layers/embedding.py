"""The embedding and the output head, each split over a TP group by token id."""

import math

from torch import Tensor

from ..checkpoint.model_config import ModelConfig
from .quantization.base import LinearMethod, Shard
from .weight_loader import WeightLoader


class VocabParallelEmbedding:
    """The shards are equal, with rows of zeros after the last token, so that a head's logits join into one row."""

    def __init__(self, name: str, vocab_size: int, hidden_size: int, loader: WeightLoader) -> None:
        self._tp = loader.mesh.tp
        self._vocab_size = vocab_size
        shard_size = math.ceil(vocab_size / self._tp.size)
        self._first_token = self._tp.rank * shard_size
        tokens = range(vocab_size)[self._first_token : self._first_token + shard_size]
        shard = Shard(name, (vocab_size, hidden_size), tokens)
        self._method = self._method_for(name, loader)
        self._matrix = self._method.load(loader.weights, [shard], padding=shard_size - len(tokens))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._tp.all_reduce(self._method.embed(tokens, self._matrix, self._first_token))

    def _method_for(self, name: str, loader: WeightLoader) -> LinearMethod:
        """A step reads only a few of its rows, so quantizing it would save no time."""
        return loader.embedding_method_for(name)


class LMHead(VocabParallelEmbedding):
    """In a tied model it is the embedding too."""

    def __init__(
        self,
        name: str,
        vocab_size: int,
        hidden_size: int,
        loader: WeightLoader,
        scale: float = 1.0,
        cap: float = 0.0,
        bias: bool = False,
    ) -> None:
        """Only a model on one rank may have a `bias`."""
        super().__init__(name, vocab_size, hidden_size, loader)
        self._ops = loader.ops
        self._scale = scale
        self._cap = cap
        self._bias = loader.vector(f"{name}.bias", vocab_size) if bias else None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._method.apply(hidden, self._matrix, self._bias)
        if self._cap or self._scale != 1:
            self._ops.add_and_scale(logits, None, self._scale, self._cap)
        logits = self._tp.all_gather(logits, 1)
        return logits if logits.shape[1] == self._vocab_size else logits[:, : self._vocab_size].contiguous()

    def _method_for(self, name: str, loader: WeightLoader) -> LinearMethod:
        return loader.head_method_for(name)


def load_embedding_and_head(model: ModelConfig, loader: WeightLoader) -> tuple[VocabParallelEmbedding, LMHead]:
    """A tied checkpoint may store either or both. If both and they differ, each is used, as in transformers."""
    weights = loader.weights
    embedding_name = model.embedding_name
    head_name = model.head_name
    head_settings = (
        model.vocab_size,
        model.hidden_size,
        loader,
        model.logit_scale,
        float(model.logit_cap),
        model.head_bias,
    )
    if model.tied_embeddings:
        if weights.are_copies(embedding_name, head_name):
            weights.leave(f"{embedding_name}.")
        stored = [name for name in (embedding_name, head_name) if weights.has_module(name)]
        if len(stored) < 2:
            head = LMHead(stored[0] if stored else embedding_name, *head_settings)
            return head, head
    embedding = VocabParallelEmbedding(embedding_name, model.vocab_size, model.hidden_size, loader)
    return embedding, LMHead(head_name, *head_settings)
