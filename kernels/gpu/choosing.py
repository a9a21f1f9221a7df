"""Routing: the router's product, and the choice of experts from it.

cuBLAS would round the logits to 16 bits, which makes ties of close experts. A router has few outputs, so its
product is also cut along the inputs to occupy the GPU, and the parts are added up when choosing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import SCORE_SUM_EPS, Matrix, Routing

_TILE = 32  # rows and experts
_DEPTH_TILE = 64
_PART_DEPTH = 1024

_BARRED = tl.constexpr(-float("inf"))
_WORST = tl.constexpr(-1e30)  # stands for NaN: it can still be chosen, and the sum of two is finite
_EPS = tl.constexpr(SCORE_SUM_EPS)


def route(x: Tensor, router: Matrix, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    if router.scales is not None:
        raise ValueError("a router cannot be quantized")
    rows, hidden = x.shape
    experts = router.outputs
    parts = triton.cdiv(hidden, _PART_DEPTH)
    group_size = experts // routing.groups
    logit_parts = x.new_empty(rows, parts, experts, dtype=torch.float32)
    _router_product[triton.cdiv(experts, _TILE), parts, triton.cdiv(rows, _TILE)](
        x,
        router.data,
        logit_parts,
        rows,
        HIDDEN=hidden,
        EXPERTS=experts,
        PART_DEPTH=min(hidden, _PART_DEPTH),
        TILE=_TILE,
        DEPTH_TILE=_DEPTH_TILE,
    )
    ids = x.new_empty(rows, routing.top_k, dtype=torch.int32)
    weights = x.new_empty(rows, routing.top_k, dtype=torch.float32)
    _choose_experts[(rows,)](
        logit_parts,
        bias,
        ids,
        weights,
        float(routing.scale),
        PARTS=parts,
        TOP_K=routing.top_k,
        SIGMOID=routing.sigmoid,
        NORMALIZE=routing.normalize,
        BIASES_LOGITS=routing.biases_logits,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        GROUP_SIZE=group_size,
        GROUP_TILE=triton.next_power_of_2(routing.groups),
        MEMBER_TILE=triton.next_power_of_2(group_size),
        CHOICE_TILE=triton.next_power_of_2(routing.top_k),
        num_warps=1,
    )
    return ids, weights


@triton.jit(do_not_specialize=["row_count"])
def _router_product(
    x: tl.tensor,
    router: tl.tensor,
    logit_parts: tl.tensor,
    row_count: tl.int32,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    PART_DEPTH: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH_TILE: tl.constexpr,
) -> None:
    experts = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    part = tl.program_id(1)
    rows = tl.program_id(2).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, PART_DEPTH, DEPTH_TILE):
        depths = part * PART_DEPTH + start + tl.arange(0, DEPTH_TILE)
        inside = depths < HIDDEN
        left = tl.load(x + rows * HIDDEN + depths[None, :], (rows < row_count) & inside[None, :], other=0.0)
        right = tl.load(router + experts * HIDDEN + depths[:, None], (experts < EXPERTS) & inside[:, None], other=0.0)
        if left.dtype != right.dtype:
            left = left.to(tl.float32)
            right = right.to(tl.float32)
        total = tl.dot(left, right, total, input_precision="ieee")
    target = logit_parts + (rows * tl.num_programs(1) + part) * EXPERTS + experts
    tl.store(target, total, (rows < row_count) & (experts < EXPERTS))


@triton.jit
def _choose_experts(
    logit_parts: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.float32,
    PARTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BIASES_LOGITS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    MEMBER_TILE: tl.constexpr,
    CHOICE_TILE: tl.constexpr,
) -> None:
    """One row, with its experts held as [groups, members]."""
    EXPERTS: tl.constexpr = GROUPS * GROUP_SIZE
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, GROUP_TILE)[:, None]
    members = tl.arange(0, MEMBER_TILE)[None, :]
    exists = (groups < GROUPS) & (members < GROUP_SIZE)
    experts = tl.where(exists, groups * GROUP_SIZE + members, EXPERTS)
    logits = tl.zeros([GROUP_TILE, MEMBER_TILE], tl.float32)
    for part in tl.static_range(PARTS):
        logits += tl.load(logit_parts + (row * PARTS + part) * EXPERTS + experts, exists, other=_BARRED)
    if bias is not None and BIASES_LOGITS:
        logits += tl.load(bias + experts, exists, other=0.0)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)

    merits = scores
    if bias is not None and not BIASES_LOGITS:
        merits += tl.load(bias + experts, exists, other=0.0)
    merits = tl.where(exists, tl.where(merits > _WORST, merits, _WORST), _BARRED)
    if TOP_GROUPS < GROUPS:
        merits = _bar_groups(merits, groups, members, GROUP_SIZE, TOP_GROUPS)

    choices = tl.arange(0, CHOICE_TILE)
    chosen = tl.zeros([CHOICE_TILE], tl.int32)
    shares = tl.zeros([CHOICE_TILE], tl.float32)
    for choice in range(TOP_K):
        best = _first_of_best(merits, experts)
        chosen = tl.where(choices == choice, best, chosen)
        shares = tl.where(choices == choice, tl.sum(tl.where(experts == best, scores, 0.0)), shares)
        merits = tl.where(experts == best, _BARRED, merits)
    if NORMALIZE:
        shares /= tl.sum(shares) + _EPS
    tl.store(ids + row * TOP_K + choices, chosen, choices < TOP_K)
    tl.store(weights + row * TOP_K + choices, shares * scale, choices < TOP_K)


@triton.jit
def _bar_groups(
    merits: tl.tensor, groups: tl.tensor, members: tl.tensor, GROUP_SIZE: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    worths = tl.max(merits, axis=1, keep_dims=True)
    if GROUP_SIZE > 1:
        leaders = tl.min(tl.where(merits == worths, members, GROUP_SIZE), axis=1, keep_dims=True)
        worths += tl.max(tl.where(members == leaders, _BARRED, merits), axis=1, keep_dims=True)
    for _ in range(KEPT):
        worths = tl.where(groups == _first_of_best(worths, groups), _BARRED, worths)
    return tl.where(worths == _BARRED, merits, _BARRED)  # the groups that were taken keep their merits


@triton.jit
def _first_of_best(values: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values), indices, 2**30))
