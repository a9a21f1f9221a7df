"""A weight format is one file and a line in the registry: `toy_quantization.py`, held to transformers."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from outrider import SamplingParams
from outrider.kernels.cpu.backend import NumbaOps
from outrider.workers.checkpoint import registry
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.errors import StartupError
from outrider.workers.models.loading import load_decoder
from tests.adapters import save_adapter
from tests.ranks import meshes_for, together
from tests.tiny import (
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    config_for,
    edit_json,
    engine_for,
    random_prompt,
    run,
    run_requests,
    save_model,
    save_tokenizer,
)
from tests.workers.layers.toy_quantization import NibbleLinearMethod
from tests.workers.models.test_decoder import logits_of, our_logits, their_logits

PROMPT = random_prompt(20)
SETTINGS = {"quant_method": "nibble", "bits": 4, "ignore": ["embed_tokens", ".gate", "1.self_attn.o_proj"]}
SMALL = {"max_num_batched_tokens": 32, "cpu_threads": 1, "enable_prefix_caching": False}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry.QUANT_CONFIGS, "nibble", ("tests.workers.layers.toy_quantization", "NibbleConfig"))


def save_twins(root, family, **overrides):
    """A model whose weights lie on the 4-bit grid, and a packed copy of it."""
    plain = root / "plain"
    save_model(plain, family, **overrides)
    save_tokenizer(plain)
    tensors = load_file(plain / "model.safetensors")
    stored = dict(tensors)
    for name, weight in list(tensors.items()):
        layer = name.removesuffix(".weight")
        if weight.ndim == 2 and not layer.endswith(tuple(SETTINGS["ignore"])):
            steps = weight.abs().amax(1, keepdim=True) / 7
            levels = (weight / steps).round()
            codes = (levels + 8).to(torch.uint8)
            tensors[name] = levels * steps
            del stored[name]
            stored[f"{layer}.qweight"] = codes[:, 0::2] | codes[:, 1::2] << 4
            stored[f"{layer}.steps"] = steps
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    packed = shutil.copytree(plain, root / "packed")
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    edit_json(packed / "config.json", quantization_config=SETTINGS)
    return plain, packed


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return save_twins(tmp_path_factory.mktemp("nibble"), "Qwen2")


@pytest.mark.parametrize("tp", [1, 2])
def test_dense_layers_experts_and_the_head_match_transformers(tmp_path, tp):
    plain, packed = save_twins(tmp_path, "Glm4Moe", attention_bias=True, vocab_size=263)
    config = config_for(packed, tensor_parallel_size=tp)
    checkpoint = Checkpoint(config)

    def logits(mesh):
        return logits_of(load_decoder(config, checkpoint, NumbaOps(1), mesh), PROMPT, len(PROMPT))

    expected = their_logits(plain, PROMPT)
    assert_close(together(logits, meshes_for(checkpoint.layout)), [expected] * tp, atol=3e-4, rtol=0)


def test_each_layer_multiplies_by_its_method(twins, monkeypatch):
    widths = []
    apply = NibbleLinearMethod.apply

    def noting(method, x, matrix, bias):
        widths.append(len(matrix.codes))
        return apply(method, x, matrix, bias)

    monkeypatch.setattr(NibbleLinearMethod, "apply", noting)
    our_logits(twins[1], PROMPT)
    assert widths == [160, 48, 160, 48, 160, 160, 48, 260]  # all but the ignored o_proj, and then the head


def test_speculation_does_not_change_its_tokens(twins):
    params = SamplingParams(seed=0, max_tokens=20, logprobs=1, ignore_eos=True)
    oracle = Oracle()
    engine = engine_for(twins[1], oracle, **SMALL)
    plain = run(engine, (PROMPT, replace(params, speculation=False)))
    oracle.learn([(PROMPT, params)], plain)
    speculated = run(engine, (PROMPT, params))
    assert answers(speculated) == answers(plain)
    assert_drafts_were_accepted_and_rejected(speculated)


def test_an_adapter_adds_to_it(twins, tmp_path):
    adapter = save_adapter(twins[0], tmp_path)
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=1, ignore_eos=True)

    def logprobs(folder, adapter):
        engine = engine_for(folder, max_loras=1, **SMALL)
        [output] = run_requests(engine, engine.input_processor.requests(PROMPT, params, adapter=adapter))
        return [token.logprob for token in output.logprobs]

    expected = logprobs(twins[0], adapter)
    assert logprobs(twins[1], adapter) == pytest.approx(expected, abs=2e-4)
    assert logprobs(twins[1], None) != pytest.approx(expected, abs=0.01)


def test_it_can_be_rounded_to_int8_as_it_loads(twins):
    plain, packed = (our_logits(folder, PROMPT, quantization="int8") for folder in twins)
    assert torch.equal(packed, plain)


def test_it_refuses_from_the_config_alone(twins):
    with pytest.raises(StartupError, match="4 bits, not 3"):
        Checkpoint(config_for(twins[1], hf_overrides={"quantization_config": SETTINGS | {"bits": 3}}))


def test_layers_that_run_as_one_must_share_a_method(twins):
    settings = SETTINGS | {"ignore": [*SETTINGS["ignore"], "k_proj"]}
    with pytest.raises(StartupError, match=r"k_proj is quantized unlike .*q_proj"):
        our_logits(twins[1], PROMPT, hf_overrides={"quantization_config": settings})
