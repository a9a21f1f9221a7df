"""Reads a line of `outrider generate` as the server reads a body."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from ...workers.core.errors import InvalidRequest
from ...workers.core.params import whole
from ...workers.core.request import Adapter
from ..api.errors import api_error
from ..api.openai.conversation import Message
from ..api.openai.schemas import BaseCompletionRequest, ChatCompletionRequest, CompletionRequest
from ..generation.request import GenerationRequest, Messages
from ..settings.options import ServerConfig
from .prompt_formats import PROMPT_KEYS, conversation_of, is_batch_request
from .records import Record

BATCH_URLS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/score", "/v1/rerank", "/score", "/rerank", "/v2/rerank"),
)
_API_FIELDS = ChatCompletionRequest.model_fields | CompletionRequest.model_fields
_ADDED_ON_REQUEST = {"return_loss": "loss", "return_logits": "logits", "return_hidden_states": "hidden_state"}
_STREAMING = ("stream", "stream_options")  # a result is always whole


class LineError(Exception):
    pass


@dataclass(frozen=True)
class BatchLine:
    """A request in OpenAI's Batch format. Its route checks the body."""

    url: str
    body: dict[str, Any]


@dataclass(frozen=True)
class PlainLine:
    body: ChatCompletionRequest | CompletionRequest
    adapter: str | None
    turns: Sequence[Mapping[str, Any]]  # as they were written

    def image_urls(self) -> list[str]:
        return self.body.image_urls() if isinstance(self.body, ChatCompletionRequest) else []

    def to_request(self, adapter: Adapter | None, images: Sequence[bytes]) -> GenerationRequest:
        if isinstance(self.body, CompletionRequest):
            return replace(self.body.to_request(adapter), split_reasoning=True)
        request = self.body.to_request(adapter, images)
        assert isinstance(request.input, Messages)
        # A template may read keys that the API does not know.
        others = [{key: value for key, value in turn.items() if key not in Message.model_fields} for turn in self.turns]
        messages = [{**own, **known} for own, known in zip(others, request.input.messages, strict=True)]
        return replace(request, input=replace(request.input, messages=messages))


@dataclass(frozen=True, kw_only=True)
class LineReader:
    config: ServerConfig
    flags: Mapping[str, Any]  # of sampling, for lines that do not say
    chat: bool = False
    pass_through: Collection[str] = ()
    is_batch_file: bool = False

    def read(self, record: Record) -> PlainLine | BatchLine:
        if record.problem:
            raise LineError(f"it {record.problem}")
        given = {name: whole(value) for name, value in record.given.items() if name not in self.pass_through}
        if is_batch_request(given):
            with _explained(columns=()):
                return self._batch_line(given)
        with _explained(columns=given.keys() - PROMPT_KEYS):
            return self._plain_line(record, self._as_body(given))

    def _batch_line(self, given: dict[str, Any]) -> BatchLine:
        url = given.get("url")
        body = given["body"]
        if str(given.get("method", "POST")).upper() != "POST":
            raise InvalidRequest("method", "must be POST")
        if url not in BATCH_URLS:
            raise InvalidRequest("url", f"must be one of {', '.join(BATCH_URLS)}")
        if not isinstance(body, dict):
            raise InvalidRequest("body", "must be an object")
        self._adapter(None, body.get("model"))
        body = {name: value for name, value in body.items() if name not in _STREAMING}
        if url == "/v1/completions" and body.get("max_tokens") is None:  # or else the route's own default wins
            body["max_tokens"] = self.flags.get("max_tokens")
        return BatchLine(url, body)

    def _as_body(self, given: dict[str, Any]) -> dict[str, Any]:
        """A line may also spell its fields as `SamplingParams` does."""
        body = dict(given)
        if "conversations" in body and not body.keys() & {"prompt", "messages"}:
            body["messages"] = conversation_of("conversations", body.pop("conversations"))
        if ("prompt" in body) == ("messages" in body):
            raise LineError("it needs one of `prompt`, `messages` and `conversations`, or a `url` and a `body`")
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

    def _plain_line(self, record: Record, given: dict[str, Any]) -> PlainLine:
        kind = ChatCompletionRequest if "messages" in given else CompletionRequest
        body = kind.model_validate(given)
        params = body.sampling_params()
        _refuse_fields_of_the_other_kind(given, kind)
        _refuse_overwriting(record, body)
        if body.task_id is not None and not self.config.tasks:
            raise InvalidRequest("task_id", "needs --system-prompts")
        has_scores = params.prompt_logprobs is not None or params.return_logits or params.return_hidden_states
        if isinstance(body, CompletionRequest) and len(body.prompts) > 1 and has_scores:
            raise InvalidRequest("prompt", "a result holds the scores of one prompt; give each its own line")
        return PlainLine(body, self._adapter(given.get("adapter"), body.model), given.get("messages", ()))

    def _adapter(self, adapter: Any, model: Any) -> str | None:
        adapters = [entry.partition("=")[0] for entry in self.config.engine.lora_modules]
        if adapter not in (None, *adapters):
            raise InvalidRequest("adapter", f"{adapter!r:.200} is not one of --lora-modules")
        if model in adapters:
            if adapter not in (None, model):
                raise InvalidRequest("model", "names another adapter than `adapter` does")
            return model
        if not self.config.answers_to(model):
            problem = f"{model!r:.200} is neither {self.config.model_names[0]} nor one of --lora-modules"
            raise InvalidRequest("model", f"{problem}. To answer whatever model is named, add --served-model-name '*'")
        return adapter


@contextmanager
def _explained(columns: Collection[str]) -> Iterator[None]:
    try:
        yield
        return
    except ValidationError as error:
        problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]
        refusal = api_error(RequestValidationError(problems))
    except InvalidRequest as error:
        refusal = api_error(error)
    message = refusal.detail.replace("Input should be", "must be").replace("this server", "`outrider generate`")
    if refusal.field in columns:
        message += f". If that is a column of your own, add --pass-through {refusal.field}"
    raise LineError(message)


def _refuse_fields_of_the_other_kind(given: Mapping[str, Any], kind: type[BaseCompletionRequest]) -> None:
    """The server passes over them. In a file they more likely mean that --chat is missing, or one too many."""
    for name in sorted(given.keys() & _API_FIELDS.keys() - kind.model_fields.keys() - kind.unsupported.keys()):
        if given[name] != _API_FIELDS[name].get_default(call_default_factory=True):
            needs = "`prompt`, without --chat" if kind is ChatCompletionRequest else "`messages` or --chat"
            raise InvalidRequest(name, f"has a meaning only with {needs}")


def _refuse_overwriting(record: Record, body: BaseCompletionRequest) -> None:
    for field, key in _ADDED_ON_REQUEST.items():
        if getattr(body, field) and key in record.given:
            raise LineError(f"it has a key `{key}`, which its result would overwrite; rename or remove it")
