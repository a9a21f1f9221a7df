"""Lays weights out in the panels that the products read."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..interface import Experts, Matrix, Quantized, Scales, Weight
from . import matmul
from .memory import Arena
from .pool import ThreadPool
from .tile import CONVERTS_FLOAT16


class Packer:
    def __init__(self, pool: ThreadPool) -> None:
        self._run = pool.run
        self._arena = Arena()

    def matrix(self, weight: Weight) -> Matrix:
        matrix = self._room_for((), weight)
        self._fill(matrix, (), weight)
        return matrix

    def experts(self, count: int, load: Callable[[int], tuple[Weight, Weight]]) -> Experts:
        for index in range(count):
            gate_up, down = load(index)
            if index == 0:
                hidden, inner = down.shape
                forms = (_form(gate_up), _form(down))
                gate_ups = self._room_for((count, 2), _rows(gate_up, slice(inner)))
                downs = self._room_for((count,), down)
            if (gate_up.shape, down.shape) != ((2 * inner, hidden), (hidden, inner)):  # packing checks no bounds
                raise ValueError(f"expert {index} is not of {inner} by {hidden}: {gate_up.shape}, {down.shape}")
            if (_form(gate_up), _form(down)) != forms or gate_ups.data.dtype != downs.data.dtype:
                raise ValueError(f"expert {index} is not stored like the rest of its stack")
            self._fill(gate_ups, (index, 0), _rows(gate_up, slice(inner)))
            self._fill(gate_ups, (index, 1), _rows(gate_up, slice(inner, None)))
            self._fill(downs, (index,), down)
        return Experts(gate_ups.data, downs.data, count, hidden, inner, gate_ups.scales, downs.scales)

    def _room_for(self, stack: tuple[int, ...], weight: Weight) -> Matrix:
        outputs, inputs = weight.shape
        stored, _ = _form(weight)
        if stored == torch.float16 and not CONVERTS_FLOAT16:  # the compiled code would crash
            raise ValueError("this processor lacks F16C, so it cannot run float16; set dtype to bfloat16")
        if isinstance(weight, Quantized) and stored != torch.int8:
            raise ValueError(f"the CPU's kernels read int8, but not {stored}")
        width = matmul.panel_width(stored)
        panels = (*stack, -(-outputs // width))
        scales = None
        if isinstance(weight, Quantized):
            groups = -(-inputs // weight.group)
            scales = Scales(self._arena.zeros((*panels, groups, width), torch.float32), weight.group, weight.dtype)
        return Matrix(self._arena.zeros((*panels, inputs, width), stored), outputs, inputs, scales)

    def _fill(self, room: Matrix, place: tuple[int, ...], weight: Weight) -> None:
        if isinstance(weight, Quantized):
            assert room.scales is not None
            self._pack(room.scales.data[place], weight.scales)
        self._pack(room.data[place], weight.values if isinstance(weight, Quantized) else weight)

    def _pack(self, packed: Tensor, source: Tensor) -> None:
        panels, columns, width = packed.shape
        source = source.to(packed.dtype).contiguous()
        if source.shape[1] != columns or -(-len(source) // width) != panels:
            raise ValueError(f"{source.shape} does not fit panels of {packed.shape}")
        self._run(matmul.pack, packed.dtype, panels, packed.data_ptr(), source.data_ptr(), *source.shape, width)


def panel_fields(data: Tensor, scales: Scales | None, inputs: int) -> tuple[int, ...]:
    """The values of `matmul.PANEL_FIELDS`."""
    if scales is None:
        return data.data_ptr(), 0, inputs, inputs, data.itemsize
    return data.data_ptr(), scales.data.data_ptr(), scales.group, inputs, 1


def _form(weight: Weight) -> tuple[torch.dtype, int]:
    return (weight.values.dtype, weight.group) if isinstance(weight, Quantized) else (weight.dtype, 0)


def _rows(weight: Weight, rows: slice) -> Weight:
    if isinstance(weight, Quantized):
        return replace(weight, values=weight.values[rows], scales=weight.scales[rows])
    return weight[rows]
