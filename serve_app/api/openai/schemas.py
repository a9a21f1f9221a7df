"""Request bodies. Their shapes are checked here, and the ranges of their values in `SamplingParams`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, StrictStr, model_validator

from ....workers.core.errors import InvalidRequest
from ....workers.core.params import MAX_LOGPROBS, SamplingParams, Side, whole
from ....workers.core.request import Adapter
from ...generation.logit_bias import biases_by_id
from ...generation.request import GenerationRequest, NamedTool, PromptList, ToolChoice
from ..body import MAX_PARTS, Body, Many, TokenIds, Whole
from .conversation import Conversation, Message, NamedToolChoice, TextPart
from .sampler_order import check_sampler_order
from .unsupported import IN_CHAT, IN_COMPLETIONS, IN_TOKENIZE

_Count = Annotated[int, Field(ge=0, lt=2**31)]
_CountOrUnlimited = Annotated[int, Field(ge=-1, lt=2**31)]
_Budget = Annotated[StrictInt, Field(ge=0, lt=2**31), BeforeValidator(whole)]
_Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
TaskId = StrictStr | Whole
PromptInput = str | TokenIds | Many[str] | Many[TokenIds]

_UNLIMITED = -1
_MAX_SAMPLERS = 64
_USUAL_PENALTY_WINDOWS = (-1, 64)  # all the context, and llama.cpp's default, which its clients send unasked
_OTHER_NAMES = {"n_cmpl": "n", "repeat_penalty": "repetition_penalty", "no_stop_trim": "include_stop_str_in_output"}
_BUDGET_FIELDS = ("thinking_token_budget", "max_thinking_tokens", "reasoning_budget_tokens", "thinking_budget_tokens")
_STRUCTURE_FIELDS = {  # and the key of `structured_outputs` that each stands for
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "grammar": "grammar",
    "regex": "regex",
    "ebnf": "grammar",
}


def each_prompt(given: PromptInput) -> list[Any]:
    return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else list(given)


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | Annotated[Many[TextPart], Field(max_length=MAX_PARTS)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchemaFormat(Body):
    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp and SGLang also take it

    def structured_outputs(self) -> dict[str, Any]:
        if self.type == "text":
            return {}
        if self.json_schema:
            return {"json": self.json_schema.json_schema}
        if self.bare_schema:
            return {"json": self.bare_schema}
        if self.type == "json_schema":
            raise InvalidRequest("response_format", "the type json_schema needs json_schema.schema")
        return {"json_object": True}


class BaseCompletionRequest(Body):
    # A field with a name of `SamplingParams` reaches it unasked. Of several mistakes, the first in this order is told.
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_token_sources: bool = False
    prediction: Prediction | None = None
    n: int = SamplingParams.n
    best_of: int | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    min_tokens: int = SamplingParams.min_tokens
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = SamplingParams.presence_penalty
    frequency_penalty: float = SamplingParams.frequency_penalty
    no_repeat_ngram_size: int | None = None
    logit_bias: dict[str, Any] = Field(default_factory=dict)
    num_beams: int | None = None
    use_beam_search: bool = False
    length_penalty: float = SamplingParams.length_penalty
    echo: bool = False
    prompt_logprobs: _Top | None = None
    return_loss: bool = False
    return_hidden_states: bool = SamplingParams.return_hidden_states
    return_logits: StrictBool | TokenIds = False
    task_id: TaskId | None = None
    stop: str | Many[str] | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = SamplingParams.ignore_eos
    speculation: StrictBool | Whole = SamplingParams.speculation
    cache_salt: str | None = None
    priority: int = SamplingParams.priority
    timeout: float | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    thinking_token_budget: _Budget | None = None
    max_thinking_tokens: _Budget | None = None
    include_stop_str_in_output: bool = SamplingParams.include_stop_str_in_output
    skip_special_tokens: bool = SamplingParams.skip_special_tokens
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    # llama.cpp's names
    n_predict: _CountOrUnlimited | None = None
    n_cmpl: int | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    samplers: (
        Annotated[str, Field(max_length=_MAX_SAMPLERS)] | Annotated[Many[str], Field(max_length=_MAX_SAMPLERS)]
    ) = ""
    reasoning_budget_tokens: _CountOrUnlimited | None = None
    thinking_budget_tokens: _CountOrUnlimited | None = None
    grammar: Any = None
    json_schema: Any = None
    # SGLang's
    regex: Any = None
    ebnf: Any = None
    no_stop_trim: bool | None = None

    @model_validator(mode="after")
    def _take_other_names(self) -> Self:
        for other, ours in _OTHER_NAMES.items():
            if (value := getattr(self, other)) is None:
                continue
            if ours in self.model_fields_set and getattr(self, ours) != value:
                raise InvalidRequest(other, f"differs from {ours}, its other name")
            setattr(self, ours, value)
            setattr(self, other, None)
        return self

    @model_validator(mode="after")
    def _check_llama_cpp_sampling(self) -> Self:
        check_sampler_order(self.samplers)
        penalizes = self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty
        if penalizes and self.repeat_last_n not in _USUAL_PENALTY_WINDOWS:
            raise InvalidRequest("repeat_last_n", "is not supported by this server, whose penalties have no window")
        return self

    @property
    def budget_field(self) -> str:
        return next(iter(self._budgets()), "thinking_token_budget")

    @property
    def thinking_budget(self) -> int | None:
        budgets = self._budgets()
        if len(set(budgets.values())) > 1:
            first, *_, last = budgets
            raise InvalidRequest(last, f"differs from {first}, its other name")
        return budgets.get(self.budget_field)

    def _budgets(self) -> dict[str, int]:
        return {name: budget for name in _BUDGET_FIELDS if (budget := getattr(self, name)) not in (None, _UNLIMITED)}

    def structure(self) -> tuple[dict[str, Any] | None, str]:
        """What shapes the answer, as `structured_outputs` has it, and the field that it came in."""
        forms = {
            "structured_outputs": self.structured_outputs,
            "response_format": self.response_format.structured_outputs() if self.response_format else None,
        }
        for field, kind in _STRUCTURE_FIELDS.items():
            value = getattr(self, field)
            is_blank = value == "" and not field.startswith("guided_")  # how those servers' clients say "none"
            if value is not None and not is_blank:
                forms[field] = {kind: value}
        if self.grammar is not None and self.json_schema == {}:  # as in llama.cpp, where alone it means any JSON
            del forms["json_schema"]
        first, *others = [field for field, form in forms.items() if form] or ["structured_outputs"]
        if others:
            raise InvalidRequest(others[0], f"cannot be combined with {first}")
        return forms[first], first

    @property
    def max_tokens_field(self) -> str:
        """Of several, the one that llama.cpp and vLLM obey."""
        if self.n_predict not in (None, _UNLIMITED):
            return "n_predict"
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    @property
    def prompt_only(self) -> bool:
        """The engine still makes one token, which the scores come with, and the reply leaves it out."""
        return getattr(self, self.max_tokens_field) == 0

    def prompt_top(self) -> tuple[int | None, str]:
        """How many top logprobs each token of the prompt needs, if it is scored at all, and the field that says so."""
        if self.prompt_logprobs is None and self.return_loss:
            return 0, "return_loss"
        return self.prompt_logprobs, "prompt_logprobs"

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        translated: dict[str, Any] = {
            "max_tokens": self._max_tokens(),
            "prediction": self.prediction.text if self.prediction else None,
            "logit_bias": biases_by_id(self.logit_bias),
            "prompt_logprobs": self.prompt_top()[0],
            "structured_outputs": self.structure()[0],
            "thinking_token_budget": self.thinking_budget,
        }
        same_named = self.sampling_fields(BaseCompletionRequest)
        return SamplingParams(**same_named | translated | self._beam_search_fields() | overrides)

    def field_names(self) -> dict[str, str]:
        """The name under which this body gave each setting that has several, for errors."""
        return {
            "max_tokens": self.max_tokens_field,
            "prompt_logprobs": self.prompt_top()[1],
            "structured_outputs": self.structure()[1],
            "thinking_token_budget": self.budget_field,
        }

    def _shared_request_fields(self) -> dict[str, Any]:
        return {
            "params": self.sampling_params(),
            "task_id": self.task_id,
            "num_reserved_tokens": getattr(self, self.max_tokens_field) or 0,  # a default is cut, and never refused
            "prompt_only": self.prompt_only,
            "return_token_sources": self.return_token_sources,
        }

    def _max_tokens(self) -> int | None:
        if not self.prompt_only:
            return getattr(self, self.max_tokens_field)
        if not (self.echo or self.return_hidden_states or self.return_logits or self.prompt_top()[0] is not None):
            raise InvalidRequest(self.max_tokens_field, "may be 0 only with echo, or with a score of the prompt")
        if self.min_tokens > 0:
            raise InvalidRequest("min_tokens", "must not be above max_tokens")
        return 1

    def _beam_search_fields(self) -> dict[str, Any]:
        if self.best_of not in (None, self.n):
            raise InvalidRequest("best_of", "must equal n; to choose among more, use num_beams")
        if not self.use_beam_search:
            return {"num_beams": 1 if self.num_beams is None else self.num_beams}
        if self.num_beams not in (None, self.n):
            raise InvalidRequest("use_beam_search", "means that num_beams is n; send only one of the two")
        if self.temperature:
            raise InvalidRequest("temperature", "must be 0 or absent with use_beam_search, which does not sample")
        return {"num_beams": self.n, "temperature": 0}  # a search with one beam is greedy


class ChatCompletionRequest(BaseCompletionRequest, Conversation):
    unsupported = IN_CHAT

    logprobs: bool = False
    top_logprobs: _Top = 0
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True

    def to_request(self, adapter: Adapter | None, images: Sequence[bytes]) -> GenerationRequest:
        given = self.tool_choice
        tool_choice: ToolChoice = NamedTool(given.function.name) if isinstance(given, NamedToolChoice) else given
        return GenerationRequest(
            input=self.to_messages(images),
            tools=self.tool_definitions(),
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            adapter=adapter,
            **self._shared_request_fields(),
        )

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        return super().sampling_params(logprobs=self.top_logprobs if self.logprobs else None)


class CompletionRequest(BaseCompletionRequest):
    unsupported = IN_COMPLETIONS

    prompt: PromptInput
    logprobs: _Top | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        return each_prompt(self.prompt)

    def to_request(self, adapter: Adapter | None) -> GenerationRequest:
        return GenerationRequest(
            input=PromptList(self.prompts, self.add_special_tokens, self.echo),
            adapter=adapter,
            split_reasoning=False,
            **self._shared_request_fields(),
        )

    def prompt_top(self) -> tuple[int | None, str]:
        if self.echo and self.logprobs is not None and self.logprobs >= (self.prompt_logprobs or 0):
            return self.logprobs, "echo"
        return super().prompt_top()

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        return super().sampling_params(logprobs=self.logprobs)

    def _max_tokens(self) -> int | None:
        default = None if self.n_predict == _UNLIMITED else 16  # OpenAI's
        return super()._max_tokens() or default


class TokenizeRequest(Conversation):
    unsupported = IN_TOKENIZE

    task_id: TaskId | None = None
    model: str | None = None
    prompt: str | None = None
    messages: Many[Message] = Field(default_factory=list)
    add_special_tokens: bool = True
    add_special: bool | None = None  # llama.cpp's name

    @model_validator(mode="after")
    def _check_special_tokens(self) -> Self:
        if self.add_special is not None:
            self.add_special_tokens = self.add_special
        if self.messages and self.add_special_tokens and "add_special_tokens" in self.model_fields_set:
            raise InvalidRequest("add_special_tokens", "is not supported with messages, whose template adds them")
        return self


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds
