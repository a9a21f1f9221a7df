"""Our forward pass against transformers'."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from outrider import SamplingParams
from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.reference import ReferenceOps
from outrider.parallel.mesh import lone_mesh
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.config import EngineConfig
from outrider.workers.layers.forward_batch import ForwardBatch
from outrider.workers.models.loading import load_decoder
from tests.kernels.scenes import Piece, ints, layout_of, shuffled_tables
from tests.tiny import SMOLLM, edit_json, engine_for, random_prompt, run, save_model

PROMPT = random_prompt(100)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}


def our_logits(folder, tokens=PROMPT, ops=None, **settings):
    config, ops = EngineConfig(model=str(folder), **settings), ops or NumbaOps(2)
    decoder = load_decoder(config, Checkpoint(config), ops, lone_mesh(ops.device))
    return logits_of(decoder, tokens, len(tokens))


def logits_of(decoder, tokens, group_rows):
    layout = layout_of([Piece(0, 0, len(tokens))], shuffled_tables(1, 8), 16)
    inputs = ForwardBatch(layout, decoder.allocate_cache(8, 16), group_rows)
    return decoder.head.logits(decoder.forward(decoder.embedding.embed(ints(tokens)), inputs).final)


@torch.no_grad()
def their_logits(folder, tokens=PROMPT):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("Llama", {}),
        ("Llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6, "head_dim": 8}),
        ("Mistral", {"sliding_window": 20}),
        ("Mistral", {"sliding_window": None}),
        ("Qwen2", {"sliding_window": 20}),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        ("Qwen3", {"tie_word_embeddings": True}),
        ("Qwen3", {"attention_bias": True, "num_key_value_heads": 1}),
        ("Qwen3Moe", {}),
        ("Qwen3Moe", {"norm_topk_prob": True, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 9}),
        ("Qwen3Moe", {"decoder_sparse_step": 2}),
        ("Mixtral", {}),
        ("Mixtral", {"sliding_window": 20}),
        ("Glm4Moe", {}),
        (
            "Glm4Moe",
            {"use_qk_norm": True, "attention_bias": True, "n_group": 4, "topk_group": 2, "n_shared_experts": 2},
        ),
        ("Glm4Moe", {"norm_topk_prob": False, "routed_scaling_factor": 2.5, "first_k_dense_replace": 0}),
    ],
)
def test_each_family_matches_transformers(tmp_path, family, overrides):
    save_model(tmp_path, family, **overrides)
    expected = their_logits(tmp_path)
    assert_close(our_logits(tmp_path), expected, atol=2e-4, rtol=0)
    assert_close(our_logits(tmp_path, ops=ReferenceOps(torch.device("cpu"))), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 500.0},
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        {"rope_scaling": {"type": "yarn", **YARN}},
        {"rope_scaling": {"rope_type": "yarn", "beta_fast": 8, "beta_slow": 2, "truncate": False, **YARN}},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "attention_factor": 1.3, **YARN}},
        {"rope_parameters": {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.2, "factor": 4.0}},
    ],
)
def test_each_spelling_of_rope_matches_transformers(tmp_path, rope):
    save_model(tmp_path)
    unscaled = our_logits(tmp_path)
    edit_json(tmp_path / "config.json", "rope_parameters", **rope)
    assert_close(our_logits(tmp_path), their_logits(tmp_path), atol=2e-4, rtol=0)
    assert not torch.allclose(our_logits(tmp_path), unscaled, atol=0.01)


@pytest.mark.parametrize("stored", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_tied_embeddings_give_the_same_logits_however_they_are_stored(tmp_path, stored):
    save_model(tmp_path, tie_word_embeddings=True)
    expected, tensors = our_logits(tmp_path), load_file(tmp_path / "model.safetensors")
    table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": table.clone() for name in stored}, tmp_path / "model.safetensors")
    assert torch.equal(our_logits(tmp_path), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sharded_16_bit_checkpoints(tmp_path, dtype):
    save_model(tmp_path, dtype=getattr(torch, dtype), shard_size="40KB")
    assert_close(our_logits(tmp_path), their_logits(tmp_path), atol=0.2 if dtype == "bfloat16" else 0.03, rtol=0)


def test_a_real_model_matches_transformers():
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode("The lighthouse keeper wrote one line a day.")
    expected = their_logits(SMOLLM, tokens)
    assert_close(our_logits(SMOLLM, tokens, dtype="float32"), expected, atol=2e-3, rtol=0)
    assert (our_logits(SMOLLM, tokens).softmax(-1) - expected.softmax(-1)).abs().max() < 0.03


@pytest.mark.parametrize(("family", "overrides"), [("Qwen3", {}), ("Mistral", {"sliding_window": 20})])
def test_generation_and_logprobs_match_transformers(tmp_path, family, overrides):
    save_model(tmp_path, family, **overrides)
    params = SamplingParams(temperature=0, max_tokens=60, logprobs=3, ignore_eos=True)
    [reply] = run(engine_for(tmp_path, max_num_batched_tokens=24, block_size=4), (PROMPT, params))
    expected = their_logits(tmp_path, PROMPT + reply.tokens[:-1])[-60:].log_softmax(-1).topk(3)
    assert reply.tokens == expected.indices[:, 0].tolist()
    assert [[token for token, _ in one.top] for one in reply.logprobs] == expected.indices.tolist()
    assert_close(torch.tensor([one.logprob for one in reply.logprobs]), expected.values[:, 0], atol=2e-4, rtol=0)
    assert all(one.logprob == one.top[0][1] for one in reply.logprobs)
