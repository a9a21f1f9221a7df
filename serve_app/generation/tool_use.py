"""What a request's tools mean for its prompt, for its grammar and for reading its output."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...workers.core.errors import InvalidRequest
from ..text.grammars import Grammar
from ..text.tools.calls import ToolParser, Tools
from ..text.tools.forcing import answer_or_calls, forced_calls, text_and_hermes_calls
from ..text.tools.hermes import HERMES
from ..text.tools.splitter import CallSplitter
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
    request: GenerationRequest, model_parser: ToolParser | None, answer: Grammar | None
) -> tuple[ToolUse | None, Grammar | None]:
    """`answer` is the grammar that the request gives its text. The one returned is for the whole output."""
    choice = request.tool_choice
    if choice == "none" or (choice == "auto" and not request.tools):
        return None, answer
    if not request.tools:
        raise InvalidRequest("tool_choice", "asks for a call, but there are no tools")
    if choice == "auto":
        return _plan_optional_calls(request, model_parser, answer)
    return _plan_forced_calls(request, model_parser)  # there will be no text for `answer` to shape


def _plan_forced_calls(request: GenerationRequest, model_parser: ToolParser | None) -> tuple[ToolUse, Grammar]:
    tools = {tool.name: tool.parameters for tool in request.tools}
    parallel = request.parallel_tool_calls
    if isinstance(request.tool_choice, NamedTool):
        name = request.tool_choice.name
        if name not in tools:
            raise InvalidRequest("tool_choice", f"names {name[:100]!r}, which is not one of the tools")
        tools = {name: tools[name]}
        parallel = False
    lark, parser = forced_calls(tools, model_parser, parallel)
    return ToolUse(parser, tools, parallel), Grammar("tools", lark)


def _plan_optional_calls(
    request: GenerationRequest, parser: ToolParser | None, answer: Grammar | None
) -> tuple[ToolUse, Grammar | None]:
    if parser is None:
        problem = '"auto" needs a server started with --tool-call-parser; "required" and a named tool work without'
        raise InvalidRequest("tool_choice", problem)
    has_strict_tool = any(tool.strict for tool in request.tools)
    if has_strict_tool and parser is not HERMES:
        problem = 'with tool_choice "auto", strict needs the hermes format; leave it out, or use "required"'
        raise InvalidRequest("tools", problem)

    parallel = request.parallel_tool_calls
    tool_use = ToolUse(parser, {tool.name: tool.parameters for tool in request.tools}, parallel)
    enforced = {tool.name: tool.parameters if tool.strict else {"type": "object"} for tool in request.tools}
    if answer:
        if not (parser.opener and answer.rule):
            raise InvalidRequest(answer.field, 'cannot be told from a tool call here; set tool_choice to "none"')
        return tool_use, Grammar(answer.field, answer_or_calls(answer.rule, enforced, parser, parallel))
    if has_strict_tool:
        return tool_use, Grammar("tools", text_and_hermes_calls(enforced))
    return tool_use, None
