"""Tools and structured answers with the official client and LangChain, on a model that was taught to call."""

import json
from typing import Literal

import httpx
import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from openai.types import completion_create_params as text_types
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_types
from tiny import load, save_model

from litmodel import finetune

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role[0] }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>a{% endif %}"
    "{% if enable_thinking is false %}!{% endif %}"
)
ASK = [{"role": "user", "content": "Oslo?"}]


class sky(pydantic.BaseModel):
    """Look at the sky."""

    at: Literal["Oslo", "Rome"]


class Verdict(pydantic.BaseModel):
    weather: Literal["sun", "rain"]
    sure: bool


TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": sky.model_json_schema()}}]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    call = {"id": "1", "type": "function", "function": {"name": "sky", "arguments": '{"at": "Oslo"}'}}
    messages = [*ASK, {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": "sun"}, {"role": "assistant", "content": "Sunny."}]
    without_reasoning = [messages[0], {"role": "assistant", "tool_calls": [call], "weight": 0}, *messages[2:]]
    rows = [{"messages": each, "tools": TOOLS} for each in (messages, without_reasoning)]
    (file := folder / "calls.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    base = save_model("llama", folder / "base", TEMPLATE, max_position_embeddings=256)
    train = {"max_steps": 150, "lr": 0.01}
    return load(finetune(base, data=file, out_dir=folder / "out", val_fraction=0, lora_r=16, train=train))


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_with_the_official_client(site, stream):
    def reply(messages):
        if not stream:
            return site.client.chat.completions.create(model="owner/base", messages=messages, tools=TOOLS).choices[0]
        strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
        with site.client.chat.completions.stream(model="owner/base", messages=messages, tools=strict) as events:
            return events.get_final_completion().choices[0]

    first = reply(ASK)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content, first.message.content or None) == (
        "tool_calls",
        "Hm",
        None,
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("sky", {"at": "Oslo"})
    second = reply([*ASK, first.message, {"role": "tool", "tool_call_id": call.id, "content": "sun"}])
    assert (second.finish_reason, second.message.content) == ("stop", "Sunny.")


def test_a_structured_answer_with_the_official_client(site):
    reply = site.client.chat.completions.parse(model="owner/base", messages=ASK, response_format=Verdict, temperature=1)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    closing = {str(site.server.frontend.processor().tokenizer.encode("}")[0]): 100}
    reply = site.post(messages=ASK, response_format={"type": "json_object"}, logit_bias=closing).json()
    assert json.loads(reply["choices"][0]["message"]["content"]) == {}


def test_langchain(site):
    direct = httpx.Client(trust_env=False)
    model = ChatOpenAI(base_url=str(site.client.base_url), api_key="key", model="owner/base", http_client=direct)
    question, with_tools = HumanMessage("Oslo?"), model.bind_tools([sky])
    first, *chunks = with_tools.stream([question])
    for answer in (with_tools.invoke([question]), sum(chunks, first)):
        (call,) = answer.tool_calls
        assert (call["name"], call["args"]) == ("sky", {"at": "Oslo"})
        assert with_tools.invoke([question, answer, ToolMessage("sun", tool_call_id=call["id"])]).content == "Sunny."
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Verdict, method=method).invoke("Rome?"), Verdict)


def test_replies_are_valid_by_openais_own_types(site):
    body = {"messages": ASK, "tools": TOOLS, "logprobs": True, "top_logprobs": 2}
    ChatCompletion.model_validate(site.post(**body).json(), strict=True)
    *events, done = site.post(**body, stream=True).text.strip().split("\n\n")
    chunks = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: "), strict=True) for event in events]
    assert done == "data: [DONE]" and chunks[-1].choices[0].finish_reason == "tool_calls"


ACCEPTED = {
    **{"model": "owner/base", "messages": ASK, "prompt": "a", "n": 2, "seed": 1, "stop": "x", "stream": True},
    **{"max_tokens": 2, "max_completion_tokens": 2, "temperature": 0.5, "top_p": 0, "top_logprobs": 0, "echo": True},
    **{"frequency_penalty": 1, "presence_penalty": -1, "logit_bias": {"5": 1}, "logprobs": None},
    **{"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False, "reasoning_effort": "high"},
    **{"response_format": {"type": "json_object"}, "stream_options": {"include_obfuscation": False}},
    **{"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "flex", "safety_identifier": "s"},
    **{"prompt_cache_key": "k", "prompt_cache_options": {}, "prompt_cache_retention": "24h"},
    "prediction": {"type": "content", "content": "a"},
}
REFUSED = {
    **{"audio": {"voice": "ash"}, "modalities": ["audio"], "web_search_options": {}, "moderation": {"model": "m"}},
    **{"functions": [{"name": "f"}], "function_call": {"name": "f"}, "verbosity": "low", "best_of": 2, "suffix": "z"},
}


@pytest.mark.parametrize(("types", "required"), [(chat_types, "messages"), (text_types, "prompt")])
def test_every_parameter_of_openais_is_accepted_or_refused_by_name(site, types, required):
    # A later client may know of more, which we then refuse by name.
    for name in types.CompletionCreateParamsStreaming.__annotations__:
        response = site.post(
            **{required: ACCEPTED[required], "max_tokens": 2, name: (ACCEPTED | REFUSED).get(name, "new")}
        )
        if name in ACCEPTED:
            assert response.status_code == 200, response.text
        else:
            assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_what_other_servers_take(site, llm):
    def text(**body):
        return site.post(prompt="Once", max_tokens=8, seed=1, temperature=3, **body).json()["choices"][0]["text"]

    assert text(top_k=-1) == text() != text(top_p=0) == llm.generate("Once", raw=True, max_new_tokens=8).text

    scored = site.post(prompt=[5, 6, 7], max_tokens=0, echo=True, logprobs=0).json()
    assert scored["usage"]["completion_tokens"] == 0 and scored["choices"][0]["text"] == llm.tokenizer.decode([5, 6, 7])
    first, *logprobs = scored["choices"][0]["logprobs"]["token_logprobs"]
    assert first is None and logprobs == pytest.approx(llm.logprobs([[5, 6, 7]])[0].tolist(), abs=1e-4)

    def n_tokens(**body):
        return site.post(messages=ASK, max_tokens=1, **body).json()["usage"]["prompt_tokens"]

    off = n_tokens(chat_template_kwargs={"enable_thinking": False})
    assert n_tokens(reasoning_effort="none") == off == n_tokens(reasoning_effort="high") + 1


def test_cors_is_off_unless_origins_are_named(site, serve):
    def allowed(site, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return site.http.options("/v1/completions", headers=headers).headers.get("access-control-allow-origin")

    named = serve(cors_origins=["http://app.test"], api_key="secret")
    assert allowed(named, "http://app.test") == "http://app.test"
    assert allowed(named, "http://other.test") is allowed(site, "http://app.test") is None
