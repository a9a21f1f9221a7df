"""Reads config.json into the description that the decoder is built from, and refuses what it cannot run."""

from dataclasses import dataclass

from ...parallel.layout import ParallelConfig
from ..core.errors import StartupError
from .families import FAMILIES, Config, Family, MoEConfig, MtpFormat
from .rope import Rope, read_rope
from .vision_families import VISION_FAMILIES

_DEFAULTS: Config = {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu", "rms_norm_eps": 1e-6}


@dataclass(frozen=True)
class ModelConfig:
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
    has_head: bool  # an embedding model may be saved without one
    dtype: str
    mixture: MoEConfig | None
    mtp: MtpFormat | None
    mtp_modules: int  # that config.json speaks of; the checkpoint may have dropped them

    @property
    def mtp_prefixes(self) -> list[str]:
        prefix = self.mtp.prefix if self.mtp else ""
        layers = len(self.windows)
        return [prefix.format(module=module, layer=layers + module) for module in range(self.mtp_modules)]

    @property
    def kv_window(self) -> int:
        """How far back any layer looks, or 0 for all the way."""
        return max(self.windows) if all(self.windows) else 0

    def fit(self, layout: ParallelConfig) -> ParallelConfig:
        """The layout as it applies to this model: a dense one has no experts to spread."""
        if layout.tp > self.query_heads:
            raise StartupError(f"tensor_parallel_size is {layout.tp}, but the model has {self.query_heads} heads")
        if self.mixture is None:
            return ParallelConfig(layout.tp, layout.dp)
        if layout.expert_parallel and layout.ranks > self.mixture.experts:
            raise StartupError(f"the model's {self.mixture.experts} experts cannot be spread over {layout.ranks} ranks")
        return layout


def read_model_config(config: Config) -> ModelConfig:
    family = _family_of(config)
    config = _DEFAULTS | family.defaults | config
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
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        raise StartupError("models whose attention looks both ways are not supported")
    tied = bool(config.get("tie_word_embeddings"))
    has_head = tied or not any(name.endswith("Model") for name in config.get("architectures") or ())
    qkv_bias, output_bias, mlp_bias = family.biases(config)
    return ModelConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=windows,
        norm_eps=config["rms_norm_eps"],
        rope=read_rope(config, head_dim, family.partial_rotary),
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        mlp_bias=mlp_bias,
        head_norms=family.head_norms(config),
        tied_embeddings=tied or not has_head,  # the embedding stands in for a head that is missing
        has_head=has_head,
        dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
        mixture=_checked(family.mixture(config)),
        mtp=family.mtp,
        mtp_modules=_mtp_modules(config) if family.mtp else 0,
    )


def _mtp_modules(config: Config) -> int:
    count = config.get("num_mtp_layers", config.get("num_nextn_predict_layers")) or 0
    if not isinstance(count, int) or not 0 <= count <= 16:
        raise StartupError("config.json needs a whole number up to 16 for num_nextn_predict_layers")
    return count


def _checked(mixture: MoEConfig | None) -> MoEConfig | None:
    if mixture is None:
        return None
    counts = (mixture.experts, mixture.expert_size, mixture.top_k, mixture.groups, mixture.top_groups)
    if not all(isinstance(count, int) and count > 0 for count in counts):
        raise StartupError("config.json needs positive whole numbers for the experts' count, size, top-k and groups")
    group_size, rest = divmod(mixture.experts, mixture.groups)
    if rest or mixture.top_groups > mixture.groups or mixture.top_k > group_size * mixture.top_groups:
        raise StartupError(
            f"config.json picks {mixture.top_k} of {mixture.experts} experts "
            f"from {mixture.top_groups} of {mixture.groups} groups: no fit"
        )
    return mixture


def _family_of(config: Config) -> Family:
    names = config.get("architectures") or []
    for name, family in FAMILIES.items():
        spellings = {name, name.replace("ForCausalLM", "Model")}
        if config.get("model_type") == family.model_type and (spellings.intersection(names) or not names):
            return family
    found = f"{', '.join(map(str, names))} (model_type {config.get('model_type')!r})".lstrip()
    known = ", ".join([*FAMILIES, *VISION_FAMILIES])
    raise StartupError(f"the architecture {found} is not supported; these are: {known}")
