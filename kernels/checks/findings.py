"""Holds each operation of a back end to the reference, on small batches at a model's own sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..interface import Ops
from ..inventory import BlockInventory
from ..reference import ReferenceOps
from . import attention, blocks, layers, recurrent, sampling
from .comparing import Mismatch
from .shape import KernelShape
from .specimens import Specimens

_Check = Callable[[Specimens, Ops], None]
_LAYER_CHECKS: dict[str, _Check] = {
    "linear": layers.linear,
    "add_low_rank": layers.add_low_rank,
    "add_rms_norm": layers.add_rms_norm,
    "attend": attention.attend,
    "compact_kv": attention.compact_kv,
}
_ACTIVATION_CHECKS: dict[str, _Check] = {"silu": layers.silu_mul, "gelu": layers.gelu_mul, "relu2": layers.relu2}
_LATENT_CHECKS: dict[str, _Check] = {
    "rotate_and_store_latent": attention.rotate_and_store,
    "linear_by_head": layers.linear_by_head,
}
_MODEL_CHECKS: dict[str, _Check] = {
    "embed": layers.embed,
    "mul_gates": layers.mul_gates,
    "add_and_scale": layers.add_and_scale,
    "sum_squares": layers.sum_squares,
    "norm_by": layers.norm_by,
    "sample": sampling.sample,
    "log_normalizers": sampling.log_normalizers,
    "top_drafts": sampling.top_drafts,
    "grow_trees": sampling.grow_trees,
    "fill_trees": sampling.fill_trees,
    "accept": sampling.accept,
}
_EXPERT_CHECKS: dict[str, _Check] = {"route": layers.route, "mix_experts": layers.mix_experts}
_LONGEST_DETAIL = 300


@dataclass(frozen=True)
class CheckResult:
    name: str
    ok: bool
    detail: str


def check_kernels(ops: Ops, *shapes: KernelShape) -> list[CheckResult]:
    """A result for each operation that the model uses, given a shape for each kind of layer that it has.

    For a moment it holds two copies of the largest weight.
    """
    reference = ReferenceOps(ops.device)
    results: dict[str, CheckResult] = {}
    for shape in shapes:
        activation = _ACTIVATION_CHECKS[shape.activation]
        checks = _LAYER_CHECKS | {activation.__name__: activation}
        checks |= _LATENT_CHECKS if shape.latent_dim else {"rotate_and_store": attention.rotate_and_store}
        if shape.experts:
            checks |= _EXPERT_CHECKS
        if shape.states:
            checks["linear_attention" if shape.states.key_dim else "short_conv"] = recurrent.recur
            checks["commit_states"] = recurrent.commit_states
        if shape is shapes[0]:
            checks |= _MODEL_CHECKS
        for name, check in checks.items():
            if name not in results or results[name].ok:
                results[name] = _finding(name, partial(check, Specimens(ops, shape), reference))
    return list(results.values())


def check_block_kernels(ops: Ops, inventory: BlockInventory, shape: KernelShape) -> list[CheckResult]:
    """A result for each operation that reads the inventory's weights. It makes up weights of the same kinds."""
    checks: dict[str, _Check] = {}
    if inventory.matrices:
        checks["linear"] = partial(blocks.linear, list(inventory.matrices))
        checks["embed"] = partial(blocks.embed, list(inventory.matrices))
    if inventory.experts:
        checks["mix_experts"] = partial(blocks.mix_experts, list(inventory.experts))
    reference = ReferenceOps(ops.device)
    return [
        _finding(f"{name}, block-quantized", partial(check, Specimens(ops, shape), reference))
        for name, check in checks.items()
    ]


def one_line(error: BaseException) -> str:
    """A compiler's error quotes pages of source, and ends with the reason."""
    text = " ".join(str(error).split())
    if len(text) > _LONGEST_DETAIL:
        text = f"{text[: _LONGEST_DETAIL // 2]} ... {text[-_LONGEST_DETAIL // 2 :]}"
    return f"{type(error).__name__}: {text}"


def _finding(name: str, check: Callable[[], None]) -> CheckResult:
    try:
        check()
    except Mismatch as mismatch:
        return CheckResult(name, False, str(mismatch))
    except Exception as error:
        return CheckResult(name, False, one_line(error))
    return CheckResult(name, True, "matches the reference")
