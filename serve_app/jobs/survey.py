"""A first pass over the input, before any model is loaded: how long it is, and whether it is worth starting."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ...workers.core.errors import CommandError
from ..settings.options import ServerConfig
from .input_lines import BatchLine, LineError, LineReader
from .prompt_formats import is_batch_request
from .records import Record

_USUAL_MAX_TOKENS = 256


def survey(
    records: Iterable[Record], config: ServerConfig, flags: Mapping[str, Any], chat: bool, pass_through: Collection[str]
) -> tuple[LineReader, int]:
    """Returns the reader for these records, and their number. If none can be read, the file itself is the mistake."""
    plain_flags = {**flags, "max_tokens": flags["max_tokens"] or _USUAL_MAX_TOKENS}
    reader = LineReader(config=config, flags=plain_flags, chat=chat, pass_through=pass_through)
    size = 0
    first_line = None
    first_problem = None
    for record in records:
        size += 1
        _require_room_for_outputs(record)
        try:
            first_line = first_line or reader.read(record)
        except LineError as error:
            first_problem = first_problem or f"{record.place}: {error}"
    if first_problem and first_line is None:
        raise CommandError(first_problem if size == 1 else f"none of the {size} lines can be read. {first_problem}")
    if isinstance(first_line, BatchLine):
        reader = replace(reader, flags=flags, is_batch_file=True)
    return reader, size


def _require_room_for_outputs(record: Record) -> None:
    """Not even an error could be written for such a line without losing the user's column."""
    if "outputs" in record.given and not is_batch_request(record.given):
        raise CommandError(f"{record.place} has a key `outputs`, which its result would overwrite; rename or remove it")
