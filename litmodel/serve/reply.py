"""Answer one client, for as long as it is there: queue its request, follow it through the engine, and send it back."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from fastapi import Response
from starlette.types import Receive, Scope, Send

from litmodel.engine.request import RequestState
from litmodel.engine.server import EngineThread, Request
from litmodel.errors import BadOption, ContextTooLong, LitModelError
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
        self,
        server: EngineThread,
        queue: Queue,
        asked: GenerationRequest,
        model: str,
        adapter_name: str | None,
        threads: Executor | None,
    ) -> None:
        super().__init__()
        self._server, self._queue, self._asked = server, queue, asked
        self._model, self._adapter_name, self._threads = model, adapter_name, threads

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
        with suppress(TimeoutError), queue.places(asked.n_sequences):  # the error of a client that has stopped reading
            make_states = partial(_make_states, self._server, asked, self._adapter_name, queue.limits)
            states = await asyncio.get_running_loop().run_in_executor(self._threads, make_states)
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
            async with asyncio.timeout(self._queue.limits.send_timeout):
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
    max_tokens = asked.max_completion_tokens or asked.max_tokens
    template = server.frontend.processor(adapter).require_tokenizer().chat_template
    options = asked.sampling | asked.chat_options(template)
    options["max_new_tokens"] = capacity if max_tokens is None else max(1, max_tokens)
    states: list[RequestState] = []
    for prompt in asked.prompts:
        states += server.frontend.make_requests(prompt, options, asked.n, raw=True, adapter_name=adapter)

    for number, state in enumerate(states):
        length = len(state.prompt)
        for flag, limit in (("--max_prompt_tokens", limits.max_prompt_tokens), ("--kv_cache_tokens", capacity)):
            if limit is not None and length > limit:
                raise ContextTooLong(f"The prompt has {length} tokens, but the limit is {limit} ({flag}). Shorten it.")
        if max_tokens is None and state.max_length > capacity:  # give it what fits; the last token is never cached
            state.params = replace(state.params, max_new_tokens=capacity - length + 1)
        state.n_top_logprobs = asked.n_top_logprobs or 0
        state.score_from = 1 if asked.echoes and asked.n_top_logprobs is not None else None
        state.only_scores, state.sibling_number = max_tokens == 0, number
        server.engine.check(state)
    if asked.n_top_logprobs is not None:
        _limit_logprobs(states, limits.max_logprobs, may_shorten=max_tokens is None)
    return states


def _limit_logprobs(states: list[RequestState], limit: int, may_shorten: bool) -> None:
    """They are most of a reply's size, and a small request can ask for gigabytes of them."""
    n_echoed = sum(len(state.prompt) for state in states if state.score_from)
    each_position = 1 + states[0].n_top_logprobs
    room = (limit // each_position - n_echoed) // len(states)  # for the new tokens of each sequence
    for state in states:
        if may_shorten and room > 0:
            state.params = replace(state.params, max_new_tokens=min(room, state.params.max_new_tokens))
        elif room < (0 if state.only_scores else state.params.max_new_tokens):
            message = f"The reply could hold more than {limit} log-probabilities (--max_logprobs)"
            raise ApiError(400, f"{message}. Lower n, max_tokens or the number of top tokens.", param="logprobs")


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
                    if isinstance(error, BadOption):  # a grammar that turns out to have no way on
                        raise ApiError(400, str(error), param=error.field) from error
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
