"""Lays weights out in the panels that the products read."""

from collections.abc import Callable

from torch import float16

from ..block_quantized import BlockQuantized
from ..interface import Experts, Matrix, Quantized, Weight
from ..weight_rows import form_of, take_rows
from . import matmul
from .block_packing import BlockPacker, int8_as_blocks
from .integer_dots import PlainDots
from .memory import Arena
from .pool import ThreadPool
from .tile import CONVERTS_FLOAT16, WIDE


class Packer:
    def __init__(self, pool: ThreadPool, dots: PlainDots) -> None:
        self._run = pool.run
        self._arena = Arena()
        self._blocks = BlockPacker(pool, self._arena, dots)

    def matrix(self, weight: Weight) -> Matrix:
        weight = _readable(weight)
        matrix = self._room_for((), weight)
        self._fill(matrix, (), weight)
        return matrix

    def experts(self, count: int, load: Callable[[int], tuple[Weight, Weight]]) -> Experts:
        for index in range(count):
            gate_up, down = map(_readable, load(index))
            if index == 0:
                hidden, inner = down.shape
                forms = (form_of(gate_up), form_of(down))
                halves = 1 if gate_up.shape[0] == inner else 2
                gate_ups = self._room_for((count, halves), take_rows(gate_up, slice(inner)))
                downs = self._room_for((count,), down)
            if (gate_up.shape, down.shape) != ((halves * inner, hidden), (hidden, inner)):  # packing checks no bounds
                raise ValueError(f"expert {index} is not of {inner} by {hidden}: {gate_up.shape}, {down.shape}")
            if (form_of(gate_up), form_of(down)) != forms or gate_ups.data.dtype != downs.data.dtype:
                raise ValueError(f"expert {index} is not stored like the rest of its stack")
            for half in range(halves):
                self._fill(gate_ups, (index, half), take_rows(gate_up, slice(half * inner, (half + 1) * inner)))
            self._fill(downs, (index,), down)
        return Experts(gate_ups.data, downs.data, count, hidden, inner, gate_ups.scales, downs.scales)

    def _room_for(self, stack: tuple[int, ...], weight: Weight) -> Matrix:
        if isinstance(weight, BlockQuantized):
            return self._blocks.room_for(stack, weight)
        if weight.dtype == float16 and not CONVERTS_FLOAT16:  # the compiled code would crash
            raise ValueError("this processor lacks F16C, so it cannot run float16; set dtype to bfloat16")
        outputs, inputs = weight.shape
        return Matrix(self._arena.zeros((*stack, -(-outputs // WIDE), inputs, WIDE), weight.dtype), outputs, inputs)

    def _fill(self, room: Matrix, place: tuple[int, ...], weight: Weight) -> None:
        if isinstance(weight, BlockQuantized):
            self._blocks.fill(room, place, weight)
            return
        assert not isinstance(weight, Quantized)
        packed = room.data[place]
        source = weight.contiguous()
        self._run(matmul.pack, packed.dtype, len(packed), packed.data_ptr(), source.data_ptr(), *source.shape)


def _readable(weight: Weight) -> Weight:
    return int8_as_blocks(weight) if isinstance(weight, Quantized) else weight
