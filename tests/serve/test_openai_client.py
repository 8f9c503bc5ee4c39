"""The official client gets what `llm.generate` gives."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from tiny import DEVICE, EOS, oracle

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, on /v1/completions
BASE, HI = "owner/base", [{"role": "user", "content": "Hi"}]


def close(values):
    return pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize(("model", "adapter"), [(BASE, None), ("tuned", "tuned")])
def test_chat(site, llm, model, adapter):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "é"}]
    sent = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    meant = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hé"}]
    reply = site.client.chat.completions.create(
        model=model, messages=sent, max_completion_tokens=9, logprobs=True, top_logprobs=3, presence_penalty=0, user="u"
    )
    out, (choice,) = llm.generate(meant, adapter_name=adapter, max_new_tokens=9), reply.choices
    assert (reply.model, reply.object, choice.message.role) == (model, "chat.completion", "assistant")
    assert (choice.message.content, choice.finish_reason) == (out.text, out.finish_reason)
    assert reply.usage.prompt_tokens == len(llm.tokenizer.encode_chat(meant))
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == close(out.logprobs)
    assert bytes(byte for entry in entries for byte in entry.bytes or []).decode(errors="replace") == out.text
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].token == entry.token for entry in entries)


def test_a_chat_stream_of_several_samples(site, llm):
    ask = {"model": BASE, "messages": HI, "n": 3, "seed": 4, "temperature": 1, "max_tokens": 12, "logprobs": True}
    *chunks, last = site.client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    outs = [llm.generate(HI, seed=seed, temperature=1, max_new_tokens=12) for seed in (4, 5, 6)]
    for index, out in enumerate(outs):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.delta.content for choice in own) == out.text
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + [out.finish_reason]
        assert [entry.logprob for choice in own for entry in choice.logprobs.content] == close(out.logprobs)
    assert (last.choices, last.usage.completion_tokens) == ([], sum(len(out.tokens) for out in outs))
    assert last.usage.prompt_tokens == len(llm.tokenizer.encode_chat(HI))


@pytest.mark.parametrize("prompt", ["Once", [5, EOS, 7], ["Once", "upon"], [[5, 6], [7]]])
def test_every_kind_of_prompt(site, llm, prompt):
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    reply = site.client.completions.create(model=BASE, prompt=prompt, n=2, seed=1, temperature=1, max_tokens=6)
    outs = [llm.generate(p, raw=True, seed=seed, temperature=1, max_new_tokens=6) for p in prompts for seed in (1, 2)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(out.text for out in outs))
    assert reply.usage.prompt_tokens == sum(map(len, prompts))


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5, "min_p": 0.1, "top_p": 0.9, "repetition_penalty": 1.5, "seed": 3, "ignore_eos": True},
        {"num_beams": 3, "length_penalty": 0.5},
        {"top_k": 10**30, "seed": -(10**30)},
    ],
)
def test_our_own_options(site, llm, options):
    reply = site.client.completions.create(model=BASE, prompt="Once", max_tokens=8, extra_body=options)
    assert reply.choices[0].text == llm.generate("Once", raw=True, max_new_tokens=8, **options).text


def test_stop(site, llm):
    text = llm.generate("Once", raw=True, max_new_tokens=40, seed=1, temperature=1).text
    stop = next(char for char in text[5:] if char.isalnum())
    ask = {"model": BASE, "prompt": "Once", "seed": 1, "temperature": 1, "stop": [stop], "stream": True}
    choices = [chunk.choices[0] for chunk in site.client.completions.create(**ask)]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (text.split(stop)[0], "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_echoed_logprobs_equal_those_of_transformers(site, llm, llama, stream):
    reply = site.client.completions.create(model=BASE, prompt="aéb", echo=True, logprobs=2, max_tokens=4, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    got = {name: [x for c in choices for x in getattr(c.logprobs, name)] for name, _ in choices[0].logprobs}
    out = llm.generate("aéb", raw=True, max_new_tokens=4)
    ids = torch.tensor(llm.tokenizer.encode("aéb") + out.tokens, device=DEVICE)
    expected = oracle(llama)(ids[None]).logits[0, :-1].log_softmax(-1)

    assert "".join(choice.text for choice in choices) == "aéb" + out.text
    assert got["tokens"][:4] == ["a", "bytes:\\xc3", "bytes:\\xa9", "b"]
    assert got["text_offset"][:5] == [0, 1, 1, 2, 3]
    assert (got["token_logprobs"][0], got["top_logprobs"][0]) == (None, None)
    assert got["token_logprobs"][1:] == close(expected.gather(1, ids[1:, None])[:, 0].tolist())
    for top, row in zip(got["top_logprobs"][1:], expected, strict=True):
        assert list(top.values())[:2] == close(row.topk(2).values.tolist())


def test_without_max_tokens_it_writes_what_fits(site, serve):
    for each, total in ((site, 128), (serve(sizes={"kv_cache_tokens": 32}), 33)):
        assert each.post(prompt="Once", ignore_eos=True).json()["usage"]["total_tokens"] == total


def test_models(site):
    assert [model.id for model in site.client.models.list()] == [BASE, "tuned"]
    assert site.client.models.retrieve(BASE).id == BASE
    with pytest.raises(openai.NotFoundError, match="no model named 'other'"):
        site.client.chat.completions.create(model="other", messages=HI)


def test_an_adapter_gives_the_same_text_again_and_among_others(site, llm):
    def ask(model, prompt):
        return site.client.completions.create(model=model, prompt=prompt, max_tokens=12).choices[0].text

    alone = [ask("tuned", "Once") for _ in range(3)]
    with ThreadPoolExecutor(8) as pool:
        with site.stalled():
            among = [pool.submit(ask, ["tuned", BASE][i % 2], "Once" + "!" * i) for i in range(8)]
            site.wait_for(lambda: len(site.engine.requests) == 8)
        alone.append(among[0].result())
    assert alone == [llm.generate("Once", raw=True, adapter_name="tuned", max_new_tokens=12).text] * 4
    assert alone[0] != ask(BASE, "Once")


def test_adapters_over_http(site, serve, lora):
    body = {"name": "a/b", "source": str(lora)}
    assert site.http.post("/v1/adapters", json=body).status_code == 403
    assert site.http.delete("/v1/adapters/tuned").status_code == 403

    site = serve(allow_adapter_loading=True)
    assert site.http.post("/v1/adapters", json=body).json()["id"] == "a/b"
    new, old = (site.post(model=name, prompt="Once", max_tokens=8).json()["choices"] for name in ("a/b", "tuned"))
    assert new == old
    for wrong in (body, body | {"name": BASE}, {"name": "c"}, {"name": "c", "source": str(lora / "absent")}):
        assert site.http.post("/v1/adapters", json=wrong).status_code == 400
    assert [site.http.delete(f"/v1/adapters/{name}").status_code for name in ("a/b", "a/b", BASE)] == [200, 404, 400]
    assert site.post(model="a/b", prompt="Once").status_code == 404
