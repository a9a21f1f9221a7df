"""Delivers a `QueuedTransport`'s messages to rank actors. Ray moves large arrays through its object store."""

from functools import lru_cache
from typing import Any

import ray

NAMESPACE = "outrider"
_DELIVERY_TIMEOUT_S = 30


def deliver_to_actor(name: str, message: Any) -> None:
    ray.get(_actor_named(name).deliver.remote(message), timeout=_DELIVERY_TIMEOUT_S)


@lru_cache(maxsize=1024)  # no name is used twice
def _actor_named(name: str) -> Any:
    return ray.get_actor(name, NAMESPACE)
