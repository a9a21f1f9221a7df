"""Gives a command its Ray: the cluster at `--ray-address`, or a private one."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

from ...workers.core.errors import StartupError
from ..console.terminal import stage
from .embedded_ray import embedded_ray


@contextlib.contextmanager
def ray_at(address: str | None, cpus: int) -> Iterator[Callable[[], None]]:
    """Gives a function that raises once that Ray has died. `cpus` is what a private one offers."""
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a thread's call after the shutdown would start a default Ray
    with contextlib.ExitStack() as cleanup:
        with stage(f"Joining Ray at {address}" if address else "Starting Ray"):
            check_ray = cleanup.enter_context(_joined_ray(address) if address else embedded_ray(cpus))
        yield check_ray


@contextlib.contextmanager
def _joined_ray(address: str) -> Iterator[Callable[[], None]]:
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:
        raise StartupError(f"cannot join Ray at {address}: {error}") from None
    try:
        yield lambda: None  # Ray itself ends a driver whose cluster has gone
    finally:
        ray.shutdown()
