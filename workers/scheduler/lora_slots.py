"""Which adapter each of the device's slots is for. An adapter stays until its slot is needed."""

from ..core.request import Adapter
from ..core.scheduler_output import LoRASlot
from .sequence import Sequence


class LoRASlots:
    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: dict[bytes, int] = {}  # by digest, least recently used first

    def holds(self, adapter: Adapter) -> bool:
        return adapter.digest in self._slots

    def can_take(self, adapter: Adapter, running: list[Sequence]) -> bool:
        return adapter.digest in self._slots or len(_digests_in_use(running)) < self._num_slots

    def take(self, adapter: Adapter, running: list[Sequence]) -> LoRASlot:
        if adapter.digest in self._slots:
            slot = self._slots.pop(adapter.digest)
        elif len(self._slots) < self._num_slots:
            slot = len(self._slots)
        else:
            in_use = _digests_in_use(running)
            evicted = next(digest for digest in self._slots if digest not in in_use)
            slot = self._slots.pop(evicted)
        self._slots[adapter.digest] = slot
        return LoRASlot(slot, adapter.path, adapter.digest)


def _digests_in_use(running: list[Sequence]) -> set[bytes]:
    return {sequence.request.adapter.digest for sequence in running if sequence.request.adapter}
