"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention with no positions, an MLP or experts alone."""

from dataclasses import replace

from torch import Tensor

from ..checkpoint.model_config import HFConfig, LayerConfig, MLPConfig, ModelConfig, MoEConfig
from ..checkpoint.recurrent_config import Mamba2Config
from ..core.errors import StartupError
from ..layers.decoder_layer import build_attention
from ..layers.embedding import load_embedding_and_head
from ..layers.forward_batch import ForwardBatch
from ..layers.moe import build_mlp
from ..layers.norm import hidden_norm
from ..layers.weight_loader import WeightLoader
from .decoder import Decoder
from .glm4_moe import sigmoid_moe
from .hf_config import check_sizes, read_attention, read_model, read_step_limits, recurrent_layers

_DEFAULTS: HFConfig = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": False,
    "mlp_bias": False,
    "use_bias": False,
    "mlp_hidden_act": "relu2",
    "layer_norm_epsilon": 1e-5,
    "ssm_state_size": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
_OLDER_KEYS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


class NemotronHLayer:
    def __init__(self, model: ModelConfig, config: LayerConfig, loader: WeightLoader) -> None:
        self.input_norm = hidden_norm(f"{config.prefix}.norm", model, loader)
        self.attention = build_attention(model, config.attention, config.prefix, loader) if config.attention else None
        self.mlp = build_mlp(model, config.mlp, config.prefix, loader) if config.mlp else None

    def forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        mixer = self.attention or self.mlp
        assert mixer is not None
        return mixer.forward(x, batch)


class NemotronHForCausalLM(Decoder):
    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        embedding, head = load_embedding_and_head(model, loader)
        layers = [NemotronHLayer(model, layer, loader) for layer in model.layers]
        norm = hidden_norm("model.norm_f", model, loader)
        loader.weights.leave("mtp.")
        super().__init__(model, loader, embedding=embedding, layers=layers, norm=norm, head=head)

    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = _DEFAULTS | hf_config | {new: hf_config[old] for old, new in _OLDER_KEYS.items() if old in hf_config}
        if config["mlp_hidden_act"] != "relu2":
            raise StartupError(f"the activation {config['mlp_hidden_act']!r} is not supported, only relu2")
        kinds = config.get("layers_block_type") or [_LETTERS.get(one, one) for one in config["hybrid_override_pattern"]]
        config |= {"num_hidden_layers": len(kinds), "rms_norm_eps": config["layer_norm_epsilon"]}
        check_sizes(config)
        layers = [_layer(config, f"model.layers.{index}", kind) for index, kind in enumerate(kinds)]
        return replace(read_model(config, layers), embedding_name="model.embeddings")


def _layer(config: HFConfig, prefix: str, kind: str) -> LayerConfig:
    mlp = MLPConfig(intermediate_size=config["intermediate_size"], activation="relu2", bias=config["mlp_bias"])
    if kind == "mlp":
        return LayerConfig(prefix, None, replace(mlp, name="mixer"))
    if kind == "moe":
        return LayerConfig(prefix, None, _moe(config, mlp))
    if recurrent_layers([kind])[0]:
        return LayerConfig(prefix, _mamba(config), None)
    bias = config["attention_bias"]
    attention = read_attention(config | {"partial_rotary_factor": 1}, qkv_bias=bias, output_bias=bias)
    return LayerConfig(prefix, replace(attention, rope=attention.rope.unrotated(), name="mixer"), None)


def _mamba(config: HFConfig) -> Mamba2Config:
    return Mamba2Config(
        num_value_heads=config["mamba_num_heads"],
        num_groups=config["n_groups"],
        key_dim=config["ssm_state_size"],
        value_dim=config["mamba_head_dim"],
        conv_size=config["conv_kernel"],
        conv_bias=config["use_conv_bias"],
        bias=config["use_bias"],
        step_limits=read_step_limits(config),
        name="mixer",
    )


def _moe(config: HFConfig, mlp: MLPConfig) -> MoEConfig:
    shared = replace(mlp, intermediate_size=config["moe_shared_expert_intermediate_size"], name="mixer.shared_experts")
    latent_size = config.get("moe_latent_size") or 0
    return replace(sigmoid_moe(config), activation="relu2", latent_size=latent_size, shared_expert=shared, name="mixer")
