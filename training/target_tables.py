"""The two parts of the target that a head shares, and that training leaves as they are."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.quantizing import dequantize
from ..kernels.reference import ReferenceOps
from ..workers.checkpoint.checkpoint import Checkpoint
from ..workers.checkpoint.opening import open_weights
from ..workers.layers.quantization.base import Shard
from ..workers.layers.weight_loader import stored_method


@dataclass(frozen=True)
class TargetTables:
    embedding: Tensor
    output: Tensor  # with the logits' scale
    logit_cap: float = 0.0


def load_tables(checkpoint: Checkpoint, device: torch.device) -> TargetTables:
    weights = open_weights(checkpoint, "auto")
    model = checkpoint.model_config
    shape = (model.vocab_size, model.hidden_size)
    dtype = getattr(torch, model.dtype)
    ops = ReferenceOps(device)
    tables = []
    for name in (model.embedding_name, model.head_name):
        if weights.has_module(name):  # a tied model has either
            stored = stored_method(weights, name, ops, dtype).read(weights, Shard(name, shape))
            tables.append(dequantize(stored, dtype).to(device, copy=True))
    output = tables[-1] if model.logit_scale == 1 else tables[-1] * model.logit_scale
    return TargetTables(tables[0], output, model.logit_cap)
