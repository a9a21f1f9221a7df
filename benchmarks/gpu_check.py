"""`make gpu-check`: the GPU tests and benchmarks from a checkout, within a time limit, into one report.

Every part is a process of its own, so that one which hangs or spoils its CUDA context costs only its own results.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import torch

from .machine import describe
from .measures import TARGETS, TARGETS_ARE_FOR, Measure
from .shapes import REFERENCE_SHAPE, SHAPES, TINY_SHAPE
from .sheet import Sheet

_CHECKOUT = Path(__file__).resolve().parents[1]
_TEST_FOLDERS = ("tests/gpu", "tests/kernels/gpu")
_NEEDS_NO_GPU = "test_compilation.py"
_SHARES_OF_TIME = {"tests": 0.29, "kernels": 0.16, "host": 0.07, "engine": 0.48}  # what one leaves goes to the next
_MOST_TEST_PROCESSES = 8
_KEPT_OUTPUT = 6000  # characters, from the end
_NO_TESTS_RAN = 5  # pytest's exit code


@dataclass(frozen=True)
class PartOutcome:
    name: str
    status: str  # passed, skipped, failed or timed out
    seconds: float
    output: str

    @property
    def ok(self) -> bool:
        return self.status in ("passed", "skipped")


class _Children:
    """Runs Python in the checkout. A child that is ended takes the ranks that it started with it."""

    def __init__(self) -> None:
        self._running: set[int] = set()
        self._stopped = False

    def run(self, name: str, arguments: list[str], deadline: float) -> PartOutcome:
        start = time.monotonic()
        if start >= deadline or self._stopped:
            return PartOutcome(name, "timed out", 0.0, "no time was left to start it")
        with TemporaryFile("w+", errors="replace") as log:
            child = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=_CHECKOUT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
                start_new_session=True,
            )
            self._running.add(child.pid)
            try:
                status = {0: "passed", _NO_TESTS_RAN: "skipped"}.get(child.wait(deadline - start), "failed")
            except subprocess.TimeoutExpired:
                status = "timed out"
            finally:
                if child.returncode is None:
                    os.killpg(child.pid, signal.SIGKILL)
                    child.wait()
                self._running.discard(child.pid)
            log.seek(0)
            return PartOutcome(name, status, round(time.monotonic() - start, 1), log.read()[-_KEPT_OUTPUT:])

    def stop(self) -> None:
        self._stopped = True
        for pid in list(self._running):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


def _run_tests(files: list[str], deadline: float) -> list[PartOutcome]:
    """The files run side by side, since most of their time goes into compiling on one core."""
    children = _Children()
    options = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    with ThreadPoolExecutor(max(1, min(_MOST_TEST_PROCESSES, (os.cpu_count() or 1) // 2))) as pool:
        try:
            return list(pool.map(lambda file: children.run(file, [*options, file], deadline), files))
        finally:
            children.stop()  # Ctrl-C reaches only this thread


def _run_benchmark(part: str, shape: str, device: str, deadline: float) -> tuple[PartOutcome, list[Measure]]:
    with TemporaryDirectory(prefix="outrider-gpu-check-") as folder:
        saved = Path(folder, "measures.jsonl")
        saved.touch()
        outcome = _Children().run(
            part, ["-m", f"{__package__}.gpu_check_part", part, shape, device, str(saved)], deadline
        )
        whole_lines = saved.read_text().split("\n")[:-1]
    measures = [Measure(**json.loads(line)) for line in whole_lines]
    if outcome.ok and any(measure.error for measure in measures):
        outcome = PartOutcome(part, "failed", outcome.seconds, outcome.output)
    return outcome, measures


def _test_files() -> list[str]:
    found = (file for folder in _TEST_FOLDERS for file in sorted((_CHECKOUT / folder).rglob("test_*.py")))
    return [str(file.relative_to(_CHECKOUT)) for file in found if file.name != _NEEDS_NO_GPU]


def _read_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description="Run the GPU tests and benchmarks.")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"), help="default: gpu-check.json")
    parser.add_argument("--shape", choices=SHAPES, help=f"default: {REFERENCE_SHAPE.name}, or tiny with --cpu")
    parser.add_argument("--parts", nargs="+", choices=_SHARES_OF_TIME, default=list(_SHARES_OF_TIME))
    parser.add_argument("--tests", nargs="+", metavar="FILE", help="default: those that run on a GPU")
    parser.add_argument("--seconds", type=int, default=585, help="the limit for all parts together; default: 585")
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, to try the command itself")
    arguments = parser.parse_args(words)
    if not (arguments.cpu or torch.cuda.is_available()):
        sys.exit("error: torch finds no GPU; ARGS=--cpu runs the same steps on the CPU")
    if arguments.seconds < 1:
        sys.exit("error: --seconds must be at least 1")
    if arguments.output.is_dir() or not os.access(arguments.output.parent, os.W_OK):
        sys.exit(f"error: cannot write {arguments.output}")
    if not (_CHECKOUT / "tests").is_dir():
        sys.exit("error: the tests are not installed with the package; run this from a checkout")
    return arguments


def main(words: list[str] | None = None) -> int:
    deadline = time.monotonic()
    arguments = _read_arguments(words)
    if arguments.cpu:
        os.environ["OUTRIDER_TEST_DEVICE"] = "cpu"
    device, shape = ("cpu", TINY_SHAPE.name) if arguments.cpu else ("cuda", REFERENCE_SHAPE.name)
    sheet = Sheet(describe(torch.device(device)), arguments.shape or shape)
    shares = {part: share for part, share in _SHARES_OF_TIME.items() if part in arguments.parts}
    outcomes = list[PartOutcome]()
    measures = list[Measure]()
    for part, share in shares.items():
        print(f"{part} on {sheet.machine['device']} ...", flush=True)
        deadline += arguments.seconds * share / sum(shares.values())
        if part == "tests":
            outcomes += _run_tests(arguments.tests or _test_files(), deadline)
        else:
            outcome, measured = _run_benchmark(part, sheet.shape, device, deadline)
            outcomes.append(outcome)
            measures += measured
        names = {measure.name for measure in measures}
        missing = [Measure(name, error="not measured") for name in TARGETS if name not in names]
        report = sheet.document(measures + missing) | {"parts": list(map(asdict, outcomes))}
        arguments.output.write_text(json.dumps(report, indent=2) + "\n")

    for outcome in outcomes:
        if not outcome.ok:
            print(f"--- {outcome.name} {outcome.status}:\n{outcome.output[-1500:]}")
    print(*(sheet.line_for(measure) for measure in measures if measure.name in TARGETS or measure.error), sep="\n")
    print(*(f"{outcome.name:<56} {outcome.status} after {outcome.seconds:.0f} s" for outcome in outcomes), sep="\n")
    print(f"The targets are for {TARGETS_ARE_FOR}. Every measure is in {arguments.output}.")
    return 0 if all(outcome.ok for outcome in outcomes) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the children are ended too
    sys.exit(main())
