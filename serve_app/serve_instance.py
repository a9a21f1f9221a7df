"""What the running Ray Serve is like. Serve has no public way to ask either of these."""

from dataclasses import replace

import ray
from ray.serve.context import _get_global_client

from .options import ServerConfig


def at_serve_address(config: ServerConfig) -> ServerConfig:
    """With the host and port where Serve really listens, whatever was asked for. Refuses to be open by mistake."""
    # With no Ray, asking would start one, and with none of the settings that keep it on loopback.
    client = _get_global_client(raise_if_no_controller_running=False) if ray.is_initialized() else None
    if client is not None:  # `serve run` builds before it starts Serve; the ingress then checks again
        config = replace(config, host=client.http_config.host, port=client.http_config.port)
    config.require_key_beyond_loopback()
    return config


def serve_instance_id() -> str:
    """It outlasts a restart of the controller, and not `serve shutdown`."""
    client = _get_global_client()
    assert client is not None
    return client._controller._actor_id.hex()
