"""The rules that give up the same tokens."""

from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from scipy import stats

from outrider import SamplingParams
from outrider.workers.core.errors import StartupError
from tests.tiny import answers, assert_drafts_were_accepted_and_rejected, engine_for, random_prompt, run, save_model

SMALL_VOCABULARY = {"vocab_size": 6, "bos_token_id": 0, "eos_token_id": 1}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two models of six tokens that roughly agree."""
    target, drafter = tmp_path_factory.mktemp("target"), tmp_path_factory.mktemp("drafter")
    for folder in (target, drafter):
        save_model(folder, **SMALL_VOCABULARY)
    tensors = load_file(drafter / "model.safetensors")
    tensors["lm_head.weight"] += 0.15 * torch.randn(6, 48, generator=torch.Generator().manual_seed(0))
    save_file(tensors, drafter / "model.safetensors")
    return target, {"model": str(drafter), "num_speculative_tokens": 2}


@pytest.mark.parametrize("filters", [{"temperature": 1.0}, {"temperature": 1.5, "top_k": 4, "top_p": 0.85}])
def test_rejection_sampling_keeps_the_distribution_of_whole_replies(pair, filters):
    (target, speculation), prompt = pair, [2, 3, 4]
    engine = engine_for(target, speculation=speculation | {"acceptance": "rejection"})
    jobs = [(prompt, SamplingParams(n=100, seed=seed, max_tokens=4, ignore_eos=True, **filters)) for seed in range(60)]
    replies = run(engine, *jobs)
    assert_drafts_were_accepted_and_rejected(replies)

    model, texts = (
        transformers.AutoModelForCausalLM.from_pretrained(target),
        torch.cartesian_prod(*[torch.arange(6)] * 4),
    )
    scores = model(torch.cat([torch.tensor(prompt).expand(len(texts), 3), texts], 1)).logits[:, 2:-1].detach()
    scores = transformers.TopKLogitsWarper(filters.get("top_k", 6))(None, scores.flatten(0, 1) / filters["temperature"])
    scores = transformers.TopPLogitsWarper(filters.get("top_p", 1.0))(None, scores).log_softmax(-1)
    expected = scores.gather(1, texts.view(-1, 1)).view(-1, 4).sum(1).double().exp() * len(replies)
    counts = Counter(tuple(reply.tokens) for reply in replies)
    seen = torch.tensor([counts[tuple(text)] for text in texts.tolist()]).double()
    common = expected >= 5
    bins = [torch.cat([one[common], one[~common].sum()[None]]) for one in (seen, expected)]
    assert seen[expected == 0].sum() == 0
    assert stats.chisquare(bins[0], bins[1] * bins[0].sum() / bins[1].sum()).pvalue > 1e-3


def test_rejection_sampling_is_exact_when_greedy_and_needs_a_model(pair):
    (target, speculation), job = pair, ([2, 3], SamplingParams(temperature=0, max_tokens=60, ignore_eos=True))
    replies = run(engine_for(target, speculation=speculation | {"acceptance": "rejection"}), job)
    assert answers(replies) == answers(run(engine_for(target, speculation={"method": "none"}), job))
    assert_drafts_were_accepted_and_rejected(replies)
    with pytest.raises(StartupError, match="needs a model drafter"):
        engine_for(target, speculation={"acceptance": "rejection"})


def test_a_threshold_accepts_more_and_only_tokens_that_are_likely_enough(pair):
    (target, speculation), params = pair, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    jobs = [([first, second], params) for first in range(6) for second in range(6)]
    exact = speculation | {"method": "draft_model", "tree_width": 1}
    lossy = exact | {"acceptance": "threshold", "acceptance_threshold": 0.15}
    exact, lossy = (run(engine_for(target, speculation=settings), *jobs) for settings in (exact, lossy))
    texts = torch.tensor([prompt + reply.tokens for (prompt, _), reply in zip(jobs, lossy, strict=True)])
    probabilities = transformers.AutoModelForCausalLM.from_pretrained(target)(texts).logits[:, 1:-1].softmax(-1)
    taken = probabilities.gather(2, texts[:, 2:, None])[..., 0]
    assert taken.min() >= 0.15 and (taken < probabilities.amax(2)).any()
    assert sum(one.finish.metrics.steps for one in lossy) < sum(one.finish.metrics.steps for one in exact)


@pytest.mark.parametrize("length", [1, 2.5, 4])
def test_a_simulated_length_on_dummy_weights(tiny_model, length):
    speculation = {"method": "draft_model", "model": str(tiny_model), "num_speculative_tokens": 5}
    speculation |= {"tree_width": 1, "acceptance": "simulated", "simulated_length": length}  # always deep enough
    torch.manual_seed(0)
    job = (random_prompt(5), SamplingParams(n=8, seed=0, max_tokens=241, ignore_eos=True))
    replies = run(engine_for(tiny_model, speculation=speculation, load_format="dummy"), job)
    assert 8 * 240 / sum(reply.finish.metrics.steps - 1 for reply in replies) == pytest.approx(length, rel=0.04)
