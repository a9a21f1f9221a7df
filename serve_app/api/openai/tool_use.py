"""What a chat request's tools mean for its grammar and for reading its reply."""

from dataclasses import dataclass

from ....workers.core.errors import InvalidRequest
from ...text.grammars import Grammar
from ...text.tools.calls import ToolParser, Tools
from ...text.tools.forcing import answer_or_calls, forced_calls, text_and_hermes_calls
from ...text.tools.hermes import HERMES
from ...text.tools.splitter import CallSplitter
from .conversation import NamedToolChoice
from .schemas import ChatCompletionRequest


@dataclass(frozen=True)
class ToolUse:
    call_format: ToolParser
    tools: Tools
    several: bool

    def splitter(self) -> CallSplitter:
        return CallSplitter(self.call_format, self.tools, self.several)


def plan_tool_use(
    body: ChatCompletionRequest, own_format: ToolParser | None, answer: Grammar | None
) -> tuple[ToolUse | None, Grammar | None]:
    """`answer` is the grammar that the request gives its content. The one returned is for the whole reply."""
    choice = body.tool_choice
    several = body.parallel_tool_calls
    tools = {tool.function.name: tool.function.parameters for tool in body.tools}
    if choice == "none" or (choice == "auto" and not tools):
        return None, answer
    if not tools:
        raise InvalidRequest("tool_choice", "asks for a call, but there are no tools")
    if isinstance(choice, NamedToolChoice):
        if (name := choice.function.name) not in tools:
            raise InvalidRequest("tool_choice", f"names {name[:100]!r}, which is not one of the tools")
        tools = {name: tools[name]}
        several = False
    if choice != "auto":  # there will be no content for `answer` to shape
        lark, call_format = forced_calls(tools, own_format, several)
        return ToolUse(call_format, tools, several), Grammar("tools", lark)

    if own_format is None:
        problem = '"auto" needs a server started with --tool-call-parser; "required" and a named tool work without'
        raise InvalidRequest("tool_choice", problem)
    strict = {tool.function.name for tool in body.tools if tool.function.strict}
    if strict and own_format is not HERMES:
        problem = 'with tool_choice "auto", strict needs the hermes format; leave it out, or use "required"'
        raise InvalidRequest("tools", problem)
    enforced = {name: tools[name] if name in strict else {"type": "object"} for name in tools}
    if answer:
        if not (own_format.opener and answer.rule):
            raise InvalidRequest(answer.field, 'cannot be told from a tool call here; set tool_choice to "none"')
        answer = Grammar(answer.field, answer_or_calls(answer.rule, enforced, own_format, several))
    elif strict:
        answer = Grammar("tools", text_and_hermes_calls(enforced))
    return ToolUse(own_format, tools, several), answer
