"""A smaller model with the same tokenizer."""

from dataclasses import dataclass

from torch import Tensor

from ..checkpoint.checkpoint import Checkpoint
from ..core.errors import StartupError
from ..layers.decoder_layer import ForwardBatch
from ..layers.weight_loader import WeightLoader
from ..models.decoder import Decoder
from .drafter import Drafter

_UNSHARED_TOKENS = 0.02  # of the vocabulary, since a fine-tune may add a few


@dataclass(frozen=True)
class DraftModel:
    decoder: Decoder
    vocab_size: int  # the target's: rows beyond it are padding, and must never be drafted

    def forward(self, embedded: Tensor, before: Tensor, inputs: ForwardBatch) -> Tensor:
        return self.decoder.forward(embedded, inputs).final

    def logits(self, states: Tensor) -> Tensor:
        return self.decoder.head.logits(states)[:, : self.vocab_size].contiguous()


def load_draft_model(checkpoint: Checkpoint, target: Decoder, loader: WeightLoader) -> Drafter:
    decoder = Decoder(checkpoint.model_config, loader, min(checkpoint.max_model_len, target.max_length))
    module = DraftModel(decoder, target.model_config.vocab_size)
    return Drafter([module], decoder.embedding, decoder.allocate_cache, decoder.max_length)


def check_tokenizer(drafter: Checkpoint, target: Checkpoint) -> None:
    """A model with no tokenizer is taken at its vocabulary's size."""
    ours = drafter.token_bytes
    theirs = target.token_bytes
    if any(ours) and any(theirs):
        clashes = any(one and other and one != other for one, other in zip(ours, theirs, strict=False))
        shared = sum(bool(one and other) for one, other in zip(ours, theirs, strict=False))
        fits = not clashes and shared >= (1 - _UNSHARED_TOKENS) * max(sum(map(bool, one)) for one in (ours, theirs))
    else:
        fits = len(ours) == len(theirs)
    if not fits:
        raise StartupError("it has another tokenizer than the model; pick a drafter of the model's own family")
