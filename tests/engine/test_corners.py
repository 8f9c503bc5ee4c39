"""Nothing hangs, leaks or goes stale, and one request's trouble stays its own."""

import gc
import sys
import weakref
from fractions import Fraction
from unittest.mock import Mock

import pytest
import torch
from tiny import VOCAB, load, save_model

from litmodel import LitModelError, ModelServer
from litmodel.cli.chat import Conversation
from litmodel.engine import runner
from litmodel.engine.engine import Engine


def request_for(llm, prompt, name=None, **options):
    return llm.frontend.make_request(prompt, {"max_new_tokens": 3} | options, adapter_name=name)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def fixed_buffers(monkeypatch):
    monkeypatch.setattr(runner, "_pads_cheaply", lambda model: True)


def test_a_cache_is_freed_with_its_engine_and_when_its_server_closes(llm, fixed_buffers, no_collector):
    llm.model.kernels = "auto"
    engine = Engine(llm.model, llm.frontend.loras, 128)
    list(engine.run([request_for(llm, [1])]))
    caches = [weakref.ref(engine.runner.cache)]
    del engine
    with ModelServer(llm) as server:
        caches.append(weakref.ref(server._thread.engine.runner.cache))
        server.submit([1], max_new_tokens=2)
    server.close()
    assert [cache() for cache in caches] == [None, None]


def test_a_failed_step_does_not_keep_its_activations(llm):
    held, failing = [], request_for(llm, [1])
    llm.model.ln_f.forward = lambda x, batch: held.append(weakref.ref(x)) or torch.empty(2**60)
    list(Engine(llm.model, llm.frontend.loras, 128).run([failing]))
    assert "Out of memory" in str(failing.error) and held[0]() is None


def test_a_decode_token_inside_a_scored_prompt_rotates_as_the_whole_prompt(tmp_path, fixed_buffers):
    scaling = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    scaling["original_max_position_embeddings"] = 6
    llm, scores = load(save_model("llama", tmp_path, rope_parameters=scaling, head_dim=12), kernels="auto"), []
    for chunk in (1, 64):
        scored = request_for(llm, list(range(9)))
        scored.score_from = 1
        list(Engine(llm.model, llm.frontend.loras, 128, max_batch_tokens=chunk).run([scored]))
        scores.append(scored.prompt_logprobs)
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.parametrize("wait", [lambda request: request.result(timeout=2), list])
def test_a_callback_that_would_wait_for_ever_is_refused(wait, llm, caplog):
    with ModelServer(llm) as server:
        follow_up = lambda _: wait(server.submit([2], max_new_tokens=1))  # noqa: E731
        server.submit([1], max_new_tokens=1, callback=follow_up).result()
        server.submit([1], max_new_tokens=1).result(timeout=20)
    assert "must not wait" in caplog.text


def test_a_callback_may_cancel_add_an_adapter_or_exit(llm, adapters):
    def callback(request):
        request.cancel()
        llm.add_adapter(f"after {request.result().tokens}", adapters["small"][0])
        sys.exit()

    with ModelServer(llm) as server:
        server.submit([1], max_new_tokens=1, callback=callback)
        other = server.submit([2], max_new_tokens=9)
    assert len(other.result().tokens) == 9 and len(llm.adapter_names) == 5


def test_beam_search_at_its_edges(llm):
    best = llm.generate([1], max_new_tokens=1).tokens
    for options in ({"num_beams": VOCAB + 9}, {"num_beams": 2, "repetition_penalty": Fraction(1)}):
        assert llm.generate([1], max_new_tokens=1, **options).tokens == best
    all_end = request_for(llm, [1], num_beams=3)
    all_end.eos_ids = range(VOCAB)
    list(Engine(llm.model, llm.frontend.loras, 128).run([all_end]))
    assert all_end.completion.tokens == best


def test_run_takes_more_requests_when_its_window_is_already_overfull(llm):
    engine = Engine(llm.model, llm.frontend.loras, 128, max_batch_size=1)
    for n in range(3):
        engine.add(request_for(llm, [n]))
    assert len(list(engine.run([request_for(llm, [9])]))) == 4


def test_an_adapter_that_does_not_fit_leaves_the_others_working(llm, adapters, monkeypatch):
    expected = llm.generate([1], adapter_name="wide", max_new_tokens=3)
    tensors = llm.model.blocks[0].attn.qkv.loras.A, llm.model.blocks[0].attn.qkv.loras.B
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(torch, "cat", Mock(side_effect=MemoryError))
        llm.frontend.loras.add({"blocks.0.attn.qkv": tensors}, {})
    assert llm.generate([1], adapter_name="wide", max_new_tokens=3) == expected


def test_a_step_leaves_no_inference_tensors_in_the_model(llm):
    holder = request_for(llm, [1], "small")
    llm.remove_adapter("small")
    list(Engine(llm.model, llm.frontend.loras, 128).run([holder, request_for(llm, [1], max_new_tokens=5)]))
    assert not any(buffer.is_inference() for buffer in llm.model.buffers())


def test_arguments_of_the_wrong_type_are_named(llm):
    for call in [
        lambda: llm.generate(b"Hi"),
        lambda: llm.generate_batch(None),
        lambda: llm.generate_batch(["a"], adapter_name=1),
        lambda: llm.generate_batch(["a"], max_batch_size=None),
        lambda: llm.logits(3),
        lambda: llm.remove_adapter(["small"]),
    ]:
        with pytest.raises(LitModelError):
            call()


@pytest.mark.parametrize("beams", [1, 2])
def test_a_conversation_goes_on_after_beams_or_a_reply_left_open(beams, llm):
    chat = Conversation(llm)
    left_open = chat.say("Hello", max_new_tokens=6, num_beams=beams)
    next(left_open)
    if beams > 1:
        list(left_open)
        chat._cache.k[0].fill_(torch.nan)  # the engine has a cache of its own
    reply = "".join(chat.say("More", max_new_tokens=5))
    assert list(left_open) == [] and len(chat.messages) == 4
    assert reply == chat.messages[-1]["content"] == llm.generate(chat.messages[:-1], max_new_tokens=5).text
