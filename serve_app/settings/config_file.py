"""Reads the YAML file of `--config`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from ...workers.core.errors import StartupError
from .options import SETTINGS, name_of

_MAX_FILE_BYTES = 1 << 20


def read_yaml_bytes(path: Path) -> bytes:
    """Not decoded, since YAML tells its encodings apart by itself."""
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > _MAX_FILE_BYTES:
        raise StartupError(f"{path} is larger than 1 MiB, the limit for a config file")
    return text


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # a ValueError is from a date such as 2025-13-01
        raise StartupError(f"cannot read {path}: {' '.join(str(error).split())}") from None


def refuse_repeated_keys(path: Path, text: bytes) -> None:
    """YAML's readers let the last one win. It reads the parser's events, so that no alias is followed."""
    open_nodes: list[list[yaml.Event] | None] = []  # of each mapping, its keys and values so far; None for a list
    with parsing(path):
        for event in yaml.parse(text):
            if isinstance(event, yaml.NodeEvent) and open_nodes and (entries := open_nodes[-1]) is not None:
                entries.append(event)
            if isinstance(event, yaml.CollectionStartEvent):
                open_nodes.append([] if isinstance(event, yaml.MappingStartEvent) else None)
            elif isinstance(event, yaml.CollectionEndEvent):
                _require_unique((open_nodes.pop() or [])[::2])


def _require_unique(keys: list[Any]) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        if not isinstance(key, yaml.ScalarEvent) or key.value == "<<":
            continue
        name = name_of(key.value)
        line = key.start_mark.line + 1 if key.start_mark else 0
        if name in lines:
            raise ValueError(f"line {line} gives {key.value[:100]} again, after line {lines[name]}")
        lines[name] = line


def read_config_file(path: Path) -> dict[str, Any]:
    text = read_yaml_bytes(path)
    refuse_repeated_keys(path, text)
    with parsing(path):
        content = yaml.safe_load(text) or {}
        spelt = yaml.load(text, yaml.BaseLoader)
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold `flag: value` lines")
    # A text setting is taken as it is spelt: YAML would read the key 012345 as the number 5349.
    texts = {
        key: text for key, text in (spelt or {}).items() if content.get(key) is not None and _is_text(name_of(key))
    }
    return {name_of(key): value for key, value in (content | texts).items()}


def _is_text(name: str) -> bool:
    return name == "model" or (name in SETTINGS and SETTINGS[name].type in (str, str | None, tuple[str, ...]))
