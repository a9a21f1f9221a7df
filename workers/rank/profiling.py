"""A trace of a rank's next steps, for Perfetto or chrome://tracing."""

import gzip
import tempfile
from pathlib import Path

import torch


class StepProfiler:
    def __init__(self, num_steps: int) -> None:
        self._num_steps_left = num_steps
        # The CPU kernels are not torch's, so they show only as the Python calls that launch them.
        self._profiler = torch.profiler.profile(with_stack=True)
        self._started = False

    def before_step(self) -> None:
        if not self._started:
            self._started = True
            self._profiler.start()

    def after_steps(self, num_steps: int, is_idle: bool) -> bytes | None:
        """Gives the gzipped trace once it has its steps, or the rank has no more to make."""
        self._num_steps_left -= num_steps
        if not self._started or (self._num_steps_left > 0 and not is_idle):
            return None
        self.stop()
        with tempfile.TemporaryDirectory(prefix="outrider-trace-") as folder:
            path = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            return gzip.compress(path.read_bytes(), compresslevel=1)

    def stop(self) -> None:
        if self._started:
            self._started = False
            self._profiler.stop()
