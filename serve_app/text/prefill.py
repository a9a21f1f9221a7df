"""Renders a chat whose last message the reply is to continue.

transformers' own `continue_final_message` refuses a template that spaces that message anew, as those of reasoning
models do around a closed section.
"""

from collections.abc import Callable
from typing import Any

from ...workers.core.errors import InvalidRequest

Turns = list[dict[str, Any]]

_MARK = "OUTRIDERGOESONFROMHERE"


def render_prefill(turns: Turns, render: Callable[[Turns], str]) -> str:
    """Marks the end of the last message, and cuts the template's text there."""
    *earlier, last = turns
    text, mark, after = render([*earlier, _marked(last)]).rpartition(_MARK)
    written = last["content"] if isinstance(last["content"], str) else _texts(last)[-1]["text"]
    if not mark or _without_spaces(written) not in _without_spaces(text):
        raise InvalidRequest("continue_final_message", "the chat template does not show all of the last message")
    # A template that trims its messages has taught the model no space at the end of one.
    return text if after.startswith(" ") else text.rstrip()


def _marked(turn: dict[str, Any]) -> dict[str, Any]:
    content = turn["content"]
    if isinstance(content, str):
        return turn | {"content": f"{content}{_MARK} "}
    if not (texts := _texts(turn)):
        raise InvalidRequest("continue_final_message", "the last message has no text to continue")
    marked = {"type": "text", "text": f"{texts[-1]['text']}{_MARK} "}
    return turn | {"content": [marked if part is texts[-1] else part for part in content]}


def _texts(turn: dict[str, Any]) -> list[dict[str, str]]:
    return [part for part in turn["content"] if part["type"] == "text"]


def _without_spaces(text: str) -> str:
    return "".join(text.split())
