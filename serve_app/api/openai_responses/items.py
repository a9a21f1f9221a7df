"""The items of a response's input, and what each adds to the conversation."""

import base64
import contextlib
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ....workers.core.errors import InvalidRequest
from ..body import MAX_TOOLS, Body, Many
from ..history import Content, History, LinkedImage
from .tools import FREE_TEXT, AnyTool, plain_name

_OUR_REASONING = "outrider:"


def packed_reasoning(text: str) -> str:
    """For `encrypted_content`, which some clients send back alone. It is not secret: they get the text too."""
    return _OUR_REASONING + base64.b64encode(text.encode()).decode()


class InputText(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class InputRefusal(Body):
    type: Literal["refusal"]
    refusal: str


class InputImage(Body):
    unsupported = {"file_id": ()}  # noqa: RUF012

    type: Literal["input_image"]
    image_url: str


_Parts = str | Many[Annotated[InputText | InputRefusal | InputImage, Field(discriminator="type")]]


class MessageItem(Body):
    type: Literal["message", "agent_message"]
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: _Parts

    def add_to(self, history: History) -> None:
        content = _content(self.content)
        texts = [part for part in content if isinstance(part, str)]
        if self.role == "user":
            history.add_user(content)
        elif len(texts) < len(content):
            raise InvalidRequest("messages", f"a message with the role {self.role} takes no image")
        elif self.role == "assistant":
            history.add_reply("".join(texts))
        else:
            history.add_instructions("\n\n".join(texts))


class ReasoningItem(Body):
    type: Literal["reasoning"]
    id: str | None = None
    content: Many[InputText] = Field(default_factory=list)
    summary: Many[InputText] = Field(default_factory=list)
    encrypted_content: str = ""

    def add_to(self, history: History) -> None:
        text = "".join(part.text for part in self.content)
        if not text and self.encrypted_content.startswith(_OUR_REASONING):
            with contextlib.suppress(ValueError):
                text = base64.b64decode(self.encrypted_content.removeprefix(_OUR_REASONING)).decode()
        if text := text or "\n\n".join(part.text for part in self.summary):
            history.add_reasoning(text)


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call"]
    id: str | None = None
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None

    def add_to(self, history: History) -> None:
        arguments = self.arguments if self.type == "function_call" else {FREE_TEXT: self.input or ""}
        history.add_call(self.call_id, plain_name(self.name, self.namespace), arguments)


class OutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    id: str | None = None
    call_id: str
    output: _Parts = ""

    def add_to(self, history: History) -> None:
        history.add_result(self.call_id, _content(self.output))


class ToolsItem(Body):
    type: Literal["additional_tools"]
    id: str | None = None
    tools: Annotated[Many[AnyTool], Field(max_length=MAX_TOOLS)]

    def add_to(self, history: History) -> None:
        """Its tools join those of the request."""


def _typed(item: Any) -> Any:
    """A message may leave its type out."""
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


Item = Annotated[
    Annotated[MessageItem | ReasoningItem | CallItem | OutputItem | ToolsItem, Field(discriminator="type")],
    BeforeValidator(_typed),
]


def _content(parts: str | list[InputText | InputRefusal | InputImage]) -> Content:
    if isinstance(parts, str):
        return [parts]
    return [
        LinkedImage(part.image_url)
        if isinstance(part, InputImage)
        else part.text
        if isinstance(part, InputText)
        else part.refusal
        for part in parts
    ]
