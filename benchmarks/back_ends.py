"""What the kernel checks and benchmarks need in place of an engine: a back end, and a built-in shape's sizes."""

import torch

from ..kernels.checks.shape import ExpertShape, KernelShape
from ..kernels.interface import Ops, Routing
from ..kernels.ops import ops_for
from ..parallel.topology import usable_cores
from ..workers.checkpoint.model_config import read_model_config
from ..workers.core.config import EngineConfig, Quantization
from .shapes import ModelShape


def back_end(device: torch.device, deterministic: bool = False) -> Ops:
    return ops_for(device, 1 if device.type == "cuda" else usable_cores(), deterministic)


def kernel_shape(shape: ModelShape, quantization: Quantization = "none") -> KernelShape:
    model = read_model_config(shape.config)
    experts = None
    if mixture := model.mixture:
        routing = Routing.of(mixture)
        experts = ExpertShape(mixture.experts, mixture.experts, mixture.expert_size, routing)
    return KernelShape(
        dtype=getattr(torch, model.dtype),
        query_heads=model.query_heads,
        kv_heads=model.kv_heads,
        head_dim=model.head_dim,
        block_size=EngineConfig.block_size,
        hidden_size=model.hidden_size,
        intermediate_size=model.intermediate_size,
        vocab_size=model.vocab_size,
        head_norms=model.head_norms,
        quantization=quantization,
        experts=experts,
    )
