"""What the running Ray Serve is like. Serve has no public way to ask any of this."""

from dataclasses import replace
from typing import Any

import ray
from ray.serve.context import _get_global_client

from ...workers.core.errors import StartupError
from ..settings.options import ServerConfig


def at_serve_address(config: ServerConfig) -> ServerConfig:
    """With the host and port where Serve really listens, whatever was asked for. Refuses to be open by mistake."""
    client = _client()
    if client is not None:  # `serve run` builds before it starts Serve; the ingress then checks again
        config = replace(config, host=client.http_config.host, port=client.http_config.port)
        if config.ssl_certfile and not client.http_config.ssl_certfile:
            raise StartupError("ssl_certfile is set, but Serve runs without TLS; give it the files in its http_options")
    config.require_key_beyond_loopback()
    return config


def serve_instance_id() -> str:
    """It outlasts a restart of the controller, and not `serve shutdown`."""
    return _client()._controller._actor_id.hex()


def wait_for_proxies() -> None:
    """They learn of an application's routes a moment after it runs."""
    client = _client()
    version = ray.get(client._controller.get_routing_config_version.remote())
    client.wait_for_proxies_serving(expected_routing_config_version=version)


def _client() -> Any:
    if not ray.is_initialized():  # asking would start one, with none of the settings that keep it on loopback
        return None
    return _get_global_client(raise_if_no_controller_running=False)
