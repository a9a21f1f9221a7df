"""Unpacks each of GGML's block types into a `BlockQuantized`, with the file's own scales.

Every array here has a row for each output. A layout lists a block's fields in the file's order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ....kernels.block_quantized import E2M1_DOUBLED, BlockQuantized, Factor

Bytes = NDArray[np.uint8]
Blocks = NDArray[np.void]  # [outputs, blocks], with a layout's fields
Fields = dict[str, Any]  # of a `BlockQuantized`

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALF = "<f2"


class BlockType(NamedTuple):
    length: int  # in weights
    layout: np.dtype
    unpack: Callable[[Blocks], Fields]


BLOCK_TYPES: dict[str, BlockType] = {}


def decode(type_name: str, rows: Bytes, dtype: torch.dtype) -> BlockQuantized:
    """`rows` has whole blocks. `dtype` is the model's."""
    block_type = BLOCK_TYPES[type_name]
    fields = block_type.unpack(rows.view(block_type.layout))
    return BlockQuantized(codes=torch.from_numpy(fields.pop("codes")), dtype=dtype, **fields)


def _block_type(name: str, length: int, **layout: str) -> Callable[[Callable[[Blocks], Fields]], None]:
    def register(unpack: Callable[[Blocks], Fields]) -> None:
        BLOCK_TYPES[name] = BlockType(length, np.dtype(list(layout.items())), unpack)

    return register


@_block_type("Q8_0", 32, scale=_HALF, codes="V32")
def _q8_0(blocks: Blocks) -> Fields:
    codes = _bytes(blocks["codes"])
    codes ^= 128  # adds 128 to an int8
    return {"codes": codes, "bits": 8, "zero": 128, "scales": (_factor(blocks["scale"], 32),)}


@_block_type("Q4_0", 32, scale=_HALF, low="V16")
def _q4_0(blocks: Blocks) -> Fields:
    return _nibble_blocks(blocks) | {"zero": 8}


@_block_type("Q4_1", 32, scale=_HALF, offset=_HALF, low="V16")
def _q4_1(blocks: Blocks) -> Fields:
    return _nibble_blocks(blocks) | {"mins": (_factor(-blocks["offset"], 32),)}


@_block_type("Q5_0", 32, scale=_HALF, high="V4", low="V16")
def _q5_0(blocks: Blocks) -> Fields:
    return _five_bit_blocks(blocks) | {"zero": 16}


@_block_type("Q5_1", 32, scale=_HALF, offset=_HALF, high="V4", low="V16")
def _q5_1(blocks: Blocks) -> Fields:
    return _five_bit_blocks(blocks) | {"mins": (_factor(-blocks["offset"], 32),)}


@_block_type("Q2_K", 256, groups="V16", low="V64", scale=_HALF, min=_HALF)
def _q2_k(blocks: Blocks) -> Fields:
    groups = _bytes(blocks["groups"])
    return {
        "codes": _split(blocks["low"], bits=2, run=32),
        "bits": 2,
        "scales": (_factor(blocks["scale"], 256), _factor(groups & 15, 16, nibbles=True)),
        "mins": (_factor(blocks["min"], 256), _factor(groups >> 4, 16, nibbles=True)),
    }


@_block_type("Q3_K", 256, high="V32", low="V64", groups_low="V8", groups_high="V4", scale=_HALF)
def _q3_k(blocks: Blocks) -> Fields:
    codes = _join(_split(blocks["low"], bits=2, run=32), _split(blocks["high"], bits=1, run=32), shift=2)
    groups = _join(_split(blocks["groups_low"], bits=4, run=8), _split(blocks["groups_high"], bits=2, run=4), shift=4)
    scales = (_factor(blocks["scale"], 256), _factor(groups.view(np.int8) - 32, 16))
    return {"codes": codes, "bits": 3, "zero": 4, "scales": scales}


@_block_type("Q4_K", 256, scale=_HALF, min=_HALF, first_scales="V4", first_mins="V4", last="V4", low="V128")
def _q4_k(blocks: Blocks) -> Fields:
    return {"codes": _split(blocks["low"], bits=4, run=32), "bits": 4} | _six_bit_groups(blocks)


@_block_type("Q5_K", 256, scale=_HALF, min=_HALF, first_scales="V4", first_mins="V4", last="V4", high="V32", low="V128")
def _q5_k(blocks: Blocks) -> Fields:
    codes = _join(_split(blocks["low"], bits=4, run=32), _split(blocks["high"], bits=1, run=32), shift=4)
    return {"codes": codes, "bits": 5} | _six_bit_groups(blocks)


@_block_type("Q6_K", 256, low="V128", high="V64", groups="V16", scale=_HALF)
def _q6_k(blocks: Blocks) -> Fields:
    codes = _join(_split(blocks["low"], bits=4, run=64), _split(blocks["high"], bits=2, run=32), shift=4)
    scales = (_factor(blocks["scale"], 256), _factor(_bytes(blocks["groups"]).view(np.int8), 16))
    return {"codes": codes, "bits": 6, "zero": 32, "scales": scales}


@_block_type("IQ4_NL", 32, scale=_HALF, low="V16")
def _iq4_nl(blocks: Blocks) -> Fields:
    return _nibble_blocks(blocks) | {"levels": _IQ4_LEVELS}


@_block_type("IQ4_XS", 256, scale=_HALF, groups_high="V2", groups_low="V4", low="V128")
def _iq4_xs(blocks: Blocks) -> Fields:
    groups = _join(_split(blocks["groups_low"], bits=4, run=1), _split(blocks["groups_high"], bits=2, run=1), shift=4)
    scales = (_factor(blocks["scale"], 256), _factor(groups.view(np.int8) - 32, 32))
    return {"codes": _split(blocks["low"], bits=4, run=16), "bits": 4, "levels": _IQ4_LEVELS, "scales": scales}


@_block_type("MXFP4", 32, exponent="V1", low="V16")
def _mxfp4(blocks: Blocks) -> Fields:
    half = Factor(torch.full((len(blocks), 1), 0.5, dtype=torch.float32))
    powers = Factor(torch.from_numpy(_bytes(blocks["exponent"])).view(torch.float8_e8m0fnu), 32)
    return {"codes": _split(blocks["low"], bits=4, run=16), "bits": 4, "levels": E2M1_DOUBLED, "scales": (half, powers)}


def _nibble_blocks(blocks: Blocks) -> Fields:
    return {"codes": _split(blocks["low"], bits=4, run=16), "bits": 4, "scales": (_factor(blocks["scale"], 32),)}


def _five_bit_blocks(blocks: Blocks) -> Fields:
    fields = _nibble_blocks(blocks)
    fifth_bits = np.unpackbits(_bytes(blocks["high"]), axis=1, bitorder="little")
    return fields | {"codes": _join(fields["codes"], fifth_bits, shift=4), "bits": 5}


def _six_bit_groups(blocks: Blocks) -> Fields:
    last = _bytes(blocks["last"])
    return {
        "scales": (_factor(blocks["scale"], 256), _eight_groups(_bytes(blocks["first_scales"]), last & 15)),
        "mins": (_factor(blocks["min"], 256), _eight_groups(_bytes(blocks["first_mins"]), last >> 4)),
    }


def _eight_groups(first: Bytes, last_nibbles: NDArray[Any]) -> Factor:
    """Four groups' values lie whole in `first`. The other four have a nibble each, under its top two bits."""
    first_four = first & 63
    last_four = last_nibbles | first >> 6 << 4
    both = np.stack([first_four.view(np.uint32), last_four.view(np.uint32)], axis=-1)
    return _factor(both.reshape(len(first), -1).view(np.uint8), 32)


def _split(field: Blocks, bits: int, run: int) -> Bytes:
    """A byte for each value of `bits` bits. `run` bytes give their lowest values, then their next, and so on."""
    packed = _bytes(field)
    # NumPy is slow over short rows, so the arithmetic is on whole arrays, and a run moves as one item.
    item = np.dtype((np.void, run))
    values = np.empty((len(packed), packed.shape[1] // run, 8 // bits), item)
    for index in range(8 // bits):
        values[..., index] = (packed & (2**bits - 1)).view(item)
        packed >>= bits
    return values.reshape(len(packed), -1).view(np.uint8)


def _join(low: Bytes, high: Bytes, shift: int) -> Bytes:
    """Overwrites both."""
    high *= 2**shift
    low |= high
    return low


def _bytes(field: NDArray[Any]) -> Bytes:
    """A copy, in which a row's blocks lie side by side."""
    return field.copy().view(np.uint8)


def _factor(values: NDArray[Any], group: int, nibbles: bool = False) -> Factor:
    return Factor(torch.from_numpy(values.copy()), group, nibbles)
