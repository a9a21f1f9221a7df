"""The sizes that a captured pass can have. A smaller batch is padded to the next."""

from bisect import bisect_left

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)


def bucket(size: int) -> int:
    """A size past the last stays as it is."""
    return size if size > BUCKETS[-1] else BUCKETS[bisect_left(BUCKETS, size)]
