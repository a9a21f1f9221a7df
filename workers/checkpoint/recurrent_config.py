"""The layers that keep a recurrent state in place of KV. `num_heads` counts the key heads, which ranks share out."""

import math
from dataclasses import dataclass

from ..core.cache_spec import StateSpec
from ..core.errors import StartupError

Projections = dict[str, tuple[int, int]]
"""The outputs and inputs of linear layers, by name."""

_MAX_SIZE = 1024
_PIECES = 8  # that a layer with fewer key heads is cut into, for ranks and threads


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    num_heads: int  # of queries and keys
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    sigmoid_gate: bool = False  # else SiLU
    packs_qkvz: bool = False  # in one projection, head by head
    packs_ba: bool = False
    name: str = "linear_attn"

    def __post_init__(self) -> None:
        _check_sizes(self.conv_size, self.num_heads, self.num_value_heads, self.key_dim, self.value_dim)
        if self.num_value_heads % self.num_heads:
            raise StartupError(f"config.json has {self.num_value_heads} value and {self.num_heads} key heads: no fit")

    @property
    def group(self) -> int:
        return self.num_value_heads // self.num_heads

    @property
    def state_spec(self) -> StateSpec:
        return StateSpec(self.num_heads, self.group, self.key_dim, self.value_dim, self.conv_size)

    def projections(self, hidden_size: int) -> Projections:
        value_size = self.num_value_heads * self.value_dim
        qkv_size = 2 * self.num_heads * self.key_dim + value_size
        outputs = {"qkvz": qkv_size + value_size} if self.packs_qkvz else {"qkv": qkv_size, "z": value_size}
        outputs |= {"ba": 2 * self.num_value_heads} if self.packs_ba else dict.fromkeys("ba", self.num_value_heads)
        inward = {f"{self.name}.in_proj_{kind}": (size, hidden_size) for kind, size in outputs.items()}
        return inward | {f"{self.name}.out_proj": (hidden_size, value_size)}


@dataclass(frozen=True, kw_only=True)
class Mamba2Config:
    """A key head is a piece of a group, and has a copy of that group's B and C."""

    num_value_heads: int
    num_groups: int
    key_dim: int  # the state's size
    value_dim: int
    conv_size: int
    conv_bias: bool = True
    bias: bool = False  # of the projections
    step_limits: tuple[float, float] = (0.0, math.inf)
    name: str = "mamba"

    def __post_init__(self) -> None:
        _check_sizes(self.conv_size, self.num_value_heads, self.num_groups, self.key_dim, self.value_dim)
        if self.num_value_heads % self.num_groups:
            raise StartupError(f"config.json has {self.num_value_heads} heads in {self.num_groups} groups: no fit")

    @property
    def num_heads(self) -> int:
        pieces = _PIECES // math.gcd(_PIECES, self.num_groups)
        return self.num_groups * math.gcd(pieces, self.num_value_heads // self.num_groups)

    @property
    def state_spec(self) -> StateSpec:
        group = self.num_value_heads // self.num_heads
        return StateSpec(self.num_heads, group, self.key_dim, self.value_dim, self.conv_size, self.num_groups)

    def projections(self, hidden_size: int) -> Projections:
        value_size = self.num_value_heads * self.value_dim
        outputs = 2 * (value_size + self.num_groups * self.key_dim) + self.num_value_heads
        return {f"{self.name}.in_proj": (outputs, hidden_size), f"{self.name}.out_proj": (hidden_size, value_size)}


@dataclass(frozen=True, kw_only=True)
class ShortConvConfig:
    """A key head is a piece of the channels."""

    channels: int
    conv_size: int
    bias: bool = False  # of the convolution and the projections
    name: str = "conv"

    def __post_init__(self) -> None:
        _check_sizes(self.conv_size)

    @property
    def num_heads(self) -> int:
        return math.gcd(_PIECES, self.channels)

    @property
    def state_spec(self) -> StateSpec:
        return StateSpec(self.num_heads, 1, 0, self.channels // self.num_heads, self.conv_size)

    def projections(self, hidden_size: int) -> Projections:
        shapes = {"in_proj": (3 * self.channels, hidden_size), "out_proj": (hidden_size, self.channels)}
        return {f"{self.name}.{name}": shape for name, shape in shapes.items()}


RecurrentConfig = DeltaNetConfig | Mamba2Config | ShortConvConfig


def _check_sizes(conv_size: int, *others: int) -> None:
    if not all(isinstance(size, int) and 0 < size <= _MAX_SIZE for size in (conv_size, *others)) or conv_size < 2:
        raise StartupError(
            f"config.json needs whole numbers up to {_MAX_SIZE} for the recurrent layers' heads and their sizes, "
            "and a convolution of 2 or more"
        )
