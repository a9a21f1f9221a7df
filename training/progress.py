"""Shows a run's lines of progress, in the command's process or in a Ray worker's."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ..serve_app.console.terminal import say


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def showing_progress() -> Iterator[None]:
    logger = logging.getLogger(__package__)
    handler = _Lines()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
