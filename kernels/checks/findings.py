"""Holds each operation of a back end to the reference, on small batches at a model's own sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..interface import Ops
from ..reference import ReferenceOps
from . import attention, layers, sampling
from .comparing import Mismatch
from .shape import KernelShape
from .specimens import Specimens

_Check = Callable[[Specimens, Ops], None]
_CHECKS: dict[str, _Check] = {
    "embed": layers.embed,
    "linear": layers.linear,
    "add_low_rank": layers.add_low_rank,
    "add_rms_norm": layers.add_rms_norm,
    "silu_mul": layers.silu_mul,
    "rotate_and_store": attention.rotate_and_store,
    "attend": attention.attend,
    "compact_kv": attention.compact_kv,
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


def check_kernels(ops: Ops, shape: KernelShape) -> list[CheckResult]:
    """A finding for each operation that the model uses. For a moment it holds two copies of the largest weight."""
    reference = ReferenceOps(ops.device)
    checks = _CHECKS | (_EXPERT_CHECKS if shape.experts else {})
    return [_finding(name, partial(check, Specimens(ops, shape), reference)) for name, check in checks.items()]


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
