"""Builds the conversation that templates read from a protocol's items or blocks, as they come."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..images.sources import image_urls

_NO_VISION = "[an image, which this model cannot see]"


class LinkedImage(NamedTuple):
    url: str


Content = Sequence[str | LinkedImage]


class History:
    """Reasoning, text and calls that follow one another are one turn of the assistant, as the model wrote them."""

    def __init__(self, has_vision: bool) -> None:
        self._has_vision = has_vision
        self._turns: list[dict[str, Any]] = []
        self._result_images: list[
            LinkedImage
        ] = []  # templates show none in a result, so a user's turn follows with them
        self._tool_names: dict[str, str] = {}

    def add_instructions(self, text: str) -> None:
        """Those that lead are joined: many templates take only one."""
        if text and [turn["role"] for turn in self._turns[:2]] == ["system"]:
            self._turns[0]["content"] += f"\n\n{text}"
        elif text:
            self._add("system", text)

    def add_user(self, content: Content) -> None:
        self._add("user", _parts(content))

    def add_reasoning(self, text: str) -> None:
        turn = self._assistant_turn()
        turn["reasoning"] = turn.get("reasoning", "") + text

    def add_reply(self, text: str) -> None:
        self._assistant_turn()["content"] += text

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        self._tool_names[call_id] = name
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant_turn().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, content: Content) -> None:
        """An image is no error here even for a text model, since it would come again with every turn."""
        texts = [part for part in content if isinstance(part, str)]
        images = [part for part in content if isinstance(part, LinkedImage)]
        if self._has_vision:
            self._result_images += images
        else:
            texts += [_NO_VISION] * len(images)
        name = {"name": self._tool_names[call_id]} if call_id in self._tool_names else {}
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": "\n".join(texts), **name})

    def finish(self) -> tuple[list[dict[str, Any]], list[str]]:
        """The messages, and the URL of each image in them."""
        self._show_result_images()
        return self._turns, image_urls(self._turns)

    def _assistant_turn(self) -> dict[str, Any]:
        if not self._turns or self._turns[-1]["role"] != "assistant":
            self._add("assistant", "")
        return self._turns[-1]

    def _add(self, role: str, content: Any) -> None:
        self._show_result_images()
        self._turns.append({"role": role, "content": content})

    def _show_result_images(self) -> None:
        if self._result_images:
            self._turns.append({"role": "user", "content": _parts(self._result_images)})
            self._result_images = []


def _parts(content: Content) -> list[dict[str, Any]]:
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image_url", "image_url": part.url}
        for part in content
    ]
