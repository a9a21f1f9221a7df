"""Reads a body of very many values in a thread, so that the running streams go on meanwhile."""

import asyncio
import json
import json.scanner
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from .errors import api_error

_MOST_VALUES_ON_THE_LOOP = 1 << 14  # a few tens of milliseconds, if all are messages
_MOST_KEYS_AT_ONCE = 1 << 15
_READER = ThreadPoolExecutor(1, "outrider-bodies")  # more threads would take the GIL from the loop more often


class BodyRoute(APIRoute):
    """For endpoints whose body is the parameter `body`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        schema = get_type_hints(self.endpoint).get("body")
        if schema is None:
            return handle

        async def handle_with_body(request: Request) -> Response:
            return await handle(_BodyRequest(request, schema))

        return handle_with_body


class _BodyRequest(Request):
    def __init__(self, request: Request, schema: type[BaseModel]) -> None:
        super().__init__(request.scope, request.receive)
        self._schema = schema

    async def json(self) -> Any:
        """FastAPI takes a finished model as it is."""
        body = await self.body()
        if body.count(b",") <= _MOST_VALUES_ON_THE_LOOP:
            return await super().json()
        return await asyncio.get_running_loop().run_in_executor(_READER, _read, body, self._schema)


def _read(body: bytes, schema: type[BaseModel]) -> BaseModel:
    parser = _YieldingDecoder if body.count(b":") > _MOST_KEYS_AT_ONCE else json.JSONDecoder
    try:
        return schema.model_validate(json.loads(body, cls=parser))
    except ValidationError as error:
        problems = [problem | {"loc": ("body", *problem["loc"])} for problem in error.errors(include_input=False)]
        raise api_error(RequestValidationError(problems)) from None


class _YieldingDecoder(json.JSONDecoder):
    """The standard library's parser in Python. The one in C holds the GIL to the end, in whichever thread it runs."""

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=_to_dict)
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


def _to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in pairs}  # noqa: C416 - `dict` would hold the GIL too
