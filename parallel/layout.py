"""Which rank holds what."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelConfig:
    """Ranks are numbered with the tensor-parallel rank running fastest, so that a TP group stays on one node."""

    tp: int = 1
    dp: int = 1
    expert_parallel: bool = False

    @property
    def ranks(self) -> int:
        return self.tp * self.dp

    @property
    def passes_are_collective(self) -> bool:
        """Whether one DP rank's forward pass needs the others."""
        return self.expert_parallel and self.dp > 1

    def tp_rank(self, rank: int) -> int:
        return rank % self.tp

    def dp_rank(self, rank: int) -> int:
        return rank // self.tp


def shard(count: int, part: int, parts: int) -> range:
    """One of `parts` consecutive runs whose lengths differ by at most one.

    The longer runs come last, since the first rank also schedules.
    """
    return range(count * part // parts, count * (part + 1) // parts)


def shard_in_units(count: int, unit: int, part: int, parts: int) -> range:
    """As `shard`, but cut at multiples of `unit` if every run can have one."""
    if count < unit * parts:
        return shard(count, part, parts)
    units = shard(count // unit, part, parts)
    return range(units.start * unit, count if part == parts - 1 else units.stop * unit)


def shard_heads(query_heads: int, kv_heads: int, part: int, parts: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. With more ranks than KV heads, those that repeat one share out its queries."""
    group = query_heads // kv_heads
    if parts <= kv_heads:
        kv = shard(kv_heads, part, parts)
        return scaled(kv, group), kv
    head, holders = next((head, ranks) for head in range(kv_heads) if part in (ranks := shard(parts, head, kv_heads)))
    queries = shard(group, part - holders.start, len(holders))
    return range(head * group + queries.start, head * group + queries.stop), range(head, head + 1)


def scaled(units: range, size: int) -> range:
    return range(units.start * size, units.stop * size)
