"""How each model family departs from the plain decoder. Defaults for missing keys are those of transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class MoEConfig:
    """The layers whose MLP is a mixture of experts. The routing fields are those of the kernels' `Routing`."""

    layers: tuple[int, ...]
    experts: int
    expert_size: int
    top_k: int
    normalize: bool = True
    sigmoid: bool = False  # such a router also has a bias, for choosing
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    shared_size: int = 0  # of an expert that every token passes through
    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class MtpFormat:
    """Where a family keeps its multi-token prediction modules, and what it calls their parts."""

    prefix: str  # of module {module}, which may be counted as layer {layer}
    embedding_norm: str
    state_norm: str
    projection: str
    final_norm: str
    state_first: bool = False  # in the projection's input
    zeroes_first_embedding: bool = False
    copies: tuple[str, ...] = ()  # of the target's own tensors


def _every_layer(config: Config, window: int | None) -> list[int | None]:
    return [window] * config["num_hidden_layers"]


@dataclass(frozen=True)
class Family:
    model_type: str
    defaults: Config
    biases: Callable[[Config], tuple[bool, bool, bool]] = lambda _: (False, False, False)  # of qkv, output and MLP
    windows: Callable[[Config], list[int | None]] = lambda config: _every_layer(config, None)
    head_norms: Callable[[Config], bool] = lambda _: False
    mixture: Callable[[Config], MoEConfig | None] = lambda _: None
    partial_rotary: bool = False
    mtp: MtpFormat | None = None


def _qwen_window(config: Config) -> int | None:
    return config["sliding_window"] if config.get("use_sliding_window") else None


def _qwen_windows(config: Config) -> list[int | None]:
    window = _qwen_window(config)
    if kinds := config.get("layer_types"):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [window if layer >= config["max_window_layers"] else None for layer in range(config["num_hidden_layers"])]


def _qwen_mixture(config: Config) -> MoEConfig | None:
    step = config["decoder_sparse_step"]
    dense = config.get("mlp_only_layers") or ()
    layers = tuple(layer for layer in range(step - 1, config["num_hidden_layers"], step) if layer not in dense)
    experts = config.get("num_local_experts", config["num_experts"])
    size = config["moe_intermediate_size"]
    top_k = config["num_experts_per_tok"]
    return MoEConfig(layers, experts, size, top_k, bool(config.get("norm_topk_prob"))) if experts else None


def _mixtral_mixture(config: Config) -> MoEConfig:
    return MoEConfig(
        layers=tuple(range(config["num_hidden_layers"])),
        experts=config["num_local_experts"],
        expert_size=config["intermediate_size"],
        top_k=config["num_experts_per_tok"],
        module="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )


def _glm_mixture(config: Config) -> MoEConfig:
    return MoEConfig(
        layers=tuple(range(config.get("first_k_dense_replace", 1), config["num_hidden_layers"])),
        experts=config["n_routed_experts"],
        expert_size=config["moe_intermediate_size"],
        top_k=config["num_experts_per_tok"],
        normalize=config.get("norm_topk_prob", True),
        sigmoid=True,
        scale=float(config.get("routed_scaling_factor", 1.0)),
        groups=config.get("n_group") or 1,
        top_groups=config.get("topk_group") or 1,
        shared_size=config["moe_intermediate_size"] * config["n_shared_experts"],
    )


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_QWEN_MOE = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1}
_GLM_MOE = {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "n_shared_experts": 1}

FAMILIES = {
    "LlamaForCausalLM": Family(
        "llama",
        defaults={"max_position_embeddings": 2048},
        biases=lambda config: (config["attention_bias"], config["attention_bias"], config["mlp_bias"]),
    ),
    "MistralForCausalLM": Family(
        "mistral",
        defaults=_MISTRAL | {"sliding_window": 4096},
        windows=lambda config: _every_layer(config, config["sliding_window"]),
    ),
    "MixtralForCausalLM": Family(
        "mixtral",
        defaults=_MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
        windows=lambda config: _every_layer(config, config.get("sliding_window")),
        mixture=_mixtral_mixture,
    ),
    "Qwen2ForCausalLM": Family("qwen2", _QWEN, biases=lambda _: (True, False, False), windows=_qwen_windows),
    "Qwen3ForCausalLM": Family(
        "qwen3",
        defaults=_QWEN | {"head_dim": 128},
        biases=lambda config: (config["attention_bias"], config["attention_bias"], False),
        windows=_qwen_windows,
        head_norms=lambda _: True,
    ),
    "Qwen3MoeForCausalLM": Family(
        "qwen3_moe",
        defaults=_QWEN | _QWEN_MOE | {"num_key_value_heads": 4},
        biases=lambda config: (config["attention_bias"], config["attention_bias"], False),
        windows=lambda config: _every_layer(config, _qwen_window(config)),
        head_norms=lambda _: True,
        mixture=_qwen_mixture,
    ),
    "Glm4MoeForCausalLM": Family(
        "glm4_moe",
        defaults=_MISTRAL
        | _GLM_MOE
        | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "num_nextn_predict_layers": 1},
        biases=lambda config: (config["attention_bias"], False, False),
        head_norms=lambda config: bool(config.get("use_qk_norm")),
        mixture=_glm_mixture,
        partial_rotary=True,
        mtp=MtpFormat(
            "model.layers.{layer}",
            "enorm",
            "hnorm",
            "eh_proj",
            "shared_head.norm",
            copies=("embed_tokens", "shared_head.head"),
        ),
    ),
    "MiMoForCausalLM": Family(
        "mimo",
        defaults=_QWEN,
        biases=lambda _: (True, False, False),
        windows=_qwen_windows,
        mtp=MtpFormat(
            "model.mtp_layers.{module}",
            "token_layernorm",
            "hidden_layernorm",
            "input_proj",
            "final_layernorm",
            state_first=True,
            zeroes_first_embedding=True,
        ),
    ),
}
