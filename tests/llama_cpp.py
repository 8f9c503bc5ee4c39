"""llama.cpp as an oracle: its own server, on this machine's loopback, for one GGUF file."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch


def program(name):
    """.ci/run installs them inside the virtual environment."""
    found = shutil.which(name, path=os.pathsep.join([str(Path(sys.prefix, "llama.cpp/bin")), os.environ["PATH"]]))
    return found or pytest.skip(f"{name} is not installed")


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def ask(self, path, **body):
        data = json.dumps(body).encode() if body else None
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=100) as response:
            return json.load(response)

    def encode(self, text):
        return self.ask("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]

    def encode_chat(self, messages):
        return self.encode(self.ask("/apply-template", messages=messages)["prompt"])

    def logprobs(self, ids, n):
        """Of the n likeliest next tokens: their ids, and their log-probabilities."""
        reply = self.ask("/completion", prompt=ids, n_predict=1, n_probs=n, cache_prompt=False, logit_bias=[[32, 99]])
        top = reply["completion_probabilities"][0]["top_logprobs"]
        return [each["id"] for each in top], torch.tensor([each["logprob"] for each in top])

    def chat(self, messages, **options):
        choice = self.ask("/v1/chat/completions", messages=messages, **options)["choices"][0]
        return choice["message"]["content"], choice["finish_reason"]


@contextmanager
def serving(file, context=256):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program("llama-server"), "-m", file, "--host", "127.0.0.1", "--port", port, "-c", context, "-np", 1]
    command += ["-t", 1, "-ngl", 0, "--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "--offline", "--no-warmup"]
    with TemporaryFile() as log, subprocess.Popen(map(str, command), stdout=log, stderr=log) as process:
        try:
            server, deadline = Server(port), time.monotonic() + 100
            while True:
                with suppress(OSError):
                    server.ask("/health")
                    break
                log.seek(0)
                assert process.poll() is None and time.monotonic() < deadline, log.read().decode(errors="replace")[
                    -2000:
                ]
                time.sleep(0.05)
            yield server
        finally:
            process.kill()
