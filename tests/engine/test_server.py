import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import load

from litmodel import LitModelError, ModelServer

LONG = {"max_new_tokens": 100, "ignore_eos": True}


@pytest.fixture
def gate(llm):
    """Lets the model make one call for each release, until it is opened."""
    semaphore = threading.Semaphore(0)
    llm.model.register_forward_pre_hook(lambda *_: semaphore.acquire(timeout=20) and None)
    return semaphore


def test_a_logits_processor_may_call_the_model(llm):
    def contrast(tokens, logits):
        return logits - 0.5 * llm.logits([tokens], adapter_name="small")[0, -1]

    options = {"logits_processor": contrast, "max_new_tokens": 5}
    with ModelServer(llm) as server:
        assert server.submit([1, 2], **options).result(20).tokens == llm.generate([1, 2], **options).tokens


def test_logprobs_keep_their_dropout_while_requests_run(llama):
    llm = load(llama)
    llm.add_lora(lora_dropout=0.5)
    for name, parameter in llm.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter)
    without_dropout = llm.logprobs([[*range(9)]])[0]
    llm.model.train()
    with ModelServer(llm) as server:
        server.submit([1], **LONG)
        found = [llm.logprobs([[*range(9)]])[0] for _ in range(20)]
    assert not any(torch.allclose(each, without_dropout, atol=1e-4) for each in found)


def test_arguments_of_the_wrong_kind_are_named(llm, llama):
    with pytest.raises(LitModelError, match="An LLM is needed"):
        ModelServer("a/name")
    with ModelServer(llm) as server, pytest.raises(LitModelError, match="callback must be a function"):
        server.submit("Hi", callback=3)
    with pytest.raises(LitModelError, match="takes a list of prompts"):
        llm.generate_batch({"role": "user", "content": "Hi"})
    for name in ("draft", "adapter"):
        with pytest.raises(LitModelError, match="named by its folder or its Hub id"):
            load(llama, **{name: llm})


def test_results_streams_and_callbacks_from_many_threads(llm):
    def options(n):
        return {"adapter_name": [None, "small", "grown"][n % 3], "temperature": 1.0, "seed": n, "max_new_tokens": 12}

    called = []
    with ModelServer(llm, max_batch_size=5) as server, ThreadPoolExecutor(8) as pool:

        def ask(n):
            request = server.submit(f"Say {n}", callback=called.append, **options(n))
            return request, "".join(request)

        answers = list(pool.map(ask, range(24)))
    assert sorted(map(id, called)) == sorted(id(request) for request, _ in answers)
    for n, (request, streamed) in enumerate(answers):
        assert streamed == request.result().text == llm.generate(f"Say {n}", **options(n)).text


def test_one_prompt_three_times_and_then_among_seven_others(llm):
    with ModelServer(llm) as server:
        mine = {"prompt": "The same prompt, again", "adapter_name": "wide", "max_new_tokens": 16}
        requests = [server.submit(**mine) for _ in range(3) if server.submit("x", max_new_tokens=1).result()]
        for n in range(7):
            server.submit("other " * n, adapter_name=[None, "ends"][n % 2], max_new_tokens=20)
        requests.append(server.submit(**mine))
    assert len({tuple(request.result().tokens) for request in requests}) == 1


def test_cancelling_frees_the_only_slot_and_its_pages(llm, gate):
    with ModelServer(llm, max_batch_size=1) as server:
        first, second = server.submit([1], **LONG), server.submit([2], max_new_tokens=2)
        gate.release(3)
        with pytest.raises(TimeoutError):
            first.result(timeout=0.2)
        first.cancel()
        gate.release(200)
        assert first.result().finish_reason == "cancelled" and len(first.result().tokens) <= 4
        assert second.result().finish_reason == "length"
        second.cancel()
    pages = server._thread.engine.scheduler.blocks
    assert pages.n_free == pages.n_pages and second.result().finish_reason == "length"


def test_adapters_come_and_go_while_requests_run(llm, adapters):
    expected = {name: llm.generate([1], adapter_name=name, **LONG).tokens for name in ("wide", "small")}
    with ModelServer(llm, max_batch_size=1) as server:
        running, waiting = (server.submit([1], adapter_name="wide", **LONG) for _ in range(2))
        llm.remove_adapter("wide")
        with pytest.raises(LitModelError, match="no adapter named"):
            server.submit([1], adapter_name="wide")
        llm.add_adapter("wide", adapters["small"][0])
        renamed = server.submit([1], adapter_name="wide", **LONG)
    assert running.result().tokens == waiting.result().tokens == expected["wide"]
    assert renamed.result().tokens == expected["small"]
    assert list(llm.model.blocks[0].attn.qkv.loras.ranks.values()) == [4, 6, 4]  # the old "wide", of 57, has gone


def test_a_bad_request_or_callback_harms_no_other(llm, caplog):
    with ModelServer(llm, kv_cache_tokens=32) as server:
        with pytest.raises(LitModelError, match="101 tokens, but the KV cache holds 32"):
            server.submit([1], **LONG)
        server.submit([1], max_new_tokens=2, callback=lambda request: 1 / 0)
        good = server.submit([1], max_new_tokens=9)
    assert len(good.result().tokens) == 9 and "ZeroDivisionError" in caplog.text
    with pytest.raises(LitModelError, match="closed"):
        server.submit([1], max_new_tokens=1)


def test_an_exception_in_the_block_cancels_what_is_left(llm):
    with pytest.raises(KeyError), ModelServer(llm, max_batch_size=1) as server:
        requests = [server.submit([1], **LONG) for _ in range(20)]
        raise KeyError
    assert requests[-1].result().finish_reason == "cancelled"
