"""What all parts of a request body have in common."""

from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from ...workers.core.errors import InvalidRequest
from ...workers.core.params import SamplingParams, whole

MAX_MESSAGES = 16_384
MAX_PARTS = 32_768  # content parts and tool calls, in all the messages together
MAX_TOOLS = 512

NeutralValues = dict[str, tuple[Any, ...]]
"""Fields that would change the output and are not implemented, with the values that do not."""

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
_Item = TypeVar("_Item")
Many = Annotated[list[_Item], Field(fail_fast=True)]  # a long list of wrong items must not cost an error each


def _each_whole(ids: Any) -> Any:
    has_floats = isinstance(ids, list) and float in set(map(type, ids))
    return list(map(whole, ids)) if has_floats else ids


Whole = Annotated[StrictInt, BeforeValidator(whole)]  # 20 or 20.0, but neither true nor "20"
TokenIds = Annotated[Many[StrictInt], BeforeValidator(_each_whole)]


class Body(BaseModel):
    model_config = ConfigDict(protected_namespaces=())
    unsupported: ClassVar[NeutralValues] = {}

    def sampling_fields(self, schema: type["Body"]) -> dict[str, Any]:
        """The values of the fields that `schema` shares with `SamplingParams`."""
        names = schema.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        return {name: getattr(self, name) for name in names}

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, neutral in cls.unsupported.items():
            if body.get(name) is not None and body[name] not in neutral:
                raise InvalidRequest(name, "is not supported by this server")
        return {key: body[key] for key in _keys_of(cls) if body.get(key) is not None}  # unknown keys cost nothing


@cache
def _keys_of(schema: type[Body]) -> list[str]:
    return [field.alias or name for name, field in schema.model_fields.items()]


def effort_variables(effort: Effort | None) -> dict[str, Any]:
    """For the chat template."""
    if effort is None:
        return {}
    return {"reasoning_effort": effort} | ({"enable_thinking": False} if effort == "none" else {})


def check_counts(field: str, messages: Any, *part_keys: str) -> Any:
    """Before each is checked by itself."""
    turns = messages if isinstance(messages, list) else []
    lists = (turn.get(key) for turn in turns if isinstance(turn, dict) for key in part_keys)
    num_parts = sum(len(parts) for parts in lists if isinstance(parts, list))
    if len(turns) > MAX_MESSAGES or num_parts > MAX_PARTS:
        raise InvalidRequest(field, f"takes up to {MAX_MESSAGES}, with {MAX_PARTS} parts and tool calls in all")
    return messages
