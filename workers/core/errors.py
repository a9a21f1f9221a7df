"""Errors that are the user's to fix. Their messages are shown as they are, with no traceback."""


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
