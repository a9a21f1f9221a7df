"""Reads a line of `outrider generate` as the server reads a body. What it cannot honour, it refuses."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from ...workers.core.errors import CommandError, InvalidRequest
from ...workers.core.params import SamplingParams, whole
from ..api.errors import api_error
from ..api.openai.conversation import Message
from ..api.openai.schemas import BaseCompletionRequest, ChatCompletionRequest, CompletionRequest
from .backlog import Line
from .jsonl import is_absent

_API_FIELDS = ChatCompletionRequest.model_fields | CompletionRequest.model_fields
_PASSED_ON = {
    *SamplingParams.__dataclass_fields__,
    *("prompt", "messages", "model", "chat_template_kwargs", "add_special_tokens", "return_token_ids"),
    # These reach `SamplingParams` too, but may only repeat what it would hold without them.
    *("max_completion_tokens", "max_thinking_tokens", "best_of", "response_format", "return_loss"),
}
_ADDED_ON_REQUEST = {"return_loss": "loss", "return_logits": "logits", "return_hidden_states": "hidden_state"}


@dataclass(frozen=True, kw_only=True)
class LineReader:
    model: str
    adapters: Collection[str]
    flags: Mapping[str, Any]  # of sampling, for lines that do not say
    chat: bool
    pass_through: Collection[str]

    def read(self, place: str, record: dict[str, Any]) -> Line:
        given = {
            name: whole(value)
            for name, value in record.items()
            if name not in self.pass_through and not is_absent(value)
        }
        if ("prompt" in given) == ("messages" in given):
            raise CommandError(f"{place} needs either `prompt`, a text, or `messages`, a list of role and content")
        try:
            return self._line(place, record, self._as_body(given))
        except ValidationError as error:
            field, problem = _as_the_server_says(error)
        except InvalidRequest as error:
            field = error.field
            problem = str(error)
        problem = problem.replace("this server", "`outrider generate`")
        if field in given and field not in ("prompt", "messages"):
            problem += f". If that is a column of your own, add --pass-through {field}"
        raise CommandError(f"{place}: {problem}")

    def _as_body(self, given: dict[str, Any]) -> dict[str, Any]:
        """A line may also spell its fields as `SamplingParams` does."""
        body = dict(given)
        if self.chat and isinstance(body.get("prompt"), str):
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        if isinstance(body.get("prediction"), str):
            body["prediction"] = {"content": body["prediction"]}
        if "messages" in body and type(body.get("logprobs")) is int:
            body.setdefault("top_logprobs", body["logprobs"])
            body["logprobs"] = True
        # A line may set a value under another name, as `max_completion_tokens` does.
        line_params = BaseCompletionRequest.model_validate(body).sampling_params()
        return {name: value for name, value in self.flags.items() if getattr(line_params, name) is None} | body

    def _line(self, place: str, record: dict[str, Any], given: dict[str, Any]) -> Line:
        body = (
            ChatCompletionRequest.model_validate(given)
            if "messages" in given
            else CompletionRequest.model_validate(given)
        )
        params = body.sampling_params()
        _refuse_what_is_ignored(given, body)
        _refuse_overwriting(place, record, body)
        line = Line(
            place=place,
            record=record,
            params=replace(params, adapter=self._adapter(given.get("adapter"), body.model)),
            structure_field=body.structure()[1],
            return_token_ids=body.return_token_ids,
            return_prompt_logprobs=body.prompt_logprobs is not None,
            return_loss=body.return_loss,
        )
        if isinstance(body, ChatCompletionRequest):
            messages = [_turn(*pair) for pair in zip(given["messages"], body.messages, strict=True)]
            return replace(line, messages=messages, template_arguments=body.chat_template_kwargs)
        if body.prompts != [body.prompt]:
            raise InvalidRequest("prompt", "must be one text or one list of token ids; give each prompt its own line")
        return replace(line, prompt=body.prompts[0], add_special_tokens=body.add_special_tokens)

    def _adapter(self, adapter: Any, model: str | None) -> Any:
        if model in self.adapters:
            if adapter not in (None, model):
                raise InvalidRequest("model", "names another adapter than `adapter` does")
            return model
        if model not in (None, self.model):
            raise InvalidRequest("model", f"{model!r:.200} is neither {self.model} nor one of --lora-modules")
        return adapter


def _as_the_server_says(error: ValidationError) -> tuple[str, str]:
    """The field, and the message."""
    problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]
    refusal = api_error(RequestValidationError(problems))
    return str(refusal.field), refusal.detail.replace("Input should be", "must be")


def _refuse_what_is_ignored(given: Mapping[str, Any], body: ChatCompletionRequest | CompletionRequest) -> None:
    """Goes by what a field does, so that one which the API gains later is never dropped in silence."""
    kind = type(body)
    if body.prompt_only:
        raise InvalidRequest(body.max_tokens_field, "must be at least 1")
    for name in sorted(given.keys() & kind.model_fields.keys() - _PASSED_ON):
        default = kind.model_fields[name].get_default(call_default_factory=True)
        if getattr(body, name) != default and not _changes_params(name, given, kind):
            raise InvalidRequest(name, "is not supported by `outrider generate`")
    for name in sorted(given.keys() & _API_FIELDS.keys() - kind.model_fields.keys() - kind.unsupported.keys()):
        if given[name] != _API_FIELDS[name].get_default(call_default_factory=True):
            needs = "`prompt`, without --chat" if kind is ChatCompletionRequest else "`messages` or --chat"
            raise InvalidRequest(name, f"has a meaning only with {needs}")


def _changes_params(name: str, given: Mapping[str, Any], kind: type[BaseCompletionRequest]) -> bool:
    if name in BaseCompletionRequest.model_fields:
        kind = BaseCompletionRequest  # which has no default length that a value could happen to equal
    without = {key: value for key, value in given.items() if key != name}
    try:
        return kind.model_validate(without).sampling_params() != kind.model_validate(given).sampling_params()
    except InvalidRequest:  # other fields depend on it
        return True


def _refuse_overwriting(place: str, record: Mapping[str, Any], body: BaseCompletionRequest) -> None:
    added = ["outputs", *(key for field, key in _ADDED_ON_REQUEST.items() if getattr(body, field))]
    for key in added:
        if not is_absent(record.get(key)):
            raise CommandError(f"{place} has a key `{key}`, which its result would overwrite; rename or remove it")


def _turn(given: Mapping[str, Any], message: Message) -> dict[str, Any]:
    """A template may read keys that the API does not know."""
    others = {key: value for key, value in given.items() if key not in Message.model_fields}
    return others | message.for_template()
