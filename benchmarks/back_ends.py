"""What the kernel checks and benchmarks need in place of an engine: a back end, and a built-in shape's sizes."""

from dataclasses import replace

import torch

from ..kernels.checks.shape import KernelShape
from ..kernels.interface import Ops
from ..kernels.ops import ops_for
from ..parallel.mesh import lone_mesh
from ..parallel.topology import usable_cores
from ..workers.checkpoint.registry import read_model_config
from ..workers.core.config import EngineConfig, Quantization
from ..workers.engine.safety import layer_shape
from .shapes import ModelShape


def back_end(device: torch.device, deterministic: bool = False) -> Ops:
    return ops_for(device, 1 if device.type == "cuda" else usable_cores(), deterministic)


def kernel_shape(shape: ModelShape, quantization: Quantization = "none") -> KernelShape:
    """The layers of a built-in shape are all alike."""
    model = read_model_config(shape.config)
    dtype = getattr(torch, model.dtype)
    layer = layer_shape(model, model.layers[0], dtype, EngineConfig.block_size, lone_mesh(torch.device("cpu")))
    return replace(layer, intermediate_size=shape.config["intermediate_size"], quantization=quantization)
