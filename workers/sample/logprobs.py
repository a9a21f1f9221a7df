"""Logprobs under the model's own distribution, as they travel in a report."""

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import Ops
from ..batch.async_output import bits, floats
from ..core.outputs import TokenLogprobs
from ..core.params import MAX_LOGPROBS


def logprob_table(ops: Ops, logits: Tensor, tokens: Tensor) -> Tensor:
    """For each row: the top ids, then the bits of their logprobs and of its token's."""
    # Always the same number, because the order in which topk gives ties depends on it.
    top = logits.topk(min(MAX_LOGPROBS, logits.shape[1]))
    chosen = logits.gather(1, tokens.clamp(min=0).long()[:, None])
    logprobs = torch.cat([top.values, chosen], dim=1).float() - ops.log_normalizers(logits)[:, None]
    return torch.cat([top.indices.int(), bits(logprobs)], dim=1)


def read_logprobs(row: np.ndarray, top: int) -> TokenLogprobs:
    ids = row[: len(row) // 2].tolist()
    values = floats(row[len(row) // 2 :])
    return TokenLogprobs(values[-1], list(zip(ids[:top], values, strict=False)))
