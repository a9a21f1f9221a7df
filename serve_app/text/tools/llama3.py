"""Llama 3: the whole reply is {"name": ..., "parameters": {...}}, or several with semicolons between them."""

from .calls import DECODER, Call, ToolParser, Tools, call_from_json


def _parse(text: str, tools: Tools) -> list[Call]:
    calls = []
    text = text.strip()
    while text:
        value, end = DECODER.raw_decode(text)
        calls.append(call_from_json(value, tools))
        text = text[end:].lstrip().removeprefix(";").lstrip()
    return calls


LLAMA3_JSON = ToolParser(  # <|python_tag|> is a special token, and adds no text
    parse=_parse, call='{"name": "NAME", "parameters": ARGUMENTS}', gap="; ", shares_section=True
)
