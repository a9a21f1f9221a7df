"""Runs a few tokens in several arrangements, to learn whether only attention mixes rows, and whether bits vary."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from ....kernels.checks.specimens import Stretch, lay_out
from ...core.errors import StartupError
from ...layers.forward_batch import ForwardBatch
from ..interfaces import CausalLM

_CUTS = (0, 1, 3, 6, 11, 18, 19, 24)  # of the chunks
_LENGTH = _CUTS[-1]
_BLOCK_SIZE = 16
_BRANCH = (0, 0, 2, 2, 4)  # the parents of a tree whose nodes 2, 4 and 5 are the sequence's last tokens


def is_batch_invariant(model: CausalLM, run_eagerly: Callable[[Tensor], Tensor]) -> bool:
    """Raises if the model gives other results in a batch than with its own attention."""
    device = model.loader.ops.device
    tokens, others = torch.randint(model.model_config.vocab_size, (2, _LENGTH), generator=_seeded()).to(device).int()
    cache = model.allocate_cache(4, _BLOCK_SIZE)
    tables = torch.arange(4, dtype=torch.int32, device=device).view(2, 2)

    def run(rows: Tensor, *stretches: Stretch) -> Tensor:
        batch = ForwardBatch(lay_out(stretches, tables, _BLOCK_SIZE), cache, len(rows), tokens=rows)
        return model.forward(model.embedding.embed(rows), batch).final.float()

    whole = run(tokens, Stretch(0, 0, _LENGTH))
    chunks = [run(tokens[start:end], Stretch(1, start, end - start)) for start, end in pairwise(_CUTS)]
    beside = run(torch.cat([others[:5], tokens]), Stretch(0, 0, 5), Stretch(1, 0, _LENGTH))[5:]
    nodes = torch.stack([tokens[-4], others[0], tokens[-3], others[1], tokens[-2], tokens[-1]])
    branch = run(nodes, Stretch(1, _LENGTH - 4, 1, _BRANCH))[[0, 2, 4, 5]]
    cases = {"in chunks": torch.cat(chunks), "beside another sequence": beside, "as a branch of a tree": branch}

    # Rounding to 8 or 16 bits can send a row to other experts, so the typical row counts.
    for case, states in (cases | {"with its own attention": run_eagerly(tokens).float()}).items():
        expected = whole[-len(states) :]
        errors = (states - expected).norm(dim=1) / expected.norm(dim=1)
        if not errors.median() < _tolerance(model):
            raise StartupError(f"it gives other results {case}")
    return all(torch.equal(states, whole[-len(states) :]) for states in cases.values())


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _tolerance(model: CausalLM) -> float:
    loader = model.loader
    is_rounded = loader.quantization != "none" or loader.weights.quant_config or loader.kv_dtype
    return 1e-3 if loader.dtype == torch.float32 and not is_rounded else 0.1
