import torch

_TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_close(actual, expected, dtype):
    """`actual` has `dtype` and is within a few of its roundings of `expected`, with NaN in the same places."""
    assert actual.dtype == dtype
    tolerance = _TOLERANCE[dtype]
    torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance, equal_nan=True)
