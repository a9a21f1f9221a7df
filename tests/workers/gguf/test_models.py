"""A GGUF model against transformers, which runs the values that the `gguf` package reads from it."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

from outrider import LLM, SamplingParams
from outrider.kernels.reference import ReferenceOps
from outrider.parallel.mesh import lone_mesh
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.checkpoint.fingerprint import weights_digest
from outrider.workers.core.errors import StartupError
from outrider.workers.kv_transfer.identity import kv_identity
from outrider.workers.layers.forward_batch import ForwardBatch
from outrider.workers.models.loading import load_decoder
from outrider.workers.spec_decode.loading import find_drafter
from tests.adapters import save_adapter
from tests.heads.formats import save_drafter
from tests.kernels.scenes import Piece, ints, layout_of, shuffled_tables
from tests.ranks import meshes_for, together
from tests.tiny import (
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    config_for,
    engine_for,
    random_prompt,
    run,
    run_requests,
    save_tokenizer,
)
from tests.workers.gguf.writing import HYBRID_SIZES, SIZES, Twins, save_twins
from tests.workers.models.test_decoder import LLAMA3, YARN, logits_of, our_logits, their_logits
from tests.workers.models.test_qwen3_5 import assert_ranks_match

PROMPT = random_prompt(40)
EXACT = ReferenceOps(torch.device("cpu"))
SMALL = {"max_num_batched_tokens": 16, "cpu_threads": 1, "kv_cache_tokens": 512}
SMALL_BLOCKS = {"attn_v": "Q8_0", "attn_k": "Q5_1", "ffn_down": "Q5_0", "ffn_up": "IQ4_NL", "": "Q4_0"}
LARGE_BLOCKS = {"attn_q": "Q2_K", "attn_k": "Q3_K", "attn_v": "Q6_K", "attn_out": "Q5_K", "up": "IQ4_XS", "": "Q4_K"}
SEEDED = SamplingParams(seed=0, max_tokens=20, logprobs=1, ignore_eos=True)


def exact_logits(model, **settings):
    return our_logits(model, PROMPT, EXACT, **{"dtype": "float32"} | settings)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return save_twins(tmp_path_factory.mktemp("plain"), types={"attn_v": "Q8_0", "": "Q4_0"})


@pytest.fixture(scope="module")
def file(twins, tmp_path_factory):
    return twins.write(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("Llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 5e4} | YARN}),
        ("Mistral", {"sliding_window": None, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("Mixtral", {}),
        ("Qwen2", {}),
        ("Qwen3", {"head_dim": 32}),
        ("Qwen3Moe", {}),
        ("Glm4Moe", {"use_qk_norm": True, "attention_bias": True, "n_group": 4, "topk_group": 2}),
        ("Glm4Moe", {"norm_topk_prob": False, "routed_scaling_factor": 2.5, "n_shared_experts": 2}),
        ("SmolLM3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}),
        ("Qwen3_5Text", {}),
        ("Qwen3_5MoeText", {}),
        ("Qwen3Next", {}),
    ],
)
def test_each_family_matches_transformers(tmp_path, family, overrides):
    twins = save_twins(tmp_path / "plain", family, SMALL_BLOCKS, **overrides)
    logits = exact_logits(twins.write(tmp_path / "a.gguf"))
    assert_close(logits, their_logits(twins.folder, PROMPT), atol=3e-4, rtol=0)


def test_llama3s_rope_comes_from_a_tensor(tmp_path):
    twins = save_twins(tmp_path / "plain", rope_parameters={"rope_type": "llama3", "rope_theta": 1e4} | LLAMA3)
    scaled = transformers.AutoModelForCausalLM.from_pretrained(twins.folder).model.rotary_emb.inv_freq.numpy()
    divisors = (1e4 ** -(np.arange(8) / 8) / scaled).astype(np.float32)
    assert divisors.max() > 7
    file = twins.write(tmp_path / "a.gguf", tensors={"rope_freqs.weight": (divisors, "F32")})
    assert_close(exact_logits(file), their_logits(twins.folder, PROMPT), atol=3e-4, rtol=0)


def test_tensors_that_the_converter_joined_are_parted(tmp_path):
    twins = save_twins(tmp_path / "plain", "Mixtral", "Q8_0")
    changes = {}
    for joined, parts in {"attn_qkv": "attn_q attn_k attn_v", "ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps"}.items():
        names = [f"blk.1.{part}.weight" for part in parts.split()]
        data = np.concatenate([twins.tensors[name][0] for name in names], axis=-2)
        changes |= dict.fromkeys(names) | {f"blk.1.{joined}.weight": (data, "Q8_0")}
    logits = exact_logits(twins.write(tmp_path / "a.gguf", tensors=changes))
    assert_close(logits, their_logits(twins.folder, PROMPT), atol=3e-4, rtol=0)


def test_a_hybrids_joined_tensors_and_large_blocks_are_brought_into_the_order_of_its_heads(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "linear_value_head_dim": 128}
    twins = save_twins(tmp_path / "plain", "Qwen3_5Text", "Q4_K", **sizes)
    joins = {
        "0.attn_qkv_gate": "attn_qkv attn_gate",
        "0.ssm_beta_alpha": "ssm_beta ssm_alpha",
        "1.attn_qkv": "attn_q attn_k attn_v",
    }
    changes = {}
    for joined, parts in joins.items():
        names = [f"blk.{joined[0]}.{part}.weight" for part in parts.split()]
        data = np.concatenate([twins.tensors[name][0] for name in names])
        changes |= dict.fromkeys(names) | {f"blk.{joined}.weight": (data, "Q4_K")}
    file = twins.write(tmp_path / "a.gguf", tensors=changes)
    assert_ranks_match(file, their_logits(twins.folder), atol=5e-3, dtype="float32", tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("Llama", {"tensor_parallel_size": 3}),
        ("Qwen3Moe", {"tensor_parallel_size": 2}),
        ("Qwen3Moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
)
def test_ranks_share_out_large_blocks(tmp_path, family, layout):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}
    experts = {"moe_intermediate_size": 256, "num_experts": 4} if family == "Qwen3Moe" else {}
    twins = save_twins(tmp_path / "plain", family, LARGE_BLOCKS, **sizes | experts)
    config = config_for(twins.write(tmp_path / "a.gguf"), dtype="float32", **layout)
    checkpoint = Checkpoint(config)

    def logits(mesh):
        return logits_of(load_decoder(config, checkpoint, EXACT, mesh), PROMPT, len(PROMPT))

    expected = [their_logits(twins.folder, PROMPT)] * checkpoint.layout.ranks
    assert_close(together(logits, meshes_for(checkpoint.layout)), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("types", "dtype"),
    [
        ({"token_embd": "F32", "attn_k": "F32", "down_exps": "F32", "attn_v": "F16", "": "MXFP4"}, "float16"),
        ({"output": "BF16", "_exps": "F32", "": "Q4_1"}, "bfloat16"),
        ({"token_embd": "BF16", "": "F16"}, "float32"),
    ],
)
def test_a_cpu_rounds_no_weight_to_the_models_dtype(tmp_path, types, dtype):
    twins = save_twins(tmp_path / "plain", "Qwen3Moe", types, num_hidden_layers=1)
    config = config_for(twins.write(tmp_path / "a.gguf"))
    checkpoint = Checkpoint(config)
    assert checkpoint.model_config.dtype == dtype
    decoder = load_decoder(config, checkpoint, EXACT, lone_mesh(EXACT.device))
    # With keys and values in float32, only a rounded weight can differ.
    decoder.loader = replace(decoder.loader, dtype=torch.float32)
    decoder.cache_specs = {name: replace(spec, dtype="float32") for name, spec in decoder.cache_specs.items()}
    assert_close(logits_of(decoder, PROMPT, len(PROMPT)), their_logits(twins.folder, PROMPT), atol=1e-4, rtol=0)


def test_the_fast_kernels_come_close(twins, file):
    expected = their_logits(twins.folder, PROMPT)
    assert (our_logits(file, PROMPT) - expected).norm() < 0.1 * expected.norm()


def test_it_can_be_rounded_to_int8_as_it_loads(twins, file):
    rounded = exact_logits(file, quantization="int8")
    assert torch.equal(rounded, exact_logits(twins.folder, quantization="int8"))
    assert not torch.equal(rounded, exact_logits(file))


def test_speculation_and_the_prefix_cache_change_no_token(file):
    oracle = Oracle()
    engine = engine_for(file, oracle, **SMALL)
    plain = run(engine, (PROMPT, replace(SEEDED, speculation=False)))
    oracle.learn([(PROMPT, SEEDED)], plain)
    speculated = run(engine, (PROMPT, SEEDED))
    assert answers(speculated) == answers(plain)
    assert_drafts_were_accepted_and_rejected(speculated)
    assert speculated[0].cached_tokens == 32
    assert "float16, with Q4_0, Q8_0 weights" in engine.summary


@pytest.mark.parametrize("target_is_gguf", [True, False])
def test_it_drafts_and_is_drafted_for(twins, file, target_is_gguf):
    target, drafter = (file, twins.folder) if target_is_gguf else (twins.folder, file)
    engine = engine_for(target, speculation={"method": "draft_model", "model": str(drafter)}, **SMALL)
    speculated = run(engine, (PROMPT, SEEDED))
    assert answers(speculated) == answers(run(engine, (PROMPT, replace(SEEDED, speculation=False))))
    assert_drafts_were_accepted_and_rejected(speculated)


@pytest.mark.parametrize(("kind", "sizes"), [("glm", {"moe_intermediate_size": 32}), ("qwen3_5", HYBRID_SIZES)])
def test_its_mtp_modules_draft_as_those_of_the_folder_do(tmp_path, kind, sizes):
    folder = save_drafter(kind, tmp_path, **sizes | SIZES).target
    save_tokenizer(folder)
    file = Twins(folder, "Q8_0").write(tmp_path / "a.gguf")

    def draft_states(model):
        config = config_for(model, dtype="float32")
        checkpoint = Checkpoint(config)
        target = load_decoder(config, checkpoint, EXACT, lone_mesh(EXACT.device))
        drafter = find_drafter(config, checkpoint)(target)
        layout = layout_of([Piece(0, 0, len(PROMPT))], shuffled_tables(1, 8), 16)
        batch = ForwardBatch(layout, drafter.allocate_cache(8, 16), len(PROMPT))
        embedded = target.embedding.embed(ints(PROMPT))
        return drafter.modules[0].forward(embedded, embedded.flip(0), batch)

    assert_close(draft_states(file), draft_states(folder))


def test_an_adapter_adds_to_it(twins, file, tmp_path):
    adapter = save_adapter(twins.folder, tmp_path / "adapter")
    params = replace(SEEDED, temperature=0, max_tokens=4)

    def logprobs(model, adapter):
        engine = engine_for(model, ops=EXACT, max_loras=1, dtype="float32", **SMALL)
        [output] = run_requests(engine, engine.input_processor.requests(PROMPT, params, adapter=adapter))
        return [token.logprob for token in output.logprobs]

    expected = logprobs(twins.folder, adapter)
    assert logprobs(file, adapter) == pytest.approx(expected, abs=2e-4)
    assert logprobs(file, None) != pytest.approx(expected, abs=0.01)


def test_llm_chats_with_the_files_template_and_obeys_a_grammar(twins, file):
    messages = [{"role": "user", "content": "Hello"}]
    params = SamplingParams(temperature=0, structured_outputs={"regex": "[a-f]{3}: [0-9]{4}"})
    [result] = LLM(file, device="cpu", **SMALL).chat(messages, params)
    original = transformers.AutoTokenizer.from_pretrained(twins.folder)
    assert list(result.prompt_token_ids) == original.apply_chat_template(messages)["input_ids"]
    assert result.outputs[0].text[3:5] == ": " and result.outputs[0].finish_reason == "stop"


def test_one_changed_code_makes_another_model(twins, file, tmp_path):
    data = twins.tensors["blk.1.ffn_up.weight"][0].copy()
    data[3, 7] ^= 1
    changed = twins.write(tmp_path / "changed.gguf", tensors={"blk.1.ffn_up.weight": (data, "Q4_0")})
    moved = twins.write(tmp_path / "moved.gguf")

    def identities(model):
        config = config_for(model)
        checkpoint = Checkpoint(config)
        mesh = lone_mesh(EXACT.device)
        checksums = load_decoder(config, checkpoint, EXACT, mesh).loader.weights.checksums
        return checksums, weights_digest(checkpoint), kv_identity(config, checkpoint, "", [], mesh)

    assert identities(moved) == identities(file)
    assert all(one != other for one, other in zip(identities(changed), identities(file), strict=True))


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("blk.1.ffn_up.weight", None, "a.gguf has no tensor for model.layers.1.mlp.up_proj.weight"),
        ("blk.2.attn_norm.weight", (np.ones(64, np.float32), "F32"), "no place for its model.layers.2.input_layernorm"),
        ("output_norm.weight", (np.ones(63, np.float32), "F32"), r"model.norm.weight has the shape \[63\]"),
        ("output_norm.weight", (gguf.quantize(np.ones(64), gguf.GGMLQuantizationType.Q8_0), "Q8_0"), "stored as Q8_0"),
    ],
)
def test_every_parameter_is_filled_exactly_once(twins, tmp_path, name, tensor, reason):
    with pytest.raises(StartupError, match=reason):
        exact_logits(twins.write(tmp_path / "a.gguf", tensors={name: tensor}))
