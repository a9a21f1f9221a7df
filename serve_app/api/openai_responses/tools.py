"""The tools of a response. The model sees them all as functions with plain names."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from ....workers.core.errors import InvalidRequest
from ...generation.request import ToolDefinition
from ..body import MAX_TOOLS, Body, Many, ToolName

FREE_TEXT = "input"
"""The one argument of a custom tool."""


class FunctionTool(Body):
    type: Literal["function"]
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False

    def definition(self, name: str) -> ToolDefinition:
        return ToolDefinition(name, self.description, self.parameters, self.strict)


class CustomFormat(Body):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class CustomTool(Body):
    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: CustomFormat = CustomFormat()

    def definition(self, name: str) -> ToolDefinition:
        form = self.format
        grammar = (
            f"\n\nIts {FREE_TEXT} follows this {form.syntax} grammar:\n{form.definition}" if form.definition else ""
        )
        parameters = {"type": "object", "properties": {FREE_TEXT: {"type": "string"}}, "required": [FREE_TEXT]}
        return ToolDefinition(name, self.description + grammar, parameters)


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        Many[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]], Field(max_length=MAX_TOOLS)
    ]


class HostedTool(Body):
    """It would run at OpenAI. Codex sends some unasked, so they are passed over and not refused."""

    type: str


def _kind_of(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return kind if kind in ("function", "custom", "namespace") else "Hosted"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("Hosted")],
    Discriminator(_kind_of),
]


class Offered(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: str | None = None


def plain_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def offered_tools(tools: Iterable[FunctionTool | CustomTool | Namespace | HostedTool]) -> dict[str, Offered]:
    """By their plain names."""
    offered = []
    for tool in tools:
        if isinstance(tool, Namespace):
            offered += [Offered(member, tool.name) for member in tool.tools]
        elif not isinstance(tool, HostedTool):
            offered.append(Offered(tool))
    by_name = {plain_name(one.tool.name, one.namespace): one for one in offered}
    if len(by_name) < len(offered) or len(offered) > MAX_TOOLS:
        raise InvalidRequest("tools", f"takes up to {MAX_TOOLS}, each with a name of its own")
    return by_name
