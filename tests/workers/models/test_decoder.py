"""Our forward pass against transformers'."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from outrider import SamplingParams
from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.reference import ReferenceOps
from outrider.kernels.states import NO_SLOT, StateTables
from outrider.parallel.mesh import lone_mesh
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.config import EngineConfig
from outrider.workers.layers.forward_batch import ForwardBatch
from outrider.workers.models.loading import load_decoder
from tests.kernels.scenes import Piece, ints, layout_of, shuffled_tables
from tests.tiny import (
    GEMMA4_EXPERTS,
    GEMMA4_SHARING,
    SMOLLM,
    WINDOWED,
    edit_json,
    engine_for,
    random_prompt,
    run,
    save_model,
)

PROMPT = random_prompt(100)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 2.0, 4.0]}


def our_logits(folder, tokens=PROMPT, ops=None, **settings):
    config, ops = EngineConfig(model=str(folder), **settings), ops or NumbaOps(2)
    decoder = load_decoder(config, Checkpoint(config), ops, lone_mesh(ops.device))
    return logits_of(decoder, tokens, len(tokens))


def logits_of(decoder, tokens, group_rows):
    layout = layout_of([Piece(0, 0, len(tokens))], shuffled_tables(1, 8), 16)
    cache = decoder.allocate_cache(8, 16, num_state_slots=1, num_nodes=1)
    tables = StateTables(ints([0]), ints([[NO_SLOT] * 8]), 16)
    inputs = ForwardBatch(layout, cache, group_rows, state_tables=tables, tokens=ints(tokens))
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
        ("Ministral", WINDOWED),
        (
            "Ministral3",
            {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "llama_4_scaling_beta": 0.3, **YARN}},
        ),
        ("Phi3", {"sliding_window": 20}),
        ("Phi3", {"rope_parameters": LONG_ROPE}),
        ("Olmo3", {"rope_scaling": {"rope_type": "yarn", **YARN}, "attention_bias": True}),
        ("Granite", {}),
        ("GraniteMoe", {}),
        ("GraniteMoeHybrid", {}),
        ("GraniteMoeHybrid", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True}),
        ("GraniteMoeHybrid", {"mamba_n_groups": 3, "mamba_conv_bias": False, "time_step_limit": (0.5, 1.0)}),
        ("NemotronH", {}),
        ("NemotronH", {"moe_latent_size": 36, "n_groups": 4, "use_bias": True, "n_group": 2}),
        ("Lfm2", {}),
        ("Lfm2", {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
        ("Lfm2Moe", {}),
        ("Lfm2Moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("DeepseekV3", {"rope_parameters": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.8, **YARN}}),
        ("DeepseekV3", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
        ("Glm4MoeLite", {}),
        ("Gemma3Text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 2.0}),
        ("Gemma4Text", GEMMA4_SHARING | {"use_double_wide_mlp": True}),
        ("Gemma4Text", GEMMA4_EXPERTS | {"use_bidirectional_attention": "vision"}),
        ("Gemma4UnifiedText", {"attention_k_eq_v": True}),
        ("GptOss", {}),
        ("SmolLM3", {}),
        ("SmolLM3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 20}),
        ("Qwen3_5Text", {}),
        ("Qwen3_5Text", {"attention_bias": True, "linear_num_value_heads": 3, "linear_value_head_dim": 40}),
        ("Qwen3_5Text", {"layer_types": None, "full_attention_interval": 2, "linear_conv_kernel_dim": 2}),
        ("Qwen3_5MoeText", {}),
        ("Qwen3Next", {}),
        ("Qwen3Next", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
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
