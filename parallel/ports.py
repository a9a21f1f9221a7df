"""Ports of the system's choosing. The commands use this too, so it must not import torch."""

import socket


def listen_on(host: str, port: int = 0) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024)


def free_port(host: str) -> int:
    with listen_on(host) as probe:
        return probe.getsockname()[1]
