"""Runs the Triton back end where there is no GPU."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch


@contextmanager
def interpreted_ops():
    """A `TritonOps` for CPU tensors, valid inside the block. Use float32 or float16: bfloat16 dots come out wrong.

    TRITON_INTERPRET acts when a kernel is decorated, and torch or transformers may have imported Triton's own long
    before. Redirecting the calls instead works in any import order and leaves the environment alone. The interpreter
    does not undo all its changes to `triton.language`, so compile nothing in this process afterwards.
    """
    triton = pytest.importorskip("triton")
    from triton.runtime import interpreter

    from outrider.kernels.gpu.backend import TritonOps

    interpreted, prepared_modules = cache(interpreter.InterpretedFunction), set()

    def launch(kernel, *args, **kwargs):
        prepared_modules.clear()
        return interpreted(kernel.fn).run(*args, **kwargs)

    def call(function, *args, **kwargs):
        """The interpreter would patch `triton.language` anew for every call, which takes most of a test's time."""
        if function.fn.__module__ in prepared_modules:
            return interpreted(function.fn).rewrite()(*args, **kwargs)
        prepared_modules.add(function.fn.__module__)
        return interpreted(function.fn)(*args, **kwargs)

    # Masked lanes compute with infinities and NaN, which numpy would warn about.
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(triton.JITFunction, "run", launch)
        patch.setattr(triton.JITFunction, "__call__", call)
        patch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", _run_assembly)
        patch.setattr(interpreter.InterpreterBuilder, "get_bf16", _bfloat16_constant, raising=False)
        # Outside debug mode it works out every integer overflow and then reports none.
        builder = interpreter.interpreter_builder
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        if triton.__version__.startswith("3.6."):
            _mend_loop_bounds(interpreter, patch)
        yield TritonOps(torch.device("cpu"))


def multiply_like_tensor_cores(patch):
    """Takes numpy's BLAS out of the interpreter's dots, since its order of sums depends on the shapes and the place.

    Like a GPU's, these add 16 products at a time to the sum so far. So moving a term, or a tile's edge, changes bits.
    """
    from triton.runtime import interpreter

    def dot(self, left, right, start, *precision):
        total = start.data
        for first in range(0, left.data.shape[1], 16):
            lefts, rights = left.data[:, first : first + 16], right.data[first : first + 16]
            terms = lefts.T[:, :, None].astype(np.float32) * rights[:, None, :].astype(np.float32)
            while len(terms) > 1:
                terms = terms[::2] + terms[1::2]
            total = total + terms[0]
        return interpreter.TensorHandle(total, start.dtype.scalar)

    patch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


def _run_assembly(builder, code, constraints, operands, *rest):
    """The interpreter runs no PTX. The kernels have this one instruction, which rounds once."""
    dtype = {"fma.rn.f16x2 $0, $1, $2, $3;": torch.float16, "fma.rn.bf16x2 $0, $1, $2, $3;": torch.bfloat16}[code]
    a, b, c = (torch.tensor(operand.data.view(np.int16)).view(dtype).double() for operand in operands)
    bits = (a * b + c).to(dtype).view(torch.int16).numpy()
    result = replace(operands[0], data=bits.view(operands[0].data.dtype))
    return SimpleNamespace(get_result=lambda index: result)


def _bfloat16_constant(builder, value):
    """The interpreter has none. It holds a bfloat16 as its bits."""
    import triton.language as tl
    from triton.runtime import interpreter

    return interpreter.TensorHandle(torch.tensor([value], dtype=torch.bfloat16).view(torch.uint16).numpy(), tl.bfloat16)


def _mend_loop_bounds(interpreter, patch):
    """Triton 3.6 reads a loop's bounds by calling int() on an array of one element, which numpy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_and_index)


@contextmanager
def available_ops():
    """A `TritonOps` on the GPU if there is one, and in the interpreter if not."""
    if torch.cuda.is_available():
        pytest.importorskip("triton")
        from outrider.kernels.gpu.backend import TritonOps

        yield TritonOps(torch.device("cuda"))
    else:
        with interpreted_ops() as ops:
            yield ops
