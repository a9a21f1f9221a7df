"""The adapters that a server offers. Only their names are kept here: a request tells its rank where the files are."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Protocol

from ...workers.checkpoint.model_config import ModelConfig
from ...workers.checkpoint.peft_format import describe_adapter
from ...workers.core.config import EngineConfig
from ...workers.core.errors import AdapterError, StartupError
from ...workers.core.request import Adapter

MAX_ADAPTERS = 4096


class Registry(Protocol):
    """All the ingresses of a server see the same."""

    async def names(self) -> list[str]: ...

    async def find(self, name: str) -> Adapter | None: ...

    async def add(self, adapter: Adapter) -> str:
        """Returns why not, if it is refused."""

    async def remove(self, name: str) -> Adapter | None: ...


class LocalRegistry:
    def __init__(self, adapters: Iterable[Adapter]) -> None:
        self._adapters = {adapter.name: adapter for adapter in adapters}

    async def names(self) -> list[str]:
        return list(self._adapters)

    async def find(self, name: str) -> Adapter | None:
        return self._adapters.get(name)

    async def add(self, adapter: Adapter) -> str:
        if adapter.name in self._adapters:
            return "is already loaded; unload it first"
        if len(self._adapters) >= MAX_ADAPTERS:
            return f"would be more than {MAX_ADAPTERS} adapters"
        self._record(adapter.name, adapter)
        self._adapters[adapter.name] = adapter
        return ""

    async def remove(self, name: str) -> Adapter | None:
        if name in self._adapters:
            self._record(name, None)
        return self._adapters.pop(name, None)

    def _record(self, name: str, adapter: Adapter | None) -> None:
        """Called before each change, for a registry that outlives its process."""


def given_adapters(config: EngineConfig, model: ModelConfig, taken: Collection[str] = ()) -> dict[str, Adapter]:
    """Those of `lora_modules`. `taken` has the model's own names."""
    adapters: dict[str, Adapter] = {}
    for entry in config.lora_modules:
        name, _, folder = entry.partition("=")
        if not folder or entry.startswith("{"):
            raise StartupError(f"lora_modules takes NAME=FOLDER, not {entry!r}")
        if name in adapters or name in taken:
            raise StartupError(f"lora_modules: the name {name!r} is already taken")
        try:
            adapters[name] = describe_adapter(name, Path(folder).expanduser().resolve(), model, config.max_lora_rank)
        except AdapterError as error:
            raise StartupError(str(error)) from None
    return adapters
