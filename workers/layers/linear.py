"""Linear layers, whole or split over a TP group. Each multiplies by its quant method, and then adds LoRA's update."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.interface import LoRAStack
from .quantization.base import LinearMethod, Shard
from .weight_loader import Partition, WeightLoader


class Linear:
    """One product for shards that share an input."""

    lora: LoRAStack  # set once the engine has slots for adapters

    def __init__(
        self, shards: Sequence[Shard], bias: Tensor | None, loader: WeightLoader, method: LinearMethod | None = None
    ) -> None:
        self.shards = shards
        method = method or loader.method_for(*(shard.name for shard in shards))
        self._matrix = method.load(loader.weights, shards)
        self._apply = method.apply
        self._bias = bias
        self._ops = loader.ops

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        """`adapters` has each token's LoRA slot, or -1."""
        out = self._apply(x, self._matrix, self._bias)
        if adapters is not None:
            self._ops.add_low_rank(out, x, self.lora, adapters)
        return out


class ReplicatedLinear(Linear):
    """The same on every rank."""

    def __init__(self, name: str, input_size: int, output_size: int, loader: WeightLoader, bias: bool = False) -> None:
        bias_vector = loader.vector(f"{name}.bias", output_size) if bias else None
        super().__init__([Shard(name, (output_size, input_size))], bias_vector, loader)


class MergedColumnParallelLinear(Linear):
    """This rank's outputs of several layers, side by side in the order of `outputs`."""

    def __init__(self, input_size: int, outputs: Mapping[str, Partition], loader: WeightLoader, bias: bool) -> None:
        shards = [Shard(name, (rows.size, input_size), rows.part, order=rows.order) for name, rows in outputs.items()]
        bias_vector = None
        if bias:
            parts = [
                shard.in_order(loader.vector(f"{shard.name}.bias", shard.shape[0], shard.part)) for shard in shards
            ]
            bias_vector = torch.cat(parts)
        super().__init__(shards, bias_vector, loader)


class JoinedColumnParallelLinear(Linear):
    """This rank's outputs of several layers that the checkpoint stores as one."""

    def __init__(
        self, name: str, input_size: int, outputs: Sequence[Partition], loader: WeightLoader, bias: bool = False
    ) -> None:
        shard = joined_shard(name, input_size, outputs)
        super().__init__(
            [shard], shard.in_order(loader.vector(f"{name}.bias", shard.shape[0])) if bias else None, loader
        )


class RowParallelLinear(Linear):
    """The product with this rank's inputs. The caller sums it over the TP group."""

    def __init__(self, name: str, inputs: Partition, output_size: int, loader: WeightLoader, bias: bool) -> None:
        bias_vector = loader.vector(f"{name}.bias", output_size) if bias else None
        if loader.mesh.tp.rank:  # the sum must hold the bias once
            bias_vector = None
        super().__init__([Shard(name, (output_size, inputs.size), inputs.part, dim=1)], bias_vector, loader)


def joined_shard(name: str, input_size: int, outputs: Sequence[Partition]) -> Shard:
    """This rank's outputs of several layers that the checkpoint stores as one, one below the other."""
    *starts, size = accumulate((rows.size for rows in outputs), initial=0)
    order = torch.cat([start + torch.tensor(rows.part) for start, rows in zip(starts, outputs, strict=True)])
    return Shard(name, (size, input_size), order=order if len(order) < size else None)
