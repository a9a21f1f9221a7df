"""The formats in which a call is {"name": ..., "arguments": {...}}."""

from dataclasses import replace

from .calls import JSON_CALL, ToolParser, calls_from_json

HERMES = ToolParser(
    parse=calls_from_json, opener="<tool_call>", closer="</tool_call>", call=f"\n{JSON_CALL}\n", gap="\n"
)

HARMONY = replace(HERMES, gap="")
"""It reads what `HarmonySplitter` has made of the calls. The model itself never writes this format."""

NEMOTRON = ToolParser(
    parse=calls_from_json,
    opener="<TOOLCALL>",
    closer="</TOOLCALL>",
    call=JSON_CALL,
    gap=", ",
    shares_section=True,
    brackets=("[", "]"),
)
PHI4_MINI = replace(NEMOTRON, opener="functools", closer="")
