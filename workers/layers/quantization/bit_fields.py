"""Reads codes that are packed into words, from the lowest bit up and with no bit left between them."""

import math

import torch
from torch import Tensor
from torch.nn import functional

WORD_BITS = 32


def num_words(num_codes: int, bits: int) -> int:
    return math.ceil(num_codes * bits / WORD_BITS)


def words_holding(codes: range, bits: int) -> tuple[range, slice]:
    """Words that can be unpacked without their neighbours, and where `codes` lie in what they hold."""
    skipped = codes.start % WORD_BITS  # at any width, every 32nd code starts a word
    words = range(num_words(codes.start - skipped, bits), num_words(codes.stop, bits))
    return words, slice(skipped, skipped + len(codes))


def unpack(packed: Tensor, bits: int) -> Tensor:
    """[rows, words or bytes] gives [rows, codes] as uint8. A row may end in codes that are only padding."""
    stream = packed.flatten().view(torch.uint8).view(len(packed), packed.shape[1] * packed.itemsize)
    if bits == 8:
        return stream
    if bits == 4:
        pairs = stream.to(torch.int16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(torch.uint8)
    return _unpack_any_width(stream, bits)


def _unpack_any_width(stream: Tensor, bits: int) -> Tensor:
    """Eight codes fill `bits` bytes."""
    octets = functional.pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))
    codes = stream.new_empty(*octets.shape[:2], 8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = octets[..., byte] >> shift
        if shift + bits > 8:
            code |= octets[..., byte + 1] << (8 - shift)
        codes[..., index] = code
    codes &= (1 << bits) - 1
    return codes.flatten(1)
