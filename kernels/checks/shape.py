"""The sizes and types of a model that decide which kernels get compiled for it."""

from dataclasses import dataclass
from typing import Literal

import torch

from ..interface import Activation, KVShape, Routing
from ..states import StateShape

Quantization = Literal["none", "int4", "int8", "fp8"]


@dataclass(frozen=True)
class ExpertShape:
    count: int  # that the router chooses among
    held: int  # on this rank
    inner: int
    routing: Routing
    activation: Activation = "silu"
    biases: bool = False
    output_scales: bool = False
    hidden: int = 0  # if it is not the model's


@dataclass(frozen=True, kw_only=True)
class KernelShape:
    """Heads and inner sizes are one rank's share."""

    dtype: torch.dtype
    query_heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    vocab_shards: int = 1
    rotary_dim: int | None = None  # all of a head, if not given
    head_norms: bool = False
    window: int = 0
    scale: float | None = None  # of attention scores
    activation: Literal["silu", "gelu", "relu2"] = "silu"
    quantization: Quantization = "none"
    scale_group: int = 0  # inputs of a quantized weight that share a scale; 0 is all
    kv_dtype: torch.dtype | None = None  # of an 8-bit cache
    experts: ExpertShape | None = None
    output_gate: bool = False  # of attention
    value_norm: bool = False
    shares_kv: bool = False
    sinks: bool = False
    states: StateShape | None = None  # of a recurrent layer
    selective_scan: bool = False  # in it, in place of the delta rule
    latent_dim: int = 0  # as in `KVShape`
    looks_ahead: bool = False  # within an image

    @property
    def head_quantization(self) -> Quantization:
        return "int8" if self.quantization == "int4" else self.quantization

    @property
    def query_width(self) -> int:
        return self.query_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return (self.query_heads + 2 * self.kv_heads) * self.head_dim

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each dense product."""
        hidden = self.hidden_size
        inner = self.intermediate_size
        halves = 1 if self.activation == "relu2" else 2
        return {
            "qkv": (self.qkv_width, hidden),
            "output": (hidden, self.query_width),
            **({} if self.experts else {"gate_up": (halves * inner, hidden), "down": (hidden, inner)}),
            "head": (-(-self.vocab_size // self.vocab_shards), hidden),
        }

    def kv_shape(self, layers: int) -> KVShape:
        sizes = layers, self.kv_heads, self.head_dim, self.block_size
        return KVShape(*sizes, self.dtype, quantized=self.kv_dtype, latent_dim=self.latent_dim)
