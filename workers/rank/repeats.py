"""Sends the large values that a call's requests have in common only once.

A call's requests follow one another on a connection. So a request leaves out what equals that of the one before it,
and the rank puts back its own object, which all of them then share.
"""

from dataclasses import replace
from typing import Any

from ..core.request import Request

# Where each is in a request, and what stands in its place on the wire.
_BLANKS: dict[str, Any] = {
    "prompt": (),
    "prediction": (),
    "grammar": None,
    "scoring": None,
    "sampling.penalties.logit_bias": None,
    "sampling.penalties.suppressed": (),
    "stopping.strings": (),
    "stopping.token_ids": frozenset(),
    "spelling.special_tokens": {},
}


class Repeats:
    """Each end of a connection has one, and shows it every request in order."""

    def __init__(self) -> None:
        self._namespace = b""
        self._latest: dict[str, Any] = {}

    def leave_out(self, request: Request) -> tuple[Request, list[str]]:
        """The request to send, and the paths of what it lacks."""
        earlier = self._latest if request.cache_namespace == self._namespace else {}  # timing must tell tenants nothing
        self._remember(request)
        paths = [path for path, value in self._latest.items() if value and value == earlier.get(path)]
        for path in paths:
            request = _with_value(request, path, _BLANKS[path])
        return request, paths

    def put_back(self, request: Request, paths: list[str]) -> Request:
        for path in paths:
            request = _with_value(request, path, self._latest[path])
        self._remember(request)
        return request

    def _remember(self, request: Request) -> None:
        self._namespace = request.cache_namespace
        self._latest = {path: _value_at(request, path) for path in _BLANKS}


def _value_at(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = owner and getattr(owner, name)
    return owner


def _with_value(owner: Any, path: str, value: Any) -> Any:
    name, _, rest = path.partition(".")
    if rest:
        value = _with_value(getattr(owner, name), rest, value)
    return replace(owner, **{name: value})
