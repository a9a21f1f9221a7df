"""The body of a call to /v1/messages."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ....workers.core.errors import InvalidRequest
from ....workers.core.params import SamplingParams
from ....workers.core.request import Adapter
from ...generation.request import GenerationRequest, Messages, NamedTool, ToolChoice, ToolDefinition
from ..body import MAX_PARTS, MAX_TOOLS, Body, Effort, Many, ToolName, Whole, check_counts, effort_variables
from ..history import Content, History, LinkedImage

# Claude Code's changes with every request, and would keep the prefix cache from ever hitting.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?:\s*\w+=[^;\n]*;)*\s*")
_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}

FIELD_NAMES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "structured_outputs": "output_config",
    "thinking_token_budget": "thinking",
}


class TextBlock(Body):
    type: Literal["text"]
    text: str


class InlineSource(Body):
    type: Literal["base64"]
    data: str


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Body):
    type: Literal["image"]
    source: Annotated[InlineSource | UrlSource, Field(discriminator="type")]

    @property
    def url(self) -> LinkedImage:
        return LinkedImage(
            self.source.url if isinstance(self.source, UrlSource) else f"data:;base64,{self.source.data}"
        )


class ToolReference(Body):
    type: Literal["tool_reference"]
    tool_name: str


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field(default_factory=dict)


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Annotated[TextBlock | ImageBlock | ToolReference, Field(discriminator="type")]] = ""
    is_error: bool = False


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_AnyBlock = TextBlock | ImageBlock | ToolUseBlock | ToolResultBlock | ThinkingBlock


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Annotated[_AnyBlock, Field(discriminator="type")]]

    def add_to(self, history: History) -> None:
        blocks = [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        if self.role == "system":
            history.add_instructions(_instructions(blocks))
        elif self.role == "user":
            _add_user_turn(blocks, history)
        else:
            _add_assistant_turn(blocks, history)


class ClientTool(Body):
    type: Literal["custom"] = "custom"  # the others run at Anthropic, or have a schema that only its models know
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoiceOptions(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[Whole, Field(ge=0, lt=2**31)] | None = None


class OutputFormat(Body):
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensRequest(Body):
    unsupported = {"mcp_servers": ([],), "container": (), "thread": (), "compaction": ()}  # noqa: RUF012

    model: str | None = None
    system: str | Annotated[Many[TextBlock], Field(max_length=MAX_PARTS)] = ""
    messages: Annotated[Many[InputMessage], Field(min_length=1)]
    tools: Annotated[Many[ClientTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def conversation(self, has_vision: bool) -> tuple[list[dict[str, Any]], list[str]]:
        """As `History.finish`."""
        history = History(has_vision)
        InputMessage.model_construct(role="system", content=self.system).add_to(history)
        for message in self.messages:
            message.add_to(history)
        return history.finish()

    def to_messages(self, turns: list[dict[str, Any]], images: Sequence[bytes]) -> Messages:
        variables = effort_variables(self.output_config.effort)
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        last = turns[-1] if turns else {}
        is_prefill = last.get("role") == "assistant" and bool(last["content"]) and "tool_calls" not in last
        return Messages(turns, images, True, is_prefill, variables | self.chat_template_kwargs)

    def tool_definitions(self) -> list[ToolDefinition]:
        return [ToolDefinition(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools]

    @field_validator("messages", mode="before")
    @classmethod
    def _count_before_checking_each(cls, messages: Any) -> Any:
        return check_counts("messages", messages, "content")


class MessagesRequest(CountTokensRequest):
    max_tokens: Annotated[Whole, Field(ge=1, lt=2**31)]  # cut to the context: clients send tens of thousands unasked
    stream: bool = False
    stop_sequences: Many[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tool_choice: ToolChoiceOptions = ToolChoiceOptions()
    output_format: OutputFormat | None = None  # the older name of output_config.format
    seed: int | None = None
    cache_salt: str | None = None
    speculation: bool | Whole = SamplingParams.speculation

    def to_request(self, messages: Messages, adapter: Adapter | None, reasons: bool) -> GenerationRequest:
        """A budget means nothing to a model that never `reasons`."""
        form = self.output_config.format or self.output_format
        params = SamplingParams(
            **self.sampling_fields(MessagesRequest),
            stop=self.stop_sequences,
            structured_outputs={"json": form.json_schema} if form else None,
            thinking_token_budget=self.thinking.budget_tokens if self.thinking and reasons else None,
        )
        choice = self.tool_choice
        return GenerationRequest(
            input=messages,
            params=params,
            tools=self.tool_definitions(),
            tool_choice=NamedTool(choice.name) if choice.type == "tool" else _CHOICES[choice.type],
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            adapter=adapter,
        )


def _instructions(blocks: Sequence[_AnyBlock]) -> str:
    if not all(isinstance(block, TextBlock) for block in blocks):
        raise InvalidRequest("messages", "a system message takes only text")
    texts = (_BILLING_HEADER.sub("", block.text) for block in blocks if isinstance(block, TextBlock))
    return "\n\n".join(filter(None, texts))


def _add_user_turn(blocks: Sequence[_AnyBlock], history: History) -> None:
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    said = [block for block in blocks if isinstance(block, TextBlock | ImageBlock)]
    if len(results) + len(said) < len(blocks):
        raise InvalidRequest("messages", "a user's message takes only text, image and tool_result blocks")
    for result in results:
        content = [result.content] if isinstance(result.content, str) else _content(result.content)
        history.add_result(result.tool_use_id, ["Error:", *content] if result.is_error else content)
    if said or not results:
        history.add_user(_content(said))


def _add_assistant_turn(blocks: Sequence[_AnyBlock], history: History) -> None:
    for block in blocks:
        match block:
            case TextBlock():
                history.add_reply(block.text)
            case ThinkingBlock():
                history.add_reasoning(block.thinking)
            case ToolUseBlock():
                history.add_call(block.id, block.name, block.input)
            case _:
                raise InvalidRequest("messages", f"the assistant's message takes no {block.type} block")


def _content(blocks: Sequence[TextBlock | ImageBlock | ToolReference]) -> Content:
    return [
        block.url if isinstance(block, ImageBlock) else block.text if isinstance(block, TextBlock) else block.tool_name
        for block in blocks
    ]
