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
}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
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
        self.keys = self._model_keys() | tokenizer_keys(folder, self.config["vocab_size"])
        self.tensors = {}
        self._types = {"": types} if isinstance(types, str) else types
        weights = load_file(folder / "model.safetensors")
        for name, sources in self._sources(weights).items():
            converted = [self._convert(name, source, weights) for source in sources]
            data = np.stack([data for data, _ in converted]) if "_exps" in name else converted[0][0]
            self.tensors[name] = data, converted[0][1]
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
        if self.architecture == "glm4moe":
            keys["expert_weights_norm"] = config["norm_topk_prob"]
        own_keys = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        return {"general.architecture": self.architecture} | own_keys

    def _sources(self, weights):
        """For each tensor of the file, those of the folder that it holds."""
        [architecture] = [kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture]
        names = gguf.get_tensor_name_map(architecture, self.keys[f"{self.architecture}.block_count"])
        sources = {}
        for source in sorted(weights, key=lambda name: (len(name), name)):
            plain = EXPERT.sub(r"\1.\3", source).replace("correction_bias", "correction.bias")
            plain = re.sub(r"model\.(.*)block_sparse_moe\.experts", r"\1feed_forward.experts", plain)
            sources.setdefault(names.get_name(plain, (".weight", ".bias")), []).append(source)
        return sources

    def _convert(self, name, source, weights):
        values = weights[source]
        is_float = values.ndim == 1 or "gate_inp" in name
        type_name = "F32" if is_float else next(kind for part, kind in self._types.items() if part in name)
        data = quantized(values, type_name, zlib.crc32(source.encode()))
        weights[source] = gguf.dequantize(data, GGMLQuantizationType[type_name])
        if self.architecture == "llama" and re.search(r"attn_[qk]\.", name):
            halves = data.reshape(-1, 2, self.config["head_dim"] // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        return data, type_name


def save_twins(folder, family="Llama", types="F32", **overrides):
    if family in ("Qwen3Moe", "Glm4Moe"):
        overrides = {"moe_intermediate_size": 64, "norm_topk_prob": True} | overrides
    save_model(folder, family, torch.float32, **SIZES | overrides)
    save_tokenizer(folder)
    return Twins(folder, types)
