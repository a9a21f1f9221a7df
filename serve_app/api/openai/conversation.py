"""The messages and tools of a request body, and what the chat template sees of them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from ...generation.request import Messages, ToolDefinition
from ...images.sources import image_urls
from ...text.messages import Role, check_message
from ..body import MAX_TOOLS, Body, Effort, Many, NeutralValues, ToolName, check_counts, effort_variables

_NOT_DEFERRED: NeutralValues = {"defer_loading": (False,)}


class TextPart(Body):
    type: Literal["text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"  # a hint: the model's own processor decides


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class FunctionCall(Body):
    name: str
    arguments: Any = "{}"


class ToolCall(Body):
    id: str = ""
    type: str = "function"
    function: FunctionCall


class Message(Body):
    unsupported = dict.fromkeys(("function_call", "audio"), ()) | {"tools": ([],)}

    role: Role
    content: str | Many[Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]] = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Many[ToolCall] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_before_unknown_keys_go(cls, message: Any) -> Any:
        check_message(message)
        return message

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Function(Body):
    unsupported = _NOT_DEFERRED

    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False


class Tool(Body):
    unsupported = _NOT_DEFERRED

    type: Literal["function"] = "function"
    function: Function

    def to_definition(self) -> ToolDefinition:
        function = self.function
        return ToolDefinition(function.name, function.description, function.parameters, function.strict)


class NamedToolChoice(Body):
    type: Literal["function"] = "function"
    function: FunctionCall


class Conversation(Body):
    messages: Annotated[Many[Message], Field(min_length=1)]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    tools: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)

    def image_urls(self) -> list[str]:
        parts = (part for turn in self.messages if not isinstance(turn.content, str) for part in turn.content)
        return image_urls([{"content": [part.model_dump() for part in parts if isinstance(part, ImagePart)]}])

    def to_messages(self, images: Sequence[bytes]) -> Messages:
        return Messages(
            [message.for_template() for message in self.messages],
            images=images,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
        )

    def tool_definitions(self) -> list[ToolDefinition]:
        return [tool.to_definition() for tool in self.tools]

    @field_validator("messages", mode="before")
    @classmethod
    def _count_before_checking_each(cls, messages: Any) -> Any:
        return check_counts("messages", messages, "content", "tool_calls")
