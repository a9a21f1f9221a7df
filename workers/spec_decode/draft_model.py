"""A smaller model with the same tokenizer."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..checkpoint.checkpoint import Checkpoint
from ..core.errors import StartupError
from ..layers.forward_batch import ForwardBatch
from ..layers.weight_loader import WeightLoader
from ..models.interfaces import CausalLM
from ..models.loading import build_model
from .drafter import Drafter

_UNSHARED_TOKENS = 0.02  # of the vocabulary, since a fine-tune may add a few


@dataclass(frozen=True)
class DraftModel:
    model: CausalLM
    vocab_size: int  # the target's: rows beyond it are padding, and must never be drafted

    def forward(self, embedded: Tensor, before: Tensor, batch: ForwardBatch) -> Tensor:
        return self.model.forward(embedded, batch).final

    def logits(self, states: Tensor) -> Tensor:
        return self.model.head.logits(states)[:, : self.vocab_size].contiguous()


def load_draft_model(checkpoint: Checkpoint, target: CausalLM, loader: WeightLoader) -> Drafter:
    max_length = min(checkpoint.max_model_len, target.max_length)
    model = build_model(checkpoint, replace(loader, max_length=max_length))
    module = DraftModel(model, target.model_config.vocab_size)
    return Drafter([module], model.embedding, model.allocate_cache, max_length)


def check_tokenizer(drafter: Checkpoint, target: Checkpoint) -> None:
    if not _share_a_vocabulary(drafter.token_bytes, target.token_bytes):
        raise StartupError("it has another tokenizer than the model; pick a drafter of the model's own family")


def _share_a_vocabulary(first: list[bytes], second: list[bytes]) -> bool:
    if not (any(first) and any(second)):  # a model with no tokenizer is taken at its vocabulary's size
        return len(first) == len(second)
    in_both = [pair for pair in zip(first, second, strict=False) if all(pair)]
    if any(left != right for left, right in in_both):
        return False
    num_tokens = max(sum(map(bool, tokens)) for tokens in (first, second))
    return len(in_both) >= (1 - _UNSHARED_TOKENS) * num_tokens
