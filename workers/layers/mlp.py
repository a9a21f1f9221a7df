"""The dense MLP, split over a TP group along its intermediate size."""

from torch import Tensor

from ..checkpoint.model_config import MLPConfig, ModelConfig
from .forward_batch import ForwardBatch
from .linear import JoinedColumnParallelLinear, Linear, MergedColumnParallelLinear, RowParallelLinear
from .weight_loader import WeightLoader


class MLP:
    """down(activation(gate(x)) * up(x)), or with no gate, down(activation(up(x)))."""

    def __init__(
        self, model: ModelConfig, config: MLPConfig, prefix: str, loader: WeightLoader, reduce_results: bool = True
    ) -> None:
        """`prefix` is the layer's. Without `reduce_results`, the caller sums the output over the TP group."""
        self._tp = loader.mesh.tp
        self._reduce_results = reduce_results
        ops = loader.ops
        self._activate = {"silu": ops.silu_mul, "gelu": ops.gelu_mul, "relu2": ops.relu2}[config.activation]
        inner = loader.tp_partition(config.intermediate_size)
        gate, up, down = (f"{prefix}.{config.name}.{name}" for name in config.projection_names)
        self._gate_up_proj: Linear
        if config.joined_gate_up_name:
            joined = f"{prefix}.{config.name}.{config.joined_gate_up_name}"
            self._gate_up_proj = JoinedColumnParallelLinear(joined, model.hidden_size, [inner] * 2, loader)
        else:
            outputs = {up: inner} if config.activation == "relu2" else {gate: inner, up: inner}
            self._gate_up_proj = MergedColumnParallelLinear(model.hidden_size, outputs, loader, config.bias)
        self._down_proj = RowParallelLinear(down, inner, model.hidden_size, loader, config.bias)
        self.linears = [self._gate_up_proj, self._down_proj]

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        activations = self._activate(self._gate_up_proj(x, batch.adapters))
        out = self._down_proj(activations, batch.adapters)
        return self._tp.all_reduce(out) if self._reduce_results else out
