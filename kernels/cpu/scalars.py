"""Pointer arithmetic, number formats and exp, in forms that the compiler can vectorise."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .compiling import BFLOAT16, FLOAT16, FLOATS, INT8, Pointer, inlined

_i16 = ir.IntType(16)
_i32 = ir.IntType(32)
_f32 = ir.FloatType()
_LN2_HIGH = np.float32(0.693359375)
_LN2_LOW = np.float32(np.log(2) - 0.693359375)
ROUNDER = np.float32(1.5 * 2**23)  # adding this rounds to a whole number, left in the low bits
_EXP_SERIES = tuple(np.float32(1 / factorial) for factorial in (5040, 720, 120, 24, 6, 2, 1, 1))


@intrinsic
def advance(typer: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@intrinsic
def start_of(typer: Any, array: Any) -> Any:
    """A pointer to an array's data. It does not keep the array alive."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def as_floats(typer: Any, pointer: Any) -> Any:
    return FLOATS(pointer), lambda context, builder, signature, args: builder.bitcast(args[0], _f32.as_pointer())


@intrinsic
def item_size(typer: Any, pointer: Any) -> Any:
    """In bytes. It is a constant, so the compiler drops the branches for other sizes."""
    return types.int64(pointer), lambda *_: ir.IntType(64)(pointer.dtype.bitwidth // 8)


@intrinsic
def bits_of(typer: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda context, builder, signature, args: builder.bitcast(args[0], _i32)


@intrinsic
def from_bits(typer: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda context, builder, signature, args: builder.bitcast(args[0], _f32)


@intrinsic
def fma(typer: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function = builder.module.declare_intrinsic("llvm.fmuladd", [_f32], ir.FunctionType(_f32, [_f32] * 3))
        return builder.call(function, args)

    return types.float32(*[types.float32] * 3), generate


@intrinsic
def load(typer: Any, pointer: Any, index: Any) -> Any:
    """Read a stored number as float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(builder.gep(args[0], [args[1]]))
        if pointer.dtype == BFLOAT16:
            return builder.bitcast(builder.shl(builder.zext(value, _i32), _i32(16)), _f32)
        if pointer.dtype == FLOAT16:
            return builder.fpext(builder.bitcast(value, ir.HalfType()), _f32)
        if pointer.dtype == INT8:
            return builder.sitofp(value, _f32)
        return value

    return types.float32(pointer, types.int64), generate


@intrinsic
def store(typer: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Write a float32 as a stored number, rounded to the nearest, ties to even."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = args[2]
        if pointer.dtype == BFLOAT16:
            bits = builder.bitcast(stored, _i32)
            half = builder.add(builder.and_(builder.lshr(bits, _i32(16)), _i32(1)), _i32(0x7FFF))
            rounded = builder.trunc(builder.lshr(builder.add(bits, half), _i32(16)), _i16)
            stored = builder.select(builder.fcmp_unordered("uno", stored, stored), _i16(0x7FC0), rounded)
        elif pointer.dtype == FLOAT16:
            stored = builder.bitcast(builder.fptrunc(stored, ir.HalfType()), _i16)
        elif pointer.dtype == INT8:  # for a value within its range
            stored = builder.trunc(builder.bitcast(builder.fadd(stored, _f32(float(ROUNDER))), _i32), ir.IntType(8))
        builder.store(stored, builder.gep(args[0], [args[1]]))

    return types.void(pointer, types.int64, types.float32), generate


@inlined
def exp(x: np.float32) -> np.float32:
    """Good to 2 ulp. NaN stays NaN, and results near the denormals, which are slow, become 0."""
    bounded = np.float32(88) if x > np.float32(88) else x
    bounded = np.float32(-70) if bounded < np.float32(-70) else bounded
    shifted = fma(bounded, np.float32(1 / np.log(2)), ROUNDER)
    whole = shifted - ROUNDER
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, bounded))
    series = np.float32(0)
    for coefficient in _EXP_SERIES:
        series = fma(series, rest, coefficient)
    result = series * from_bits(np.int32((bits_of(shifted) + 127) << 23))
    return np.float32(0) if x < np.float32(-70) else result


@inlined
def rank_of(value: np.float32) -> np.int32:
    """An integer that sorts as the float does."""
    return _flip_negative(bits_of(value))


@inlined
def value_of(rank: np.int32) -> np.float32:
    return from_bits(_flip_negative(np.int32(rank)))


@inlined
def _flip_negative(bits: np.int32) -> np.int32:
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@inlined
def largest(values: Pointer, count: int) -> np.float32:
    """The maximum, taken over integers because that vectorises. It may miss a NaN."""
    best = rank_of(values[0])
    for index in range(count):
        best = max(best, rank_of(values[index]))
    return value_of(best)
