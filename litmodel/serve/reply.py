"""Answer one client, for as long as it is there: queue its request, follow it through the engine, and send it back."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product

from fastapi import Response
from starlette.types import Receive, Scope, Send

from litmodel.engine.request import RequestState
from litmodel.engine.server import EngineThread, Request
from litmodel.errors import LitModelError
from litmodel.serve.limits import Limits
from litmodel.serve.protocol import ApiError, GenerationRequest
from litmodel.serve.responses import Snapshot, Writer

_log = logging.getLogger("litmodel")

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Queue:
    """Counts the sequences of the requests that are being answered. Only the event loop uses it, so it has no lock."""

    def __init__(self, limits: Limits) -> None:
        self.length, self.limits = 0, limits

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        limits = self.limits
        for flag, limit in (("--max_n", limits.max_n), ("--max_queue", limits.max_queue)):
            if count > limit:  # not a 429, since trying again would never help
                asked = f"The prompts times n times num_beams come to {count} sequences"
                raise ApiError(400, f"{asked}, but the limit is {limit} ({flag}).", param="n")
        if self.length + count > limits.max_queue:
            full = f"The queue holds {self.length} of at most {limits.max_queue} sequences (--max_queue)"
            raise ApiError(429, f"{full}. Try again soon.", code="rate_limit_exceeded")
        self.length += count
        try:
            yield
        finally:
            self.length -= count


class Reply(Response):
    """A response that does its work as it is sent.

    A handler is not told when its client leaves, and a StreamingResponse may only learn it from a write that fails.
    This listens all along, so a request that is waiting its turn, or that does not stream, is cancelled too.
    """

    def __init__(
        self, server: EngineThread, queue: Queue, asked: GenerationRequest, model: str, adapter_name: str | None
    ) -> None:
        super().__init__()
        self._server, self._queue, self._asked = server, queue, asked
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
        asked, queue = self._asked, self._queue
        with queue.places(asked.n_sequences):
            states = await asyncio.to_thread(_make_states, self._server, asked, self._adapter_name, queue.limits)
            writer = await asyncio.to_thread(Writer, asked, self._model, states)
            progress = _Progress(states)
            with progress.running_on(self._server):
                if asked.stream:
                    await self._stream(writer, progress, send)
                else:
                    ends = [snapshot async for snapshot in progress if snapshot.finish_reason]
                    body = await asyncio.to_thread(writer.whole, ends)
                    await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, writer: Writer, progress: "_Progress", send: Send) -> None:
        async def event(data: str, *, last: bool = False) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        # Log-probabilities need tokens decoded. Without them, a chunk is less work than a change of thread.
        decodes = self._asked.n_top_logprobs is not None
        try:
            async for snapshot in progress:
                await event(await asyncio.to_thread(writer.chunk, snapshot) if decodes else writer.chunk(snapshot))
            if self._asked.stream_options.include_usage:
                await event(writer.usage_chunk())
        except ApiError as error:  # the status has been sent, so it goes as an event
            await event(json.dumps(error.body))
        await event("[DONE]", last=True)


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _make_states(
    server: EngineThread, asked: GenerationRequest, adapter: str | None, limits: Limits
) -> list[RequestState]:
    """The engine's `n` requests for each prompt. All are checked before any is submitted. It tokenises, so is slow."""
    capacity = server.engine.capacity
    seed = asked.sampling.get("seed")
    max_tokens = asked.max_completion_tokens or asked.max_tokens
    states = []
    for prompt, sample in product(asked.prompts, range(asked.n)):
        own = {"seed": None if seed is None else seed + sample, "max_new_tokens": max_tokens or capacity}
        options = asked.sampling | asked.chat_options | own
        state = server.frontend.make_request(prompt, options, raw=True, adapter_name=adapter)
        length = len(state.prompt)
        for flag, limit in (("--max_prompt_tokens", limits.max_prompt_tokens), ("--kv_cache_tokens", capacity)):
            if limit is not None and length > limit:
                message = f"The prompt has {length} tokens, but the limit is {limit} ({flag}). Shorten it."
                raise ApiError(400, message, code="context_length_exceeded")
        if max_tokens is None and state.max_length > capacity:  # give it what fits; the last token is never cached
            state.params = replace(state.params, max_new_tokens=capacity - length + 1)
        state.n_top_logprobs = asked.n_top_logprobs or 0
        state.score_from = 1 if asked.echoes and asked.n_top_logprobs is not None else None
        server.engine.check(state)
        states.append(state)
    return states


class _Progress:
    """The bridge from the engine's thread to the event loop: yields snapshots until all the requests have finished."""

    def __init__(self, states: list[RequestState]) -> None:
        self._states, self._loop = states, asyncio.get_running_loop()
        self._unread: dict[int, Snapshot] = {}  # only the latest of each, so a slow client piles nothing up
        self._changed = asyncio.Event()

    @contextmanager
    def running_on(self, server: EngineThread) -> Iterator[None]:
        """However the block ends, no request outlives it."""
        requests = []
        try:
            for choice, state in enumerate(self._states):
                try:
                    requests.append(server.submit(state, partial(self._on_engine_thread, choice)))
                except LitModelError as error:  # the request was checked, so the engine has stopped
                    raise ApiError(503, "The engine has stopped.") from error
            yield
        finally:
            for request in requests:
                if not request.done():
                    request.cancel()

    async def __aiter__(self) -> AsyncIterator[Snapshot]:
        n_running = len(self._states)
        while n_running:
            await self._changed.wait()
            self._changed.clear()
            snapshots, self._unread = self._unread, {}
            for snapshot in snapshots.values():
                if error := self._states[snapshot.choice].error:
                    _log.error("A request failed", exc_info=error)
                    raise ApiError(500, f"Generation failed: {error}") from error
                if snapshot.finish_reason == "cancelled":
                    raise ApiError(503, "The server is shutting down.")
                n_running -= snapshot.finish_reason is not None
                yield snapshot

    def _on_engine_thread(self, choice: int, _: Request) -> None:
        state = self._states[choice]
        if state.pieces or state.done:  # else its prompt is still being read
            snapshot = Snapshot(choice, len(state.pieces), state.completion.finish_reason)
            self._loop.call_soon_threadsafe(self._note, snapshot)

    def _note(self, snapshot: Snapshot) -> None:
        self._unread[snapshot.choice] = snapshot
        self._changed.set()
