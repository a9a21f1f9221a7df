"""What `model` may name: the served model and its adapters. And the routes that list, load and unload them."""

import asyncio
import time
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from pydantic import Field

from ....workers.checkpoint.peft_format import MAX_NAME_LENGTH, describe_adapter
from ....workers.core.errors import AdapterError, InvalidRequest
from ....workers.core.request import Adapter
from ..auth import require_admin
from ..body import Body
from ..body_route import BodyRoute
from ..errors import ApiError
from ..rendering import Json
from ..service import GenerationService

_UNLOAD_TIMEOUT_S = 600
_UNLOAD_PERIOD_S = 0.1


class UnloadLoRAAdapterRequest(Body):
    lora_name: str = Field(max_length=MAX_NAME_LENGTH)


class LoadLoRAAdapterRequest(UnloadLoRAAdapterRequest):
    unsupported = {"load_inplace": (False,)}  # noqa: RUF012

    lora_path: str = Field(max_length=4096)


class ServedModels:
    def __init__(self, service: GenerationService) -> None:
        self._service = service
        self._config = service.config
        self._names = service.config.model_names
        self._registry = service.adapters
        self._router = service.router
        self._created = int(time.time())

    def routes(self) -> APIRouter:
        routes = APIRouter(prefix="/v1", route_class=BodyRoute)
        routes.get("/models")(self.list_models)
        routes.get("/models/{name:path}")(self.get_model)
        routes.post("/load_lora_adapter", response_class=PlainTextResponse)(self.load_adapter)
        routes.post("/unload_lora_adapter", response_class=PlainTextResponse)(self.unload_adapter)
        return routes

    async def list_models(self) -> Json:
        names = [*self._names, *await self._registry.names()]
        return {"object": "list", "data": [self._render_model(name) for name in names]}

    async def get_model(self, name: str) -> Json:
        await self._service.find_adapter(name)
        return self._render_model(name or self._names[0])

    async def load_adapter(self, body: LoadLoRAAdapterRequest, http: Request) -> str:
        root = self._folder_to_load_from(http)
        name = body.lora_name
        if name in self._names:
            raise InvalidRequest("lora_name", "is a name of the model itself")
        adapter = await asyncio.to_thread(self._read_adapter, name, root, body.lora_path)
        if refused := await self._registry.add(adapter):
            raise InvalidRequest("lora_name", f"{name!r} {refused}")
        return f"Success: LoRA adapter {name!r} added successfully."

    async def unload_adapter(self, body: UnloadLoRAAdapterRequest, http: Request) -> str:
        """New requests are refused at once. It answers when the others have ended, so its files may then go."""
        self._folder_to_load_from(http)
        if await self._registry.remove(name := body.lora_name) is None:
            raise ApiError(404, f"there is no adapter {name!r}", "lora_name", "model_not_found")
        for _ in range(int(_UNLOAD_TIMEOUT_S / _UNLOAD_PERIOD_S)):
            await asyncio.sleep(_UNLOAD_PERIOD_S)  # first, for a request that is on its way to a rank
            if not self._router.runs_adapter(name):
                return f"Success: LoRA adapter {name!r} removed successfully."
        raise ApiError(504, f"the adapter is unloaded, but its requests still run after {_UNLOAD_TIMEOUT_S} s")

    def _render_model(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "outrider",
            "max_model_len": self._router.input_processor.max_model_len,
            "parent": None if name in self._names else self._names[0],
        }

    def _folder_to_load_from(self, http: Request) -> Path:
        require_admin(http.user, "loading or unloading an adapter")
        if self._config.lora_dir is None:
            raise ApiError(403, "adapters are loaded at run time only if the server is started with --lora-dir")
        return Path(self._config.lora_dir)

    def _read_adapter(self, name: str, root: Path, path: str) -> Adapter:
        try:
            if not (folder := (root / path).resolve()).is_relative_to(root.resolve()):
                raise AdapterError("must lie inside --lora-dir")
            model_config = self._service.model.checkpoint.model_config
            return describe_adapter(name, folder, model_config, self._config.engine.max_lora_rank)
        except (AdapterError, OSError, ValueError, RuntimeError) as error:
            raise InvalidRequest("lora_path", str(error)) from None
