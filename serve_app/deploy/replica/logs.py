"""Where a Serve replica's lines go."""

import logging
import sys

SERVE_LOG = logging.getLogger("ray.serve")  # the one that Ray's dashboard shows for a replica


def log_to_stderr() -> None:
    """Ray passes it on to the command that started the server."""
    logger = logging.getLogger("outrider")
    logger.addHandler(logging.StreamHandler(sys.__stderr__))  # Serve redirects sys.stderr to its files
    logger.setLevel(logging.INFO)
    logger.propagate = False
