"""Compiles LLVM code that we write whole, with no Numba around it, and caches it on disk."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
from llvmlite import binding, ir
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from .compiling import cache_folder
from .integer_dots import HOST_FEATURES

_CPU_NAME = config.CPU_NAME or binding.get_host_cpu_name()


class NativeModule:
    """Its functions live as long as it does. `key` must tell apart whatever `write` may return."""

    @global_compiler_lock
    def __init__(self, key: str, write: Callable[[], ir.Module]) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(_CPU_NAME, HOST_FEATURES, opt=3, reloc="pic", codemodel="small")
        identity = repr((key, machine.triple, _CPU_NAME, HOST_FEATURES, llvmlite.__version__))
        file = cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.o"
        if file.exists():
            code = file.read_bytes()
        else:
            code = machine.emit_object(binding.parse_assembly(str(write())))
            _store(file, code)
        # The code reaches its constants by 32-bit offsets. Only llvmlite's memory manager maps the two side by side.
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine, use_lmm=True)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


def _store(file: Path, code: bytes) -> None:
    """Other ranks may be doing the same. Where nothing can be written, each start compiles."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as unfinished:
            unfinished.write(code)
        os.replace(unfinished.name, file)
