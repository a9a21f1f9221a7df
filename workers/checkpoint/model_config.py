"""A model's sizes and the shapes of its layers, as its family describes them before any weights are fetched."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ...parallel.layout import ParallelConfig
from ..core.errors import StartupError
from .recurrent_config import Projections, RecurrentConfig
from .rope import Rope

HFConfig = dict[str, Any]
"""The content of a config.json."""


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
    qk_norm_across_heads: bool = False  # in place of `qk_norm`, which is over each head
    value_norm: bool = False  # beside `qk_norm`, with no weight
    values_are_keys: bool = False  # before their norms: there is no projection for values
    kv_source: str = ""  # the attention whose KV it reads. It then has only queries.
    sinks: bool = False
    looks_ahead: bool = False  # a token of an image sees all of that image
    query_growth: tuple[float, int] | None = None  # queries are scaled by 1 + a * ln(1 + position // b)
    output_gate: bool = False  # the query's projection has each head's query, and then the logits of its gate
    name: str = "self_attn"
    projection_names: tuple[str, str, str, str] = ("q_proj", "k_proj", "v_proj", "o_proj")
    joined_qkv_name: str = ""  # of one projection in place of the first three
    qk_norm_names: tuple[str, str] = ("q_norm", "k_norm")

    def projections(self, hidden_size: int) -> Projections:
        query, key, value, output = (f"{self.name}.{name}" for name in self.projection_names)
        query_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        sizes = {query: query_size * (1 + self.output_gate), key: kv_size, value: kv_size}
        if self.joined_qkv_name:
            sizes = {f"{self.name}.{self.joined_qkv_name}": sum(sizes.values())}
        elif self.kv_source or self.values_are_keys:
            sizes = {name: sizes[name] for name in ((query,) if self.kv_source else (query, key))}
        return {name: (size, hidden_size) for name, size in sizes.items()} | {output: (hidden_size, query_size)}


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(AttentionConfig):
    """To the cache it is one KV head, whose `head_dim` is the latent and then the key's rotated part."""

    latent_dim: int
    plain_dim: int  # of each head's query and key, before the rotated part
    value_dim: int
    query_rank: int = 0  # 0 has a single projection for the queries
    rotates_neighbours: bool = True

    @property
    def rotary_dim(self) -> int:
        return self.head_dim - self.latent_dim

    def projections(self, hidden_size: int) -> Projections:
        """But for kv_b_proj, which is taken apart."""
        query_size = self.num_heads * (self.plain_dim + self.rotary_dim)
        shapes = {"q_proj": (query_size, hidden_size)}
        if self.query_rank:
            shapes = {"q_a_proj": (self.query_rank, hidden_size), "q_b_proj": (query_size, self.query_rank)}
        shapes["kv_a_proj_with_mqa"] = self.head_dim, hidden_size
        shapes["o_proj"] = hidden_size, self.num_heads * self.value_dim
        return {f"{self.name}.{name}": shape for name, shape in shapes.items()}


@dataclass(frozen=True, kw_only=True)
class MLPConfig:
    intermediate_size: int
    activation: Literal["silu", "gelu", "relu2"] = "silu"  # GELU is the tanh approximation; relu2 has no gate
    bias: bool = False
    name: str = "mlp"
    projection_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    joined_gate_up_name: str = ""  # of one projection in place of the first two

    def projections(self, hidden_size: int) -> Projections:
        gate, up, down = (f"{self.name}.{name}" for name in self.projection_names)
        inward = dict.fromkeys(
            (up,) if self.activation == "relu2" else (gate, up), (self.intermediate_size, hidden_size)
        )
        if self.joined_gate_up_name:
            inward = {f"{self.name}.{self.joined_gate_up_name}": (2 * self.intermediate_size, hidden_size)}
        return inward | {down: (hidden_size, self.intermediate_size)}


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """A mixture of MLPs. `top_k` and the six fields after it are those of the kernels' `Routing`."""

    num_experts: int
    intermediate_size: int  # of each expert
    top_k: int
    normalize: bool = True
    sigmoid: bool = False
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    biases_logits: bool = False
    activation: Literal["silu", "gelu", "clamped_swiglu", "relu2"] = "silu"
    activation_limit: float = 0.0
    bias: bool = False  # of the experts' projections
    latent_size: int = 0  # if the experts work between two projections, to this size and back
    shared_expert: MLPConfig | None = None  # that every token passes through; its name is within the layer
    shared_expert_gate: str = ""  # the name of a projection to one number, whose sigmoid scales that expert
    name: str = "mlp"  # of the module that has `experts` and the next three; "" is the layer itself
    router_name: str = "gate"
    choice_bias_name: str = "gate.e_score_correction_bias"  # of a sigmoid router, unless it has none
    expert_scales_name: str = ""  # of a factor for each expert's output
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
        gate = {self.shared_expert_gate: (1, hidden_size)} if self.shared_expert_gate else {}
        return self.shared_expert.projections(hidden_size) | gate if self.shared_expert else {}


@dataclass(frozen=True)
class LayerConfig:
    prefix: str  # of its tensors' names
    attention: AttentionConfig | RecurrentConfig | None
    mlp: MLPConfig | MoEConfig | None


@dataclass(frozen=True, kw_only=True)
class MTPConfig:
    """The multi-token prediction modules that config.json speaks of. The checkpoint may have dropped them."""

    layers: tuple[LayerConfig, ...]  # one for each module
    prefix: str = ""  # of all of a lone module's tensors. By default, a module's other parts have its layer's.
    embedding_norm: str
    state_norm: str
    projection: str
    final_norm: str
    state_first: bool = False  # in the projection's input
    zeroes_first_embedding: bool = False
    copies: tuple[str, ...] = ()  # of the target's tensors

    @property
    def prefixes(self) -> list[str]:
        """Of each module."""
        return [self.prefix or layer.prefix for layer in self.layers]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    context_length: int
    dtype: str
    norm_eps: float
    norm_offset: float = 0.0  # as in `RMSNorm`
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # logits become cap * tanh(logits / cap)
    tied_embeddings: bool
    has_head: bool  # an embedding model may be saved without one
    head_bias: bool = False
    layers: tuple[LayerConfig, ...]
    mtp: MTPConfig | None = None
    embedding_name: str = "model.embed_tokens"
    head_name: str = "lm_head"
    foreign_parameters: int = 0  # of a model that runs through transformers, whose `layers` have only attention
    hf_config: HFConfig = field(repr=False, compare=False)  # with the family's defaults, for keys that only it reads

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attentions(self) -> list[AttentionConfig]:
        """Of the layers that have KV."""
        return [layer.attention for layer in self.layers if isinstance(layer.attention, AttentionConfig)]

    @property
    def is_foreign(self) -> bool:
        return self.foreign_parameters > 0

    @property
    def is_hybrid(self) -> bool:
        """Whether other layers have a recurrent state."""
        return any(isinstance(layer.attention, RecurrentConfig) for layer in self.layers)

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(attention.window for attention in self.attentions)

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
            for part in filter(None, (layer.attention, layer.mlp))
            for name, shape in part.projections(self.hidden_size).items()
        }

    def fit(self, layout: ParallelConfig) -> ParallelConfig:
        """The layout as it applies to this model: a dense one has no experts to spread."""
        if self.is_foreign and layout.tp > 1:
            raise StartupError("a model that runs through transformers needs a tensor_parallel_size of 1")
        num_heads = min(layer.attention.num_heads for layer in self.layers if layer.attention)
        if layout.tp > num_heads:
            raise StartupError(f"tensor_parallel_size is {layout.tp}, but the model has {num_heads} heads")
        mlps = [layer.mlp for layer in self.layers + self.mtp_layers]
        num_experts = min((mlp.num_experts for mlp in mlps if isinstance(mlp, MoEConfig)), default=0)
        if not num_experts:
            return ParallelConfig(layout.tp, layout.dp)
        if layout.expert_parallel and layout.ranks > num_experts:
            raise StartupError(f"the model's {num_experts} experts cannot be spread over {layout.ranks} ranks")
        return layout
