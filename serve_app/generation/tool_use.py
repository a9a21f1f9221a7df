"""What a request's tools mean for its prompt, for its grammar and for reading its output."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...workers.core.errors import InvalidRequest
from ..text.grammars import Grammar
from ..text.tools.calls import Schema, ToolParser, Tools
from ..text.tools.forcing import answer_or_calls, forced_calls, text_and_calls
from ..text.tools.splitter import CallSplitter
from ..text.tools.typed import ENFORCED
from .request import GenerationRequest, NamedTool, ToolDefinition

MAX_TOOLS_LENGTH = 1 << 20  # characters of JSON, in all the tools together


@dataclass(frozen=True)
class ToolUse:
    """How to find the calls in an output."""

    parser: ToolParser
    tools: Tools
    parallel: bool

    def new_splitter(self) -> CallSplitter:
        return CallSplitter(self.parser, self.tools, self.parallel)


def tools_for_template(tools: Sequence[ToolDefinition]) -> list[dict[str, Any]]:
    if len({tool.name for tool in tools}) < len(tools):
        raise InvalidRequest("tools", "two of them have the same name")
    shown = [tool.for_template() for tool in tools]
    try:
        length = len(json.dumps(shown, ensure_ascii=False))
    except (ValueError, RecursionError):
        raise InvalidRequest("tools", "are nested too deeply") from None
    if length > MAX_TOOLS_LENGTH:
        raise InvalidRequest("tools", f"have {length} characters as JSON, and may have {MAX_TOOLS_LENGTH}")
    return shown


def plan_tool_use(
    request: GenerationRequest, parser: ToolParser, answer: Grammar | None, knows_tools: bool = True
) -> tuple[ToolUse | None, Grammar | None]:
    """`answer` is the grammar that the request gives its text. The one returned is for the whole output.

    Unless the model `knows_tools`, all are strict: it would make up names and arguments.
    """
    choice = request.tool_choice
    if choice == "none" or (choice == "auto" and not request.tools):
        return None, answer
    if not request.tools:
        raise InvalidRequest("tool_choice", "asks for a call, but there are no tools")
    if not knows_tools:
        request = replace(request, tools=[replace(tool, strict=True) for tool in request.tools])
    if choice == "auto":
        return _plan_optional_calls(request, parser, answer)
    return _plan_forced_calls(request, parser)  # there will be no text for `answer` to shape


def _plan_forced_calls(request: GenerationRequest, parser: ToolParser) -> tuple[ToolUse, Grammar]:
    tools = {tool.name: tool.parameters for tool in request.tools}
    parallel = request.parallel_tool_calls
    if isinstance(request.tool_choice, NamedTool):
        name = request.tool_choice.name
        if name not in tools:
            raise InvalidRequest("tool_choice", f"names {name[:100]!r}, which is not one of the tools")
        tools = {name: tools[name]}
        parallel = False
    tool_use = ToolUse(parser, {name: _enforced(schema) for name, schema in tools.items()}, parallel)
    return tool_use, Grammar("tools", forced_calls(parser, tools, parallel))


def _plan_optional_calls(
    request: GenerationRequest, parser: ToolParser, answer: Grammar | None
) -> tuple[ToolUse, Grammar | None]:
    parallel = request.parallel_tool_calls
    tools = {tool.name: _enforced(tool.parameters) if tool.strict else tool.parameters for tool in request.tools}
    tool_use = ToolUse(parser, tools, parallel)
    held_to = {tool.name: tool.parameters if tool.strict else {"type": "object"} for tool in request.tools}
    if answer:
        if not answer.rule:
            raise InvalidRequest(answer.field, 'cannot be told from a tool call here; set tool_choice to "none"')
        return tool_use, Grammar(answer.field, answer_or_calls(parser, held_to, parallel, answer.rule))
    if any(tool.strict for tool in request.tools):
        return tool_use, Grammar("tools", text_and_calls(parser, held_to))
    return tool_use, None


def _enforced(schema: Schema) -> Schema:
    return {**schema, ENFORCED: True}
