"""The messages and tools of a request body, and what the chat template sees of them."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from ....workers.core.errors import InvalidRequest
from ...images.sources import image_urls
from ...text.messages import Role, check_message
from .body import Body, Many
from .unsupported import NeutralValues

MAX_MESSAGES = 16_384
MAX_PARTS = 32_768  # content parts and tool calls, in all the messages together
MAX_TOOLS = 512
MAX_TOOLS_LENGTH = 1 << 20  # characters of JSON, in all the tools together
_NOT_DEFERRED: NeutralValues = {"defer_loading": (False,)}


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"  # a hint: the model's own processor decides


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
    content: str | Many[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = ""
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

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False


class Tool(Body):
    unsupported = _NOT_DEFERRED

    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        """With an empty description and parameters if it has none: some templates fail without them."""
        return {"type": self.type, "function": self.function.model_dump(exclude={"strict"})}


class NamedToolChoice(Body):
    type: Literal["function"] = "function"
    function: FunctionCall


class Conversation(Body):
    messages: Annotated[Many[Message], Field(min_length=1)]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    tools: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)

    def image_urls(self) -> list[str]:
        parts = (part for one in self.messages if not isinstance(one.content, str) for part in one.content)
        return image_urls([{"content": [part.model_dump() for part in parts if isinstance(part, ImagePart)]}])

    def tools_for_template(self) -> list[dict[str, Any]]:
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise InvalidRequest("tools", "two of them have the same name")
        try:
            tools = [tool.for_template() for tool in self.tools]
            length = len(json.dumps(tools, ensure_ascii=False))
        except (ValueError, RecursionError):
            raise InvalidRequest("tools", "are nested too deeply") from None
        if length > MAX_TOOLS_LENGTH:
            raise InvalidRequest("tools", f"have {length} characters as JSON, and may have {MAX_TOOLS_LENGTH}")
        return tools

    @field_validator("messages", mode="before")
    @classmethod
    def _count_before_checking_each(cls, messages: Any) -> Any:
        turns = messages if isinstance(messages, list) else []
        lists = (turn.get(key) for turn in turns if isinstance(turn, dict) for key in ("content", "tool_calls"))
        if len(turns) > MAX_MESSAGES or sum(len(one) for one in lists if isinstance(one, list)) > MAX_PARTS:
            raise InvalidRequest(
                "messages", f"takes up to {MAX_MESSAGES}, with {MAX_PARTS} parts and tool calls in all"
            )
        return messages
