"""The names of cached blocks. An ingress works them out too, to find the replica that has a prompt's prefix."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .request import Request

_START = bytes(32)  # the hash before a first block


@dataclass(frozen=True)
class BlockHasher:
    block_size: int
    pinned: frozenset[bytes] = frozenset()  # every namespace shares these, unless it has an adapter

    @classmethod
    def pinning(cls, prompts: Iterable[Sequence[int]], block_size: int) -> "BlockHasher":
        pinned = set()
        for prompt in prompts:
            digest = _START
            for end in range(block_size, len(prompt) + 1, block_size):
                pinned.add(digest := _block_hash(digest, prompt[end - block_size : end]))
        return cls(block_size, frozenset(pinned))

    def extend(self, hashes: list[bytes], tokens: Sequence[int], request: Request, blocks: int) -> None:
        """Adds to `hashes` until it has one for each of the first `blocks`."""
        for index in range(len(hashes), blocks):
            start = index * self.block_size
            end = (index + 1) * self.block_size
            # All placeholders are one token, so an image's digest enters at the block where it begins.
            images = b"".join(image.digest for image in request.images if start <= image.places[0] < end)
            previous = hashes[-1] if hashes else _START
            block_tokens = tokens[start:end]
            if previous is _START or previous in self.pinned:  # the namespace enters where the pinned text ends
                shared = not request.adapter and _block_hash(previous + images, block_tokens) in self.pinned
                previous += b"" if shared else b":" + request.cache_namespace
            hashes.append(_block_hash(previous + images, block_tokens))


def short_name(digest: bytes) -> int:
    """Enough for routing, where a collision costs only time."""
    return int.from_bytes(digest[:7])


def checkpoint_name(block_name: int) -> int:
    """Of a hybrid model's recurrent state at the end of the block with this short name."""
    return ~block_name


def _block_hash(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Stands for the block's tokens and all before them. A collision would show one user another's context."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()
