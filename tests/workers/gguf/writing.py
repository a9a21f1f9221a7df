"""GGUF files that the `gguf` package names, quantizes and writes, laid out as llama.cpp's converter does."""

import json
import re
import zlib

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType, TokenType
from safetensors.numpy import load_file, save_file

from tests.tiny import save_model, save_tokenizer

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "glm4_moe": "glm4moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
MTP_PARTS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
# The package cannot quantize to these. For each: where its float16 scales lie, and how large its other factors get.
RANDOM_TYPES = {
    "Q2_K": ((80, 82), 20),
    "Q3_K": ((108,), 45),
    "Q4_K": ((0, 2), 300),
    "Q5_K": ((0, 2), 600),
    "Q6_K": ((208,), 1400),
    "IQ4_NL": ((0,), 70),
    "IQ4_XS": ((0,), 1300),
}
KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
HYBRID_SIZES = {"linear_value_head_dim": 16, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
EXPERT = re.compile(r"(.*experts)\.(\d+)\.(.*)")


def quantized(values, type_name, seed=0):
    """The bytes of `values` in that type, or random blocks of their shape and about their size."""
    kind = GGMLQuantizationType[type_name]
    if type_name not in RANDOM_TYPES:
        return gguf.quantize(values, kind)
    rng = np.random.default_rng(seed)
    data = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    offsets, reach = RANDOM_TYPES[type_name]
    for offset in offsets:
        scales = rng.normal(0, values.std() / reach, (len(blocks), 1)).astype(np.float16)
        blocks[:, offset : offset + 2] = scales.view(np.uint8)
    return data


def write_gguf(path, keys, tensors, **options):
    """`tensors` has each one's data and the name of its type. A key of None is left out."""
    keys = {key: value for key, value in keys.items() if value is not None}
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), **options)
    for key, value in keys.items():
        writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, (data, type_name) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokenizer_keys(folder, vocab_size=0, pre="gpt-2"):
    """Of a byte-level tokenizer."""
    spec = json.loads((folder / "tokenizer.json").read_text())
    tokens = {token: (text, TokenType.NORMAL) for text, token in spec["model"]["vocab"].items()}
    for added in spec["added_tokens"]:
        tokens[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    rows = [tokens.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(vocab_size or len(tokens))]
    special = gguf.SpecialVocab(folder, load_merges=True)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [text for text, _ in rows],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in rows],
        "tokenizer.ggml.merges": special.merges or None,
        "tokenizer.ggml.bos_token_id": special.special_token_ids.get("bos"),
        "tokenizer.ggml.eos_token_id": special.special_token_ids.get("eos"),
        "tokenizer.ggml.add_bos_token": special.add_special_token.get("bos"),
        "tokenizer.chat_template": special.chat_template,
    }


class Twins:
    """A folder's model as a GGUF file's keys and tensors. The folder's weights become the values that those hold."""

    def __init__(self, folder, types="F32"):
        """`types` is one for all matrices, or one for each part of a name, of which the first that fits is taken."""
        self.folder = folder
        self.config = json.loads((folder / "config.json").read_text())
        self.architecture = ARCHITECTURES.get(self.config["model_type"], self.config["model_type"])
        self._is_hybrid = "linear_num_key_heads" in self.config
        weights = load_file(folder / "model.safetensors")
        if "mtp.fc.weight" in weights:
            self.config["num_nextn_predict_layers"] = 1
        self.keys = self._model_keys() | tokenizer_keys(folder, self.config["vocab_size"])
        self.tensors = {}
        self._types = {"": types} if isinstance(types, str) else types
        for name, sources in self._sources(weights).items():
            converted = [self._convert(name, source, weights) for source in sources]
            data = np.stack([data for data, _ in converted]) if "_exps" in name else converted[0][0]
            self.tensors[name] = data, converted[0][1]
        for name in [name for name in self.tensors if "ssm_in" in name]:
            self._unpack_qkvz(name)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    def write(self, path, keys=None, tensors=None, **options):
        """With some keys and tensors changed, or dropped by None."""
        tensors = {name: tensor for name, tensor in (self.tensors | (tensors or {})).items() if tensor}
        path.parent.mkdir(parents=True, exist_ok=True)
        return write_gguf(path, self.keys | (keys or {}), tensors, **options)

    def _model_keys(self):
        config = self.config
        keys = {key: config[name] for key, names in KEYS.items() for name in names.split() if name in config}
        keys["block_count"] = config["num_hidden_layers"] + keys.get("nextn_predict_layers", 0)
        rope = config["rope_parameters"]
        keys["rope.freq_base"] = float(rope["rope_theta"])
        keys["rope.dimension_count"] = int(config["head_dim"] * rope.get("partial_rotary_factor", 1))
        if rope["rope_type"] in ("linear", "yarn"):
            keys["rope.scaling.type"] = rope["rope_type"]
            keys["rope.scaling.factor"] = rope["factor"]
            keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        if self._is_hybrid:
            keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        if self.architecture == "glm4moe":
            keys["expert_weights_norm"] = config["norm_topk_prob"]
        own_keys = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        return {"general.architecture": self.architecture} | own_keys

    def _sources(self, weights):
        """For each tensor of the file, those of the folder that it holds."""
        [architecture] = [kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture]
        names = gguf.get_tensor_name_map(architecture, self.keys[f"{self.architecture}.block_count"])
        mtp_names = gguf.get_tensor_name_map(
            gguf.MODEL_ARCH.GLM4_MOE, 8
        )  # the package lacks Qwen3.5's, which are alike
        sources = {}
        for source in sorted(weights, key=lambda name: (len(name), name)):
            plain = EXPERT.sub(r"\1.\3", source).replace("correction_bias", "correction.bias")
            plain = re.sub(r"model\.(.*)block_sparse_moe\.experts", r"\1feed_forward.experts", plain)
            last = f"model.layers.{self.config['num_hidden_layers']}"
            plain = plain.replace("dt_bias", "dt_proj.bias").replace("mtp.layers.0", last)
            plain = re.sub(r"^mtp\.(\w+)", lambda part, last=last: f"{last}.{MTP_PARTS[part[1]]}", plain)
            name = names.get_name(plain, (".weight", ".bias")) or mtp_names.get_name(plain, (".weight",))
            sources.setdefault(name, []).append(source)
        return sources

    def _convert(self, name, source, weights):
        values = weights[source]
        is_float = values.ndim == 1 or "gate_inp" in name or "conv1d" in name
        type_name = "F32" if is_float else next(kind for part, kind in self._types.items() if part in name)
        order = self._tiled_order(name, values.shape)
        data = quantized(values[order], type_name, zlib.crc32(source.encode()))
        values[order] = gguf.dequantize(data, GGMLQuantizationType[type_name])
        if name.endswith("ssm_a"):
            data = -np.exp(data)
        elif self._is_hybrid and name.endswith("norm.weight") and "ssm_norm" not in name:
            data = data + 1
        elif "conv1d" in name or "gate_inp_shexp" in name:
            data = data.squeeze()
        if self.architecture in ("llama", "smollm3") and re.search(r"attn_[qk]\.", name):
            halves = data.reshape(-1, 2, self.config["head_dim"] // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        return data, type_name

    def _tiled_order(self, name, shape):
        """The index that puts every key head's first value head first."""
        if "qwen35" not in self.architecture or not re.search(r"attn_(qkv|gate)|ssm_(?!norm)", name):
            return np.arange(shape[0])
        heads, value_heads = self.config["linear_num_key_heads"], self.config["linear_num_value_heads"]
        first = 2 * heads * self.config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
        order = np.arange(shape["ssm_out" in name])
        order[first:] = order[first:].reshape(heads, value_heads // heads, -1).swapaxes(0, 1).flatten()
        return np.ix_(np.arange(shape[0]), order) if "ssm_out" in name else order

    def _unpack_qkvz(self, name):
        data, type_name = self.tensors.pop(name)
        by_head = data.reshape(self.config["linear_num_key_heads"], -1, data.shape[1])
        key_dim = self.config["linear_key_head_dim"]
        parts = np.split(by_head, [key_dim, 2 * key_dim, key_dim + by_head.shape[1] // 2], 1)
        *qkv, z = (part.reshape(-1, data.shape[1]) for part in parts)
        self.tensors[name.replace("ssm_in", "attn_qkv")] = np.concatenate(qkv), type_name
        self.tensors[name.replace("ssm_in", "attn_gate")] = z, type_name


def save_twins(folder, family="Llama", types="F32", **overrides):
    if family in ("Qwen3Moe", "Glm4Moe"):
        overrides = {"moe_intermediate_size": 64, "norm_topk_prob": True} | overrides
    if family.startswith(("Qwen3_5", "Qwen3Next")):
        overrides = HYBRID_SIZES | overrides
    save_model(folder, family, torch.float32, **SIZES | overrides)
    save_tokenizer(folder)
    return Twins(folder, types)
