"""The routes, and what is checked before any work is done: the key, and the size and type of the body."""

import asyncio
import hmac
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from litmodel.engine.server import EngineThread
from litmodel.errors import BadOption, ContextTooLong, LitModelError
from litmodel.serve.limits import Limits
from litmodel.serve.protocol import (
    AdapterRequest,
    ApiError,
    ChatCompletionRequest,
    CompletionRequest,
    GenerationRequest,
)
from litmodel.serve.reply import Queue, Reply

_LARGE_BYTES = 2**17


def make_app(
    server: EngineThread,
    name: str,
    limits: Limits,
    *,
    api_key: str | None = None,
    allow_adapter_loading: bool = False,
    cors_origins: Sequence[str] = (),
) -> FastAPI:
    """Clients ask for the base model as `name`, and for an adapter by its own."""
    server.frontend.processor().require_tokenizer()
    routes = _Routes(server, name, limits, allow_adapter_loading)

    async def authorise(request: Request) -> None:
        if api_key is not None:
            _check_key(request, api_key)

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorise)])
    v1.post("/chat/completions")(routes.chat)
    v1.post("/completions")(routes.complete)
    v1.get("/models")(routes.list_models)
    v1.get("/models/{name:path}")(routes.describe_model)  # a Hub id has a slash
    v1.post("/adapters")(routes.add_adapter)
    v1.delete("/adapters/{name:path}")(routes.remove_adapter)

    app = FastAPI(openapi_url=None)
    if cors_origins:
        app.add_middleware(CORSMiddleware, allow_origins=cors_origins, allow_methods=["*"], allow_headers=["*"])
    app.include_router(v1)
    app.get("/health")(routes.health)
    for kind in (LitModelError, HTTPException, Exception):
        app.add_exception_handler(kind, _respond_to_error)
    return app


class _Routes:
    def __init__(self, server: EngineThread, name: str, limits: Limits, allow_adapter_loading: bool) -> None:
        self._server, self._frontend, self._name, self._limits = server, server.frontend, name, limits
        self._allow_adapter_loading = allow_adapter_loading
        self._queue, self._started = Queue(limits), int(time.time())
        self._for_large = ThreadPoolExecutor(1)

    async def chat(self, request: Request) -> Response:
        return await self._reply(request, ChatCompletionRequest)

    async def complete(self, request: Request) -> Response:
        return await self._reply(request, CompletionRequest)

    async def list_models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self._card(name) for name in self._names()]}

    async def describe_model(self, name: str) -> dict[str, Any]:
        self._adapter_name(name)
        return self._card(name)

    async def add_adapter(self, request: Request) -> dict[str, Any]:
        self._check_adapter_loading()
        body = AdapterRequest.read((await _read_json(request, self._limits.max_body_bytes))[0])
        if body.name == self._name or not body.name.isprintable():
            raise ApiError(400, "An adapter's name must be printable, and not the base model's.", param="name")
        if body.others:
            raise ApiError(400, f"Give only name and source, not {', '.join(body.others)}.")
        await asyncio.to_thread(self._frontend.add_adapter, body.name, body.source)
        return self._card(body.name)

    async def remove_adapter(self, name: str) -> dict[str, Any]:
        self._check_adapter_loading()
        if self._adapter_name(name) is None:
            raise ApiError(400, f"{name!r} is the base model, which cannot be removed.")
        await asyncio.to_thread(self._frontend.remove_adapter, name)  # it waits for the engine's step to end
        return {"id": name, "object": "model", "deleted": True}

    async def health(self) -> dict[str, Any]:
        if not self._server.thread.is_alive():
            raise ApiError(503, "The engine has stopped.")
        blocks = self._server.engine.scheduler.blocks
        return {"status": "ok", "queue": self._queue.length, "free_pages": blocks.n_free, "pages": blocks.n_pages}

    async def _reply(self, request: Request, kind: type[GenerationRequest]) -> Response:
        body, n_bytes = await _read_json(request, self._limits.max_body_bytes)
        # Large requests take turns on one thread, so that they can never occupy all those that the others need.
        threads = self._for_large if n_bytes > _LARGE_BYTES else None
        asked = await asyncio.get_running_loop().run_in_executor(threads, kind.read, body)
        model = self._name if asked.model is None else asked.model
        return Reply(self._server, self._queue, asked, model, self._adapter_name(model), threads)

    def _names(self) -> list[str]:
        return [self._name, *self._frontend.adapter_names]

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


def _check_key(request: Request, api_key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), api_key.encode()):
        raise ApiError(401, "Send the server's API key as `Authorization: Bearer KEY`.", code="invalid_api_key")


async def _read_json(request: Request, max_bytes: int) -> tuple[dict[str, Any], int]:
    """The body, and its size."""
    # Any web page may make a browser post other types to a local server, but not this one.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body with `Content-Type: application/json`.")
    too_large = ApiError(413, f"The body is over the limit of {max_bytes} bytes (--max_body_bytes).")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():  # a chunked body does not say its length
            data += chunk
            if len(data) > max_bytes:
                raise too_large
        body = await asyncio.to_thread(json.loads, data)
    except ClientDisconnect as error:
        raise ApiError(400, "The body was cut short.") from error
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return body, len(data)


async def _respond_to_error(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):  # the router's: no such path, or not with this method
        headers.update(error.headers or {})
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, LitModelError):
        error = ApiError(500, "The server failed. Its log says why.")
    elif not isinstance(error, ApiError):
        param = error.field if isinstance(error, BadOption) else None
        code = "context_length_exceeded" if isinstance(error, ContextTooLong) else None
        error = ApiError(400, str(error), param=param, code=code)
    headers |= {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status, {})
    # Escaped to ASCII, since a message may quote a client's text that UTF-8 cannot encode.
    return Response(json.dumps(error.body), error.status, headers, "application/json")
