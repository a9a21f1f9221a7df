"""Qwen3.5, 3.6 and 3.8, and Qwen3-Next before them: Gated DeltaNet in most layers, and gated attention in the rest."""

from collections.abc import Callable
from dataclasses import replace

from ..checkpoint.model_config import (
    HFConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
    MTPConfig,
)
from ..checkpoint.recurrent_config import DeltaNetConfig
from ..core.errors import StartupError
from .hf_config import read_attention, read_layer_types, read_model
from .llama import LlamaForCausalLM, llama_layer, llama_settings
from .qwen3_moe import qwen_mlp

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "norm_offset": 1.0,  # a GGUF file has added it already
}
_MOE_DEFAULTS = _DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "decoder_sparse_step": 1,
    "norm_topk_prob": True,
}
_NEXT_DEFAULTS = _MOE_DEFAULTS | {"num_experts": 512, "num_experts_per_tok": 10, "packs_qkvz": True}
_SIGMOID_GATES = {"silu": False, "swish": False, "sigmoid": True}


class Qwen3_5ForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        mlp = MLPConfig(intermediate_size=config["intermediate_size"])
        return _describe(config, _delta_net(config), lambda index: mlp)


class Qwen3_5MoeForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = _MOE_DEFAULTS | hf_config
        # It has no dense layer, and so no size for one.
        fixed = {"intermediate_size": config["moe_intermediate_size"], "mlp_only_layers": (), "norm_topk_prob": True}
        config = llama_settings(config | fixed)
        return _describe(config, _delta_net(config), lambda index: _sparse_mlp(config, index))


class Qwen3NextForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_NEXT_DEFAULTS | hf_config)
        delta_net = replace(_delta_net(config), packs_qkvz=config["packs_qkvz"], packs_ba=True)
        return _describe(config, delta_net, lambda index: _sparse_mlp(config, index))


def _describe(
    config: HFConfig, delta_net: DeltaNetConfig, mlp_at: Callable[[int], MLPConfig | MoEConfig]
) -> ModelConfig:
    bias = config["attention_bias"]
    attention = read_attention(config, qkv_bias=bias, output_bias=bias, qk_norm=True, partial_rotary=True)
    attention = replace(attention, output_gate=config.get("attn_output_gate", True))
    layers = [
        llama_layer(index, attention if is_full else delta_net, mlp_at(index))
        for index, is_full in enumerate(_full_attention_layers(config))
    ]
    # Qwen3-Next's config says nothing of its module, so the weights tell whether there is one.
    mtp = MTPConfig(
        layers=(LayerConfig("mtp.layers.0", attention, layers[-1].mlp),),
        prefix="mtp",
        embedding_norm="pre_fc_norm_embedding",
        state_norm="pre_fc_norm_hidden",
        projection="fc",
        final_norm="norm",
        copies=("embed_tokens", "lm_head"),
    )
    return replace(read_model(config, layers, mtp), norm_offset=config["norm_offset"])


def _full_attention_layers(config: HFConfig) -> list[bool]:
    if not (layer_types := config.get("layer_types")):
        return [(index + 1) % config["full_attention_interval"] == 0 for index in range(config["num_hidden_layers"])]
    return read_layer_types(layer_types, {"full_attention": True, "linear_attention": False})


def _delta_net(config: HFConfig) -> DeltaNetConfig:
    gate = config.get("output_gate_type") or "silu"
    if gate not in _SIGMOID_GATES:
        raise StartupError(f"the output_gate_type {gate!r} is not supported; these are: {', '.join(_SIGMOID_GATES)}")
    return DeltaNetConfig(
        num_heads=config["linear_num_key_heads"],
        num_value_heads=config["linear_num_value_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        conv_size=config["linear_conv_kernel_dim"],
        sigmoid_gate=_SIGMOID_GATES[gate],
    )


def _sparse_mlp(config: HFConfig, index: int) -> MLPConfig | MoEConfig:
    mlp = qwen_mlp(config, index)
    if isinstance(mlp, MLPConfig):
        return mlp
    shared_expert = MLPConfig(intermediate_size=config["shared_expert_intermediate_size"], name="mlp.shared_expert")
    return replace(mlp, shared_expert=shared_expert, shared_expert_gate="mlp.shared_expert_gate")
