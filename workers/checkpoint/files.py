"""Finds a model's files, in a folder or on the hub."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.errors import StartupError
from .gguf.converted import ConvertedGGUF
from .gguf.locating import find_parts, split_model_name
from .model_config import HFConfig
from .registry import read_quant_config
from .repository import Repository

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
# Older checkpoints keep their quantization's settings in a file of its own, whose name implies the method.
QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


class ModelFiles:
    """`folder` has config.json and the other small files. Those of a GGUF model are made from its header."""

    def __init__(self, name: str, revision: str | None, cache_dir: str | None) -> None:
        location, tag = split_model_name(name)
        self._name = name
        self._repository = repository = Repository(location, revision, cache_dir)
        parts = find_parts(repository, tag)
        self.gguf = ConvertedGGUF(parts) if parts else None
        if not (self.gguf or repository.pin("config.json")):
            raise StartupError(f"{name} has no config.json, and no GGUF file")
        self._small_files = Repository(str(self.gguf.folder), None, None) if self.gguf else repository
        self.folder = self._small_files.folder
        self.revision = repository.revision
        self.is_local = repository.is_local
        self.notices = repository.notices
        self.config = read_json(self.folder / "config.json")
        if not any(map(self.config.get, _QUANTIZATION_KEYS)):
            self.config |= self._separate_quantization()

    @property
    def pinned_name(self) -> str:
        """With `revision`, it names the same files from any process."""
        repository = self._repository
        if self.gguf is None:
            return repository.pinned_name
        file = self.gguf.parts[0].relative_to(repository.folder).as_posix()
        return str(Path(repository.pinned_name, file)) if self.is_local else f"{repository.pinned_name}:{file}"

    @cached_property
    def quant_config(self) -> Any:
        """A `QuantConfig`, or None."""
        return self._quant_config_of(self.config)

    def tensor_name(self, stored: str) -> str:
        """As the loader knows it."""
        return stored

    def optional_json(self, name: str) -> Any:
        """None if there is no such file."""
        file = self._file(name)
        return file and _parse(file)

    def weight_files(self, allow_pickle: bool = False) -> list[Path]:
        if self.gguf:
            return self.gguf.parts
        if single := self._file("model.safetensors"):
            return [single]
        index = self._file("model.safetensors.index.json")
        if index is None and allow_pickle and (pickled := self._file("pytorch_model.bin")):
            return [pickled]
        if index is None:
            outage = self._repository.outage
            raise StartupError(f"{self._name} has no model.safetensors or model.safetensors.index.json{outage}")
        shards = []
        for name in sorted(set(read_json(index).get("weight_map", {}).values())):
            if (shard := self._file(name)) is None:
                raise StartupError(f"{self._name} lacks {name}, which {index.name} lists{self._repository.outage}")
            shards.append(shard)
        return shards

    def _file(self, name: str) -> Path | None:
        return self._small_files.file(name)

    def _quant_config_of(self, hf_config: HFConfig) -> Any:
        return self.gguf.quant_config() if self.gguf else read_quant_config(hf_config)

    def _separate_quantization(self) -> HFConfig:
        """As config.json would have it."""
        for name, method in QUANTIZATION_FILES.items():
            if (file := self._file(name)) is None:
                continue
            settings = read_json(file)
            if method != "modelopt":
                return {"quantization_config": {"quant_method": method} | settings}
            if not isinstance(settings.get("quantization"), dict):
                raise StartupError(f'{file} has no "quantization" object')
            return {"quantization_config": settings["quantization"] | {"quant_method": method}}
        return {}


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := _parse(path), dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def _parse(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
