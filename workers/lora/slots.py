"""Keeps in each of a rank's slots the adapter that the scheduler last gave it."""

import logging
from pathlib import Path

from ..checkpoint.peft_format import read_adapter
from ..core.errors import AdapterError
from ..core.scheduler_output import LoRASlot
from ..models.decoder import Decoder

logger = logging.getLogger(__name__)


class LoRAManager:
    def __init__(self, decoder: Decoder, count: int, max_rank: int) -> None:
        self._decoder = decoder
        self._max_rank = max_rank
        self._held = [b""] * count
        for linear in decoder.linears:
            linear.make_slots(count, max_rank, decoder.loader.dtype)

    def fill(self, req_index: LoRASlot) -> str:
        """All TP ranks call this together. If any cannot read the adapter, all return why."""
        if self._held[req_index.slot] == req_index.digest:
            return ""
        problem = ""
        try:
            factors, digest = read_adapter(Path(req_index.path), self._decoder.model_config, self._max_rank)
            if digest != req_index.digest:
                raise AdapterError("its files have changed since it was loaded; load it again")
            for linear in self._decoder.linears:
                linear.fill_slot(req_index.slot, factors)
        except AdapterError as error:
            logger.error("cannot use the adapter in %r: %s", req_index.path, error)
            problem = f"the adapter cannot be used: {error}"
        problem = max(self._decoder.loader.mesh.tp.all_gather_object(problem, "an adapter's loading"))
        self._held[req_index.slot] = b"" if problem else req_index.digest
        return problem
