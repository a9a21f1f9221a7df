"""The hot operations at a built-in shape, each against torch's own where there is one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..kernels.checks.findings import one_line
from ..kernels.checks.specimens import TREE, Specimens, Stretch
from ..kernels.interface import KVCache, Weight
from ..workers.core.config import Quantization
from .back_ends import back_end, kernel_shape
from .measures import PREFILL_ATTENTION, Measure
from .shapes import ModelShape
from .timing import copies_past_cache, seconds_per_call

_OVER_LIBRARY = "x torch's speed"
_TREE_ROWS = 1 + len(TREE)


@dataclass(frozen=True)
class _Timed:
    seconds: float
    nbytes: int = 0  # the least that must be moved
    flops: int = 0
    library_seconds: float = 0.0


_Cases = Iterator[tuple[str, Callable[[], _Timed]]]


def measure_kernels(shape: ModelShape, device: torch.device) -> Iterator[Measure]:
    """The most telling come first, in case time runs out. A case that fails does not stop the others."""
    variants: list[tuple[str, bool, Quantization]] = [("", False, "none"), (", int8", False, "int8")]
    if device.type == "cuda":  # a CPU is always deterministic, and has no fp8
        variants[1:] = [
            (", deterministic", True, "none"),
            (", int4", False, "int4"),
            (", fp8", False, "fp8"),
            *variants[1:],
        ]
    library: dict[tuple[str, int], float] = {}
    for suffix, deterministic, quantization in variants:
        bench = _KernelBench(
            Specimens(back_end(device, deterministic), kernel_shape(shape, quantization)), shape, library
        )
        groups = [bench.attention()] if quantization == "none" else []
        for group in (*groups, bench.products(), bench.experts(), *([] if suffix else [bench.small_operations()])):
            for name, case in group:
                yield (measure := _measure(name + suffix, case))
                if name.startswith("attend, prefill") and not suffix:
                    yield Measure(PREFILL_ATTENTION, measure.details.get(_OVER_LIBRARY), "x", error=measure.error)
            torch.cuda.empty_cache()


def _measure(name: str, case: Callable[[], _Timed]) -> Measure:
    try:
        timed = case()
    except Exception as error:
        return Measure(name, error=one_line(error))
    amounts = {"GB/s": timed.nbytes / 1e9, "TFLOP/s": timed.flops / 1e12, _OVER_LIBRARY: timed.library_seconds}
    rates = {unit: amount / timed.seconds for unit, amount in amounts.items() if amount}
    return Measure(name, 1e6 * timed.seconds, "us", rates)


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"


def _nbytes(weight: Weight) -> int:
    return weight.nbytes


class _KernelBench:
    """One variant's cases. Each makes its own data, which goes when it has been timed."""

    def __init__(self, given: Specimens, load: ModelShape, library: dict[tuple[str, int], float]) -> None:
        self._given = given
        self._ops = given.ops
        self._shape = given.shape
        self._load = load
        self._library = library  # torch's seconds for each product, which all variants share
        self._row_counts = (1, _TREE_ROWS, load.streams, load.prefill)

    def attention(self) -> _Cases:
        load = self._load
        yield f"attend, prefill of {load.prefill}", self._prefill
        for context in (load.context, 8 * load.context):
            yield f"attend, 1 row on {context} keys", partial(self._decode, 1, context, ())
        yield f"attend, a tree of {_TREE_ROWS} on {load.context} keys", partial(self._decode, 1, load.context, TREE)
        yield (
            f"attend, {load.streams} streams on {load.context} keys",
            partial(self._decode, load.streams, load.context, ()),
        )

    def products(self) -> _Cases:
        for name in self._shape.matrices:
            if name == "head" and self._shape.head_quantization != self._shape.quantization:
                continue  # the variant of that quantization has it
            for rows in (
                self._row_counts[:-1] if name == "head" else self._row_counts
            ):  # a prefill has one row of logits
                yield f"linear {name}, {_rows(rows)}", partial(self._linear, name, rows)

    def experts(self) -> _Cases:
        for rows in self._row_counts if self._shape.experts else ():
            yield f"mix_experts, {_rows(rows)}", partial(self._mix_experts, rows)

    def small_operations(self) -> _Cases:
        for rows in (1, self._load.streams):
            yield f"add_rms_norm, {_rows(rows)}", partial(self._add_rms_norm, rows)
            yield f"silu_mul, {_rows(rows)}", partial(self._silu_mul, rows)
            yield f"rotate_and_store, {_rows(rows)}", partial(self._rotate_and_store, rows)
            if self._shape.experts:
                yield f"route, {_rows(rows)}", partial(self._route, rows)
            yield f"sample greedily, {_rows(rows)}", partial(self._sample, rows, 0, 1)
            yield f"sample with top-p, {_rows(rows)}", partial(self._sample, rows, 0.8, 0.9)
            yield f"top_drafts, {_rows(rows)}", partial(self._top_drafts, rows)

    def _seconds(self, call: Callable[[int], object], copies: int = 1) -> float:
        return seconds_per_call(call, self._ops.device, copies)

    def _copies(self, nbytes: int) -> int:
        return copies_past_cache(nbytes, self._ops.device)

    def _kv_bytes(self, tokens: int) -> int:
        return 2 * tokens * self._shape.kv_heads * self._shape.head_dim * self._shape.dtype.itemsize

    def _filled_cache(self, req_indices: int, length: int, layers: int) -> tuple[KVCache, Tensor]:
        given = self._given
        tables = given.block_tables(req_indices, length)
        rotations = given.rotations(length)
        cache = self._ops.allocate_kv(self._shape.kv_shape(layers), tables.numel())
        qkv = given.activations(length, self._shape.qkv_width)
        for req_index in range(req_indices):
            layout = given.layout([Stretch(req_index, 0, length)], tables)
            for layer in range(layers):
                self._ops.rotate_and_store(qkv.clone(), rotations, None, layout, cache, layer)
        return cache, tables

    def _prefill(self) -> _Timed:
        given = self._given
        shape = self._shape
        rows = self._load.prefill
        cache, tables = self._filled_cache(1, rows, layers=1)  # in a model too, it has just been written
        layout = given.layout([Stretch(0, 0, rows)], tables)
        queries = given.activations(rows, shape.query_width)
        seconds = self._seconds(lambda _: self._ops.attend(queries, layout, cache, 0, 0))
        query, key, value = (
            given.activations(rows, heads * shape.head_dim).view(1, rows, heads, -1).transpose(1, 2)
            for heads in (shape.query_heads, shape.kv_heads, shape.kv_heads)
        )
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            flash = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
            library_seconds = self._seconds(lambda _: flash(query, key, value))
        return _Timed(seconds, flops=2 * rows * (rows + 1) * shape.query_width, library_seconds=library_seconds)

    def _decode(self, streams: int, context: int, tree: tuple[int, ...]) -> _Timed:
        nbytes = self._kv_bytes(streams * context)
        layers = self._copies(nbytes)
        cache, tables = self._filled_cache(streams, context + len(tree), layers)
        layout = self._given.layout([Stretch(req_index, context - 1, 1, tree) for req_index in range(streams)], tables)
        queries = self._given.activations(len(layout.positions), self._shape.query_width)
        return _Timed(self._seconds(lambda layer: self._ops.attend(queries, layout, cache, layer, 0), layers), nbytes)

    def _linear(self, name: str, rows: int) -> _Timed:
        outputs, inputs = self._shape.matrices[name]
        weight = self._given.weight(outputs, inputs)
        x = self._given.activations(rows, inputs)
        copies = self._copies(_nbytes(weight))
        if isinstance(weight, Tensor) and (name, rows) not in self._library:
            plain = [weight.clone() for _ in range(copies)]
            narrow = x.to(weight.dtype)
            self._library[name, rows] = self._seconds(lambda copy: functional.linear(narrow, plain[copy]), copies)
            plain.clear()
        matrices = [self._ops.prepare_matrix(weight) for _ in range(copies)]
        seconds = self._seconds(lambda copy: self._ops.linear(x, matrices[copy]), copies)
        return _Timed(seconds, _nbytes(weight), 2 * rows * outputs * inputs, self._library.get((name, rows), 0.0))

    def _mix_experts(self, rows: int) -> _Timed:
        mixture = self._shape.experts
        assert mixture
        expert = self._given.expert()
        x = self._given.activations(rows, self._shape.hidden_size)
        stack = self._ops.prepare_experts(mixture.count, lambda _: expert)
        top_k = mixture.routing.top_k
        ids, weights = self._given.choices(rows, mixture.count, top_k)
        nbytes = len(ids.unique()) * sum(map(_nbytes, expert))
        turns = [(ids + turn * top_k) % mixture.count for turn in range(self._copies(nbytes))]
        seconds = self._seconds(lambda turn: self._ops.mix_experts(x, turns[turn], weights, stack, 0), len(turns))
        return _Timed(seconds, nbytes, 6 * rows * top_k * stack.hidden * stack.inner)

    def _route(self, rows: int) -> _Timed:
        mixture = self._shape.experts
        assert mixture
        x = self._given.activations(rows, self._shape.hidden_size)
        weight = self._given.weight(mixture.count, self._shape.hidden_size)
        router = self._ops.prepare_matrix(weight)
        return _Timed(self._seconds(lambda _: self._ops.route(x, router, None, mixture.routing)), _nbytes(weight))

    def _add_rms_norm(self, rows: int) -> _Timed:
        residual, update = (self._given.activations(rows, self._shape.hidden_size) for _ in range(2))
        weight = self._given.normal(self._shape.hidden_size)
        return _Timed(
            self._seconds(lambda _: self._ops.add_rms_norm(residual, update, weight, 1e-5)), 4 * update.nbytes
        )

    def _silu_mul(self, rows: int) -> _Timed:
        gate_up = self._given.activations(rows, 2 * self._shape.intermediate_size)
        return _Timed(self._seconds(lambda _: self._ops.silu_mul(gate_up)), gate_up.nbytes * 3 // 2)

    def _rotate_and_store(self, rows: int) -> _Timed:
        given = self._given
        cache, tables = self._filled_cache(rows, 2, layers=1)
        qkv = given.activations(rows, self._shape.qkv_width)
        layout = given.layout([Stretch(req_index, 1, 1) for req_index in range(rows)], tables)
        arguments = (qkv, given.rotations(2), given.head_norms(), layout, cache, 0)
        return _Timed(self._seconds(lambda _: self._ops.rotate_and_store(*arguments)), 2 * qkv.nbytes)

    def _sample(self, rows: int, temperature: float, top_p: float) -> _Timed:
        logits = self._given.activations(rows, self._shape.vocab_size, scale=3)
        table = self._given.sampling_table([(temperature, 0, top_p, 0)] * rows)
        req_indices = self._given.ints(range(rows))
        return _Timed(self._seconds(lambda _: self._ops.sample(logits, table, req_indices, req_indices)), logits.nbytes)

    def _top_drafts(self, rows: int) -> _Timed:
        logits = self._given.activations(rows, self._load.draft_vocab_size, scale=3)
        table = self._given.sampling_table([(0, 0, 1, 0)] * rows)
        req_indices = self._given.ints(range(rows))
        return _Timed(
            self._seconds(lambda _: self._ops.top_drafts(logits, table, req_indices, req_indices, None, 3)),
            logits.nbytes,
        )
