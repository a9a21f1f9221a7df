"""Errors that are the user's to fix. Their messages are shown as they are, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class StartupError(ValueError):
    """The settings, the checkpoint or the machine do not allow serving."""


class InvalidRequest(ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class AdapterError(Exception):
    """A LoRA adapter cannot be read, or does not suit the model."""


class CommandError(Exception):
    """Something that the user can fix, shown as one line."""


class ContextLengthExceeded(InvalidRequest):
    """Clients know it by its code or by these very words, and shorten their history."""

    def __init__(self, field: str, what: str, num_tokens: int, limit: int, cause: str = "") -> None:
        words = f"This model's maximum context length is {limit} tokens, prompt and reply together"
        super().__init__(field, f"{what}. {words}{cause}")
        self.num_tokens = num_tokens
        self.limit = limit

    def __reduce__(self) -> tuple[type[InvalidRequest], tuple[str, str]]:
        return InvalidRequest, (self.field, self.problem)


@contextmanager
def refusing_surrogates(field: str) -> Iterator[None]:
    """Around code that encodes a request's text."""
    try:
        yield
    except UnicodeEncodeError:
        raise InvalidRequest(field, "holds half of a surrogate pair, which is not text") from None
