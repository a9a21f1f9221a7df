"""Compiles what the back end launches, for a GPU that need not be there, and prints a JSON report.

    python -m tests.kernels.gpu.offline_compile 90           what the tests check
    python -m tests.kernels.gpu.offline_compile 90 --sweep   every tile, mode and format at 8B and 70B shapes

Every launch goes through Triton's own specialisation and `triton.compile`, and stops short of running. The sweep
takes minutes, prints a table, and fails if a kernel needs more shared memory than there is.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from outrider.kernels.gpu import matmul
from outrider.kernels.gpu.backend import TritonOps
from outrider.kernels.gpu.chaining import chained
from outrider.kernels.gpu.tuning import tuning_for
from outrider.kernels.interface import (
    BlockScales,
    Candidates,
    Experts,
    Frontier,
    KVShape,
    LoRAStack,
    Matrix,
    QKNorm,
    Routing,
    Scales,
)
from outrider.kernels.states import (
    Convolution,
    DeltaRule,
    LinearAttentionWeights,
    SelectiveScan,
    StateShape,
    StateTables,
)
from tests.kernels.gpu.quantized import LAYOUTS
from tests.kernels.scenes import Piece, layout_of, random_parents, sampling_table, shuffled_tables, trees_of

SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # an A100 has more, but the consumer cards of its family do not


@dataclass(frozen=True)
class Model:
    """One rank's share."""

    hidden: int
    intermediate: int
    vocab: int
    query_heads: int
    kv_heads: int

    @property
    def matrices(self):
        heads = [((self.query_heads + 2 * self.kv_heads) * 128, self.hidden), (self.hidden, self.query_heads * 128)]
        mlp = [(2 * self.intermediate, self.hidden), (self.hidden, self.intermediate)]
        return [*heads, *mlp, (self.vocab, self.hidden)]


MODELS = {
    "8B": Model(4096, 14336, 128256, 32, 8),
    "70B": Model(8192, 28672, 128256, 64, 8),
    "70B at TP 8": Model(8192, 3584, 16032, 8, 1),
}
LLAMA_8B = MODELS["8B"]
VOCAB, QUERY_HEADS = LLAMA_8B.vocab, LLAMA_8B.query_heads
KV_SHAPE = KVShape(layers=32, heads=8, head_dim=128, block_size=16, dtype=torch.bfloat16)

# GLM-4.5's experts, with groups added so that every branch of routing is compiled
EXPERTS, EXPERT_HIDDEN, EXPERT_INNER = 160, 5120, 1536
ROUTING = Routing(8, sigmoid=True, scale=2.5, groups=8, top_groups=4)

# A weight's dtype, and the inputs that share a scale (None: all of them).
FORMS = {
    "bfloat16": (torch.bfloat16, None),
    "int8": (torch.int8, None),
    "int8 in groups": (torch.int8, 128),
    "float8": (torch.float8_e4m3fn, None),
    "float8 in groups": (torch.float8_e4m3fn, 128),
}

# One for each tile of attention.
WARM_UP = [[Piece(0, 600, 1)], [Piece(0, 600, 1, random_parents(7, seed=0))], [Piece(0, 600, 2048)]]
LATER_STEPS = [
    [Piece(0, 0, 1)],
    [Piece(0, 30_000, 1)],
    [Piece(0, 0, 512)],
    [Piece(req_index, 4095, 1, random_parents(15, seed=req_index)) for req_index in range(16)],
    [*(Piece(req_index, 100, 1) for req_index in range(255)), Piece(255, 0, 4000)],
]


class Compiler:
    """Stands in for the CUDA driver, and keeps each distinct kernel that a launch asks for."""

    def __init__(self, capability):
        self.kernels = {}
        target = GPUTarget("cuda", capability, 32)
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
            )
        )
        run = triton.JITFunction.run

        def compile_only(function, *args, warmup, **kwargs):
            kernel = run(function, *args, warmup=True, **kwargs)
            self.kernels[kernel.hash] = kernel

        triton.JITFunction.run = compile_only

    def report_on(self, launch):
        """The kernels that `launch` adds."""
        known = set(self.kernels)
        launch()
        return [
            {
                "name": kernel.name,
                "shared_bytes": kernel.metadata.shared,
                "cubin_bytes": len(kernel.asm["cubin"]),
                **resources_of(kernel.asm["cubin"]),
                "tensor_cores": any(op in kernel.asm["ptx"] for op in ("mma.sync", "wgmma.mma_async")),
                "is_chained": kernel.metadata.launch_pdl,
                "waits_first": first_access(kernel.asm["ptx"]) == "griddepcontrol.wait",
                "loop": product_loop(kernel.asm["cubin"]) if kernel.name.endswith("_product") else {},
            }
            for key, kernel in self.kernels.items()
            if key not in known
        ]


def first_access(ptx):
    return re.search(r"griddepcontrol\.wait|ld\.global|st\.global|cp\.async", ptx)[0]


def dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def product_loop(cubin):
    """How often each instruction occurs in the innermost loop that uses tensor cores."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*);", dump(cubin, "-sass"))
    program = [(int(address, 16), name, operands) for address, name, operands in lines]
    jumps = [(int(operands.split("0x")[-1], 16), at) for at, name, operands in program if name == "BRA"]
    loops = [Counter(name for at, name, _ in program if start <= at <= end) for start, end in jumps]
    return min((loop for loop in loops if loop["HMMA"] or loop["HGMMA"]), key=Counter.total, default={})


def resources_of(cubin):
    """No kernel has arrays of its own, so a thread's stack holds only spilled registers."""
    usage = dump(cubin, "-res-usage")
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled_bytes": int(stack)}


def shifted(tensor, elements):
    """A tensor like this one, as a slice that starts part-way into a buffer."""
    return tensor.new_empty(elements + tensor.numel())[elements:].view(tensor.shape)


def shifted_fields(record, elements):
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return replace(record, **{name: shifted(v, elements) for name, v in values.items() if torch.is_tensor(v)})


def layout_for(pieces):
    blocks_each = max(piece.start + piece.known + len(piece.parents) for piece in pieces) // KV_SHAPE.block_size + 1
    return layout_of(pieces, shuffled_tables(len(pieces), blocks_each), KV_SHAPE.block_size)


def launch_step(ops, pieces, shift=0, layer=0, window=0, model=LLAMA_8B):
    layout = layout_for(pieces)
    trees, layout = shifted_fields(trees_of(pieces, layout), shift), shifted_fields(layout, shift)
    rows, sampled_rows = len(layout.positions), len(trees.tokens)
    cache = ops.allocate_kv(replace(KV_SHAPE, heads=model.kv_heads), blocks=1 + shift)

    def activations(rows, width):
        return torch.empty(rows, width, dtype=KV_SHAPE.dtype)

    tokens = shifted(layout.positions, shift)
    ops.embed(tokens, Matrix(activations(1, model.hidden), model.vocab, model.hidden), first=shift)
    for update in (None, activations(rows, model.hidden)):
        ops.add_rms_norm(activations(rows, model.hidden), update, torch.empty(model.hidden), 1e-5)
    qkv = activations(rows, (model.query_heads + 2 * model.kv_heads) * KV_SHAPE.head_dim)
    table = torch.empty(4, 3, dtype=torch.int32)
    stack = LoRAStack(activations(192, model.hidden).view(4, 3, 16, -1), qkv, table, table.float(), table)
    ops.add_low_rank(qkv, activations(rows, model.hidden), stack, tokens)
    for norms in (None, QKNorm(torch.empty(KV_SHAPE.head_dim), torch.empty(KV_SHAPE.head_dim), 1e-6)):
        queries = ops.rotate_and_store(qkv, torch.empty(8, KV_SHAPE.head_dim), norms, layout, cache, layer)
    ops.attend(queries, layout, cache, layer, window)
    ops.silu_mul(activations(rows, 2 * model.intermediate))
    ops.gelu_mul(activations(rows, 2 * model.intermediate))
    logits = activations(sampled_rows, VOCAB)
    ops.log_normalizers(logits)
    table = shifted_fields(sampling_table([(1.0, 0, 1.0, 0.0, 0)]), shift)
    sampled = ops.sample(logits, table, shifted(trees.slots, shift), shifted(trees.slots, shift))
    ops.compact_kv(cache, trees, shifted(ops.accept(trees, shifted(sampled, shift)), shift))


def unread_matrix(outputs, inputs, form):
    if form in LAYOUTS:
        scales = BlockScales((), LAYOUTS[form], torch.bfloat16)
        return Matrix(torch.empty(1, dtype=torch.int32), outputs, inputs, scales)
    dtype, group = FORMS[form]
    scales = Scales(torch.empty(1), group or inputs, torch.bfloat16) if dtype.itemsize == 1 else None
    return Matrix(torch.empty(1, dtype=dtype), outputs, inputs, scales)


def launch_products(ops, shapes, form, row_counts):
    for (outputs, inputs), rows in product(shapes, row_counts):
        matmul.linear(
            torch.empty(rows, inputs, dtype=torch.bfloat16), unread_matrix(outputs, inputs, form), None, ops.tuning
        )


def launch_stacks(ops, form, row_counts):
    gate_up, down = (unread_matrix(1, inputs, form) for inputs in (EXPERT_HIDDEN, EXPERT_INNER))
    ops.embed(torch.empty(1, dtype=torch.int32), gate_up)
    experts = Experts(gate_up.data, down.data, EXPERTS, EXPERT_HIDDEN, EXPERT_INNER, gate_up.scales, down.scales)
    for rows in row_counts:
        x = torch.empty(rows, EXPERT_HIDDEN, dtype=torch.bfloat16)
        ops.mix_experts(x, torch.empty(rows, 8, dtype=torch.int32), torch.empty(rows, 8), experts, 0)


def launch_experts(ops, rows, shift=0, dtype=torch.bfloat16, routing=ROUTING):
    x, unread = torch.empty(rows, EXPERT_HIDDEN, dtype=dtype), torch.empty(1, dtype=dtype)
    bias = torch.empty(EXPERTS) if routing.sigmoid else None
    ids, weights = ops.route(x, Matrix(unread, EXPERTS, EXPERT_HIDDEN), bias, routing)
    experts = Experts(unread, unread, EXPERTS, EXPERT_HIDDEN, EXPERT_INNER)
    ops.mix_experts(x, shifted(ids, shift), shifted(weights, shift), experts, first=shift)


def launch_drafter(ops, trees, places, count, width, first_column=0, shift=0):
    def empty(*shape, dtype=torch.int32):
        return shifted(torch.empty(shape, dtype=dtype), shift)

    rows, columns = trees * places, first_column + places * count
    layout = shifted_fields(layout_for([Piece(0, 600, 1, (0, 0, 1), first_node=2, first_key=shift)]), shift)
    queries = torch.empty(1, QUERY_HEADS * KV_SHAPE.head_dim, dtype=KV_SHAPE.dtype)
    ops.attend(queries, layout, ops.allocate_kv(KV_SHAPE, blocks=1), 0, 0)
    table = shifted_fields(sampling_table([(1.0, 0, 1.0, 0.0, 0)]), shift)
    for token_ids in (None, empty(VOCAB)):
        logits = torch.empty(rows, VOCAB, dtype=KV_SHAPE.dtype)
        drafts = ops.top_drafts(logits, table, empty(rows), empty(rows), token_ids, count)
    candidates = Candidates(empty(trees, columns), empty(trees, columns), empty(trees, columns, dtype=torch.float32))
    frontier = Frontier(*[empty(trees, places)] * 3, empty(trees, places, dtype=torch.int64))
    drafts = [shifted(tensor, shift) for tensor in drafts]
    ops.grow_trees(candidates, frontier, *drafts, empty(trees, dtype=torch.float32), first_column, shift, width)
    ops.fill_trees(candidates, empty(trees), empty(trees), trees * width)


def launch_warm_up(ops, deterministic_ops):
    launch_drafter(ops, trees=2, places=3, count=3, width=3)
    for pieces in WARM_UP:
        launch_step(ops, pieces)
    launch_step(deterministic_ops, WARM_UP[0])
    launch_delta_net(ops, WARM_UP[0])
    launch_products(ops, [(4096, 14336)], "bfloat16", (2, 40, 200))
    for rows in (9, 17):  # the narrow tiles and the wide ones
        launch_experts(ops, rows)


def launch_later_steps(ops, deterministic_ops):
    launch_drafter(ops, trees=1, places=1, count=1, width=1, first_column=1, shift=1)
    launch_drafter(ops, trees=16, places=16, count=16, width=16, first_column=768, shift=2)
    for step, rows in enumerate((1, 16, 100, 2048)):
        launch_experts(ops, rows, shift=step)
    launch_products(ops, [(4096, 14336)], "bfloat16", (1, 16, 33, 128, 8192))
    for (step, pieces), mode in product(enumerate(LATER_STEPS), (ops, deterministic_ops)):
        launch_step(mode, pieces, shift=step, layer=step, window=(0, 1, 4096, 4095, 0)[step])
        launch_delta_net(mode, pieces, shift=step)


def launch_attention(ops, head_dim, dtype, kv_dtype=None):
    cache = ops.allocate_kv(replace(KV_SHAPE, head_dim=head_dim, dtype=dtype, quantized=kv_dtype), blocks=1)
    for rows in (1, 2048):
        ops.attend(torch.empty(rows, QUERY_HEADS * head_dim, dtype=dtype), layout_for([Piece(0, 0, rows)]), cache, 0, 0)


def launch_partial_rotation(ops):
    qkv = torch.empty(1, (QUERY_HEADS + 2 * KV_SHAPE.heads) * KV_SHAPE.head_dim, dtype=KV_SHAPE.dtype)
    cos_sin, cache = torch.empty(8, KV_SHAPE.head_dim // 2), ops.allocate_kv(KV_SHAPE, blocks=1)
    ops.rotate_and_store(qkv, cos_sin, None, layout_for([Piece(0, 0, 1)]), cache, 0)


def launch_float8(ops):
    launch_products(ops, [(4096, 14336)], "float8 in groups", [1])
    launch_stacks(ops, "float8", [])


def launch_blocks(ops):
    for form in ("AWQ", "Q4_K", "NVFP4"):
        launch_products(ops, [(28672, 4096)], form, [1])
    launch_stacks(ops, "MXFP4", [])


def launch_8_bit_cache(ops, kv_dtype):
    pieces = WARM_UP[0]
    layout, cache = layout_for(pieces), ops.allocate_kv(replace(KV_SHAPE, quantized=kv_dtype), blocks=1)
    qkv = torch.empty(1, (QUERY_HEADS + 2 * KV_SHAPE.heads) * KV_SHAPE.head_dim, dtype=KV_SHAPE.dtype)
    queries = ops.rotate_and_store(qkv, torch.empty(8, KV_SHAPE.head_dim), None, layout, cache, 0)
    ops.attend(queries, layout, cache, 0, 0)
    ops.compact_kv(cache, trees_of(pieces, layout), layout.slots)


def launch_delta_net(ops, pieces, shift=0, rule=None):
    """At the sizes of Qwen3.5-27B."""
    shape = StateShape(layers=2, heads=16, group=3, key_dim=128, value_dim=128, conv_size=4)
    layout = layout_for(pieces)
    trees, layout = shifted_fields(trees_of(pieces, layout), shift), shifted_fields(layout, shift)
    qkv, z, ba = (torch.empty(len(layout.positions), width, dtype=torch.bfloat16) for width in (10240, 6144, 96))
    vector = torch.empty(1)
    weights = LinearAttentionWeights(
        vector.int(), Convolution(vector, vector), vector, vector, rule or DeltaRule(vector, 1e-6)
    )
    tables = StateTables(torch.empty(1, dtype=torch.int32), layout.block_tables.clone(), KV_SHAPE.block_size)
    cache = ops.allocate_states(shape, 1 + shift, 1 + shift)
    ops.mul_gates(ops.linear_attention(qkv, z, ba, weights, layout, tables, cache, shift % 2), z)
    ops.commit_states(cache, tables, trees, torch.empty_like(trees.slots), trees.slots, trees.slots)


def launch_family_ops(ops):
    """Gemma 4's widest heads and its shared KV, and gpt-oss's sinks and experts."""
    layout = layout_for(WARM_UP[0])
    x, vector = torch.empty(1, 8 * 512, dtype=torch.bfloat16), torch.empty(8)
    cache = ops.allocate_kv(replace(KV_SHAPE, heads=2, head_dim=512), blocks=1)
    ops.rotate_and_store(x, torch.empty(8, 512), QKNorm(vector, vector, 1e-6, True), layout, cache, 0, store=False)
    ops.attend(x, layout, cache, 0, 0)
    ops.attend(x, layout, ops.allocate_kv(replace(KV_SHAPE, head_dim=64), blocks=1), 0, 0, sinks=vector)
    ops.add_and_scale(x, x, 0.5, cap=30.0)
    ops.norm_by(x, ops.sum_squares(x, 1.0), vector, 1e-6)
    x = torch.empty(1, 2880, dtype=torch.bfloat16)
    stack = unread_matrix(1, 2880, "MXFP4")
    experts = Experts(
        stack.data, stack.data, 32, 2880, 2880, stack.scales, stack.scales, "clamped_swiglu", 7.0, *[vector] * 3
    )
    ops.mix_experts(x, torch.empty(1, 4, dtype=torch.int32), torch.empty(1, 4), experts, 0)


def launch_latent_attention(ops):
    """At the sizes of GLM-4.7-Flash, for the target and for its MTP module."""
    cache = ops.allocate_kv(replace(KV_SHAPE, heads=1, head_dim=576, latent_dim=512), blocks=1)
    x, vector, layout = torch.empty(1, 20, 576, dtype=torch.bfloat16), torch.empty(8), layout_for(WARM_UP[0])
    ops.linear_by_head(x[..., :192], Matrix(x, 20 * 512, 192), x[..., :512])
    ops.rotate_and_store_latent(x[0], vector, 1e-6, x[..., 512:], x[..., 512:], vector, layout, cache, 0)
    for first_keys in (None, layout.kv_starts):
        ops.attend(x.flatten(1), replace(layout, first_keys=first_keys), cache, 0, 0)


def launch_other_hybrids(ops):
    layout, vector = layout_for(WARM_UP[0]), torch.empty(1)
    launch_delta_net(ops, WARM_UP[0], rule=SelectiveScan(vector))
    tables = StateTables(vector.int(), layout.block_tables, KV_SHAPE.block_size)
    cache = ops.allocate_states(StateShape(layers=2, heads=8, group=1, key_dim=0, value_dim=256, conv_size=3), 1, 1)
    x = torch.empty(1, 3 * 2048, dtype=torch.bfloat16)
    ops.relu2(ops.short_conv(x, Convolution(vector, vector), layout, tables, cache, 0))
    ops.commit_states(cache, tables, trees_of(WARM_UP[0], layout), *[layout.slots] * 3)


def sweep_cases(ops, deterministic_ops):
    modes = {"default": ops, "deterministic": deterministic_ops}
    for name, model in MODELS.items():
        for (mode, its_ops), pieces in product(modes.items(), WARM_UP):
            yield f"{name}, {mode}", partial(launch_step, its_ops, pieces, model=model)
        for form, rows in product(FORMS, (1, 64, 2048)):
            yield f"{name}, {form}, {rows} rows", partial(launch_products, ops, model.matrices, form, [rows])
    for form in LAYOUTS:
        for rows in (1, 32, 64, 2048):
            yield f"{form}, {rows} rows", partial(launch_products, ops, [(4096, 14336)], form, [rows])
        yield f"experts, {form}", partial(launch_stacks, ops, form, (1, 64))
    for mode, its_ops in modes.items():
        for kv_dtype in (torch.int8, torch.float8_e4m3fn):
            yield f"KV in {kv_dtype}, {mode}", partial(launch_8_bit_cache, its_ops, kv_dtype)
            yield f"KV in {kv_dtype}, {mode}", partial(launch_attention, its_ops, 128, torch.bfloat16, kv_dtype)
        yield f"drafter, {mode}", partial(launch_drafter, its_ops, trees=2, places=3, count=3, width=3)
        yield f"router, {mode}", partial(launch_experts, its_ops, 1)
        for form in FORMS:
            yield f"experts, {mode}, {form}", partial(launch_stacks, its_ops, form, (1, 64))
        for head_dim, dtype in ((64, torch.float16), (256, torch.bfloat16), (128, torch.float32)):
            yield f"heads of {head_dim} in {dtype}, {mode}", partial(launch_attention, its_ops, head_dim, dtype)


def sweep(compiler, cases, most_shared_bytes):
    fits = True
    print(f"{'case':50}{'kernel':22}{'shared':>8}{'registers':>11}{'spilled':>9}{'loop':>7}")
    for case, launch in cases:
        for kernel in compiler.report_on(launch):
            numbers = "{shared_bytes:8}{registers:11}{spilled_bytes:9}".format(**kernel)
            print(f"{case:50}{kernel['name']:22}{numbers}{sum(kernel['loop'].values()) or '':7}", flush=True)
            fits &= kernel["shared_bytes"] <= most_shared_bytes
    if not fits:
        sys.exit(f"a kernel needs more than {most_shared_bytes} bytes of shared memory")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capability", type=int, choices=SHARED_BYTES)
    parser.add_argument("--sweep", action="store_true")
    arguments = parser.parse_args()
    compiler = Compiler(arguments.capability)
    chained(torch.device("cpu")).update(CHAINED=arguments.capability >= 90, launch_pdl=arguments.capability >= 90)
    ops, deterministic_ops = (TritonOps(torch.device("cpu"), deterministic) for deterministic in (False, True))
    ops.tuning = deterministic_ops.tuning = tuning_for(divmod(arguments.capability, 10))
    if arguments.sweep:
        sweep(compiler, sweep_cases(ops, deterministic_ops), SHARED_BYTES[arguments.capability])
        return
    kv_dtype = torch.int8 if ops.tuning.converts_float8 else torch.float8_e4m3fn
    report = {
        "warm_up": compiler.report_on(lambda: launch_warm_up(ops, deterministic_ops)),
        "later_steps": compiler.report_on(lambda: launch_later_steps(ops, deterministic_ops)),
        "float8": compiler.report_on(lambda: launch_float8(ops)),
        "widest_heads": compiler.report_on(lambda: launch_attention(ops, 256, torch.bfloat16)),
        "float32": compiler.report_on(lambda: launch_attention(ops, 256, torch.float32)),
        "float32_experts": compiler.report_on(lambda: launch_experts(ops, 1, dtype=torch.float32, routing=Routing(8))),
        "partial_rotation": compiler.report_on(lambda: launch_partial_rotation(ops)),
        "families": compiler.report_on(lambda: launch_family_ops(deterministic_ops)),
        "latent": compiler.report_on(lambda: launch_latent_attention(deterministic_ops)),
        "hybrids": compiler.report_on(lambda: launch_other_hybrids(ops)),
        "blocks": compiler.report_on(lambda: launch_blocks(ops)),
        "8_bit_cache": compiler.report_on(lambda: launch_8_bit_cache(ops, kv_dtype)),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
