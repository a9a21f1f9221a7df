"""These need a GPU, and nothing but torch, triton, transformers and pytest."""

import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if os.environ.get("OUTRIDER_TEST_DEVICE") == "cpu":  # to try the tests themselves
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.device("cuda", 0)
