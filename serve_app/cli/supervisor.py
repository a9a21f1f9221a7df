"""Watches a running server, and fails once it cannot recover, so that whatever started the command can act."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ...workers.core.errors import StartupError
from ..console.terminal import say
from .application import call_replicas, deployment_statuses, startup_failure

_PERIOD_S = 5
_LAST_REPLIES_S = 10


def supervise(check_ray: Callable[[], None]) -> NoReturn:
    from ray.exceptions import RayError

    from ..deploy.deployments import ENGINE, INGRESS

    reported: dict[str, str | None] = {}
    while True:
        time.sleep(_PERIOD_S)
        check_ray()
        try:
            statuses = deployment_statuses()
        except RayError:  # Serve's controller is restarting, and the replicas serve meanwhile
            continue
        for name, status in statuses.items():
            reason = startup_failure(status.message)
            if name in (ENGINE, INGRESS) and _cannot_start(status):
                _give_up(f"no {name} replica can be started: {reason or status.message.strip().splitlines()[-1]}")
            if reason and reason != reported.get(name):
                say(f"error: a replica cannot restart: {reason}")
            reported[name] = reason


def _cannot_start(status: Any) -> bool:
    """None runs, and Serve has used up its tries."""
    return not status.replica_states.get("RUNNING") and "times in a row" in status.message


def _give_up(reason: str) -> NoReturn:
    from ..deploy.deployments import INGRESS

    with contextlib.suppress(Exception):  # the ingress may be what is lost
        call_replicas(INGRESS, "give_up", "the engine has stopped, and cannot be started", timeout=_LAST_REPLIES_S)
    raise StartupError(reason)
