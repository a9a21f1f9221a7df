"""Keeps torch's own threads out of a step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """After an operation on a row of logits, torch's threads spin for milliseconds on the cores that our kernels need.

    The setting is put back, since the process may be the user's own.
    """
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
