from dataclasses import replace

import pytest
import torch

from outrider.kernels.checks.findings import check_kernels
from outrider.kernels.checks.shape import ExpertShape, KernelShape
from outrider.kernels.interface import Ops, Routing
from outrider.kernels.ops import ops_for
from outrider.kernels.reference import ReferenceOps
from outrider.kernels.states import StateShape

CPU = torch.device("cpu")
SHAPE = KernelShape(
    dtype=torch.bfloat16,
    query_heads=4,
    kv_heads=2,
    head_dim=16,
    block_size=16,
    hidden_size=64,
    intermediate_size=96,
    vocab_size=700,
    experts=ExpertShape(8, 8, 32, Routing(2)),
    output_gate=True,
    states=StateShape(layers=2, heads=2, group=3, key_dim=8, value_dim=40, conv_size=4),
)
UNUSUAL = replace(
    SHAPE,
    dtype=torch.float32,
    block_size=1,
    rotary_dim=8,
    head_norms=True,
    window=20,
    scale=0.4,
    activation="gelu",
    vocab_shards=3,
    output_gate=False,
    value_norm=True,
    shares_kv=True,
    states=StateShape(layers=1, heads=1, group=1, key_dim=12, value_dim=8, conv_size=2),
    experts=ExpertShape(
        12, 2, 16, Routing(3, sigmoid=True, scale=2.5, groups=4, top_groups=2), "gelu", output_scales=True
    ),
)
CLAMPED = replace(
    SHAPE, sinks=True, experts=ExpertShape(6, 6, 40, Routing(2, biases_logits=True), "clamped_swiglu", biases=True)
)
MAMBA = replace(
    SHAPE,
    activation="relu2",
    experts=ExpertShape(6, 3, 40, Routing(2), "relu2", hidden=32),
    selective_scan=True,
    looks_ahead=True,
    window=30,
)
SHORT_CONV = StateShape(layers=2, heads=3, group=1, key_dim=0, value_dim=20, conv_size=3)
LATENT = replace(SHAPE, query_heads=37, kv_heads=1, head_dim=52, latent_dim=40, rotary_dim=12, states=SHORT_CONV)
SHAPES = {"plain": SHAPE, "unusual": UNUSUAL, "clamped": CLAMPED, "mamba": MAMBA, "latent": LATENT}
SHAPES["latent in int8"] = replace(LATENT, query_heads=9, block_size=5, kv_dtype=torch.int8)


def failures(ops, shape=SHAPE):
    return {finding.name: finding.detail for finding in check_kernels(ops, shape) if not finding.ok}


class RoundingOps(ReferenceOps):
    """Keeps activations in bfloat16 as a GPU does, and rounds between the steps of an operation too."""

    def embed(self, *arguments):
        return super().embed(*arguments).bfloat16()

    def linear(self, x, *rest):
        return super().linear(x.float(), *rest).bfloat16()

    def add_rms_norm(self, *arguments):
        return super().add_rms_norm(*arguments).bfloat16()

    def silu_mul(self, gate_up):
        return super().silu_mul(gate_up.bfloat16()).to(gate_up.dtype)

    def route(self, x, *rest):
        return ReferenceOps(CPU).route(x.float(), *rest)

    def mix_experts(self, x, *rest):
        return super().mix_experts(x.float(), *rest).bfloat16()

    def rotate_and_store(self, qkv, cos_sin, *rest):
        return super().rotate_and_store(qkv, cos_sin.bfloat16(), *rest)

    def attend(self, queries, *rest):
        return super().attend(queries.float(), *rest).bfloat16()


def test_every_operation_has_a_finding():
    setting_up = {"prepare_matrix", "prepare_experts", "allocate_kv", "allocate_states", "pages"}  # for the others
    on_tables = {"lay_out", "advance", "append_accepted"}  # a GPU runs the reference's own code
    operations = {name for name in vars(Ops) if not name.startswith("_")} - setting_up - on_tables
    assert {finding.name for finding in check_kernels(ReferenceOps(CPU), *SHAPES.values())} == operations


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_cpu_kernels_pass(shape):
    assert failures(ops_for(CPU, 1), shape) == {}


@pytest.mark.parametrize("quantization", ["none", "int4", "int8", "fp8"])
def test_rounding_to_bfloat16_raises_no_alarm(quantization):
    assert failures(RoundingOps(CPU), replace(SHAPE, quantization=quantization)) == {}


def test_int4_is_checked_with_its_head_in_int8():
    ops, forms = ReferenceOps(CPU), {}

    def linear(x, weight, bias=None):
        forms[weight.outputs] = type(weight.scales).__name__
        return ReferenceOps(CPU).linear(x, weight, bias)

    ops.linear = linear
    assert failures(ops, replace(SHAPE, quantization="int4", experts=None)) == {}
    assert forms == {128: "BlockScales", 64: "BlockScales", 192: "BlockScales", 700: "Scales"}


def test_a_tie_may_go_either_way(monkeypatch):
    monkeypatch.setattr("outrider.kernels.checks.sampling._CONTENDER_GAP", 0.0)
    monkeypatch.setattr("outrider.kernels.checks.sampling._SETTINGS", [(0, 0, 1, 0)])
    ops = ReferenceOps(CPU)
    ops.sample = lambda logits, *rest: ReferenceOps(CPU).sample(logits + 1e-7 * torch.arange(700), *rest)
    assert failures(ops) == {}


def with_changed(position, change):
    """The right operation on one wrong argument."""

    def broken(right, *arguments):
        return right(*arguments[:position], change(arguments[position]), *arguments[position + 1 :])

    return broken


def last_column_lost(right, *arguments):
    out = right(*arguments)
    out[:, -1] = 0
    return out


def setting_ignored(**neutral):
    [(name, value)] = neutral.items()
    return with_changed(1, lambda table: replace(table, **{name: torch.full_like(getattr(table, name), value)}))


def keys_lost(layout):
    return replace(layout, first_keys=torch.where(layout.tree_starts > 512, 256, 0))


def siblings_seen(layout):
    return replace(layout, ancestors=2 ** (layout.ancestors + 1).log2().ceil().long() - 1)


FAULTS = [
    ("embed", lambda right, tokens, table, first=0: right(tokens, table)),
    ("linear", last_column_lost),
    ("linear", lambda right, x, weight, bias=None: right(x, weight)),
    ("add_low_rank", with_changed(3, torch.zeros_like)),
    ("add_low_rank", with_changed(2, lambda stack: replace(stack, ranks=stack.ranks.clamp(max=16)))),
    ("add_rms_norm", with_changed(0, torch.clone)),
    ("silu_mul", with_changed(0, lambda gate_up: gate_up.roll(gate_up.shape[1] // 2, 1))),
    ("silu_mul", lambda right, gate_up: right(gate_up) * torch.nan),
    ("route", with_changed(3, lambda routing: replace(routing, normalize=False))),
    ("route", with_changed(0, lambda x: x.roll(1, 0))),
    ("mix_experts", with_changed(4, lambda first: 0)),
    ("rotate_and_store", with_changed(3, lambda layout: replace(layout, positions=layout.positions // 2))),
    ("attend", with_changed(1, keys_lost)),
    ("attend", with_changed(1, siblings_seen)),
    ("compact_kv", lambda right, *arguments: None),
    ("sample", setting_ignored(top_k=0)),
    ("sample", setting_ignored(top_p=1)),
    ("sample", setting_ignored(min_p=0)),
    ("sample", setting_ignored(noise_keys=0)),
    ("log_normalizers", with_changed(0, lambda logits: logits[:, :-1])),
    ("top_drafts", with_changed(4, lambda token_ids: None)),
    ("top_drafts", lambda right, *arguments: (right(*arguments)[0].flip(1), right(*arguments)[1])),
    ("grow_trees", with_changed(4, torch.ones_like)),
    ("fill_trees", with_changed(0, lambda table: replace(table, probs=table.probs.sign()))),
    ("accept", with_changed(1, lambda sampled: sampled.roll(1))),
]


@pytest.mark.parametrize(("name", "fault"), FAULTS, ids=[name for name, _ in FAULTS])
def test_a_wrong_kernel_is_found(name, fault):
    ops = ReferenceOps(CPU)
    setattr(ops, name, lambda *arguments: fault(getattr(ReferenceOps(CPU), name), *arguments))
    assert "Error" not in failures(ops)[name]


def test_a_fault_that_shows_in_only_one_kind_of_layer_is_found():
    ops = ReferenceOps(CPU)
    ops.attend = lambda *arguments: ReferenceOps(CPU).attend(*arguments[:-2])  # the scale is lost
    ops.gelu_mul = ops.silu_mul
    assert failures(ops, SHAPE) == {}
    for shapes in ((SHAPE, UNUSUAL), (UNUSUAL, SHAPE)):
        assert {"attend", "gelu_mul"} <= {result.name for result in check_kernels(ops, *shapes) if not result.ok}


def test_an_exception_is_one_short_finding():
    def fail(*_):
        raise RuntimeError("a page\nof source " * 100 + "out of shared memory")

    ops = ReferenceOps(CPU)
    ops.accept = fail
    [(name, detail)] = failures(ops).items()
    assert name == "accept" and detail.startswith("RuntimeError") and detail.endswith("out of shared memory")
    assert "\n" not in detail and len(detail) < 400
