"""A model's sizes and the shapes of its layers, as its family describes them before any weights are fetched."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ...parallel.layout import ParallelConfig
from ..core.errors import StartupError
from .rope import Rope

HFConfig = dict[str, Any]
"""The content of a config.json."""

Projections = dict[str, tuple[int, int]]
"""The outputs and inputs of linear layers, by name."""


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    window: int = 0  # 0 sees everything
    scale: float | None = None  # of the scores; head_dim ** -0.5 if not given
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    name: str = "self_attn"
    projection_names: tuple[str, str, str, str] = ("q_proj", "k_proj", "v_proj", "o_proj")
    qk_norm_names: tuple[str, str] = ("q_norm", "k_norm")

    def projections(self, hidden_size: int) -> Projections:
        query, key, value, output = (f"{self.name}.{name}" for name in self.projection_names)
        query_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        return {
            query: (query_size, hidden_size),
            key: (kv_size, hidden_size),
            value: (kv_size, hidden_size),
            output: (hidden_size, query_size),
        }


@dataclass(frozen=True, kw_only=True)
class MLPConfig:
    intermediate_size: int
    activation: Literal["silu", "gelu"] = "silu"  # of the gate; GELU is the tanh approximation
    bias: bool = False
    name: str = "mlp"
    projection_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def projections(self, hidden_size: int) -> Projections:
        gate, up, down = (f"{self.name}.{name}" for name in self.projection_names)
        return {
            gate: (self.intermediate_size, hidden_size),
            up: (self.intermediate_size, hidden_size),
            down: (hidden_size, self.intermediate_size),
        }


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """A mixture of SwiGLU experts. `top_k` and the five fields after it are those of the kernels' `Routing`."""

    num_experts: int
    intermediate_size: int  # of each expert
    top_k: int
    normalize: bool = True
    sigmoid: bool = False  # such a router also has a bias, for choosing
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    shared_expert: MLPConfig | None = None  # that every token passes through; its name is within the layer
    name: str = "mlp"
    projection_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def __post_init__(self) -> None:
        counts = (self.num_experts, self.intermediate_size, self.top_k, self.groups, self.top_groups)
        if not all(isinstance(count, int) and count > 0 for count in counts):
            raise StartupError(
                "config.json needs positive whole numbers for the experts' count, size, top-k and groups"
            )
        group_size, rest = divmod(self.num_experts, self.groups)
        if rest or self.top_groups > self.groups or self.top_k > group_size * self.top_groups:
            raise StartupError(
                f"config.json picks {self.top_k} of {self.num_experts} experts "
                f"from {self.top_groups} of {self.groups} groups: no fit"
            )

    def projections(self, hidden_size: int) -> Projections:
        return self.shared_expert.projections(hidden_size) if self.shared_expert else {}


@dataclass(frozen=True)
class LayerConfig:
    prefix: str  # of its tensors' names
    attention: AttentionConfig
    mlp: MLPConfig | MoEConfig


@dataclass(frozen=True, kw_only=True)
class MTPConfig:
    """The multi-token prediction modules that config.json speaks of. The checkpoint may have dropped them."""

    layers: tuple[LayerConfig, ...]  # one for each module, whose other parts share its prefix
    embedding_norm: str
    state_norm: str
    projection: str
    final_norm: str
    state_first: bool = False  # in the projection's input
    zeroes_first_embedding: bool = False
    copies: tuple[str, ...] = ()  # of the target's tensors


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    context_length: int
    dtype: str
    norm_eps: float
    tied_embeddings: bool
    has_head: bool  # an embedding model may be saved without one
    layers: tuple[LayerConfig, ...]
    mtp: MTPConfig | None = None
    embedding_name: str = "model.embed_tokens"
    head_name: str = "lm_head"
    hf_config: HFConfig = field(repr=False, compare=False)  # with the family's defaults, for keys that only it reads

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(layer.attention.window for layer in self.layers)

    @property
    def kv_window(self) -> int:
        """How far back any layer looks, or 0 for all the way."""
        return max(self.windows) if all(self.windows) else 0

    @property
    def mixed_window(self) -> int:
        """The widest window of a model that also has layers with none, or else 0."""
        return 0 if all(self.windows) else max(self.windows)

    @property
    def mtp_layers(self) -> tuple[LayerConfig, ...]:
        return self.mtp.layers if self.mtp else ()

    @property
    def projections(self) -> Projections:
        """The linear layers that a LoRA adapter may change: attention's and the dense MLPs'."""
        return {
            f"{layer.prefix}.{name}": shape
            for layer in self.layers
            for part in (layer.attention, layer.mlp)
            for name, shape in part.projections(self.hidden_size).items()
        }

    def fit(self, layout: ParallelConfig) -> ParallelConfig:
        """The layout as it applies to this model: a dense one has no experts to spread."""
        num_heads = min(layer.attention.num_heads for layer in self.layers)
        if layout.tp > num_heads:
            raise StartupError(f"tensor_parallel_size is {layout.tp}, but the model has {num_heads} heads")
        mlps = [layer.mlp for layer in self.layers + self.mtp_layers]
        num_experts = min((mlp.num_experts for mlp in mlps if isinstance(mlp, MoEConfig)), default=0)
        if not num_experts:
            return ParallelConfig(layout.tp, layout.dp)
        if layout.expert_parallel and layout.ranks > num_experts:
            raise StartupError(f"the model's {num_experts} experts cannot be spread over {layout.ranks} ranks")
        return layout
