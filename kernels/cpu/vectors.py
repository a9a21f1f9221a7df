"""Two pieces of LLVM code that every hand-written vector loop needs."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

_i32 = ir.IntType(32)


def call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: Any) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), operands)


def splat(builder: ir.IRBuilder, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _i32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_i32, lanes)(None))
