"""Mistakes, limits and the key."""

import openai
import pytest

HI, JSON = [{"role": "user", "content": "Hi"}], {"Content-Type": "application/json"}


def refusal(response, status):
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    return error


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tools", [{"type": "function"}]),
        ("logit_bias", {"999": 5}),
        ("logit_bias", {"1": 10**400}),
        ("temperature", 10**400),
        ("repetition_penalty", 10**400),
        ("presence_penalty", 2.5),
        ("frequency_penalty", "high"),
        ("response_format", {"type": "xml"}),
        ("response_format", {"type": "json_schema"}),
        ("tool_choice", "required"),
        ("reasoning_effort", "some"),
        ("regex", "("),
        ("json_schema", {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}),
        ("logits_processor", "os.system"),
        ("temprature", 1),
        ("temperature", "hot"),
        ("echo", True),
        ("n", 0),
        ("n", True),
        ("n", 129),
        ("max_tokens", 0),
        ("stop", ["a"] * 17),
        ("top_logprobs", 2),
        ("top_logprobs", 21),
        ("stream", "yes"),
        ("messages", []),
        ("messages", [{"role": "narrator", "content": "4"}]),
        ("messages", [{"role": "assistant", "content": "", "tool_calls": [{}]}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
    ],
)
def test_a_wrong_parameter_is_named(site, name, value):
    error = refusal(site.post(**{"messages": HI, name: value}), 400)
    assert error["param"].startswith(name) and name in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"{}", b'{"prompt": []}', b'{"prompt": [999]}', b'{"prompt": [1, "a"]}']
    + [b'{"prompt": "\\ud800"}', b'{"prompt": "a", "\\ud800": 1}', b'{"prompt": "a", "top_p": NaN}']
    + [b'{"prompt": "a", "num_beams": 2, "logprobs": 1}', pytest.param(b"[" * 100_000, id="deep")],
)
def test_a_malformed_body(site, body):
    refusal(site.http.post("/v1/completions", content=body, headers=JSON), 400)


def test_the_routers_errors_have_the_shape_too(site):
    refusal(site.http.get("/v1/nothing"), 404)
    refusal(site.http.get("/v1/completions"), 405)
    refusal(site.http.post("/v1/completions", content=b'{"prompt": "a"}'), 415)


def test_limits_on_size(serve):
    site = serve(limits={"max_body_bytes": 200, "max_prompt_tokens": 10, "max_n": 4}, sizes={"kv_cache_tokens": 32})
    body = b'{"prompt": "0123456789", "n": 4, "max_tokens": 1}'.ljust(200)
    assert site.http.post("/v1/completions", content=body, headers=JSON).status_code == 200
    refusal(site.http.post("/v1/completions", content=iter([body, b" "]), headers=JSON), 413)
    with site.begin(missing=300, prompt="a" * 300) as connection:  # refused by its header alone
        assert b" 413 " in connection.recv(100)
    assert "--max_prompt_tokens" in refusal(site.post(prompt=["a", "a" * 11], stream=True), 400)["message"]
    assert "--max_n" in refusal(site.post(prompt=["a", "b"], num_beams=3), 400)["message"]
    assert "KV cache" in refusal(site.post(prompt="a", max_tokens=40), 400)["message"]
    for too_long in ({"prompt": "a" * 128}, {"prompt": "a" * 11}, {"prompt": "a", "max_tokens": 40}):
        assert refusal(site.post(**too_long), 400)["code"] == "context_length_exceeded"


def test_a_replys_log_probabilities_have_a_limit(serve):
    site, body = serve(limits={"max_logprobs": 120}), {"prompt": "abcd", "echo": True, "logprobs": 5, "n": 2}
    assert site.post(**body, max_tokens=6).status_code == 200
    assert "--max_logprobs" in refusal(site.post(**body, max_tokens=7), 400)["message"]
    assert site.post(**body, ignore_eos=True).json()["usage"]["completion_tokens"] == 12


def test_a_full_queue(serve):
    site = serve(limits={"max_queue": 3})
    with site.stalled(), site.begin(prompt="a", n=2):
        site.wait_for(lambda: site.engine.requests)
        refusal(site.post(prompt="a", n=2), 429)
        refusal(site.post(prompt="a", n=4), 400)
    site.wait_until_idle()
    assert site.post(prompt="a", n=3, max_tokens=1).status_code == 200


def test_the_key(serve):
    site = serve(api_key="secret")
    assert site.client.with_options(api_key="secret").models.list().data
    with pytest.raises(openai.AuthenticationError):
        site.client.models.list()
    refusal(site.post(prompt="a"), 401)
    refusal(site.http.get("/v1/models", headers={"Authorization": "Bearer sécret".encode()}), 401)
    assert site.http.get("/health").status_code == 200
