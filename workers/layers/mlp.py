"""The dense MLP, split over a TP group along its intermediate size."""

from torch import Tensor

from ..checkpoint.model_config import MLPConfig, ModelConfig
from .forward_batch import ForwardBatch
from .linear import MergedColumnParallelLinear, RowParallelLinear
from .weight_loader import WeightLoader


class GatedMLP:
    """down(activation(gate(x)) * up(x))"""

    def __init__(
        self, model: ModelConfig, config: MLPConfig, prefix: str, loader: WeightLoader, reduce_results: bool = True
    ) -> None:
        """`prefix` is the layer's. Without `reduce_results`, the caller sums the output over the TP group."""
        self._tp = loader.mesh.tp
        self._reduce_results = reduce_results
        self._act_and_mul = {"silu": loader.ops.silu_mul, "gelu": loader.ops.gelu_mul}[config.activation]
        inner = loader.tp_partition(config.intermediate_size)
        gate, up, down = (f"{prefix}.{config.name}.{name}" for name in config.projection_names)
        self._gate_up_proj = MergedColumnParallelLinear(
            model.hidden_size, {gate: inner, up: inner}, loader, config.bias
        )
        self._down_proj = RowParallelLinear(down, inner, model.hidden_size, loader, config.bias)
        self.linears = [self._gate_up_proj, self._down_proj]

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        activations = self._act_and_mul(self._gate_up_proj(x, batch.adapters))
        out = self._down_proj(activations, batch.adapters)
        return self._tp.all_reduce(out) if self._reduce_results else out
