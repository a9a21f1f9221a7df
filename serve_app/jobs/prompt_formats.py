"""What a record asks, in each format that people keep prompts in: plain, ShareGPT, Spec-Bench and OpenAI's Batch."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...workers.core.errors import CommandError, InvalidRequest
from ..console.terminal import say
from .records import Record, open_records

Turn = dict[str, Any]
PROMPT_KEYS = frozenset({"prompt", "messages", "conversations"})
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
_KEYS = ("turns", "prompt", "messages", "conversations")  # of several, the first is taken


class NoUserTurn(InvalidRequest):
    pass


class FilePrompt(NamedTuple):
    place: str
    content: str | list[Turn]  # a text, or a conversation that ends with the user's turn
    category: str = ""


def has_prompt(given: Mapping[str, Any]) -> bool:
    return bool(given.keys() & PROMPT_KEYS)


def is_batch_request(given: Mapping[str, Any]) -> bool:
    """Beside a prompt, these names are the user's own columns."""
    has_envelope = "body" in given and ("custom_id" in given or "url" in given)
    return has_envelope and not has_prompt(given)


def conversation_of(key: str, given: Any) -> list[Turn]:
    """Up to the user's last turn, since the model writes its own reply."""
    if not isinstance(given, list) or not all(isinstance(turn, dict) for turn in given):
        raise InvalidRequest(key, "must be a list of objects")
    turns = [_turn(key, number, turn) for number, turn in enumerate(given, 1)]
    while turns and turns[-1]["role"] != "user":
        turns.pop()
    if not turns:
        raise NoUserTurn(key, "has no turn by the user")
    return turns


def read_file_prompts(path: Path) -> Iterator[FilePrompt]:
    """For `bench` and `train-draft`, which take a record's prompt and none of its settings."""
    num_skipped = 0
    with open_records(path) as records:
        for record in records:
            try:
                yield FilePrompt(record.place, _content(record), str(record.given.get("category", "")))
            except NoUserTurn:  # the published ShareGPT files have hundreds
                num_skipped += 1
            except InvalidRequest as error:
                raise CommandError(f"{record.place}: {error}") from None
    if num_skipped:
        say(f"notice: skipping {num_skipped} conversation(s) of {path} with no turn by the user")


def _content(record: Record) -> str | list[Turn]:
    if record.problem:
        raise CommandError(f"{record.place} {record.problem}")
    given = record.given
    if is_batch_request(given):
        given = _asked_in(given["body"])
    key = next((key for key in _KEYS if given.get(key) is not None), None)
    if key is None:
        raise CommandError(f"{record.place} needs one of `prompt`, `messages`, `conversations`, `turns` and `body`")
    value = given[key]
    if key in ("messages", "conversations"):
        return conversation_of(key, value)
    text = value[0] if key == "turns" and isinstance(value, list) and value else value
    if not isinstance(text, str) or not text.strip():
        raise InvalidRequest(key, "must be a text that is not empty")
    return text


def _asked_in(body: Any) -> dict[str, Any]:
    """Responses has `instructions` and `input`, and Anthropic's Messages has `system`."""
    if not isinstance(body, dict):
        raise InvalidRequest("body", "must be an object")
    turns = body.get("messages", body.get("input"))
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    system = body.get("instructions") or body.get("system")
    if system and isinstance(turns, list):
        turns = [{"role": "system", "content": system}, *turns]
    if "input" in body and isinstance(turns, list):
        turns = [_with_text_parts(turn) for turn in turns]
    return {"messages": turns, "prompt": body.get("prompt")}


def _with_text_parts(turn: Any) -> Any:
    """Responses calls them `input_text` and `output_text`."""
    if not (isinstance(turn, dict) and _is_text_parts(turn.get("content"))):
        return turn
    return turn | {"content": [{"type": "text", "text": part["text"]} for part in turn["content"]]}


def _is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    )


def _turn(key: str, number: int, turn: Turn) -> Turn:
    if "from" in turn:
        turn = {"role": turn["from"], "content": turn.get("value")}
    role = turn.get("role")
    content = turn.get("content")
    if not isinstance(role, str) or not (isinstance(content, str | list) or turn.get("tool_calls")):
        raise InvalidRequest(key, f"turn {number} needs texts for `role` and `content`, or for `from` and `value`")
    return turn | {"role": _ROLES.get(role, role)}
