"""OpenAI's shape of an error."""

from pydantic import BaseModel

from ..errors import ApiError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


def error_body(error: ApiError) -> ErrorBody:
    usual_type = "invalid_request_error" if error.status_code < 500 else "server_error"
    kind = _TYPES.get(error.status_code, usual_type)
    return ErrorBody(error=Problem(message=error.detail, type=kind, param=error.field, code=error.code))
