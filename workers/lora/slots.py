"""Keeps in each of a rank's slots the adapter that the scheduler last gave it."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..checkpoint.peft_format import LoRAWeights, read_adapter
from ..core.errors import AdapterError
from ..core.request import Adapter
from ..core.scheduler_output import LoRASlot
from ..models.interfaces import CausalLM
from .layers import LoRALinear

logger = logging.getLogger(__name__)


class LoRAManager:
    def __init__(self, model: CausalLM, num_slots: int, max_rank: int) -> None:
        self._model = model
        self._max_rank = max_rank
        self._held = [b""] * num_slots
        self._reading: dict[bytes, Future[dict[str, LoRAWeights]]] = {}
        self._thread = ThreadPoolExecutor(1, "outrider-adapters")
        loader = model.loader
        self._layers = [
            LoRALinear(linear, num_slots, max_rank, loader.dtype, loader.ops.device) for linear in model.linears
        ]

    def start_reading(self, adapter: Adapter) -> None:
        """On a thread, so that no step waits for the files. Only the last one asked for is kept."""
        if adapter.digest not in self._reading:
            for earlier in self._reading.values():
                earlier.cancel()
            self._reading = {adapter.digest: self._thread.submit(self._read, adapter.path, adapter.digest)}

    def has_read(self, adapter: Adapter) -> bool:
        return adapter.digest in self._reading and self._reading[adapter.digest].done()

    def fill(self, wanted: LoRASlot) -> str:
        """All TP ranks call this together. If any cannot read the adapter, all return why."""
        if self._held[wanted.slot] == wanted.digest:
            return ""
        problem = ""
        try:
            reading = self._reading.pop(wanted.digest, None)
            factors = reading.result() if reading else self._read(wanted.path, wanted.digest)
            for layer in self._layers:
                layer.fill_slot(wanted.slot, factors)
        except AdapterError as error:
            logger.error("cannot use the adapter in %r: %s", wanted.path, error)
            problem = f"the adapter cannot be used: {error}"
        problem = max(self._model.loader.mesh.tp.all_gather_object(problem, "an adapter's loading"))
        self._held[wanted.slot] = b"" if problem else wanted.digest
        return problem

    def _read(self, path: str, wanted_digest: bytes) -> dict[str, LoRAWeights]:
        factors, digest = read_adapter(Path(path), self._model.model_config, self._max_rank)
        if digest != wanted_digest:
            raise AdapterError("its files have changed since it was loaded; load it again")
        return factors
