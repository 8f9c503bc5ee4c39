"""ModelServer: the engine on a thread of its own, which any number of threads may submit to."""

import logging
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from types import TracebackType
from typing import Any

from litmodel.engine.engine import Engine
from litmodel.engine.frontend import Frontend, HasFrontend, frontend_of
from litmodel.engine.inputs import Prompt
from litmodel.engine.request import Completion, RequestState
from litmodel.errors import LitModelError
from litmodel.model import GPT

_log = logging.getLogger("litmodel")

Callback = Callable[["Request"], None]


class Request:
    """What `ModelServer.submit` returns. Wait for its `result`, iterate it for text, or `cancel` it."""

    def __init__(self, server: "EngineThread", job: RequestState, on_progress: "Callback | None") -> None:
        self._server, self._state, self._on_progress = server, job, on_progress
        self._changed = threading.Condition()
        self._done = False

    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled."""
        return self._done

    def result(self, timeout: float | None = None) -> Completion:
        """Wait for the end. A cancelled request gives what it had so far, and a failed one raises its error."""
        if not self._wait_for(self.done, timeout):
            raise TimeoutError(f"The request was not done after {timeout} s.")
        if self._state.error:
            raise self._state.error
        return self._state.completion

    def __iter__(self) -> Iterator[str]:
        """Pieces of text from the start, as they come. They join to `result().text`."""
        pieces, n_read = self._state.pieces, 0

        def has_news() -> bool:
            return n_read < len(pieces) or self._done

        while self._wait_for(has_news) and n_read < len(pieces):
            if pieces[n_read]:
                yield pieces[n_read]
            n_read += 1
        self.result()

    def cancel(self) -> None:
        """End it before the next step, and free its pages. Harmless if it is done."""
        self._server.cancel(self._state)

    def _wait_for(self, ready: Callable[[], bool], timeout: float | None = None) -> bool:
        if threading.current_thread() is self._server.thread and not ready():
            raise LitModelError("A callback runs on the server's thread, so it must not wait for another request.")
        with self._changed:
            return self._changed.wait_for(ready, timeout)

    def _notify(self) -> None:
        with self._changed:
            self._done = self._state.done
            self._changed.notify_all()
        try:
            if self._on_progress:
                self._on_progress(self)
        except BaseException:  # one caller's mistake, or sys.exit, must not stop everyone's requests
            _log.exception("A request's callback raised")


class ModelServer:
    """Continuous batching on a background thread. Use it in a `with` block, or `close` it.

    Args:
        llm: An `LLM`. Adapters may be added to it and removed while the server runs.
        max_batch_size: The most sequences that run in one step. Other requests wait their turn.
        max_batch_tokens: The most tokens in one step; longer prompts go in chunks. By default 512, or 4,096 on a GPU.
        kv_cache_tokens: The KV cache has the memory of this many tokens in every layer. By default, what a full batch
            could use, if free memory allows.
    """

    def __init__(
        self,
        llm: HasFrontend,
        *,
        max_batch_size: int = 64,
        max_batch_tokens: int | None = None,
        kv_cache_tokens: int | None = None,
    ) -> None:
        self.llm: Any = llm
        self._thread = EngineThread(
            frontend_of(llm),
            model_may_change=True,
            max_batch_size=max_batch_size,
            max_batch_tokens=max_batch_tokens,
            kv_cache_tokens=kv_cache_tokens,
        )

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
        if callback is not None and not callable(callback):
            raise LitModelError(f"callback must be a function, not {callback!r:.80}.")

        def when_done(request: Request) -> None:
            if callback and request.done():
                callback(request)

        state = self._thread.frontend.make_request(prompt, options, raw=raw, adapter_name=adapter_name)
        return self._thread.submit(state, when_done)

    def close(self, *, cancel: bool = False) -> None:
        """Take no more requests, and wait for those that are left, or `cancel` them."""
        self._thread.close(cancel=cancel)

    def __enter__(self) -> "ModelServer":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(cancel=error is not None)


class EngineThread:
    """Steps the engine on a thread of its own. Only that thread changes the engine: the others post to its inbox."""

    def __init__(self, frontend: Frontend, *, model_may_change: bool = False, **sizes: Any) -> None:
        self.frontend = frontend
        self.engine = Engine(
            frontend.model, frontend.loras, frontend.max_seq_length, model_may_change=model_may_change, **sizes
        )
        self._made_for = _identity(frontend.model)
        self._inbox: SimpleQueue[tuple[str, Any]] = SimpleQueue()  # a command and its argument
        self._requests: dict[RequestState, Request] = {}
        self._closing, self._closed = threading.Lock(), False
        self.thread = threading.Thread(target=self._serve, name="litmodel-engine", daemon=True)
        self.thread.start()

    def submit(self, state: RequestState, on_progress: Callback | None = None) -> Request:
        """`on_progress` is called, on the engine's thread, after each step that the request was in and at its end."""
        if _identity(self.frontend.model) != self._made_for:
            raise LitModelError("The model has been replaced, cast or moved. Close this ModelServer, and make another.")
        self.engine.check(state)
        request = Request(self, state, on_progress)
        with self._closing:
            if self._closed:
                raise LitModelError("This ModelServer is closed.")
            self._inbox.put(("add", request))
        return request

    def cancel(self, state: RequestState) -> None:
        self._inbox.put(("cancel", state))

    def close(self, *, cancel: bool = False) -> None:
        with self._closing:
            self._closed = True
            self._inbox.put(("close", cancel))
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def _serve(self) -> None:
        engine, closing = self.engine, False
        was_idle, has_arrivals = True, False
        try:
            while engine.requests or not closing:
                if engine.requests and self._inbox.empty():
                    if has_arrivals and engine.changes.may_change:
                        engine.changes.look_closely(at_values=was_idle)
                        if was_idle:
                            engine.runner.graphs.revalidate()
                    was_idle = has_arrivals = False
                    self._notify(engine.step())
                    continue
                was_idle |= not engine.requests
                match self._inbox.get():
                    case "add", request:
                        self._requests[request._state] = request
                        engine.add(request._state)
                        has_arrivals = True
                    case "cancel", state:
                        self._cancel([state])
                    case "close", cancel:
                        closing = True
                        self._cancel(list(engine.requests) if cancel else [])
        except BaseException as error:  # a fault of ours: nobody may be left waiting for ever
            self._fail_all(error)
            raise
        finally:
            del engine.runner  # its cache may fill the GPU, and callers keep a closed server and its requests

    def _cancel(self, states: list[RequestState]) -> None:
        for state in states:
            self.engine.cancel(state)
        self._notify(states)

    def _notify(self, states: list[RequestState]) -> None:
        for state in states:
            if request := self._requests.get(state):
                if state.done:
                    del self._requests[state]
                request._notify()

    def _fail_all(self, error: BaseException) -> None:
        with self._closing:
            self._closed = True
        while not self._inbox.empty():
            command, request = self._inbox.get()
            if command == "add":
                self._requests[request._state] = request
        for state in self._requests:
            state.error = RuntimeError(f"The engine stopped: {error!r}")
        self._notify(list(self._requests))


def _identity(model: GPT) -> object:
    """What an engine's cache is made for, and so cannot change while it runs."""
    return model, model.dtype, model.device
