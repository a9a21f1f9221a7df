"""Where a server's keys come from, and when it may do without."""

import ipaddress
import os
from collections.abc import Collection

from ...workers.core.errors import StartupError

KEY_VARIABLES = {
    "api_key": ("OUTRIDER_API_KEY", "VLLM_API_KEY"),
    "admin_key": ("OUTRIDER_ADMIN_KEY",),
}


def keys_from_environment(given: Collection[str]) -> dict[str, str | list[str]]:
    """The key settings that are not among those `given`. Several API keys have white space between them."""
    found: dict[str, str | list[str]] = {}
    for name, variables in KEY_VARIABLES.items():
        variable = next((variable for variable in variables if variable in os.environ), None)
        if name in given or variable is None:
            continue
        value = os.environ[variable].strip()
        if not value:  # as from a secret that failed to load, which must not leave the server open
            raise StartupError(f"{variable} is set, but empty; give it a key, or unset it")
        found[name] = value.split() if name == "api_key" else value
    return found


def refuse_keys_in_args(names: Collection[str]) -> None:
    for name, (variable, *_) in KEY_VARIABLES.items():
        if name in names:
            raise StartupError(
                f"{name} must not be in `args`, which Ray writes to its logs and shows in its dashboard. "
                f"Set {variable} where Ray starts on each node, with a new key if this one has been deployed"
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
