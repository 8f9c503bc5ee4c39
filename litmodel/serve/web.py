"""The socket, and uvicorn on it."""

import asyncio
import signal
import socket

import uvicorn
from fastapi import FastAPI

from litmodel.engine.server import EngineThread
from litmodel.errors import LitModelError


def listen(host: str, port: int) -> socket.socket:
    """Take the port now, so that a clash does not wait for the weights to load. Early clients wait in its backlog."""
    if not 0 <= port <= 65535:
        raise LitModelError(f"port must be from 0 to 65535, not {port}.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise LitModelError(f"Cannot listen on {host}:{port}: {error}. Choose another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it: each token goes at once
    return listener


class WebServer(uvicorn.Server):
    def __init__(self, app: FastAPI, models: EngineThread) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=5))
        self._models = models

    def stop_on_signals(self) -> None:
        """Once it has shut down, uvicorn raises the signal again, which by default would kill the process."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The engine stops first, so that each unfinished request is told why before its connection closes."""
        await asyncio.to_thread(self._models.close, cancel=True)
        await super().shutdown(sockets)
