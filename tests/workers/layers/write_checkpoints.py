"""Makes the checkpoints in stored/ with each format's own writer, from tiny random models.

    GPTQMODEL_CPU_WORKERS=2 python -m tests.workers.layers.write_checkpoints [NAME ...]

The writers need an environment of their own. The files came from llmcompressor 0.15.0, compressed-tensors 0.20.1,
auto-round 0.16.1, GPTQModel 7.7.0 and nvidia-modelopt 0.49.0, on a CPU with torch 2.13.0 and transformers 5.21.0.

Beside each checkpoint, sketches.safetensors has a `sketch` of every matrix as its writer dequantizes it.
"""

import copy
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import save_tokenizer
from tests.workers.layers.published import STORED, sketch

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "vocab_size": 288,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "tie_word_embeddings": True,
}
EXPERTS = {"family": "Qwen3Moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
KEPT_FILES = ("config.json", "model.safetensors", "quantize_config.json", "hf_quant_config.json")
CALIBRATION = torch.randint(200, (8, 64), generator=torch.Generator().manual_seed(0))


def save_source(folder, family="Qwen2", dtype=torch.float16, **overrides):
    config = getattr(transformers, f"{family}Config")(**SIZES | overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.state_dict().items():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.1)
            if name.endswith("_proj.weight"):  # rows of one sign put zero points at both ends of their range
                parameter[2].abs_()
                parameter[5].abs_().neg_()
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)


def modules_with(folder, suffix):
    """The tensors of each module that has one called `suffix`."""
    tensors = load_file(folder / "model.safetensors")
    for module in [name.removesuffix(f".{suffix}") for name in tensors if name.endswith(f".{suffix}")]:
        prefix = f"{module}."
        yield module, {name.removeprefix(prefix): one for name, one in tensors.items() if name.startswith(prefix)}


def llm_compressor(source, out, groups):
    """`groups` has the targets of each config group, its preset scheme, and what to change in that one's weights."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, dequantize, preset_name_to_scheme
    from compressed_tensors.utils.match import match_name
    from llmcompressor import model_free_ptq

    schemes = {}
    for index, (target, preset, changes) in enumerate(groups):
        scheme = schemes[f"group_{index}"] = preset_name_to_scheme(preset, [target])
        scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    ignore = ["lm_head", "re:.*embed_tokens", r"re:.*\.gate$"]
    model_free_ptq(source, out, config=QuantizationConfig(config_groups=schemes, ignore=ignore), device="cpu")

    written = QuantizationConfig(**json.loads((out / "config.json").read_text())["quantization_config"])
    for module, tensors in modules_with(out, "weight_scale"):
        scheme = next(
            scheme
            for scheme in written.config_groups.values()
            if scheme.targets == ["Linear"] or match_name(module, scheme.targets[0])
        )
        scale = tensors["weight_scale"]
        scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
        if "fp4" in scheme.format:  # whose `decompress` would round to bfloat16
            outputs, pairs = tensors["weight_packed"].shape
            levels = unpack_fp4_from_uint8(tensors["weight_packed"], outputs, 2 * pairs, torch.float32)
            global_scale = tensors.get("weight_global_scale")
            yield module, dequantize(levels, scale, args=scheme.weights, global_scale=global_scale)
        elif "mxfp8" in scheme.format:  # likewise
            yield module, dequantize(tensors["weight"], scale, args=scheme.weights)
        else:
            compressor = BaseCompressor.get_value_from_registry(scheme.format)
            yield module, compressor.decompress(tensors | {"weight_scale": scale}, scheme)["weight"]


def auto_round(source, out, format, **settings):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    rounder = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    rounder.quantize_and_save(str(out / "saved"), format=format)
    shutil.copytree(next((out / "saved").rglob("config.json")).parent, out, dirs_exist_ok=True)

    bits = settings["bits"]
    for module, tensors in modules_with(out, "qweight"):
        scales = tensors["scales"].float()
        if format == "auto_awq":
            yield module, dequantize_gemm(tensors["qweight"], tensors["qzeros"], scales, bits, settings["group_size"]).T
        else:
            inputs = len(tensors["qweight"]) * 32 // bits
            layer = QuantLinear(bits, settings["group_size"], inputs, scales.shape[1], bias=False)
            layer.qweight = tensors["qweight"]
            layer.qzeros = tensors["qzeros"]
            layer.scales = scales
            yield module, layer(torch.eye(inputs)).T


def gptq_model(source, out, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    batches = [{"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None]} for ids in CALIBRATION]
    model.quantize(batches, backend=BACKEND.TORCH)
    model.save(str(out))

    for module, layer in GPTQModel.load(str(out), device="cpu", backend=BACKEND.TORCH).model.named_modules():
        if hasattr(layer, "qweight"):
            stored = dict(modules_with(out, "qweight"))[module]
            layer.scales = stored["scales"].float()
            yield module, layer.dequantize_weight().T


def model_optimizer(source, out, preset, attention_preset=None):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    config = copy.deepcopy(getattr(quantization, preset))
    for rule in getattr(quantization, attention_preset)["quant_cfg"] if attention_preset else ():
        if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            config["quant_cfg"].append(rule | {"quantizer_name": f"*self_attn{rule['quantizer_name']}"})
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    quantization.quantize(model, config, lambda model: model(CALIBRATION))
    export_hf_checkpoint(model, export_dir=out)

    for module, tensors in modules_with(out, "weight_scale"):
        values = tensors["weight"]
        scale = tensors["weight_scale"]
        if "weight_scale_2" in tensors:
            packed = NVFP4QTensor((len(values), 2 * values.shape[1]), torch.float32, values)
            yield module, packed.dequantize(scale=scale, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16})
        elif scale.dtype == torch.uint8:
            yield module, MXFP8QTensor(values.shape, torch.float32, values).dequantize(scale=scale)
        elif preset == "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG":
            grid = scale.view(len(values) // 128, -1)
            packed = FP8QTensor(values.shape, torch.float32, values)
            yield module, packed.dequantize(scale=grid, block_sizes={-1: 128, -2: 128})
        else:
            yield module, FP8QTensor(values.shape, torch.float32, values).dequantize(scale=scale.view(-1, 1))


def compressed(*groups):
    return partial(llm_compressor, groups=groups)


BFLOAT16 = {"dtype": torch.bfloat16}
DYNAMIC = {
    r"-:.*\.k_proj": {},
    r"+:.*\.v_proj": {"bits": 8, "group_size": -1},
    r"+:.*\.o_proj": {"bits": 3, "sym": False},
    r"+:.*\.up_proj": {"bits": 2, "sym": False},
    r"+:.*\.down_proj": {"group_size": 128},
}
HEAD = {"lm_head": {"bits": 8, "sym": True, "desc_act": True}}
# A checkpoint's writer, and how its model differs from SIZES.
CHECKPOINTS = {
    "awq": (partial(auto_round, format="auto_awq", bits=4, group_size=64, sym=False), {}),
    "awq_experts": (partial(auto_round, format="auto_awq", bits=4, group_size=32, sym=False), EXPERTS),
    "gptq_auto_round": (partial(auto_round, format="auto_gptq", bits=4, group_size=32, sym=True), {}),
    "gptq_v1_asymmetric": (partial(gptq_model, bits=4, group_size=32, sym=False, desc_act=False), {}),
    "gptq_v2_asymmetric": (partial(gptq_model, bits=4, group_size=64, sym=False, desc_act=False, format="gptq_v2"), {}),
    "gptq_dynamic": (
        partial(gptq_model, bits=4, group_size=32, desc_act=False, act_group_aware=False, dynamic=DYNAMIC),
        {},
    ),
    "gptq_act_order": (
        partial(gptq_model, bits=4, group_size=32, sym=False, desc_act=True, lm_head=True, dynamic=HEAD),
        {"tie_word_embeddings": False},
    ),
    "ct_w4a16": (compressed(("Linear", "W4A16", {"group_size": 64})), BFLOAT16),
    "ct_w4a16_asymmetric_experts": (compressed(("Linear", "W4A16_ASYM", {"group_size": 32})), BFLOAT16 | EXPERTS),
    "ct_w8a8": (compressed(("Linear", "W8A8", {})), BFLOAT16),
    "ct_nvfp4": (compressed(("Linear", "NVFP4A16", {})), BFLOAT16),
    "ct_mxfp4": (compressed(("Linear", "MXFP4A16", {})), BFLOAT16),
    "ct_mixed_integers": (
        compressed(
            ("re:.*q_proj", "W8A16", {"strategy": "channel", "group_size": None}),
            ("re:.*k_proj", "W8A16", {"strategy": "group", "group_size": 32}),
            ("re:.*v_proj", "W8A8", {"symmetric": False}),
            ("re:.*o_proj", "W4A16_ASYM", {"group_size": 64, "num_bits": 3}),
            ("re:.*gate_proj", "W4A16_ASYM", {"strategy": "channel", "group_size": None}),
            ("re:.*up_proj", "W4A16", {"group_size": 32, "num_bits": 6}),
            ("re:.*down_proj", "W8A8", {"strategy": "group", "group_size": 32}),
        ),
        BFLOAT16,
    ),
    "ct_mixed_floats": (
        compressed(
            ("re:.*(q|k|v)_proj", "FP8_DYNAMIC", {}),
            ("re:.*o_proj", "FP8_BLOCK", {"block_structure": [32, 64]}),
            ("re:.*(gate|up)_proj", "NVFP4A16", {}),
            ("re:.*down_proj", "MXFP8A16", {}),
        ),
        BFLOAT16,
    ),
    "modelopt_nvfp4": (partial(model_optimizer, preset="NVFP4_DEFAULT_CFG"), BFLOAT16),
    "modelopt_mixed": (
        partial(model_optimizer, preset="W4A16_NVFP4_CFG", attention_preset="FP8_DEFAULT_CFG"),
        BFLOAT16,
    ),
    "modelopt_fp8_rows": (partial(model_optimizer, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"), BFLOAT16),
    "modelopt_fp8_blocks": (
        partial(model_optimizer, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
        BFLOAT16 | {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4},
    ),
    "modelopt_mxfp8": (partial(model_optimizer, preset="MXFP8_DEFAULT_CFG"), BFLOAT16),
}


def write(name):
    writer, model = CHECKPOINTS[name]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        out = Path(scratch, "out")
        save_source(source, **model)
        sketches = {module: sketch(matrix) for module, matrix in writer(source, out)}
        (STORED / name).mkdir(exist_ok=True)
        save_file(sketches, STORED / name / "sketches.safetensors")
        for file in KEPT_FILES:
            if (out / file).exists():
                shutil.copyfile(out / file, STORED / name / file)


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        write(name)
