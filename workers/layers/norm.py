"""The RMS norm, fused with the residual addition before it."""

from torch import Tensor

from ..checkpoint.model_config import ModelConfig
from .weight_loader import WeightLoader


class RMSNorm:
    def __init__(self, name: str, size: int, eps: float, loader: WeightLoader, offset: float = 0.0) -> None:
        """It multiplies by `offset` plus the stored weight: some families store the difference from 1."""
        self._ops = loader.ops
        self._eps = eps
        self._weight = loader.vector(f"{name}.weight", size)
        if offset:
            self._weight += offset

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Adds `update` to `residual` in place, and returns the norm of the sum."""
        return self._ops.add_rms_norm(residual, update, self._weight, self._eps)


class NoNorm:
    """Stands where other families have one."""

    def __init__(self, loader: WeightLoader) -> None:
        self._ops = loader.ops

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        if update is not None:
            self._ops.add_and_scale(residual, update, 1.0)
        return residual


def hidden_norm(name: str, model: ModelConfig, loader: WeightLoader) -> RMSNorm:
    """Over the hidden size, as the model has its norms."""
    return RMSNorm(name, model.hidden_size, model.norm_eps, loader, model.norm_offset)
