"""Rotary positions for a head in training."""

import torch
from torch import Tensor

from .recipe import HeadShape


def turns_at(positions: Tensor, shape: HeadShape) -> Tensor:
    """[rows, 2, 1, head_dim / 2]: cosines and sines."""
    exponents = torch.arange(0, shape.head_dim, 2, device=positions.device) / shape.head_dim
    angles = positions[:, None] * shape.rope_theta**-exponents
    return torch.stack([angles.cos(), angles.sin()], 1)[:, :, None]


def rotated(x: Tensor, turns: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = turns.to(x.dtype).unbind(1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
