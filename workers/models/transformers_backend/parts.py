"""Loads a checkpoint into a skeleton: our products, norms and experts where they fit, and plain tensors elsewhere."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from ....kernels.interface import Ops
from ...layers.linear import ReplicatedLinear
from ...layers.quantization.base import ExpertShards, Shard
from ...layers.weight_loader import WeightLoader
from .skeleton import Skeleton, sizes_of

_EXPERT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def load_parts(skeleton: Skeleton, loader: WeightLoader) -> None:
    """All but the embedding and the head."""
    for name, linear in skeleton.linears.items():
        skeleton.put(name, partial(_by_rows, _load_linear(name, linear, loader), skeleton.model.dtype))
    for name, experts in skeleton.experts.items():
        skeleton.put(name, _load_experts(name, experts, loader))
    for name, module in skeleton.others.items():
        _load_own_tensors(name, module, loader)
        if "RMSNorm" in type(module).__name__ and (norm := _as_our_norm(module, loader.ops)):
            skeleton.put(name, partial(_by_rows, norm, None))
        elif any(kind in type(module).__name__ for kind in ("Router", "Gate")) and hasattr(module, "weight"):
            module._parameters["weight"] = _RouterWeight.of(module.weight, loader.ops)


def _by_rows(function: Callable[[Tensor], Tensor], dtype: torch.dtype | None, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).to(dtype or x.dtype).contiguous()
    return function(rows).view(*x.shape[:-1], -1).to(x.dtype)


def _load_linear(name: str, linear: nn.Module, loader: WeightLoader) -> Callable[[Tensor], Tensor]:
    outputs, inputs = sizes_of(linear)
    if not isinstance(linear, Conv1D):
        return ReplicatedLinear(name, inputs, outputs, loader, linear.bias is not None)
    method = loader.method_for(name)
    [matrix] = method.prepare([loader.weights.take(f"{name}.weight", (inputs, outputs)).T], padding=0)
    return partial(method.apply, matrix=matrix, bias=loader.vector(f"{name}.bias", outputs))


def _load_experts(name: str, module: Any, loader: WeightLoader) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    count, *sizes = module.down_proj.shape
    hidden, inner = reversed(sizes) if module.is_transposed else sizes
    gate, up, down = _EXPERT_NAMES[loader.weights.has_module(f"{name}.0.w1")]
    shards = [
        ExpertShards(
            expert,
            Shard(f"{expert}.{gate}", (inner, hidden)),
            Shard(f"{expert}.{up}", (inner, hidden)),
            Shard(f"{expert}.{down}", (hidden, inner)),
        )
        for expert in (f"{name}.{index}" for index in range(count))
    ]
    method = loader.method_for(*(part.name for expert in shards for part in expert.parts))
    experts = method.load_experts(loader.weights, shards)

    def mix(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return method.apply_experts(x.contiguous(), ids.int().contiguous(), weights.float().contiguous(), experts, 0)

    return mix


def _load_own_tensors(name: str, module: nn.Module, loader: WeightLoader) -> None:
    for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if key not in module._non_persistent_buffers_set:
            tensor.data.copy_(loader.weights.take(f"{name}.{key}".lstrip("."), tuple(tensor.shape)))


@torch.no_grad()
def _as_our_norm(module: Any, ops: Ops) -> Callable[[Tensor], Tensor] | None:
    """If it turns out to be an RMS norm over the last dimension, by its weight or by 1 more than that."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    weight = getattr(module, "weight", None)
    if eps is None or weight is None or weight.dim() != 1 or module.forward.__code__.co_argcount != 2:
        return None
    x = torch.linspace(-1, 3, len(weight), device=weight.device)[None].to(weight.dtype)
    for offset in (0, 1):
        norm = partial(ops.add_rms_norm, update=None, weight=weight.float() + offset, eps=eps)
        if torch.allclose(norm(x.clone()).float(), module(x).float(), rtol=16 * torch.finfo(weight.dtype).eps):
            return norm
    return None


class _RouterWeight(Tensor):
    """A router multiplies by its own weight. torch would choose the order of those sums by the number of rows."""

    our_product: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, weight: Tensor, ops: Ops) -> "_RouterWeight":
        own = weight.detach().as_subclass(cls)
        own.our_product = partial(
            _by_rows, partial(ops.linear, weight=ops.prepare_matrix(weight.detach())), weight.dtype
        )
        return own

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 2 and not kwargs:
            return args[1].our_product(args[0])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})
