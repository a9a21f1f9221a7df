"""The hybrids and Qwen3-VL in the layouts that they are published in, against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from outrider import SamplingParams
from outrider.kernels.reference import ReferenceOps
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.errors import StartupError
from outrider.workers.models.loading import load_decoder
from tests.adapters import describe, save_with_peft
from tests.heads.formats import save_drafter
from tests.ranks import Replica, meshes_for, together
from tests.tiny import config_for, edit_json, engine_for, run_requests, save_model
from tests.workers.layers.published import edit_tensor, edit_tensors
from tests.workers.layers.test_quantization import publish
from tests.workers.models.test_decoder import PROMPT, logits_of, our_logits, their_logits

EXACT = ReferenceOps(torch.device("cpu"))
SMALL_PROJECTIONS = ("in_proj_a", "in_proj_b", "shared_expert_gate")


def assert_ranks_match(folder, expected, atol=5e-4, **settings):
    config = config_for(folder, **settings)
    checkpoint = Checkpoint(config)

    def logits(mesh):
        return logits_of(load_decoder(config, checkpoint, EXACT, mesh), PROMPT, len(PROMPT))

    assert_close(together(logits, meshes_for(checkpoint.layout))[0], expected, atol=atol, rtol=0)


def restack(tensors, transposed=False):
    """From experts that are stored one by one."""
    for first in [name for name in tensors if ".experts.0.down_proj.weight" in name]:
        prefix, suffix = first.split(".0.down_proj.weight")
        for stack, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
            experts = [[tensors.pop(f"{prefix}.{e}.{part}_proj.weight{suffix}") for part in parts] for e in range(8)]
            whole = torch.stack([torch.cat(expert) for expert in experts])
            tensors[f"{prefix}.{stack}_proj{suffix}"] = whole.mT.contiguous() if transposed else whole
    return tensors


@pytest.mark.parametrize(("family", "tp"), [("Qwen3_5MoeText", 3), ("Qwen3Next", 2)])
def test_ranks_share_out_the_key_heads(tmp_path, family, tp):
    save_model(tmp_path, family, attention_bias=True)
    assert_ranks_match(tmp_path, their_logits(tmp_path), tensor_parallel_size=tp)
    with pytest.raises(StartupError, match="the model has 3 heads"):
        Checkpoint(config_for(tmp_path, tensor_parallel_size=4))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("in_fp8", [False, True])
def test_stacked_experts(tmp_path, transposed, in_fp8):
    save_model(tmp_path, "Qwen3Next", hidden_size=64, moe_intermediate_size=32)  # so that gate_up is square
    folder = publish(tmp_path, "block", wide=SMALL_PROJECTIONS) if in_fp8 else tmp_path
    expected = their_logits(tmp_path)
    edit_tensors(folder, lambda tensors: restack(tensors, transposed))
    assert_ranks_match(folder, expected, tensor_parallel_size=2)


@pytest.mark.parametrize("name", ["model.layers.0.mlp.shared_expert_gate", "mtp.layers.0.mlp.shared_expert.up_proj"])
def test_no_expert_is_skipped_in_the_trunk_or_in_mtp(tmp_path, name):
    target = save_drafter("qwen3_5_moe", tmp_path).target
    edit_tensor(target, f"{name}.weight", lambda _: None)
    with pytest.raises(StartupError, match=f"has no tensor {name}"):
        engine_for(target)


def test_fp8_blocks_of_separate_projections(tmp_path):
    save_model(tmp_path, "Qwen3_5Text")
    assert_ranks_match(publish(tmp_path, "block", SMALL_PROJECTIONS), their_logits(tmp_path), tensor_parallel_size=2)


@pytest.mark.parametrize("family", ["Qwen3_5Text", "Qwen3Next"])
def test_4_bit_projections_in_act_order(tmp_path, family):
    save_model(tmp_path / "plain", family, hidden_size=64)
    packed = shutil.copytree(tmp_path / "plain", tmp_path / "gptq")
    for name, weight in load_file(packed / "model.safetensors").items():
        if name.endswith(("qkv.weight", "qkvz.weight", "_z.weight", "q_proj.weight")):
            codes, scales = torch.randint(16, weight.T.shape), (0.02 + 0.04 * torch.rand(2, len(weight))).half()
            groups = torch.randperm(64) // 32
            words = (codes.view(8, 8, -1) << 4 * torch.arange(8)[:, None]).sum(1).int()
            zeros = torch.full((2, len(weight) // 8), 0x77777777, dtype=torch.int32)  # stored less 1
            stored = {"weight": None, "qweight": words, "qzeros": zeros, "scales": scales, "g_idx": groups.int()}
            for suffix, tensor in stored.items():
                edit_tensor(packed, name.replace("weight", suffix), lambda _, tensor=tensor: tensor)
            values = ((codes - 8) * scales[groups].float()).T
            edit_tensor(tmp_path / "plain", name, lambda _, values=values: values)
    edit_json(packed / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    assert_ranks_match(packed, their_logits(tmp_path / "plain"), tensor_parallel_size=2)


@pytest.mark.parametrize("family", ["Qwen3_5MoeText", "Qwen3Next"])
def test_an_adapter_on_both_kinds_of_attention(tmp_path, family):
    save_model(tmp_path, family)
    modules = r".*_attn\.\w*proj\w*|.*shared_expert_gate"
    adapted = save_with_peft(tmp_path, tmp_path / "adapter", target_modules=modules)
    [engine] = Replica(tmp_path, tensor_parallel_size=2, max_loras=1).engines
    params = SamplingParams(max_tokens=1, return_logits=True)
    requests = engine.input_processor.requests(PROMPT, params, adapter=describe(tmp_path, tmp_path / "adapter"))
    [reply] = run_requests(engine, requests)
    with torch.no_grad():
        expected = adapted(torch.tensor([PROMPT])).logits[0, -1]
    assert_close(torch.tensor(reply.scores.logits), expected, atol=5e-4, rtol=0)


def test_a_sigmoid_output_gate_is_obeyed(tmp_path, monkeypatch):
    model = save_model(tmp_path, "Qwen3_5Text")
    edit_json(tmp_path / "config.json", output_gate_type="sigmoid")

    def gated_norm(norm, x, gate):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], norm.weight, 1e-6) * gate.sigmoid()

    monkeypatch.setattr(type(model.model.layers[0].linear_attn.norm), "forward", gated_norm)
    assert_close(our_logits(tmp_path), model(torch.tensor([PROMPT])).logits[0], atol=2e-4, rtol=0)


def test_a_text_config_is_overridden_key_by_key_and_served_without_a_processor(tmp_path):
    save_model(tmp_path, "Qwen3_5Text")
    text = json.loads((tmp_path / "config.json").read_text())
    text["rope_parameters"] |= {"rope_theta": 500.0, "mrope_section": [1, 1, 0]}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "mrope_section": [1, 1, 0]}
    checkpoint = Checkpoint(config_for(tmp_path, hf_overrides={"text_config": {"rope_parameters": yarn}}))
    assert checkpoint.max_model_len == 1024 and checkpoint.model_config.hf_config["rope_theta"] == 500.0
    assert checkpoint.vision is None and "without images" in checkpoint.notices[-1]


@pytest.mark.parametrize(
    "model_type",
    ["qwen4_exp", "qwen4", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "kimi_linear", "olmo_hybrid", "lfm3"],
)
def test_a_family_that_only_looks_alike_is_refused_by_name(tmp_path, model_type):
    config = {"model_type": model_type, "text_config": {"model_type": "qwen3_5_text"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=f"'{model_type}'. is not supported"):
        Checkpoint(config_for(tmp_path))
