import pytest
import torch

from outrider.kernels import noise
from outrider.kernels.interface import NO_TOKEN
from outrider.kernels.reference import gumbel_noise as reference_noise
from tests.kernels.gpu.tolerance import assert_close
from tests.kernels.scenes import ints, sampling_table

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from outrider.kernels.gpu.gumbel import gumbel_from_bits, gumbel_noise  # noqa: E402

SETTINGS = [
    (0.0, 5, 0.5, 0.5, 1),
    (1.0, 0, 1.0, 0.0, -(2**63)),
    (1e-30, 0, 0.9, 0.0, 2),
    (5.0, 7, 1.0, 0.0, 2**63 - 1),
    (1.0, 10**6, 0.3, 0.0, -12345678901234),
    (2.0, 0, 1.0, 0.4, 3),
    (3.0, 40, 0.5, 0.1, 4),
]


def sample_both(ops, reference, logits, settings, req_indices):
    req_indices = ints(req_indices, ops.device)
    arguments = (
        logits,
        sampling_table(settings, ops.device),
        req_indices,
        ints(range(9, 9 + len(req_indices)), ops.device),
    )
    actual = ops.sample(*arguments)
    assert actual.dtype == torch.int32
    return actual.tolist(), reference.sample(*arguments).tolist()


@pytest.mark.parametrize("logits_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_setting_draws_the_reference_token(ops, reference, logits_dtype):
    req_indices = [*reversed(range(len(SETTINGS))), 1]
    padded = (2 * torch.randn(len(req_indices), 9008)).to(ops.device, logits_dtype)
    padded[:, 9001:] = 100
    actual, expected = sample_both(ops, reference, padded[:, :9001], SETTINGS, req_indices)
    assert actual == expected


def test_the_largest_vocabulary(ops, reference):
    logits = torch.randn(2, 262_144, device=ops.device)
    logits[0, -1] = 9
    actual, expected = sample_both(ops, reference, logits, SETTINGS, [0, 1])
    assert actual == expected


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "kept"),
    [
        (1, 1.0, 0.0, {3}),
        (2, 1.0, 0.0, {3, 0, 4}),  # a tie at the edge stays
        (6, 1.0, 0.0, {3, 0, 4, 1}),  # more than the row has
        (0, 0.0, 0.0, {3}),
        (0, 0.35, 0.0, {3, 0, 4}),
        (2, 0.35, 0.0, {3}),  # top-p sees what top-k left
        (0, 1.0, 0.7, {3, 0, 4}),
    ],
)
def test_filters_keep_exactly_the_right_tokens(ops, reference, top_k, top_p, min_p, kept):
    row = torch.tensor([0.25, 0.2, 0, 0.3, 0.25, 0, 0], device=ops.device).log()
    actual, expected = sample_both(ops, reference, row.repeat(10, 1), [(1.0, top_k, top_p, min_p, 0)], [0] * 10)
    assert actual == expected
    assert set(actual) == kept


def test_the_search_ends_between_neighbouring_and_extreme_floats(ops, reference):
    one, limits = torch.tensor(1.0), torch.finfo(torch.float32)
    rows = [[1, one.nextafter(2 * one), 1, limits.min], [limits.min, limits.max, 0, -1], [limits.min] * 4]
    actual, expected = sample_both(ops, reference, torch.tensor(rows, device=ops.device), [(1, 1, 0.9, 0, 5)], [0] * 3)
    assert actual == expected


def test_the_lowest_id_wins_a_greedy_tie(ops, reference):
    logits = torch.zeros(1, 9000, device=ops.device)
    logits[0, [4100, 4200, 8500]] = 1
    assert sample_both(ops, reference, logits, SETTINGS, [0]) == ([4100], [4100])


def troubled_rows(device):
    logits = torch.randn(4, 5000, device=device)
    logits[0, 4500] = torch.nan
    logits[1, 17] = torch.inf
    logits[2] = -torch.inf
    logits[3, :-1] = -torch.inf
    return logits


@pytest.mark.parametrize("req_index", [0, 1, 6], ids=["greedy", "plain", "filtered"])
def test_rows_with_no_distribution_give_no_token(ops, reference, req_index):
    actual, expected = sample_both(ops, reference, troubled_rows(ops.device), SETTINGS, [req_index] * 4)
    assert actual == expected == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 4999]


@pytest.mark.parametrize("vocab", [100, 9001])
def test_log_normalizers(ops, reference, dtype, vocab):
    logits = (50 * torch.randn(3, vocab + 7)).to(ops.device, dtype)[:, :vocab]
    assert_close(ops.log_normalizers(logits), reference.log_normalizers(logits), torch.float32)


def test_log_normalizers_of_rows_with_no_distribution(ops, reference):
    logits = troubled_rows(ops.device)
    assert_close(ops.log_normalizers(logits), reference.log_normalizers(logits), torch.float32)


@triton.jit
def _write_noise(key, position, out, COUNT: tl.constexpr):
    tokens = tl.arange(0, COUNT)
    tl.store(out + tokens, gumbel_noise(tl.load(key), tl.load(position), tokens))


@triton.jit
def _write_noise_of_bits(bits, out, COUNT: tl.constexpr):
    indices = tl.arange(0, COUNT)
    tl.store(out + indices, gumbel_from_bits(tl.load(bits + indices).to(tl.uint32)))


@pytest.mark.parametrize(("key", "position"), [(0, 0), (-1, 2**31 - 1), (0x123456789ABCDEF0, 77)])
def test_the_noise_is_the_reference_noise(ops, key, position):
    out = torch.empty(4096, device=ops.device)
    _write_noise[(1,)](ints([key], ops.device, torch.int64), ints([position], ops.device), out, len(out))
    torch.testing.assert_close(out.cpu(), reference_noise(key, position, torch.arange(len(out))), rtol=2e-7, atol=2e-6)


def test_the_noise_is_precise_in_both_tails(ops):
    small = torch.logspace(0, 31, 512, base=2, dtype=torch.float64).long() - 1
    bits = torch.cat([small, 2**32 - 1 - small])
    out = torch.empty(len(bits), device=ops.device)
    _write_noise_of_bits[(1,)](bits.to(ops.device), out, len(bits))
    uniform = ((bits.double() + 0.5) / 2**32).clamp(max=noise.LARGEST_UNIFORM)
    torch.testing.assert_close(out.cpu().double(), -(-(-uniform).log1p()).log(), rtol=2e-7, atol=2e-6)
