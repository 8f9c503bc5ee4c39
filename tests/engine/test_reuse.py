"""A recording outlives its call, and is never that of a model which has changed."""

import copy
import gc
import threading
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE, load, tiny_gpt

from litmodel import LLM, LitModelError, ModelServer, SamplingParams, model
from litmodel.engine import caches, runner
from litmodel.engine.fast_generate import fast_generate
from litmodel.generate import generate
from litmodel.ops.replay import CpuGraph

OPTIONS = {"max_new_tokens": 7, "temperature": 0.9, "repetition_penalty": 1.5}
WAYS = {
    "plain loop": lambda llm, prompt, **options: llm.generate(prompt, **OPTIONS | options),
    "engine": lambda llm, prompt, **options: llm.generate_batch([prompt, [1, 2]], **OPTIONS | options)[0],
}


@pytest.fixture
def recordings(monkeypatch):
    """An item for each graph that has been replayed. The graphs themselves would keep their model alive."""
    kind = torch.cuda.CUDAGraph if DEVICE == "cuda" else CpuGraph
    counted, known, replay = [], weakref.WeakSet(), kind.replay

    def count_and_replay(graph):
        if graph not in known:
            known.add(graph)
            counted.append(1)
        replay(graph)

    monkeypatch.setattr(runner, "_pads_cheaply", lambda model: True)
    monkeypatch.setattr(kind, "replay", count_and_replay)
    return counted


def assert_is_right(out, llm, prompt, **options):
    llm.model.kernels = "torch"
    params = SamplingParams(**OPTIONS | options)
    tokens, logprobs = zip(*generate(llm.model, prompt, params), strict=True)  # the plain loop reuses nothing
    llm.model.kernels = "auto"
    assert out.tokens == list(tokens) and out.logprobs == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("write", WAYS.values(), ids=WAYS)
def test_later_calls_replay_the_first_ones_recording_with_their_own_settings(write, recordings):
    llm = LLM(tiny_gpt("auto"))
    for prompt, options in [([*range(30)], {}), ([5], {"top_k": 3}), ([40, 41], {"repetition_penalty": 0.2})]:
        assert_is_right(write(llm, prompt, seed=prompt[0], **options), llm, prompt, seed=prompt[0], **options)
    assert len(recordings) == 1


def set_data(weight):
    weight.data = weight.data * 1.001


CHANGES = {  # the first two need no new recording. The small ones would pass a comparison of two steps
    "in place": lambda gpt: gpt.blocks[0].attn.qkv.weight.mul_(2),
    "in place, through .data": lambda gpt: gpt.blocks[0].attn.qkv.weight.data.mul_(2),
    "new data": lambda gpt: set_data(gpt.lm_head.weight),
    "an attribute": lambda gpt: setattr(gpt.blocks[1].attn, "window", 21),
    "the config": lambda gpt: setattr(gpt.config, "logit_scale", 1.001),
    "a module": lambda gpt: setattr(gpt.blocks[0], "mlp", gpt.blocks[1].mlp),
}


@pytest.mark.parametrize("write", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_seen(change, write, recordings):
    llm, prompt = LLM(tiny_gpt("auto")), [*range(18)]
    before = write(llm, prompt, seed=0)
    CHANGES[change](llm.model)
    after = write(llm, prompt, seed=0)
    assert_is_right(after, llm, prompt, seed=0)
    assert after.logprobs != pytest.approx(before.logprobs, abs=2e-4)
    assert len(recordings) == (1 if change.startswith("in place") else 2)


@pytest.mark.parametrize("write", WAYS.values(), ids=WAYS)
def test_a_function_that_is_swapped_between_calls_is_seen(write, recordings, first_use, monkeypatch):
    llm, prompt = LLM(tiny_gpt("auto")), [*range(18)]
    before = write(llm, prompt, seed=0)
    monkeypatch.setitem(model.ACTIVATIONS, "silu", F.elu)
    with pytest.warns(match=r"ACTIVATIONS\[silu\] in model.py has changed"):
        after = write(llm, prompt, seed=0)
    assert_is_right(after, llm, prompt, seed=0)
    assert after.logprobs != pytest.approx(before.logprobs, abs=2e-4)


def test_a_server_drops_the_graphs_of_a_model_that_has_changed(recordings):
    llm = LLM(tiny_gpt("auto"))
    with ModelServer(llm) as server:
        server.submit([1], **OPTIONS).result()
        set_data(llm.model.lm_head.weight)
        out = server.submit([1], seed=0, **OPTIONS).result()
    assert_is_right(out, llm, [1], seed=0)
    assert len(recordings) == 2


def test_a_request_that_began_on_the_old_weights_shares_no_pages():
    llm, prompt = LLM(tiny_gpt("auto", block_size=128)), [*range(20)]
    has_changed, later = threading.Event(), []

    def change_the_model(tokens, logits):
        if len(tokens) == 22:
            with torch.inference_mode(False), torch.no_grad():
                llm.model.blocks[0].attn.qkv.weight.mul_(2)
            server.submit(prompt, max_new_tokens=1)  # the server now looks, and caches the first page anew
        if len(tokens) == 50:
            later.append((list(tokens), server.submit(list(tokens), seed=0, **OPTIONS)))
            has_changed.set()
        return logits

    with ModelServer(llm) as server:
        server.submit(prompt, max_new_tokens=40, logits_processor=change_the_model)
        assert has_changed.wait(20)
    ((tokens, request),) = later
    assert request.result().logprobs == pytest.approx(llm.generate(tokens, seed=0, **OPTIONS).logprobs, abs=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_server_sees_weights_that_only_change_places(axis):
    llm, prompt = LLM(tiny_gpt("auto")), [*range(40)]
    with ModelServer(llm) as server:
        server.submit(prompt, **OPTIONS).result()
        weight = llm.model.wte.weight.data
        weight.copy_(weight.roll(2, dims=axis))
        out = server.submit(prompt, seed=0, **OPTIONS).result()
    assert_is_right(out, llm, prompt, seed=0)


@pytest.mark.parametrize("change", [lambda llm: llm.model.double(), lambda llm: setattr(llm, "model", tiny_gpt())])
def test_a_server_refuses_a_model_that_its_cache_was_not_made_for(change):
    llm = LLM(tiny_gpt())
    with ModelServer(llm) as server, pytest.raises(LitModelError, match="replaced, cast or moved"):
        change(llm)
        server.submit([1], **OPTIONS)


def test_adapters_follow_a_copy_of_the_model_and_are_added_again_to_another(llm, llama, adapters):
    options = {"adapter_name": "wide", "seed": 0, **OPTIONS}
    expected = llm.generate([1, 2], **options)
    llm.model = copy.deepcopy(llm.model)
    assert llm.generate([1, 2], **options) == expected
    with pytest.warns(UserWarning, match="lacks the adapters small, wide"):
        llm.model = load(llama).model
    assert llm.adapter_names == []
    llm.add_adapter("wide", adapters["wide"][0])
    assert llm.generate([1, 2], **options).logprobs == pytest.approx(expected.logprobs, abs=1e-5)


def test_a_new_model_brings_its_own_vocabulary_and_context():
    llm = LLM(tiny_gpt(vocab_size=20, block_size=64))
    llm.model = tiny_gpt(vocab_size=90, block_size=32)
    options = {"presence_penalty": 1.0, "seed": 0, **OPTIONS}
    assert llm.generate_batch([[80]], **options)[0].tokens == llm.generate([80], **options).tokens
    assert llm.max_seq_length == 32


def test_loops_that_run_at_once_do_not_share_a_cache():
    gpt, params = tiny_gpt("auto"), SamplingParams(**OPTIONS, seed=0)
    alone = [list(generate(gpt, [n], replace(params, seed=n))) for n in range(3)]
    together = zip(*(fast_generate(gpt, [n], replace(params, seed=n)) for n in range(3)), strict=True)
    assert [list(each) for each in zip(*together, strict=True)] == alone


@pytest.mark.parametrize("write", WAYS.values(), ids=WAYS)
def test_a_large_cache_is_not_kept(write, recordings, monkeypatch):
    monkeypatch.setattr(caches, "free_memory", lambda device: 100_000)
    llm = LLM(tiny_gpt("auto"))
    assert write(llm, [1], seed=0) == write(llm, [1], seed=0)
    assert len(recordings) == 2


def test_what_is_kept_goes_with_its_model(recordings):
    llm = LLM(tiny_gpt("auto"))
    for write in WAYS.values():
        write(llm, [1])
    left = [weakref.ref(each) for each in (llm.model, llm.model.lm_head.weight)]
    del llm
    gc.collect()
    assert len(recordings) == 2 and [each() for each in left] == [None, None]
