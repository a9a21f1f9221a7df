"""Hermes, Qwen2.5 and Qwen3: <tool_call>{"name": ..., "arguments": {...}}</tool_call>."""

from .calls import DECODER, Call, ToolParser, Tools, call_from_json


def _parse(text: str, tools: Tools) -> list[Call]:
    return [call_from_json(DECODER.decode(text), tools)]


HERMES = ToolParser(_parse, "<tool_call>", "</tool_call>")
