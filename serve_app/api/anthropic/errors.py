"""Anthropic's shape of an error."""

from typing import Literal

from pydantic import BaseModel

from ..errors import ApiError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class ErrorDetail(BaseModel):
    type: str
    message: str
    details: dict[str, str] = {}


class ErrorEnvelope(BaseModel):
    type: Literal["error"] = "error"
    error: ErrorDetail


def error_body(error: ApiError) -> ErrorEnvelope:
    kind = _TYPES.get(error.status_code, "invalid_request_error" if error.status_code < 500 else "api_error")
    message = error.detail
    if overflow := error.overflow:  # clients match these words. A prompt must leave room for one token.
        message = f"prompt is too long: {overflow.num_tokens} tokens > {overflow.limit - 1} maximum"
    # Told so, the SDK's tool runner sends whole conversations in place of their last turns.
    details = {"error_code": "thread_unsupported_request"} if error.field == "thread" else {}
    return ErrorEnvelope(error=ErrorDetail(type=kind, message=message, details=details))
