"""Finds a model's files, in a folder or on the hub."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from ..core.errors import StartupError
from .registry import read_quant_config


class ModelFiles:
    def __init__(self, name: str, revision: str | None, cache_dir: str | None) -> None:
        self._name = name
        self._cache_dir = cache_dir
        self.revision = revision
        self.folder = Path(name).expanduser()
        self.is_local = self.folder.is_dir()
        self.notices: list[str] = []
        self._outage = ""  # why only the local cache can be used
        config_file = self._file("config.json")
        if config_file is None:
            raise StartupError(f"{name} has no config.json")
        self.folder = config_file.parent
        self.config = read_json(config_file)
        if not self.is_local:
            self.revision = self.folder.name  # the commit, so that every file comes from the same one

    @property
    def pinned_name(self) -> str:
        """With `revision`, it names the same files from any process."""
        return str(self.folder.resolve()) if self.is_local else self._name

    @cached_property
    def quant_config(self) -> Any:
        """A `QuantConfig`, or None."""
        return read_quant_config(self.config)

    def tensor_name(self, stored: str) -> str:
        """As the loader knows it."""
        return stored

    def optional_json(self, name: str) -> Any:
        """None if there is no such file."""
        file = self._file(name)
        return file and _parse(file)

    def weight_files(self, allow_pickle: bool = False) -> list[Path]:
        if single := self._file("model.safetensors"):
            return [single]
        index = self._file("model.safetensors.index.json")
        if index is None and allow_pickle and (pickled := self._file("pytorch_model.bin")):
            return [pickled]
        if index is None:
            raise StartupError(f"{self._name} has no model.safetensors or model.safetensors.index.json{self._outage}")
        shards = []
        for name in sorted(set(read_json(index).get("weight_map", {}).values())):
            if (shard := self._file(name)) is None:
                raise StartupError(f"{self._name} lacks {name}, which {index.name} lists{self._outage}")
            shards.append(shard)
        return shards

    def _file(self, name: str) -> Path | None:
        if self.is_local:
            return self.folder / name if (self.folder / name).is_file() else None
        if name != "config.json":
            cached = hub.try_to_load_from_cache(self._name, name, self._cache_dir, self.revision)
            if cached is not None or self._outage:  # either a path, or a note that the commit has no such file
                return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hub.hf_hub_download(self._name, name, revision=self.revision, cache_dir=self._cache_dir))
        except hub_errors.LocalEntryNotFoundError as error:
            if name != "config.json":
                self._note_outage(name, error.__cause__)
                return None
            problem = self._why_unavailable(error.__cause__)
        except hub_errors.EntryNotFoundError:
            return None
        except (hub_errors.HFValidationError, OSError) as error:
            problem = self._why_unavailable(error)
        raise StartupError(f"cannot load {self._name}: {problem}")

    def _note_outage(self, name: str, cause: BaseException | None) -> None:
        if isinstance(cause, hub_errors.HfHubHTTPError) and cause.response.status_code == 404:
            return  # a mirror's way to say that there is no such file
        reason = "HF_HUB_OFFLINE is set" if hub.is_offline_mode() else f"the hub failed: {' '.join(str(cause).split())}"
        self._outage = f" (only the local cache was searched, since {reason})"
        if not hub.is_offline_mode():
            self.notices.append(f"going on without {name}, which the model may or may not have{self._outage}")

    def _why_unavailable(self, error: BaseException | None) -> str:
        match error:
            case hub_errors.GatedRepoError():
                return (
                    f"it is gated. Ask for access at huggingface.co/{self._name}, then `hf auth login` or set HF_TOKEN"
                )
            case hub_errors.RevisionNotFoundError():
                return f"it has no revision {self.revision!r}"
            case hub_errors.HFValidationError():
                return "it is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct"
            case hub_errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
                return "no such folder, and the hub has no such model for you. If it is private, set HF_TOKEN"
            case _ if hub.is_offline_mode():
                return "no such folder, it is not in the local cache, and HF_HUB_OFFLINE is set"
            case _:
                return f"no such folder, and the download failed: {' '.join(str(error).split())}"


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := _parse(path), dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def _parse(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
