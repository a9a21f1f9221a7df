"""Checks of the operations that treat each row by itself: products, norms and experts."""

from dataclasses import replace
from typing import Any

import torch

from ..block_quantized import BlockQuantized
from ..interface import HEAD_OUTPUT_MULTIPLE, LoRAStack, Ops, Weight
from .comparing import require_close, require_equal
from .specimens import DISTINCT_ROWS, Specimens

_ROW_COUNTS = (1, 8, 70)  # a decode, a tree and a prefill, which may each take a kernel of their own
_BLOCK_ROW_COUNTS = (1, 24, 70, 130)  # how a GPU unpacks a layout is compiled anew for each of its tiles
DISTINCT_EXPERTS = 3
_USUAL_TOP_K = 2  # for a drafter's experts, where the model has none
_NEAR_TIE = 1e-5  # between the scores of two experts


def embed(given: Specimens, reference: Ops) -> None:
    compare_embed(given, reference, given.weight(DISTINCT_ROWS, given.shape.hidden_size, is_head=True))


def compare_embed(given: Specimens, reference: Ops, table: Weight, name: str = "the table") -> None:
    first = 100
    end = first + table.shape[0]
    tokens = given.ints([first + 7, first, first - 1, end - 1, end])
    actual, expected = (ops.embed(tokens, ops.prepare_matrix(table), first) for ops in (given.ops, reference))
    require_close(f"{name}, 5 tokens", actual, expected, given.shape.dtype)


def linear(given: Specimens, reference: Ops) -> None:
    for name, (outputs, inputs) in given.shape.matrices.items():
        distinct = given.weight(min(outputs, DISTINCT_ROWS), inputs, is_head=name == "head")
        compare_linear(given, reference, distinct, outputs, name, with_bias=name == "qkv")


def compare_linear(
    given: Specimens, reference: Ops, distinct: Weight, outputs: int, name: str, with_bias: bool = False
) -> None:
    """The back end gets the `distinct` rows over and over, up to `outputs`."""
    whole = given.ops.prepare_matrix(given.repeated(distinct, outputs))
    small = reference.prepare_matrix(distinct)
    columns = torch.arange(outputs, device=given.device) % small.outputs
    row_counts = _BLOCK_ROW_COUNTS if isinstance(distinct, BlockQuantized) else _ROW_COUNTS
    for rows in row_counts:
        x = given.activations(rows, small.inputs)
        if whole.data.dtype == torch.float8_e4m3fn:  # the product may round them so
            x = x.to(torch.float8_e4m3fn).to(x.dtype)
        expected = reference.linear(x.float(), small)[:, columns]
        require_close(f"{name}, {rows} rows", given.ops.linear(x, whole), expected, given.shape.dtype)
    if with_bias:
        bias = given.normal(outputs)
        require_close(f"{name} with a bias", given.ops.linear(x, whole, bias), expected + bias, given.shape.dtype)


def linear_by_head(given: Specimens, reference: Ops) -> None:
    heads = given.shape.query_heads
    outputs = given.shape.latent_dim
    inputs = given.shape.head_dim - outputs
    padded = outputs + -outputs % HEAD_OUTPUT_MULTIPLE
    weight = (given.normal(heads * padded, inputs) * inputs**-0.5).to(given.shape.dtype)
    for rows in _ROW_COUNTS:
        x = given.activations(rows, given.shape.query_width).view(rows, heads, -1)
        actual = torch.zeros_like(x)
        expected = torch.zeros_like(x, dtype=torch.float32)
        for ops, out in (given.ops, actual), (reference, expected):
            ops.linear_by_head(x[..., :inputs], ops.prepare_matrix(weight), out[..., :outputs])
        require_close(f"{rows} rows", actual.flatten(1), expected.flatten(1), given.shape.dtype)


def add_low_rank(given: Specimens, reference: Ops) -> None:
    outputs, inputs = given.shape.matrices["qkv"]
    dtype = given.shape.dtype
    ranks = given.ints([32, 0, 5, 16, 17, 1]).view(2, 3)
    inside = torch.arange(32, device=given.device)[:, None] < ranks[..., None, None]
    down = given.normal(2, 3, 32, inputs) * inside * inputs**-0.5
    up = given.normal(2, 32, outputs) / 8
    bounds = given.ints([0, outputs // 2 + 1, outputs - 3, outputs])
    stack = LoRAStack(down.to(dtype), up.to(dtype), ranks, 1 + given.normal(2, 3) / 8, bounds)
    for rows in _ROW_COUNTS:
        x = given.activations(rows, inputs)
        out = given.activations(rows, outputs)
        slots = given.ints((row + 1) % 3 - 1 for row in range(rows))
        expected = out.to(torch.float32, copy=True)
        reference.add_low_rank(expected, x, stack, slots)
        given.ops.add_low_rank(out, x, stack, slots)
        require_close(f"{rows} rows", out, expected, dtype)


def add_rms_norm(given: Specimens, reference: Ops) -> None:
    hidden = given.shape.hidden_size
    dtype = given.shape.dtype
    weight = given.normal(hidden)
    for rows in _ROW_COUNTS:
        for update in (None, given.activations(rows, hidden)):
            residual = given.activations(rows, hidden, scale=3)
            summed = residual.to(torch.float32, copy=True)
            expected = reference.add_rms_norm(summed, update, weight, 1e-5)
            require_close(f"{rows} rows", given.ops.add_rms_norm(residual, update, weight, 1e-5), expected, dtype)
            require_close(f"the residual of {rows} rows", residual, summed, dtype)


def silu_mul(given: Specimens, reference: Ops) -> None:
    for rows in _ROW_COUNTS:
        gate_up = given.activations(rows, 2 * given.shape.intermediate_size, scale=2)
        expected = reference.silu_mul(gate_up.float())
        require_close(f"{rows} rows", given.ops.silu_mul(gate_up), expected, given.shape.dtype)


def gelu_mul(given: Specimens, reference: Ops) -> None:
    for rows in _ROW_COUNTS:
        gate_up = given.activations(rows, 2 * given.shape.intermediate_size, scale=2)
        expected = reference.gelu_mul(gate_up.float())
        require_close(f"{rows} rows", given.ops.gelu_mul(gate_up), expected, given.shape.dtype)


def relu2(given: Specimens, reference: Ops) -> None:
    x = given.activations(5, given.shape.intermediate_size)
    require_close("5 rows", given.ops.relu2(x), reference.relu2(x.float()), given.shape.dtype)


def mul_gates(given: Specimens, reference: Ops) -> None:
    width = given.shape.query_width
    strided = given.activations(5, 2 * width)[:, :width]
    for gates, gelu in (strided, False), (strided, True), (given.activations(5, 1), False):
        actual = given.activations(5, width)
        expected = actual.to(torch.float32, copy=True)
        given.ops.mul_gates(actual, gates, gelu)
        reference.mul_gates(expected, gates.float(), gelu)
        require_close(f"with {gates.shape[1]} gates", actual, expected, given.shape.dtype)


def add_and_scale(given: Specimens, reference: Ops) -> None:
    hidden = given.shape.hidden_size
    for addend, cap in (given.activations(5, hidden), 0.0), (None, 2.0):
        actual = given.activations(5, hidden)
        expected = actual.to(torch.float32, copy=True)
        given.ops.add_and_scale(actual, addend, 1.5, cap)
        reference.add_and_scale(expected, addend, 1.5, cap)
        require_close(f"with the cap {cap}", actual, expected, given.shape.dtype)


def sum_squares(given: Specimens, reference: Ops) -> None:
    x = given.activations(5, given.shape.qkv_width)[:, : given.shape.query_width]
    require_close("5 rows", given.ops.sum_squares(x, 0.5), reference.sum_squares(x, 0.5), given.shape.dtype)


def norm_by(given: Specimens, reference: Ops) -> None:
    width = given.shape.query_width
    actual = given.activations(5, given.shape.qkv_width)
    expected = actual.to(torch.float32, copy=True)
    arguments = given.normal(5, 2).exp(), given.normal(width), 0.1
    given.ops.norm_by(actual[:, :width], *arguments)
    reference.norm_by(expected[:, :width], *arguments)
    require_close("5 rows", actual, expected, given.shape.dtype)


def route(given: Specimens, reference: Ops) -> None:
    assert given.shape.experts
    hidden = given.shape.hidden_size
    count = given.shape.experts.count
    routing = given.shape.experts.routing
    weight = (given.normal(count, hidden) * hidden**-0.5).to(given.shape.dtype)
    router = given.ops.prepare_matrix(weight)
    plain = reference.prepare_matrix(weight)
    bias = 0.1 * given.normal(count) if routing.sigmoid or routing.biases_logits else None
    for rows in _ROW_COUNTS:
        x = given.activations(rows, hidden).to(given.shape.dtype).to(given.activation_dtype)  # a product may round it
        ids, weights = given.ops.route(x, router, bias, routing)
        # A choice is right if the reference makes it too, once the chosen experts get the benefit of a near tie.
        favour = _NEAR_TIE * (ids[:, :, None] == torch.arange(count, device=given.device)).any(1)
        expected_ids, expected = reference.route(x.float(), plain, favour if bias is None else bias + favour, routing)
        ids, order = ids.sort()
        expected_ids, expected_order = expected_ids.sort()
        require_equal(f"the experts of {rows} rows", ids, expected_ids)
        expected = expected.gather(1, expected_order)
        require_close(f"the weights of {rows} rows", weights.gather(1, order), expected, given.shape.dtype)


def mix_experts(given: Specimens, reference: Ops) -> None:
    assert given.shape.experts
    distinct = [given.expert() for _ in range(DISTINCT_EXPERTS)]
    compare_experts(given, reference, distinct, given.shape.experts.held)


def compare_experts(
    given: Specimens, reference: Ops, distinct: list[tuple[Weight, Weight]], held: int, name: str = "the experts"
) -> None:
    """The back end gets the `distinct` experts over and over, up to `held`."""
    top_k = given.shape.experts.routing.top_k if given.shape.experts else _USUAL_TOP_K
    first = 1
    whole = given.ops.prepare_experts(held, lambda index: distinct[index % len(distinct)])
    small = reference.prepare_experts(len(distinct), distinct.__getitem__)
    if shape := given.shape.experts:
        sizes: dict[str, tuple[int, ...]] = {"output_scales": ()} if shape.output_scales else {}
        sizes |= {"gate_up_bias": (2 * small.inner,), "down_bias": (small.hidden,)} if shape.biases else {}
        extras: dict[str, Any] = {field: given.normal(len(distinct), *size) for field, size in sizes.items()}
        repeats = torch.arange(held, device=given.device) % len(distinct)
        repeated: dict[str, Any] = {field: tensor[repeats] for field, tensor in extras.items()}
        small = replace(small, activation=shape.activation, limit=1.0, **extras)
        whole = replace(whole, activation=shape.activation, limit=1.0, **repeated)
    for rows in _ROW_COUNTS:
        x = given.activations(rows, small.hidden)
        ids, weights = given.choices(rows, max(top_k, held + 2), top_k)  # some are of other ranks
        among_small = torch.where((ids >= first) & (ids < first + held), (ids - first) % len(distinct), -1)
        expected = reference.mix_experts(x.float(), among_small, weights, small, 0)
        actual = given.ops.mix_experts(x, ids, weights, whole, first)
        require_close(f"{name}, {rows} rows", actual, expected, given.shape.dtype)
