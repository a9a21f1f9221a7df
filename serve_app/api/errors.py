"""Every failure, with its status. Each protocol gives it a shape."""

from collections.abc import Mapping, Sequence

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ...workers.core.errors import ContextLengthExceeded, InvalidRequest
from ..routing.router import KillsReplicas, QueueFull, ReplicaUnavailable

# Clients would send twice more a request that passed its own deadline, or that kills replicas.
_RETRY = {"Retry-After": "1"}
_NO_RETRY = {"X-Should-Retry": "false"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 500: _NO_RETRY, 503: _RETRY, 504: _NO_RETRY}
_MAX_MESSAGE_LENGTH = 1000


_BUILTIN_TYPES = ("str", "int", "bool")


class ApiError(HTTPException):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode(), _HEADERS.get(status))
        self.field = field
        self.code = code
        self.overflow: ContextLengthExceeded | None = None


EXPECTED = (HTTPException, InvalidRequest, RequestValidationError, QueueFull, ReplicaUnavailable, KillsReplicas)


def api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case InvalidRequest():
            return refusal_of(error, {})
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


def refusal_of(error: InvalidRequest, field_names: Mapping[str, str]) -> ApiError:
    """With the field under the name that the client's body has for it."""
    field = field_names.get(error.field, error.field)
    refusal = ApiError(400, f"{field}: {error.problem}", field)
    if isinstance(error, ContextLengthExceeded):
        refusal.code = "context_length_exceeded"
        refusal.overflow = error
    return refusal


def _schema_error(error: RequestValidationError) -> ApiError:
    # Of a union's alternatives, the one that got furthest is the one that the client meant.
    problems = error.errors()
    alternatives = [problem for problem in problems if problem["loc"][:2] == problems[0]["loc"][:2]]
    problem = max(alternatives, key=lambda alternative: len(alternative["loc"]))
    cause = problem.get("ctx", {}).get("error")
    path = problem["loc"][1:]
    if isinstance(cause, InvalidRequest):
        return api_error(cause)
    if problem["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {cause}")
    if not path:
        return ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    return ApiError(400, f"{_spell_path(path)}: {problem['msg']}", path[0])


def _spell_path(path: Sequence[str | int]) -> str:
    """Leaves out what pydantic adds for a union: the alternative's type, or a tag that its field repeats."""
    spelt = str(path[0])
    for step in path[1:]:
        if isinstance(step, int):
            spelt += f"[{step}]"
            continue
        is_type = not step.isidentifier() or step[0].isupper() or step in _BUILTIN_TYPES
        if not (is_type or spelt.endswith(f".{step}")):
            spelt += f".{step}"
    return spelt
