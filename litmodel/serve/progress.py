"""The bridge from the engine's thread to the event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from litmodel.engine.job import Job
from litmodel.engine.server import ModelServer, Request
from litmodel.errors import LitModelError
from litmodel.serve.errors import ApiError

_log = logging.getLogger("litmodel")


class Update(NamedTuple):
    """How far a job had come between two steps. Its lists only grow, so that much of them is safe to read."""

    choice: int
    n_tokens: int
    finish_reason: str | None


class Progress:
    """Runs the jobs of one request, and yields their updates until all have finished."""

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs, self._loop = jobs, asyncio.get_running_loop()
        self._unread: dict[int, Update] = {}  # only the latest of each job, so a slow client piles nothing up
        self._changed = asyncio.Event()

    @contextmanager
    def running_on(self, server: ModelServer) -> Iterator[None]:
        """However the block ends, no job outlives it."""
        requests = []
        try:
            for choice, job in enumerate(self._jobs):
                try:
                    requests.append(server._submit(job, partial(self._on_engine_thread, choice)))
                except LitModelError as error:  # the job was checked, so the engine has stopped
                    raise ApiError(503, "The engine has stopped.") from error
            yield
        finally:
            for request in requests:
                if not request.done():
                    request.cancel()

    async def __aiter__(self) -> AsyncIterator[Update]:
        n_running = len(self._jobs)
        while n_running:
            await self._changed.wait()
            self._changed.clear()
            updates, self._unread = self._unread, {}
            for update in updates.values():
                if error := self._jobs[update.choice].error:
                    _log.error("A request failed", exc_info=error)
                    raise ApiError(500, f"Generation failed: {error}") from error
                if update.finish_reason == "cancelled":
                    raise ApiError(503, "The server is shutting down.")
                n_running -= update.finish_reason is not None
                yield update

    def _on_engine_thread(self, choice: int, _: Request) -> None:
        job = self._jobs[choice]
        if job.pieces or job.done:  # else its prompt is still being read
            update = Update(choice, len(job.pieces), job.transcript.completion.finish_reason)
            self._loop.call_soon_threadsafe(self._note, update)

    def _note(self, update: Update) -> None:
        self._unread[update.choice] = update
        self._changed.set()
