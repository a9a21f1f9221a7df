"""LFM2: a gated short convolution in most layers, and attention with head norms in the rest."""

from collections.abc import Callable
from dataclasses import replace

from ..checkpoint.model_config import HFConfig, MLPConfig, ModelConfig, MoEConfig
from ..checkpoint.recurrent_config import ShortConvConfig
from ..layers.embedding import load_embedding_and_head
from ..layers.norm import hidden_norm
from ..layers.weight_loader import WeightLoader
from .decoder import Decoder
from .hf_config import check_sizes, read_attention, read_model, recurrent_layers
from .llama import LlamaDecoderLayer, llama_layer

_DEFAULTS = {
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "conv_bias": False,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "num_dense_layers": 2,
    "use_expert_bias": True,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
_OLDER_KEYS = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
_MLP_NAMES = ("w1", "w3", "w2")


class Lfm2DecoderLayer(LlamaDecoderLayer):
    input_norm_name = "operator_norm"
    mlp_norm_name = "ffn_norm"


class Lfm2ForCausalLM(Decoder):
    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        embedding, head = load_embedding_and_head(model, loader)
        layers = [Lfm2DecoderLayer(model, layer, loader) for layer in model.layers]
        norm = hidden_norm("model.embedding_norm", model, loader)
        super().__init__(model, loader, embedding=embedding, layers=layers, norm=norm, head=head)

    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = _settings(hf_config)
        size = config["intermediate_size"]
        if config["block_auto_adjust_ff_dim"]:
            size = 2 * size // 3
            if config["block_ffn_dim_multiplier"] is not None:
                size = int(config["block_ffn_dim_multiplier"] * size)
                size += -size % config["block_multiple_of"]
        return _describe(config, lambda index: _mlp(size))


class Lfm2MoeForCausalLM(Lfm2ForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = _settings(hf_config)
        moe = MoEConfig(
            num_experts=config["num_experts"],
            intermediate_size=config["moe_intermediate_size"],
            top_k=config["num_experts_per_tok"],
            normalize=config["norm_topk_prob"],
            sigmoid=True,
            scale=float(config["routed_scaling_factor"]),
            name="feed_forward",
            choice_bias_name="expert_bias" if config["use_expert_bias"] else "",
            projection_names=_MLP_NAMES,
        )
        dense = _mlp(config["intermediate_size"])
        return _describe(config, lambda index: dense if index < config["num_dense_layers"] else moe)


def _settings(hf_config: HFConfig) -> HFConfig:
    config = _DEFAULTS | hf_config | {new: hf_config[old] for old, new in _OLDER_KEYS.items() if old in hf_config}
    check_sizes(config)
    return config | {"rms_norm_eps": config["norm_eps"]}


def _mlp(size: int) -> MLPConfig:
    return MLPConfig(intermediate_size=size, name="feed_forward", projection_names=_MLP_NAMES)


def _describe(config: HFConfig, mlp_at: Callable[[int], MLPConfig | MoEConfig]) -> ModelConfig:
    attention = replace(
        read_attention(config, qk_norm=True),
        projection_names=("q_proj", "k_proj", "v_proj", "out_proj"),
        qk_norm_names=("q_layernorm", "k_layernorm"),
    )
    conv = ShortConvConfig(channels=config["hidden_size"], conv_size=config["conv_L_cache"], bias=config["conv_bias"])
    if config.get("layer_types"):
        convolves = recurrent_layers(config["layer_types"])
    else:
        indices = range(config["num_hidden_layers"])
        convolves = [index not in (config.get("full_attn_idxs") or indices) for index in indices]
    layers = [llama_layer(index, conv if own else attention, mlp_at(index)) for index, own in enumerate(convolves)]
    return read_model(config, layers)
