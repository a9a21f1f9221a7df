"""A request's path as the routes know it, whatever path a proxy shows the server under."""

from starlette.types import Scope


def route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", ""))
