import pytest
import torch

from outrider.kernels.reference import ReferenceOps
from tests.kernels.gpu.interpreter import available_ops


@pytest.fixture
def ops():
    torch.manual_seed(0)
    with available_ops() as ops:
        yield ops


@pytest.fixture
def reference(ops):
    return ReferenceOps(ops.device)


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request, ops):
    if request.param == "bfloat16" and ops.device.type == "cpu":
        pytest.skip("Triton's interpreter does not compute bfloat16 as a GPU does")
    return getattr(torch, request.param)
