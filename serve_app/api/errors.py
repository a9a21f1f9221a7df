"""Every failure, in OpenAI's shape."""

from itertools import groupby
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from ...workers.core.errors import InvalidRequest
from ..routing.router import KillsReplicas, QueueFull, ReplicaUnavailable

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The openai client would send twice more a request that passed its own deadline, or that kills replicas.
_RETRY = {"Retry-After": "1"}
_NO_RETRY = {"X-Should-Retry": "false"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 500: _NO_RETRY, 503: _RETRY, 504: _NO_RETRY}
_MAX_MESSAGE_LENGTH = 1000


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


class ApiError(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode(), _HEADERS.get(status))
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status_code, "invalid_request_error" if self.status_code < 500 else "server_error")
        return ErrorBody(error=Problem(message=self.detail, type=kind, param=self.param, code=self.code)).model_dump()

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status_code, self.headers)


EXPECTED = (HTTPException, InvalidRequest, RequestValidationError, QueueFull, ReplicaUnavailable, KillsReplicas)


def api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            own = ApiError(error.status_code, error.detail)
            own.headers = error.headers  # such as a 405's Allow
            return own
        case InvalidRequest():
            return ApiError(400, str(error), error.field)
        case RequestValidationError():
            return _schema_error(error)
        case QueueFull():
            return ApiError(429, str(error), code="queue_full")
        case ReplicaUnavailable():
            return ApiError(503, str(error), code="engine_unavailable")
        case KillsReplicas():
            return ApiError(500, str(error), code="replicas_lost")
        case _:
            return ApiError(500, "an internal error ended the request")


def _schema_error(error: RequestValidationError) -> ApiError:
    # Of a union's alternatives, the one that got furthest is the one that the client meant.
    problems = error.errors()
    problem = max(
        (one for one in problems if one["loc"][:2] == problems[0]["loc"][:2]), key=lambda one: len(one["loc"])
    )
    cause = problem.get("ctx", {}).get("error")
    path = problem["loc"][1:]
    if isinstance(cause, InvalidRequest):
        return api_error(cause)
    if problem["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {cause}")
    if not path:
        return ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    steps = [step for step in path[1:] if isinstance(step, int) or (step.isidentifier() and step not in _TYPE_NAMES)]
    steps = [step for step, _ in groupby(steps)] if "image_url" in steps else steps  # a part's type, and its field
    where = path[0] + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return ApiError(400, f"{where}: {problem['msg']}", path[0])


_TYPE_NAMES = ("str", "int", "bool", "NamedToolChoice", "ImageUrl")  # pydantic puts a union's alternative into the path
