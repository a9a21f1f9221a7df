"""Tries grammars in a process of their own, before any rank sees them.

A few kilobytes of grammar can overflow llguidance's stack or keep it busy for minutes, and neither can be caught.
"""

import contextlib
import pickle
import queue
import resource
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .grammar_state import error_of, new_matcher
from .vocabulary import GrammarVocabulary

MAX_COMPILE_SECONDS = 3.0  # of CPU time, so that a busy machine gives the same verdict
PROCESSES = 2
_STACK_BYTES = 1 << 20  # half of the least that a rank's thread has, so that what passes here is safe there
_PROGRAM = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as trial; trial.serve()"


class GrammarSandbox:
    def __init__(self, folder: Path, token_bytes: list[bytes], eos_token_ids: frozenset[int]) -> None:
        self._vocabulary = folder, token_bytes, eos_token_ids
        self._idle = queue.LifoQueue[subprocess.Popen[bytes] | None]()  # None is a process yet to be started
        for _ in range(PROCESSES):
            self._idle.put(None)
        weakref.finalize(self, _stop_all, self._idle)

    def problem(self, grammar: str) -> str:
        """Why the grammar cannot be used, or nothing. Blocks."""
        process = self._idle.get()
        try:
            if process is None or process.poll() is not None:
                process = self._start()
            return _ask(process, grammar)
        except BaseException as error:
            if process:
                _stop(process)
            if not isinstance(error, EOFError):
                raise
            return f"is too complex: it nests too deeply, or takes over {MAX_COMPILE_SECONDS:g} s to compile"
        finally:
            self._idle.put(process)

    def _start(self) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        root = str(Path(sys.modules[__name__.partition(".")[0]].__path__[0]).parent)
        try:
            _ask(process, [root, *sys.path], self._vocabulary)
        except (EOFError, OSError):
            _stop(process)
            raise RuntimeError("the process that checks grammars did not start") from None
        return process


def _ask(process: "subprocess.Popen[bytes]", *messages: object) -> str:
    assert process.stdin and process.stdout
    process.stdin.write(b"".join(map(pickle.dumps, messages)))
    process.stdin.flush()
    return pickle.load(process.stdout)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with contextlib.suppress(OSError, ValueError):
        process.communicate()


def _stop_all(idle: "queue.LifoQueue[subprocess.Popen[bytes] | None]") -> None:
    for process in filter(None, idle.queue):
        _stop(process)


def serve() -> None:
    """Answers on stdout until stdin closes, so it never outlives its parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    grammar_vocab = GrammarVocabulary(*pickle.load(sys.stdin.buffer))
    verdict = ""
    grammar_vocab.for_llguidance()
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread, contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(verdict, sys.stdout.buffer)
            sys.stdout.flush()
            message = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)  # its signal ends the process
            verdict = thread.submit(_problem, grammar_vocab, message).result()
            signal.setitimer(signal.ITIMER_PROF, 0)


def _problem(grammar_vocab: GrammarVocabulary, grammar: str) -> str:
    matcher = new_matcher(grammar_vocab, grammar)
    warnings = matcher.get_grammar_warnings()  # of constraints that would be ignored
    matcher.compute_bitmask()
    problem = error_of(matcher) or "; ".join(warnings)[:500]
    return problem and f"is invalid or not supported: {problem}"
