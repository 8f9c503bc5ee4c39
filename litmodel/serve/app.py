"""The routes."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from litmodel.engine.server import ModelServer
from litmodel.errors import LitModelError
from litmodel.serve.errors import ApiError, respond_to_error
from litmodel.serve.guards import Queue, check_key, read_json
from litmodel.serve.limits import Limits
from litmodel.serve.order import read_order, take
from litmodel.serve.reply import Reply


def make_app(
    server: ModelServer, name: str, limits: Limits, *, api_key: str | None = None, allow_adapter_loading: bool = False
) -> FastAPI:
    """Clients ask for the base model as `name`, and for an adapter by its own."""
    server.llm._choice(None).prompter.require_tokenizer()
    routes = _Routes(server, name, limits, allow_adapter_loading)

    async def authorise(request: Request) -> None:
        if api_key is not None:
            check_key(request, api_key)

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorise)])
    v1.post("/chat/completions")(routes.chat)
    v1.post("/completions")(routes.complete)
    v1.get("/models")(routes.list_models)
    v1.get("/models/{name:path}")(routes.describe_model)  # a Hub id has a slash
    v1.post("/adapters")(routes.add_adapter)
    v1.delete("/adapters/{name:path}")(routes.remove_adapter)

    app = FastAPI(openapi_url=None)
    app.include_router(v1)
    app.get("/health")(routes.health)
    for kind in (LitModelError, HTTPException, Exception):
        app.add_exception_handler(kind, respond_to_error)
    return app


class _Routes:
    def __init__(self, server: ModelServer, name: str, limits: Limits, allow_adapter_loading: bool) -> None:
        self._server, self._llm, self._name, self._limits = server, server.llm, name, limits
        self._allow_adapter_loading = allow_adapter_loading
        self._queue, self._started = Queue(limits), int(time.time())

    async def chat(self, request: Request) -> Response:
        return await self._reply(request, chat=True)

    async def complete(self, request: Request) -> Response:
        return await self._reply(request, chat=False)

    async def list_models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self._card(name) for name in self._names()]}

    async def describe_model(self, name: str) -> dict[str, Any]:
        self._adapter_name(name)
        return self._card(name)

    async def add_adapter(self, request: Request) -> dict[str, Any]:
        self._check_adapter_loading()
        body = await read_json(request, self._limits.max_body_bytes)
        name, source = take(body, "name", str, required=True), take(body, "source", str, required=True)
        if name == self._name or not name.isprintable():
            raise ApiError(400, "An adapter's name must be printable, and not the base model's.", param="name")
        if body:
            raise ApiError(400, f"Give only name and source, not {', '.join(body)}.")
        await asyncio.to_thread(self._llm.add_adapter, name, source)
        return self._card(name)

    async def remove_adapter(self, name: str) -> dict[str, Any]:
        self._check_adapter_loading()
        if self._adapter_name(name) is None:
            raise ApiError(400, f"{name!r} is the base model, which cannot be removed.")
        await asyncio.to_thread(self._llm.remove_adapter, name)  # it waits for the engine's step to end
        return {"id": name, "object": "model", "deleted": True}

    async def health(self) -> dict[str, Any]:
        if not self._server._thread.is_alive():
            raise ApiError(503, "The engine has stopped.")
        pages = self._server._engine.scheduler.pages
        return {"status": "ok", "queue": self._queue.length, "free_pages": pages.n_free, "pages": pages.count}

    async def _reply(self, request: Request, *, chat: bool) -> Response:
        body = await read_json(request, self._limits.max_body_bytes)
        order = await asyncio.to_thread(read_order, body, chat=chat)
        model = self._name if order.model is None else order.model
        return Reply(self._server, self._queue, order, model, self._adapter_name(model))

    def _names(self) -> list[str]:
        return [self._name, *self._llm.adapter_names]

    def _adapter_name(self, model: str) -> str | None:
        if model not in (names := self._names()):
            message = f"There is no model named {model!r}. Served: {', '.join(names)}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return None if model == self._name else model

    def _card(self, name: str) -> dict[str, Any]:
        parent = None if name == self._name else self._name
        return {"id": name, "object": "model", "created": self._started, "owned_by": "litmodel", "parent": parent}

    def _check_adapter_loading(self) -> None:
        if not self._allow_adapter_loading:
            raise ApiError(403, "Adapters cannot be changed over HTTP. Start the server with --allow_adapter_loading.")
