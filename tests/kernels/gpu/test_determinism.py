"""In deterministic mode a row has the same bits in any batch."""

from dataclasses import replace

import pytest
import torch

from outrider.kernels.interface import KVShape, Routing
from tests.kernels.gpu.interpreter import multiply_like_tensor_cores
from tests.kernels.gpu.quantized import random_stack, random_weight
from tests.kernels.gpu.tolerance import assert_close
from tests.kernels.scenes import Piece, ints, layout_of, random_choices, sampling_table, shuffled_tables

# The branch to follow is nodes 1, 3, 6, 7 and 9, among siblings and their children.
PARENTS, BRANCH = (0, 0, 1, 2, 2, 3, 4, 7, 7, 8, 5), [1, 3, 6, 7, 9]
BLOCK_SIZE = 4


@pytest.fixture
def ops(ops, monkeypatch):
    ops.deterministic = True
    if ops.device.type == "cpu":
        multiply_like_tensor_cores(monkeypatch)
        ops.tuning = replace(ops.tuning, processors=2)  # so that small batches get every kind of plan
    return ops


def assert_rows_do_not_depend_on_the_batch(operation, *batches, counts=(1,)):
    whole = operation(*batches)
    for count in counts:
        assert torch.equal(operation(*(batch[-count:].clone() for batch in batches)), whole[-count:])


@pytest.mark.parametrize(("form", "group"), [(None, None), (torch.float8_e4m3fn, 128)], ids=str)
def test_products(ops, dtype, form, group):
    """The rows take each tile in turn, with the parts in programs of their own and not."""
    rows, outputs = (4000, 1000) if ops.device.type == "cuda" else (20 if dtype == torch.float32 else 130, 24)
    weight, bias = ops.prepare_matrix(random_weight(outputs, 1600, dtype, form, group)), torch.randn(outputs)
    x, bias = torch.randn(rows, 1600).to(ops.device, dtype), bias.to(ops.device)
    assert_rows_do_not_depend_on_the_batch(
        lambda x: ops.linear(x, weight, bias), x, counts=(1, 40, 130) if rows > 130 else (1, rows // 3)
    )


@pytest.mark.parametrize(("form", "group"), [(None, None), (torch.int8, 128)], ids=str)
def test_experts(ops, dtype, form, group):
    experts, x = random_stack(ops, 2, 256, 32, dtype, form, group), torch.randn(17, 256).to(ops.device, dtype)
    choices = random_choices(17, 1, 2, ops.device)
    assert_rows_do_not_depend_on_the_batch(lambda *rows: ops.mix_experts(*rows, experts, 0), x, *choices, counts=[5])


def test_routing_and_norms(ops, dtype):
    x, weight = torch.randn(5, 1100).to(ops.device, dtype), torch.randn(1100, device=ops.device)
    router = ops.prepare_matrix(random_weight(8, 1100, dtype))
    assert_rows_do_not_depend_on_the_batch(lambda x: ops.route(x, router, None, Routing(2))[1], x)
    assert_rows_do_not_depend_on_the_batch(lambda x: ops.add_rms_norm(x.clone(), x, weight, 1e-5), x)


def test_logits_whose_rows_are_aligned_in_one_batch_and_not_in_another(ops):
    logits = torch.randn(2, 5008, device=ops.device)[:, :5001]
    table = sampling_table([(1.0, 900, 0.9, 0.0, 7)], ops.device)
    rows = (logits, ints([0, 0], ops.device), ints(range(2), ops.device))
    assert_rows_do_not_depend_on_the_batch(ops.log_normalizers, logits)
    assert_rows_do_not_depend_on_the_batch(lambda x, *rest: ops.sample(x, table, *rest), *rows)
    assert_rows_do_not_depend_on_the_batch(lambda x, *rest: ops.top_drafts(x, table, *rest, None, 2)[1], *rows)


class Text:
    """The queries, keys and values of `known` tokens and then those of BRANCH, to be attended in several ways."""

    def __init__(self, ops, dtype, known, window):
        self.ops, self.known, self.window = ops, known, window
        head_dim, group = (128, 4) if ops.device.type == "cuda" else (32, 1)
        self.shape = KVShape(1, 1, head_dim, BLOCK_SIZE, dtype)
        self.queries = torch.randn(known + len(BRANCH), group * head_dim).to(ops.device, dtype)
        self.kv = torch.randn(2, known + len(BRANCH), 1, head_dim).to(ops.device, dtype)

    def attend(self, piece, others=0, **bounds):
        """The outputs of the branch's tokens that are rows of the piece, after `others` decodes of other sequences."""
        places = [self.known + level for level in (BRANCH if piece.parents else range(len(BRANCH)))]
        indices = torch.tensor([*range(self.known), *places])
        tables = shuffled_tables(1 + others, (self.known + len(PARENTS)) // BLOCK_SIZE + 1)
        cache = self.ops.allocate_kv(self.shape, tables.numel())
        cache.data.normal_()
        cache.data[0, :, tables[0, indices // BLOCK_SIZE] * BLOCK_SIZE + indices % BLOCK_SIZE] = self.kv
        pieces = [*(Piece(1 + other, 3, 1) for other in range(others)), piece]
        layout = replace(layout_of(pieces, tables, BLOCK_SIZE, self.ops.device), **bounds)
        rows = indices - int(layout.kv_starts[-1]) + others
        queries = self.queries.new_empty(len(layout.positions), self.queries.shape[1]).normal_()
        present = (rows >= others) & (rows < len(queries))
        queries[rows[present]] = self.queries[present]
        out = self.ops.attend(queries, layout, cache, 0, self.window)
        return out[rows[self.known :][present[self.known :]]]

    def agreement(self):
        """For each way, whether it gives the bits of a short prefill."""
        known, crowd = self.known, self.ops.tuning.processors
        expected = self.attend(Piece(0, known, len(BRANCH)))
        ways = {
            "long prefill": self.attend(Piece(0, known - 21, 21 + len(BRANCH)), crowd),
            "decode": self.attend(Piece(0, known + len(BRANCH) - 1, 1), max_kv_length=131_072),
            "draft": self.attend(Piece(0, known - 1, 1, PARENTS)),
            "draft in a crowd": self.attend(Piece(0, known - 9, 9, PARENTS), crowd, max_segment_rows=crowd + 20),
            "draft after stored nodes": self.attend(Piece(0, known - 1, 1, PARENTS, first_node=6)),
        }
        return {way: torch.equal(out, expected[-len(out) :]) for way, out in ways.items()}


@pytest.mark.parametrize(("known", "window"), [(126, 0), (150, 3)], ids=["across two splits", "inside a tile"])
def test_attention(ops, dtype, known, window):
    assert [way for way, same in Text(ops, dtype, known, window).agreement().items() if not same] == []


def test_attention_when_the_branch_comes_round_to_the_first_split(ops):
    text = Text(ops, torch.float16, 2046, 0)
    decode = text.attend(Piece(0, 2050, 1), others=ops.tuning.processors)
    assert torch.equal(text.attend(Piece(0, 2045, 1, PARENTS))[-1:], decode)
    keys, values = text.kv[:, :, 0].float()
    scores = text.queries[-1].view(-1, keys.shape[1]).float() @ keys.T * keys.shape[1] ** -0.5
    assert_close(decode, (scores.softmax(-1) @ values).view(1, -1), torch.float16)


def test_the_default_attention_fails_the_same_check(ops):
    ops.deterministic = False
    agreement = Text(ops, torch.float32, 126, 0).agreement()
    assert not all(agreement.values())  # which ways differ depends on the device
