"""What a client meets. `build_app` is the import path for Ray Serve config files."""

from collections.abc import Mapping
from typing import Any


def build_app(args: Mapping[str, Any]) -> Any:
    """The Serve application for `args`, which are the keys of an `outrider serve` config file."""
    from .deploy.deployments import bind_args  # `outrider.LLM` is in this package too, and must import without Ray

    return bind_args(args)
