"""What all parts of a request body have in common."""

from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from ....workers.core.errors import InvalidRequest
from ....workers.core.params import SamplingParams, whole
from .unsupported import NeutralValues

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
