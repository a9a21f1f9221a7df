"""Tile sizes for 16-bit activations, by compute capability. They come from reasoning and the compiler's reports."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class AttentionTile:
    lanes: int
    keys: int  # for heads of up to 128 elements
    warps: int
    stages: int  # the block table's entries take half of them, and keys and values the rest


@dataclass(frozen=True, slots=True)
class ProductTile:
    rows: int
    outputs: int
    warps: int
    stages: int


@dataclass(frozen=True, slots=True)
class Tuning:
    processors: int  # of the family's flagship, not of this GPU: sums must be split alike on all of them
    shared_bytes: int  # that one program may have
    converts_float8: bool
    decode: AttentionTile
    verify: AttentionTile
    prefill: AttentionTile
    product_depth: int  # for 16-bit weights
    fewest_rows: ProductTile  # for block-quantized weights, whose tiles are small and need more loads in flight
    few_rows: ProductTile  # bound by memory: two programs share a processor, each with several loads in flight
    some_rows: ProductTile
    many_rows: ProductTile


HOPPER = Tuning(
    processors=132,
    shared_bytes=227 << 10,
    converts_float8=True,
    decode=AttentionTile(16, 64, warps=4, stages=5),
    verify=AttentionTile(64, 64, warps=4, stages=3),
    prefill=AttentionTile(128, 128, warps=8, stages=3),
    product_depth=128,
    fewest_rows=ProductTile(16, 64, warps=4, stages=5),
    few_rows=ProductTile(32, 64, warps=4, stages=4),
    some_rows=ProductTile(64, 64, warps=4, stages=3),
    many_rows=ProductTile(128, 128, warps=8, stages=3),
)

# Fits the shared memory of the consumer cards, so it also serves every GPU with no table of its own.
AMPERE = Tuning(
    processors=108,
    shared_bytes=99 << 10,
    converts_float8=False,
    decode=AttentionTile(16, 64, warps=4, stages=5),
    verify=AttentionTile(64, 64, warps=4, stages=5),
    prefill=AttentionTile(128, 64, warps=8, stages=5),
    product_depth=64,
    fewest_rows=ProductTile(16, 64, warps=4, stages=4),
    few_rows=ProductTile(32, 64, warps=4, stages=5),
    some_rows=ProductTile(64, 64, warps=4, stages=4),
    many_rows=ProductTile(128, 128, warps=8, stages=3),
)


def tuning_for(capability: tuple[int, int]) -> Tuning:
    return HOPPER if capability[0] == 9 else AMPERE
