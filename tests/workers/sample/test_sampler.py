"""The tokens that keyed noise picks follow the distribution that transformers' filters define."""

import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from outrider import SamplingParams
from outrider.kernels.cpu.backend import NumbaOps
from outrider.workers.core.input_processor import GenerationDefaults, InputProcessor
from tests.kernels.scenes import ints, sampling_table

DRAWS = 40_000
LOGITS = 1.5 * torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
RULES = InputProcessor(40, 100, 100, 1, GenerationDefaults())
ops = NumbaOps(2)


def draw(seeds, positions, logits=LOGITS, **settings):
    samplings = [
        request.sampling for seed in seeds for request in RULES.requests([0], SamplingParams(seed=seed, **settings))
    ]
    table = sampling_table([(one.temperature, one.top_k, one.top_p, one.min_p, one.noise_key) for one in samplings])
    req_indices, at = torch.cartesian_prod(ints(range(len(samplings))), ints(positions)).T.contiguous()
    return ops.sample(logits.repeat(len(req_indices), 1), table, req_indices, at)


def assert_follows(tokens, probabilities):
    counts, possible = torch.bincount(tokens, minlength=len(probabilities)).double(), probabilities > 0
    assert counts[~possible].sum() == 0
    expected = probabilities[possible].double()
    assert stats.chisquare(counts[possible], expected / expected.sum() * len(tokens)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 0, 1.0, 0.0), (0.8, 6, 1.0, 0.0), (1.0, 0, 0.7, 0.0), (1.5, 0, 1.0, 0.2), (2.0, 12, 0.8, 0.3)],
)
@pytest.mark.parametrize(("seeds", "n", "positions"), [(1, 1, DRAWS), (5000, 1, 1), (50, 100, 1)])
def test_the_distribution_over_positions_seeds_and_samples(temperature, top_k, top_p, min_p, seeds, n, positions):
    scores = LOGITS
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 40), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    tokens = draw(range(seeds), range(positions), n=n, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    assert_follows(tokens, MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0])


def test_neighbouring_positions_are_independent():
    first, second = draw([7], range(DRAWS), torch.zeros(1, 12)).view(-1, 2).T
    assert_follows(first * 12 + second, torch.ones(144))


def test_a_long_tail_of_rare_tokens_gets_its_share():
    logits = torch.zeros(1, 5000)
    logits[0, 0] = 11
    tail = 1 - logits.softmax(-1)[0, 0]
    assert_follows((draw([3], range(8000), logits) > 0).long(), torch.tensor([1 - tail, tail]))


def test_a_vanishing_temperature_is_greedy():
    assert set(draw([1], range(50), temperature=1e-40).tolist()) == {LOGITS.argmax().item()}
