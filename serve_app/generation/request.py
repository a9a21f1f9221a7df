"""What a caller asks for, in no protocol's words.

An `InvalidRequest` about it names `prompt`, `messages`, or a field of these classes or of `SamplingParams`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ...workers.core.params import SamplingParams
from ...workers.core.request import Adapter

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class PromptList:
    """Texts or lists of token ids to go on from. Each gets `n` choices."""

    prompts: Sequence[Prompt]
    add_special_tokens: bool = True
    echo: bool = False


@dataclass(frozen=True)
class Messages:
    """A conversation in the form that chat templates read, which `text/messages.py` checks."""

    messages: Sequence[Mapping[str, Any]]
    images: Sequence[bytes] = ()  # a file for each image part, in order
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class ToolDefinition:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)  # a JSON schema
    strict: bool = False  # a grammar holds its arguments to the schema even when the call is not forced

    def for_template(self) -> dict[str, Any]:
        """With an empty description and parameters if it has none: some templates fail without them."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class NamedTool:
    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedTool


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    input: PromptList | Messages
    params: SamplingParams  # its `structured_outputs` is the format of the answer
    tools: Sequence[ToolDefinition] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    adapter: Adapter | None = None
    tenant: str | None = None  # a server's client; None in the caller's own process
    task_id: str | int | None = None  # puts one of the server's system prompts first
    num_reserved_tokens: int = 0  # a server refuses a prompt that leaves less room; past that, `max_tokens` is cut
    prompt_only: bool = False  # the engine still makes the token that the scores come with, but it is not shown
    split_reasoning: bool = True  # if false, the reasoning and its markers stay in the text
    return_token_sources: bool = False
