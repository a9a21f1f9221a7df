"""Which adapter each of the device's slots is for. One stays until its slot is needed."""

from ..core.request import Adapter
from ..core.scheduler_output import LoRASlot
from .sequence import Sequence


class LoRASlots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: dict[bytes, int] = {}  # by digest, with the one used longest ago first

    def can_take(self, adapter: Adapter, running: list[Sequence]) -> bool:
        return adapter.digest in self._slots or len(_in_use(running)) < self._count

    def take(self, adapter: Adapter, running: list[Sequence]) -> LoRASlot:
        digest = adapter.digest
        slots = self._slots
        if digest in slots or len(slots) < self._count:
            slots[digest] = slots.pop(digest, len(slots))
        else:
            busy = _in_use(running)
            slots[digest] = slots.pop(next(one for one in slots if one not in busy))
        return LoRASlot(slots[digest], adapter.path, digest)


def _in_use(running: list[Sequence]) -> set[bytes]:
    return {one.request.adapter.digest for one in running if one.request.adapter}
