"""The body of a call to /v1/responses."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field, field_validator, model_validator

from ....workers.core.errors import InvalidRequest, refusing_surrogates
from ....workers.core.params import SamplingParams
from ....workers.core.request import Adapter
from ...generation.request import GenerationRequest, Messages, NamedTool, ToolChoice
from ..body import MAX_TOOLS, Body, Effort, Many, Whole, check_counts, effort_variables
from ..history import History
from .items import Item, MessageItem, ToolsItem
from .tools import AnyTool, Offered, offered_tools, plain_name

FIELD_NAMES = {"messages": "input", "prompt": "input", "max_tokens": "max_output_tokens", "structured_outputs": "text"}


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def structured_outputs(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema is None:
            raise InvalidRequest("text", "the format json_schema needs a schema")
        return {"text": None, "json_object": {"json_object": True}, "json_schema": {"json": self.json_schema}}[
            self.type
        ]


class TextOptions(Body):
    format: TextFormat = TextFormat()


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: str | None = None  # none is written: the reasoning comes whole


class ChosenTool(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ResponsesRequest(Body):
    unsupported = {  # noqa: RUF012
        **dict.fromkeys(("conversation", "prompt"), ()),
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
    }

    model: str | None = None
    instructions: str | None = None
    input: str | Many[Item] = Field(default_factory=list)
    previous_response_id: Annotated[str, Field(max_length=256)] | None = None
    store: bool = True
    stream: bool = False
    include: Annotated[Many[str], Field(max_length=64)] = Field(default_factory=list)
    tools: Annotated[Many[AnyTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: Annotated[Whole, Field(ge=1, lt=2**31)] | None = None  # cut to the context
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float = SamplingParams.presence_penalty
    frequency_penalty: float = SamplingParams.frequency_penalty
    metadata: Annotated[dict[str, str], Field(max_length=64)] = Field(default_factory=dict)
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    # As in chat.
    top_k: int | None = None
    seed: int | None = None
    cache_salt: str | None = None
    speculation: bool | Whole = SamplingParams.speculation
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @property
    def items(self) -> list[Item]:
        return [MessageItem(type="message", content=self.input)] if isinstance(self.input, str) else self.input

    def conversation(self, items: Sequence[Item], has_vision: bool) -> tuple[list[dict[str, Any]], list[str]]:
        """As `History.finish`. `items` are those of the earlier responses, and then its own."""
        if not items:
            raise InvalidRequest("input", "is empty")
        history = History(has_vision)
        history.add_instructions(self.instructions or "")
        for item in items:
            item.add_to(history)
        return history.finish()

    def offered_tools(self, items: Sequence[Item]) -> dict[str, Offered]:
        added = (tool for item in items if isinstance(item, ToolsItem) for tool in item.tools)
        return offered_tools([*self.tools, *added])

    def to_request(
        self, turns: list[dict[str, Any]], images: Sequence[bytes], tools: dict[str, Offered], adapter: Adapter | None
    ) -> GenerationRequest:
        given = self.tool_choice
        choice: ToolChoice = (
            NamedTool(plain_name(given.name, given.namespace)) if isinstance(given, ChosenTool) else given
        )
        variables = effort_variables(self.reasoning.effort) | self.chat_template_kwargs
        params = SamplingParams(
            **self.sampling_fields(ResponsesRequest),
            max_tokens=self.max_output_tokens,
            structured_outputs=self.text.format.structured_outputs(),
        )
        return GenerationRequest(
            input=Messages(turns, images, chat_template_kwargs=variables),
            params=params,
            tools=[offered.tool.definition(name) for name, offered in tools.items()],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            adapter=adapter,
        )

    @model_validator(mode="before")
    @classmethod
    def _require_text(cls, body: Any) -> Any:
        """Most of the body is repeated in the reply or stored with it, also what no tokenizer sees."""
        for name in cls.model_fields.keys() & body.keys() if isinstance(body, dict) else ():
            with refusing_surrogates(name):
                msgspec.json.encode(body[name])
        return body

    @field_validator("input", mode="before")
    @classmethod
    def _count_before_checking_each(cls, items: Any) -> Any:
        return check_counts("input", items, "content", "output", "summary")
