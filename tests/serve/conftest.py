import json
import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import httpx
import openai
import pytest
from tiny import load
from tiny_adapters import save_adapter

from litmodel.engine.server import EngineThread
from litmodel.serve.app import make_app
from litmodel.serve.limits import Limits
from litmodel.serve.web import WebServer, listen


class Site:
    """A running server, with clients for it."""

    def __init__(self, server, port):
        self.server, self.engine, self.port = server, server.engine, port
        url = f"http://127.0.0.1:{port}"
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, timeout=30, http_client=direct)
        self.http = httpx.Client(base_url=url, timeout=30, trust_env=False)

    def post(self, **body):
        return self.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)

    def begin(self, missing=0, **body):
        """Send a request, less its last `missing` bytes, on a bare socket that the test can drop."""
        data = json.dumps(body)
        head = "POST /v1/completions HTTP/1.1\r\nHost: here\r\nContent-Type: application/json\r\n"
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # so that it soon fills, if it is not read
        connection.settimeout(30)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data[: len(data) - missing]}".encode())
        return connection

    def wait_for(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def wait_until_idle(self):
        pages = self.engine.scheduler.blocks
        self.wait_for(lambda: not self.engine.requests and pages.n_free == pages.n_pages)
        self.wait_for(lambda: self.http.get("/health").json()["queue"] == 0)

    @contextmanager
    def stalled(self):
        """The engine takes orders but makes no tokens, so requests last as long as the test needs."""
        self.engine.step = lambda: time.sleep(0.002) or []
        try:
            yield
        finally:
            del self.engine.step


@contextmanager
def serving(llm, sizes=None, limits=None, **settings):
    with closing(EngineThread(llm.frontend, **sizes or {})) as server, listen("127.0.0.1", 0) as listener:
        web = WebServer(make_app(server, "owner/base", Limits(**limits or {}), **settings), server)
        thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
        site = Site(server, listener.getsockname()[1])
        thread.start()
        try:
            with site.client, site.http:
                yield site
        finally:
            web.should_exit = True
            thread.join()


@pytest.fixture(scope="session")
def lora(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    save_adapter(llama, folder, target_modules="all-linear")
    return folder


@pytest.fixture(scope="module")
def llm(llama, lora):
    return load(llama, adapters={"tuned": lora})


@pytest.fixture(scope="module")
def site(llm):
    with serving(llm) as site:
        yield site


@pytest.fixture
def serve(llm):
    """Starts a server with its own settings."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(serving(llm, **settings))
