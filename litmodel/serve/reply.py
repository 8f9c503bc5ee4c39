"""Answer one order, for as long as its client is there."""

import asyncio
import json

from fastapi import Response
from starlette.types import Receive, Scope, Send

from litmodel.engine.server import ModelServer
from litmodel.serve.errors import ApiError
from litmodel.serve.guards import Queue
from litmodel.serve.jobs import make_jobs
from litmodel.serve.order import Order
from litmodel.serve.progress import Progress
from litmodel.serve.shapes import Writer

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Reply(Response):
    """A response that does its work as it is sent.

    A handler is not told when its client leaves, and a StreamingResponse may only learn it from a write that fails.
    This listens all along, so a request that is waiting its turn, or that does not stream, is cancelled too.
    """

    def __init__(self, server: ModelServer, queue: Queue, order: Order, model: str, adapter_name: str | None) -> None:
        super().__init__()
        self._server, self._queue, self._order = server, queue, order
        self._model, self._adapter_name = model, adapter_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.create_task(_until_disconnected(receive))
        try:
            finished, _ = await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        if answering in finished:
            answering.result()  # raises its error, for the app's handlers

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        order, queue = self._order, self._queue
        with queue.places(order.n_sequences):
            jobs = await asyncio.to_thread(make_jobs, self._server, order, self._adapter_name, queue.limits)
            writer, progress = await asyncio.to_thread(Writer, order, self._model, jobs), Progress(jobs)
            with progress.running_on(self._server):
                if order.stream:
                    await self._stream(writer, progress, send)
                else:
                    ends = [update async for update in progress if update.finish_reason]
                    body = await asyncio.to_thread(writer.whole, ends)
                    await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, writer: Writer, progress: Progress, send: Send) -> None:
        async def event(data: str, *, last: bool = False) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        decodes = self._order.top_logprobs is not None  # without that, a chunk is less work than a change of thread
        try:
            async for update in progress:
                await event(await asyncio.to_thread(writer.chunk, update) if decodes else writer.chunk(update))
            if self._order.include_usage:
                await event(writer.usage_chunk())
        except ApiError as error:  # the status has been sent, so it goes as an event
            await event(json.dumps(error.body))
        await event("[DONE]", last=True)


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
