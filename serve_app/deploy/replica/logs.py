"""Where a Serve replica's lines go."""

import logging
import sys

SERVE_LOG = logging.getLogger("ray.serve")  # the one that Ray's dashboard shows for a replica


def log_to_stderr(level: str) -> None:
    """Ray passes it on to the command that started the server."""
    handler = logging.StreamHandler(sys.__stderr__)  # Serve redirects sys.stderr to its files
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logger = logging.getLogger("outrider")
    logger.addHandler(handler)
    logger.setLevel(level.upper())
    logger.propagate = False
