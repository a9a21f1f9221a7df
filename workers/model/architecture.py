"""Reads config.json into the description that the decoder is built from, and refuses what it cannot run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import StartupError
from .rope import Rope, read_rope

Config = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """How a model family departs from the plain decoder. Its defaults for missing keys are those of transformers."""

    model_type: str
    defaults: Config
    biases: Callable[[Config], tuple[bool, bool, bool]]  # of the qkv, output and MLP projections
    windows: Callable[[Config], list[int | None]]
    head_norms: bool = False


def _qwen_windows(config: Config) -> list[int | None]:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    if kinds := config.get("layer_types"):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [window if layer >= config["max_window_layers"] else None for layer in range(config["num_hidden_layers"])]


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
FAMILIES = {
    "LlamaForCausalLM": Family(
        "llama",
        defaults={"max_position_embeddings": 2048},
        biases=lambda config: (config["attention_bias"], config["attention_bias"], config["mlp_bias"]),
        windows=lambda config: [None] * config["num_hidden_layers"],
    ),
    "MistralForCausalLM": Family(
        "mistral",
        defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        biases=lambda config: (False, False, False),
        windows=lambda config: [config["sliding_window"]] * config["num_hidden_layers"],
    ),
    "Qwen2ForCausalLM": Family("qwen2", _QWEN, biases=lambda config: (True, False, False), windows=_qwen_windows),
    "Qwen3ForCausalLM": Family(
        "qwen3",
        defaults=_QWEN | {"head_dim": 128},
        biases=lambda config: (config["attention_bias"], config["attention_bias"], False),
        windows=_qwen_windows,
        head_norms=True,
    ),
}
_DEFAULTS: Config = {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu", "rms_norm_eps": 1e-6}


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # for each layer; 0 sees everything
    norm_eps: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied_embeddings: bool
    dtype: str

    @property
    def kv_window(self) -> int:
        """How far back any layer looks, or 0 for all the way."""
        return max(self.windows) if all(self.windows) else 0


def read_architecture(config: Config) -> Architecture:
    family = _family_of(config)
    config = _DEFAULTS | family.defaults | config
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = (
            quantization.get("quant_method", "an unknown method") if isinstance(quantization, dict) else quantization
        )
        raise StartupError(f"the checkpoint is quantized with {method}, which is not supported; use a 16-bit one")
    if config["hidden_act"] not in ("silu", "swish"):
        raise StartupError(f"the activation {config['hidden_act']!r} is not supported, only silu")
    if config["model_type"] == "mistral" and config.get("layer_types"):
        raise StartupError("Mistral models with layer_types (Ministral) are not supported")
    for key in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"):
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise StartupError(f"config.json needs a positive whole number for {key}")
    query_heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or query_heads
    head_dim = config.get("head_dim") or config["hidden_size"] // query_heads
    if query_heads % kv_heads or head_dim % 2:
        raise StartupError(f"config.json has {query_heads} query and {kv_heads} KV heads of size {head_dim}: no fit")
    windows = tuple(window or 0 for window in family.windows(config))
    if len(windows) != config["num_hidden_layers"]:
        raise StartupError("config.json's layer_types and num_hidden_layers disagree")
    qkv_bias, output_bias, mlp_bias = family.biases(config)
    return Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=windows,
        norm_eps=config["rms_norm_eps"],
        rope=read_rope(config, head_dim),
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        mlp_bias=mlp_bias,
        head_norms=family.head_norms,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
    )


def _family_of(config: Config) -> Family:
    names = config.get("architectures") or []
    for name, family in FAMILIES.items():
        if config.get("model_type") == family.model_type and (name in names or not names):
            return family
    found = f"{', '.join(map(str, names))} (model_type {config.get('model_type')!r})".lstrip()
    raise StartupError(f"the architecture {found} is not supported; these are: {', '.join(FAMILIES)}")
