"""`litmodel serve` itself."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from functools import partial

import httpx
import openai
import pytest
from flags import replaced

from litmodel.model import add_and_norm, attention, gated_activation, rms_norm, rotate_and_cache


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_until_a_signal_and_then_tells_its_clients(llama, number):
    command = [sys.executable, "-m", "litmodel", "serve", llama, "--port=0", "--model_name=m", "--max_batch_size=1"]
    env = os.environ | {"LITMODEL_API_KEY": "secret"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stderr.readline())[0]
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as http:
                assert http.get("/models").status_code == 401
                body = {"model": "m", "prompt": "a", "n": 128, "ignore_eos": True, "stream": True}
                with http.stream("POST", "/completions", json=body, headers={"Authorization": "Bearer secret"}) as sent:
                    process.send_signal(number)
                    *_, error, done = filter(None, sent.iter_lines())
            assert "shutting down" in error and done == "data: [DONE]"
            assert (process.communicate(timeout=30), process.returncode) == (("", ""), 0)
        finally:
            process.kill()


def test_no_client_waits_for_a_kernels_first_use(cli, llama, monkeypatch):
    def kernel_calls():
        ops = attention, rotate_and_cache, rms_norm, add_and_norm, gated_activation
        return [op.calls["native"] + op.calls["triton"] for op in ops]

    before, when_ready = kernel_calls(), []
    monkeypatch.setattr("litmodel.serve.web.WebServer.stop_on_signals", lambda web: None)
    monkeypatch.setattr("litmodel.serve.web.WebServer.run", lambda web, sockets: when_ready.extend(kernel_calls()))
    assert cli("serve", llama, "--port=0", "--max_batch_size=2")[0] == 0
    assert all(now > then for now, then in zip(when_ready, before, strict=True))


def test_a_port_in_use_is_found_before_the_model_is_looked_for(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, error = cli("serve", tmp_path, "--port", taken.getsockname()[1])
    assert status == 1 and "in use" in error and "--port" in error


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api_key="], "key is empty"),
        (["--max_queue=0"], "max_queue must"),
        (["--port=70000"], "port must"),
        (["--model_name=a", "--adapters.a=b"], "both named"),
    ],
)
def test_mistakes(cli, tmp_path, flags, words):
    status, _, error = cli("serve", tmp_path, *replaced(["--port=0"], *flags))
    assert status == 1 and words in error


@pytest.mark.parametrize(("flags", "noted"), [([], True), (["--api_key=k"], False)])
def test_an_open_address_without_a_key_gets_a_note(cli, tmp_path, monkeypatch, flags, noted):
    monkeypatch.delenv("LITMODEL_API_KEY", raising=False)
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("0.0.0.0", 8000))  # it really binds to loopback
    assert ("Anyone who can reach" in cli("serve", tmp_path, "--port=0", *flags)[2]) == noted


def test_without_the_extra(cli, capsys, monkeypatch, tmp_path):
    for name in [name for name in sys.modules if name.startswith(("litmodel.serve", "litmodel.cli.serve"))]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("fastapi", "uvicorn"):
        monkeypatch.setitem(sys.modules, name, None)
    assert 'pip install "litmodel[serve]"' in cli("serve", tmp_path)[2]
    with pytest.raises(SystemExit, match="0"):
        cli("serve", "--help")
    assert "--max_body_bytes" in capsys.readouterr().out


@pytest.mark.real
def test_a_real_model_calls_a_tool_and_answers_with_its_result():
    model = "ibm-granite/granite-4.0-350m"
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_temperature", "parameters": city}}]
    messages = [{"role": "user", "content": "What is the temperature in Oslo?"}]
    command = [sys.executable, "-m", "litmodel", "serve", model, "--port=0", "--max_batch_size=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\S+/v1", line)))
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=url, api_key="key", max_retries=0, http_client=direct) as client:
                ask = partial(client.chat.completions.create, model=model, tools=tools, temperature=0, max_tokens=40)
                (first,) = ask(messages=messages).choices
                (call,) = first.message.tool_calls
                assert (first.finish_reason, call.function.name) == ("tool_calls", "get_temperature")
                assert json.loads(call.function.arguments) == {"city": "Oslo"}

                messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}]
                chunks = [chunk.choices[0] for chunk in ask(messages=messages, stream=True)]
                assert "17" in "".join(chunk.delta.content for chunk in chunks) and chunks[-1].finish_reason == "stop"
        finally:
            process.kill()
