"""A family is one file and a line in the registry: `toy_family.py`, held to a reference in plain torch."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from torch.testing import assert_close

from outrider import SamplingParams
from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.reference import ReferenceOps
from outrider.parallel.mesh import lone_mesh
from outrider.workers.checkpoint import registry
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.checkpoint.peft_format import describe_adapter
from outrider.workers.core.errors import StartupError
from outrider.workers.engine.safety import kernel_shapes, require_sound_kernels
from outrider.workers.models.loading import load_decoder
from tests.ranks import Replica
from tests.tiny import (
    VOCAB,
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    config_for,
    engine_for,
    random_prompt,
    run_requests,
    save_tokenizer,
)
from tests.workers.models.test_decoder import our_logits

CPU = torch.device("cpu")
HIDDEN = 48
INNER = 80
NUM_HEADS = 4
CONFIG = {
    "architectures": ["ToyForCausalLM"],
    "model_type": "toy",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 3,
    "layer_types": ["local", "global", "local"],
    "num_attention_heads": NUM_HEADS,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_global_kv_heads": 1,
    "global_head_dim": 32,
    "sliding_window": 12,
    "attention_scale": 0.11,
    "embedding_scale": 3.0,
}
HEADS = {"local": (2, 16), "global": (1, 32)}  # the number of KV heads, and their size
PROMPT = random_prompt(40)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    family = registry.ModelFamily("ToyForCausalLM", "toy", "tests.workers.models.toy_family")
    monkeypatch.setattr(registry, "MODEL_FAMILIES", [*registry.MODEL_FAMILIES, family])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shapes = {"tokens": (VOCAB, HIDDEN), "unembed": (VOCAB, HIDDEN), "last_norm": (HIDDEN,)}
    for index, layer_type in enumerate(CONFIG["layer_types"]):
        num_kv_heads, head_dim = HEADS[layer_type]
        layer = {
            "attn.wq": (NUM_HEADS * head_dim, HIDDEN),
            "attn.wk": (num_kv_heads * head_dim, HIDDEN),
            "attn.wv": (num_kv_heads * head_dim, HIDDEN),
            "attn.wo": (HIDDEN, NUM_HEADS * head_dim),
            "ffn.gate_proj": (INNER, HIDDEN),
            "ffn.up_proj": (INNER, HIDDEN),
            "ffn.down_proj": (HIDDEN, INNER),
        }
        layer |= dict.fromkeys(["before_attn", "after_attn", "before_ffn", "after_ffn"], (HIDDEN,))
        shapes |= {f"blocks.{index}.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    tensors = {f"{name}.weight": 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    folder = tmp_path_factory.mktemp("toy")
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_tokenizer(folder)
    return folder


def reference_logits(tensors, tokens):
    positions = torch.arange(len(tokens))
    distances = positions[:, None] - positions

    def norm(name, x):
        return functional.rms_norm(x, (HIDDEN,), 1 + tensors[f"{name}.weight"], eps=1e-6)

    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T

    def rotate(heads):
        half = heads.shape[-1] // 2
        angles = positions[:, None] * 10_000 ** (-torch.arange(half) / half)
        turned = torch.complex(heads[..., :half], heads[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    def attention(name, x, layer_type):
        _, head_dim = HEADS[layer_type]
        q, k, v = (linear(f"{name}.w{part}", x).unflatten(1, (-1, head_dim)).transpose(0, 1) for part in "qkv")
        visible = distances >= 0
        if layer_type == "local":
            visible &= distances < CONFIG["sliding_window"]
        scale = CONFIG["attention_scale"]
        out = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, visible, scale=scale, enable_gqa=True)
        return linear(f"{name}.wo", out.transpose(0, 1).flatten(1))

    def mlp(name, x):
        gate = functional.gelu(linear(f"{name}.gate_proj", x), approximate="tanh")
        return linear(f"{name}.down_proj", gate * linear(f"{name}.up_proj", x))

    h = CONFIG["embedding_scale"] * tensors["tokens.weight"][tokens]
    for index, layer_type in enumerate(CONFIG["layer_types"]):
        block = f"blocks.{index}"
        h = h + norm(f"{block}.after_attn", attention(f"{block}.attn", norm(f"{block}.before_attn", h), layer_type))
        h = h + norm(f"{block}.after_ffn", mlp(f"{block}.ffn", norm(f"{block}.before_ffn", h)))
    return linear("unembed", norm("last_norm", h))


def assert_logprobs_match(tensors, prompt, output):
    logprobs = reference_logits(tensors, prompt + output.tokens[:-1])[len(prompt) - 1 :].log_softmax(-1)
    expected = logprobs[range(len(output.tokens)), output.tokens]
    assert_close(torch.tensor([token.logprob for token in output.logprobs]), expected, atol=2e-4, rtol=0)


def test_its_logits_match_the_reference(folder):
    expected = reference_logits(load_file(folder / "model.safetensors"), PROMPT)
    for ops in (NumbaOps(1), ReferenceOps(CPU)):
        assert_close(our_logits(folder, PROMPT, ops), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("tp", [1, 2])
def test_speculation_does_not_change_its_tokens(folder, tp):
    def jobs(speculation):
        settings = {"max_tokens": 24, "logprobs": 1, "ignore_eos": True, "speculation": speculation}
        return [
            (random_prompt(9 + 20 * seed, seed), SamplingParams(seed=seed, temperature=seed, **settings))
            for seed in range(2)
        ]

    oracle = Oracle()
    replica = Replica(folder, oracle, tensor_parallel_size=tp, enable_prefix_caching=False, block_size=4)
    plain = replica.run(jobs(speculation=False))
    oracle.learn(jobs(speculation=False), plain)
    speculated = replica.run(jobs(speculation=True))
    assert answers(speculated) == answers(plain)
    assert_drafts_were_accepted_and_rejected(speculated)
    for (prompt, _), output in zip(jobs(speculation=True), speculated, strict=True):
        assert_logprobs_match(load_file(folder / "model.safetensors"), prompt, output)


def test_each_kind_of_layer_has_a_cache_group_and_a_kernel_check(folder):
    config = config_for(folder)
    checkpoint = Checkpoint(config)
    mesh = lone_mesh(CPU)
    cache = load_decoder(config, checkpoint, NumbaOps(1), mesh).allocate_cache(num_blocks=2, block_size=4)
    assert [(group.shape.layers, group.shape.head_dim) for group in cache.groups.values()] == [(2, 16), (1, 32)]
    assert len(cache.pools) == 2
    assert checkpoint.model_config.kv_window == 0

    shapes = kernel_shapes(config, checkpoint, torch.float32, mesh)
    assert [(shape.head_dim, shape.window) for shape in shapes] == [(16, 12), (32, 0)]
    assert "gelu_mul" in [result.name for result in require_sound_kernels(NumbaOps(1), shapes, mesh)]


def test_an_adapter_fits_its_names_and_shapes(folder, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    factors = {}
    for name in ("blocks.0.attn.wk", "blocks.1.attn.wq", "blocks.2.ffn.down_proj"):
        num_outputs, num_inputs = tensors[f"{name}.weight"].shape
        down = factors[f"base_model.model.{name}.lora_A.weight"] = 0.2 * torch.randn(4, num_inputs)
        up = factors[f"base_model.model.{name}.lora_B.weight"] = 0.2 * torch.randn(num_outputs, 4)
        tensors[f"{name}.weight"] += up @ down
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))
    adapter = describe_adapter("toy", tmp_path, Checkpoint(config_for(folder)).model_config, max_rank=4)
    engine = engine_for(folder, max_loras=1, max_num_batched_tokens=32, cpu_threads=1)
    params = SamplingParams(seed=0, max_tokens=6, logprobs=1, ignore_eos=True)
    [output] = run_requests(engine, engine.input_processor.requests(PROMPT, params, adapter=adapter))
    assert_logprobs_match(tensors, PROMPT, output)


def test_it_refuses_from_the_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"layer_types": ["local", "mamba", "local"]}))
    with pytest.raises(StartupError, match="mamba"):
        Checkpoint(config_for(tmp_path))
