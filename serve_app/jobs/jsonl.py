"""Reads the JSONL files that users bring."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...workers.core.errors import CommandError

_MAX_LINE_LENGTH = 16 << 20


def read_jsonl(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, with its place in the file for error messages."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH + 1), ""), 1):
                if line.strip():
                    yield f"{path}, line {number}", _parse(line, f"{path}, line {number}")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CommandError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def is_absent(value: Any) -> bool:
    """pandas writes a missing value as null or as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _parse(line: str, place: str) -> dict[str, Any]:
    if len(line) > _MAX_LINE_LENGTH:
        raise CommandError(f"{place} is longer than {_MAX_LINE_LENGTH} characters")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "nested too deeply")
        raise CommandError(f"{place} is not valid JSON: {reason}. Each line must be one whole object") from None
    if not isinstance(record, dict):
        raise CommandError(f"{place} must be a JSON object")
    return record
