"""Each instruction set's way to multiply bytes and add them in fours. None saturates, so all give equal integers.

A lane is one output: its four bytes are the weights of four consecutive inputs.
"""

import platform
from functools import cache
from typing import Any

from llvmlite import ir

from .tile import FEATURES
from .vectors import call_intrinsic

_i8 = ir.IntType(8)
_i16 = ir.IntType(16)
_i32 = ir.IntType(32)


class PlainDots:
    """For any processor. A sum goes through `begin`, `add` for each step of a run, and `end`."""

    name = "plain integers"
    lanes = 4
    vectors = 2  # across a panel
    most_rows = 4  # of a tile, whose integer sums must fit the registers
    registers = 16
    largest_code = 127  # larger codes are multiplied less 128, as signed bytes
    converts_float16 = False
    byte_shuffle: str | None = None  # the intrinsic that looks bytes up in a table of 16

    def __init__(self) -> None:
        self.width = self.lanes * self.vectors
        self.ints = ir.VectorType(_i32, self.lanes)
        self.bytes = ir.VectorType(_i8, 4 * self.lanes)

    def run_length(self, largest: int) -> int:
        """The most steps between `begin` and `end`, if no weight's magnitude passes `largest`."""
        return 8

    def begin(self, sums: Any) -> Any:
        return sums

    def add(self, builder: ir.IRBuilder, partial: Any, weights: Any, inputs: Any, signed: bool) -> Any:
        for place in range(4):
            factors = [
                builder.ashr(builder.shl(word, self.ints(24 - 8 * place)), self.ints(24)) for word in (weights, inputs)
            ]
            partial = builder.add(partial, builder.mul(*factors))
        return partial

    def end(self, builder: ir.IRBuilder, partial: Any, sums: Any) -> Any:
        return partial

    def look_up(self, builder: ir.IRBuilder, table: list[int], codes: Any) -> Any:
        """Replaces each byte, which is below 16, by its entry."""
        codes = builder.bitcast(codes, self.bytes)
        if self.byte_shuffle:
            entries = self.bytes(table * (self.lanes // 4))
            return builder.bitcast(call_intrinsic(builder, self.byte_shuffle, self.bytes, entries, codes), self.ints)
        found = self.bytes(None)
        for code, entry in enumerate(table):
            found = builder.select(builder.icmp_unsigned("==", codes, self.bytes(code)), self.bytes(entry), found)
        return builder.bitcast(found, self.ints)


class Avx2Dots(PlainDots):
    """Pairs of products are summed in 16 bits for as long as they must fit."""

    name = "AVX2"
    byte_shuffle = "x86.avx2.pshuf.b"
    lanes = 8
    converts_float16 = True
    _shorts = ir.VectorType(_i16, 16)

    def run_length(self, largest: int) -> int:
        return min(8, 32767 // (2 * 127 * largest))

    def begin(self, sums: Any) -> Any:
        return self._shorts(None)

    def add(self, builder: ir.IRBuilder, partial: Any, weights: Any, inputs: Any, signed: bool) -> Any:
        weights = builder.bitcast(weights, self.bytes)
        inputs = builder.bitcast(inputs, self.bytes)
        if signed:  # the instruction takes the weights as unsigned, so their signs go to the inputs
            inputs = call_intrinsic(builder, "x86.avx2.psign.b", self.bytes, inputs, weights)
            weights = call_intrinsic(builder, "x86.avx2.psign.b", self.bytes, weights, weights)
        pairs = call_intrinsic(builder, "x86.avx2.pmadd.ub.sw", self._shorts, weights, inputs)
        # An empty instruction that LLVM cannot see through. It would otherwise regroup the sums, and spill them.
        fence = ir.FunctionType(self._shorts, [self._shorts])
        return builder.asm(fence, "", "=x,0", [builder.add(partial, pairs)], side_effect=True)

    def end(self, builder: ir.IRBuilder, partial: Any, sums: Any) -> Any:
        return builder.add(sums, call_intrinsic(builder, "x86.avx2.pmadd.wd", self.ints, partial, self._shorts(1)))


class AvxVnniDots(PlainDots):
    name = "AVX-VNNI"
    byte_shuffle = "x86.avx2.pshuf.b"
    lanes = 8
    most_rows = 5
    largest_code = 255
    converts_float16 = True

    def add(self, builder: ir.IRBuilder, partial: Any, weights: Any, inputs: Any, signed: bool) -> Any:
        return call_intrinsic(builder, f"x86.avx512.vpdpbusd.{32 * self.lanes}", self.ints, partial, weights, inputs)


class Avx512VnniDots(AvxVnniDots):
    name = "AVX-512 VNNI"
    byte_shuffle = "x86.avx512.pshuf.b.512"
    lanes = 16
    most_rows = 12
    registers = 32


class ArmDots(PlainDots):
    name = "sdot"
    byte_shuffle = "aarch64.neon.tbl1.v16i8"
    vectors = 4
    most_rows = 5
    registers = 32
    converts_float16 = True

    def add(self, builder: ir.IRBuilder, partial: Any, weights: Any, inputs: Any, signed: bool) -> Any:
        operands = [builder.bitcast(word, self.bytes) for word in (weights, inputs)]
        return call_intrinsic(builder, "aarch64.neon.sdot.v4i32.v16i8", self.ints, partial, *operands)


@cache
def dots_for(features: str) -> PlainDots:
    """The fastest that a processor with these of LLVM's features can run."""
    present = {feature.removeprefix("+") for feature in features.split(",")}
    if {"avx512vnni", "avx512bw"} <= present:
        return Avx512VnniDots()
    if {"avx2", "f16c"} <= present:
        return AvxVnniDots() if "avxvnni" in present else Avx2Dots()
    return ArmDots() if "dotprod" in present else PlainDots()


# LLVM may list no features on Apple's processors, all of which have `sdot`.
HOST_FEATURES = "+dotprod" if (platform.system(), platform.machine()) == ("Darwin", "arm64") else FEATURES
