"""The two parts of the target that a head shares, and that training leaves as they are."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.quantizing import dequantize
from ..workers.checkpoint.checkpoint import Checkpoint
from ..workers.checkpoint.weights import open_weights

_EMBEDDING = "model.embed_tokens.weight"
_OUTPUT = "lm_head.weight"


@dataclass(frozen=True)
class TargetTables:
    embedding: Tensor
    output: Tensor


def load_tables(checkpoint: Checkpoint, device: torch.device) -> TargetTables:
    weights = open_weights(checkpoint, "auto")
    model = checkpoint.model_config
    shape = (model.vocab_size, model.hidden_size)
    dtype = getattr(torch, model.dtype)
    stored = [name for name in (_EMBEDDING, _OUTPUT) if name in weights]  # a tied model has either
    tables = [dequantize(weights.take_matrix(name, shape, dtype), dtype).to(device, copy=True) for name in stored]
    return TargetTables(tables[0], tables[-1])
