"""What the routes need of whatever runs their requests: a server's router, or a batch job's own engine."""

from contextlib import AbstractContextManager
from typing import Protocol

from ...workers.core.input_processor import InputProcessor
from ...workers.core.request import Request
from .output_queue import OutputQueue


class Dispatcher(Protocol):
    input_processor: InputProcessor

    def submit(self, requests: list[Request]) -> AbstractContextManager[OutputQueue]:
        """Whatever has not finished when the block ends is aborted."""

    def runs_adapter(self, name: str) -> bool: ...
