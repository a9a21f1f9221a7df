"""Splits one choice's text into the reasoning, content and tool calls of a chat message."""

import secrets
from typing import Any

from ....workers.core.request import Thinking
from ...text.reasoning import ReasoningSplitter
from ...text.tools.calls import Call
from .tool_use import ToolUse


class MessageParts:
    def __init__(self, thinking: Thinking | None, tool_use: ToolUse | None, streamed: bool) -> None:
        self._reasoning = ReasoningSplitter(thinking) if thinking else None
        self._calls = tool_use.splitter() if tool_use else None
        self._streamed = streamed

    @property
    def has_calls(self) -> bool:
        return bool(self._calls and self._calls.count)

    def add(self, text: str, final: bool) -> dict[str, Any]:
        """The fields of a delta, or of the whole message."""
        fields: dict[str, Any] = {}
        if self._reasoning:
            reasoning, text = self._reasoning.add(text, final)
            if reasoning or not self._streamed:
                fields = dict.fromkeys(("reasoning", "reasoning_content"), reasoning or None)
        if self._calls:
            earlier = self._calls.count
            text, calls = self._calls.add(text, final)
            if calls:
                fields["tool_calls"] = [self._describe(call, index) for index, call in enumerate(calls, earlier)]
        return {"content": None if not text and any(fields.values()) else text, **fields}

    def _describe(self, call: Call, index: int) -> dict[str, Any]:
        function = {"name": call.name, "arguments": call.arguments}
        described = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        return {"index": index, **described} if self._streamed else described
