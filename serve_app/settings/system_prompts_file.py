"""Reads the file of `--system-prompts`: YAML or JSON, in our format or as RTP-LLM's list."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from ...workers.core.errors import StartupError

FORMAT_VERSION = 1
MAX_FILE_BYTES = 4 << 20
MAX_TASKS = 1024
MAX_ID_LENGTH = 128
_EXAMPLE = '{"version": 1, "tasks": {"ID": "TEXT"}}'
_ADVICE = "put the prompt in quotes"
_TAGS_AND_ANCHORS = re.compile(r"(?:[!&]\S*\s+)*")
_COMMENT_ON_THE_LINE = re.compile(r"[ \t:]*#")
_HASH_WORD_BELOW = re.compile(r"[ \t]*\r?\n(?P<indent> *)#[^\s#]")  # such as "#1", where a long text was wrapped


def read_system_prompts(name: str) -> dict[str, str]:
    """Each task's text by its id. The ids 1 and "1" are the same."""
    try:
        tasks = _unique((_checked_id(task), text) for task, text in _entries(_parse(Path(name).expanduser())))
        if not 0 < len(tasks) <= MAX_TASKS:
            raise ValueError(f"it has {len(tasks)} tasks, and must have from 1 to {MAX_TASKS}")
        for task, text in tasks.items():
            if isinstance(text, _Shortened):
                raise ValueError(f"the prompt of task {task!r} is ambiguous: {text.why}; {_ADVICE}")
            if not (isinstance(text, str) and text.strip()):
                raise ValueError(f"the prompt of task {task!r} must be a text that is not empty; {_ADVICE}")
    except OSError as error:
        raise StartupError(f"--system-prompts: cannot read {name}: {error.strerror}") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise StartupError(f"--system-prompts: {name}: {' '.join(str(error).split())}") from None
    return tasks


class _Shortened(str):
    """A text of which YAML may have dropped a part. That matters in a prompt, and not in `version: 1  # comment`."""

    why: str


class _Loader(yaml.BaseLoader):
    """Takes scalars as they are spelt, since YAML would read the ids 010 and no as 8 and false."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._meant = {"!!str"}  # and each anchor that an alias refers to

    def compose_node(self, parent: Any, index: Any) -> Any:
        if isinstance(event := self.peek_event(), yaml.AliasEvent):
            self._meant.add(f"&{event.anchor}")
        return super().compose_node(parent, index)

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("null", "~") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise ValueError(f"line {node.start_mark.line + 1}: put a text that begins with a bracket in quotes")
        return _unique((key.value, self._construct_value(key, value)) for key, value in node.value)

    def _construct_value(self, key: yaml.Node, node: yaml.Node) -> Any:
        value = self.construct_object(node)
        if isinstance(value, str) and (dropped := self._dropped_from(key, node)):
            value = _Shortened(value)
            value.why = f"on line {key.start_mark.line + 1}, YAML drops {dropped}"
        return value

    def _dropped_from(self, key: Any, node: Any) -> str | None:
        source = node.start_mark.buffer
        is_quoted = node.style is not None  # or a block
        marks = _TAGS_AND_ANCHORS.match(source, node.start_mark.pointer)
        for mark in marks[0].split() if marks else ():
            if mark not in self._meant and (mark.startswith("!") or not is_quoted):
                return f"the leading {mark[:40]!r}"
        if is_quoted:
            return None
        on_the_line = any(_COMMENT_ON_THE_LINE.match(source, part.end_mark.pointer) for part in (key, node))
        below = _HASH_WORD_BELOW.match(source, node.end_mark.pointer)
        if on_the_line or (below and len(below["indent"]) > key.start_mark.column):
            return "a '#' and the rest of its line, as a comment"
        return None


def _parse(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:  # first, because PyYAML refuses JSON's tabs and misreads its escaped emoji
        return json.loads(data, object_pairs_hook=_unique)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        if path.suffix.lower() == ".json":
            raise ValueError(f"it is not valid JSON: {error}") from None
    try:
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{error}; if that is in a prompt, {_ADVICE}") from None


def _entries(content: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(content, dict):
        if str(version := content.get("version", FORMAT_VERSION))[:20] != str(FORMAT_VERSION):
            raise ValueError(f"it has version {version!r:.20}, and this release reads version {FORMAT_VERSION}")
        _refuse_unknown_keys(content, ["version", "tasks"], f"; the format is {_EXAMPLE}")
        content = content.get("tasks")
    if isinstance(content, dict):
        yield from content.items()
    elif isinstance(content, list):
        for number, entry in enumerate(content, 1):
            keys = entry if isinstance(entry, dict) else {}
            _refuse_unknown_keys(keys, ["task_id", "prompt"], f" in entry {number}")
            if len(keys) < 2:
                raise ValueError(f"entry {number} must have a task_id and a prompt")
            yield entry["task_id"], entry["prompt"]
    else:
        raise ValueError(f"it holds no tasks; the format is {_EXAMPLE}")


def _refuse_unknown_keys(keys: Iterable[str], known: list[str], ending: str) -> None:
    for key in keys:
        if key not in known:
            hint = "".join(f" (did you mean {close}?)" for close in difflib.get_close_matches(key.lower(), known, n=1))
            raise ValueError(f"the key {key[:40]!r} is unknown{hint}{ending}")


def _checked_id(task: Any) -> str:
    is_id = isinstance(task, str) or type(task) is int
    if not is_id or not 0 < len(str(task)) <= MAX_ID_LENGTH:
        raise ValueError(f"a task's id must be a whole number or a text of 1 to {MAX_ID_LENGTH} characters")
    return str(task)


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key[:MAX_ID_LENGTH]!r} is given twice")
        found[key] = value
    return found
