"""ModelServer: the engine on a thread of its own, which any number of threads may submit to."""

import logging
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from types import TracebackType
from typing import TYPE_CHECKING, Any

from litmodel.completion import Completion
from litmodel.engine.engine import Engine
from litmodel.engine.job import Job
from litmodel.errors import LitModelError
from litmodel.prompter import Prompt

if TYPE_CHECKING:
    from litmodel.api import LLM

_log = logging.getLogger("litmodel")


class Request:
    """What `ModelServer.submit` returns. Wait for its `result`, iterate it for text, or `cancel` it."""

    def __init__(self, server: "ModelServer", job: Job, on_progress: Callable[["Request"], None] | None) -> None:
        self._server, self._job, self._on_progress = server, job, on_progress
        self._changed = threading.Condition()
        self._done = False

    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled."""
        return self._done

    def result(self, timeout: float | None = None) -> Completion:
        """Wait for the end. A cancelled request gives what it had so far, and a failed one raises its error."""
        if not self._wait_for(self.done, timeout):
            raise TimeoutError(f"The request was not done after {timeout} s.")
        if self._job.error:
            raise self._job.error
        return self._job.transcript.completion

    def __iter__(self) -> Iterator[str]:
        """Pieces of text from the start, as they come. They join to `result().text`."""
        pieces, n_read = self._job.pieces, 0

        def has_news() -> bool:
            return n_read < len(pieces) or self._done

        while self._wait_for(has_news) and n_read < len(pieces):
            if pieces[n_read]:
                yield pieces[n_read]
            n_read += 1
        self.result()

    def cancel(self) -> None:
        """End it before the next step, and free its pages. Harmless if it is done."""
        self._server._inbox.put((self, "cancel"))

    def _wait_for(self, ready: Callable[[], bool], timeout: float | None = None) -> bool:
        if threading.current_thread() is self._server._thread and not ready():
            raise LitModelError("A callback runs on the server's thread, so it must not wait for another request.")
        with self._changed:
            return self._changed.wait_for(ready, timeout)

    def _notify(self) -> None:
        with self._changed:
            self._done = self._job.done
            self._changed.notify_all()
        try:
            if self._on_progress:
                self._on_progress(self)
        except BaseException:  # one caller's mistake, or sys.exit, must not stop everyone's requests
            _log.exception("A request's callback raised")


class ModelServer:
    """Continuous batching on a background thread. Use it in a `with` block, or `close` it.

    Args:
        llm: The model. Adapters may be added to it and removed while the server runs.
        max_batch_size: The most sequences that run in one step. Other requests wait their turn.
        max_batch_tokens: The most tokens in one step; longer prompts go in chunks. By default 512, or 4,096 on a GPU.
        kv_cache_tokens: The size of the KV cache. By default, what a full batch could use, if free memory allows.
    """

    def __init__(
        self,
        llm: "LLM",
        *,
        max_batch_size: int = 64,
        max_batch_tokens: int | None = None,
        kv_cache_tokens: int | None = None,
    ) -> None:
        self.llm = llm
        self._engine = Engine(
            llm.model,
            llm._bank,
            llm.max_seq_length,
            max_batch_size=max_batch_size,
            max_batch_tokens=max_batch_tokens,
            kv_cache_tokens=kv_cache_tokens,
        )
        # Only the server's thread touches the engine. The others reach it through the inbox.
        self._inbox: SimpleQueue[tuple[Request | None, str]] = SimpleQueue()
        self._requests: dict[Job, Request] = {}
        self._closing, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._serve, name="litmodel-engine", daemon=True)
        self._thread.start()

    def submit(
        self,
        prompt: Prompt,
        *,
        adapter_name: str | None = None,
        callback: Callable[[Request], None] | None = None,
        raw: bool = False,
        **options: Any,
    ) -> Request:
        """Queue a prompt, as `LLM.generate` takes it. A mistake in it raises here, at once.

        `callback(request)` is called once, when it is done. It runs on the server's thread, so it must not wait.
        """

        def when_done(request: Request) -> None:
            if callback and request.done():
                callback(request)

        return self._submit(self.llm._job(prompt, raw, adapter_name, options), when_done)

    def close(self, *, cancel: bool = False) -> None:
        """Take no more requests, and wait for those that are left, or `cancel` them."""
        with self._closing:
            self._closed = True
            self._inbox.put((None, "abort" if cancel else "close"))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> "ModelServer":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(cancel=error is not None)

    def _submit(self, job: Job, on_progress: Callable[[Request], None] | None = None) -> Request:
        """`on_progress` is called, on the server's thread, after each step that the job was in and at its end."""
        self._engine.check(job)
        request = Request(self, job, on_progress)
        with self._closing:
            if self._closed:
                raise LitModelError("This ModelServer is closed.")
            self._inbox.put((request, "add"))
        return request

    def _serve(self) -> None:
        engine, closing = self._engine, False
        try:
            while engine.jobs or not closing:
                if engine.jobs and self._inbox.empty():
                    self._tell(engine.step())
                    continue
                request, order = self._inbox.get()
                closing = closing or request is None
                if request and order == "add":
                    self._requests[request._job] = request
                    engine.add(request._job)
                elif order != "close":
                    jobs = [request._job] if request else list(engine.jobs)
                    for job in jobs:
                        engine.cancel(job)
                    self._tell(jobs)
        except BaseException as error:  # a fault of ours: nobody may be left waiting for ever
            self._fail_all(error)
            raise
        finally:
            del engine.runner  # its cache may fill the GPU, and callers keep a closed server and its requests

    def _tell(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job in self._requests:
                (self._requests.pop(job) if job.done else self._requests[job])._notify()

    def _fail_all(self, error: BaseException) -> None:
        with self._closing:
            self._closed = True
        while not self._inbox.empty():
            request, order = self._inbox.get()
            if request and order == "add":
                self._requests[request._job] = request
        for job in self._requests:
            job.error = RuntimeError(f"The engine stopped: {error!r}")
        self._tell(list(self._requests))
