"""A recording outlives its call, and is never that of a model which has changed."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch.nn.functional as F
from tiny import tiny_gpt

from litmodel import LLM, ModelServer, SamplingParams, model
from litmodel.engine import caches, runner
from litmodel.engine.frontend import frontend_of
from litmodel.engine.graphs import GraphRunner
from litmodel.generate import generate

OPTIONS = {"max_new_tokens": 7, "temperature": 0.9, "repetition_penalty": 1.5}
WAYS = {
    "plain loop": lambda llm, prompt, **options: llm.generate(prompt, **OPTIONS | options),
    "engine": lambda llm, prompt, **options: llm.generate_batch([prompt, [1, 2]], **OPTIONS | options)[0],
}


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], GraphRunner._record
    monkeypatch.setattr(runner, "_pads_cheaply", lambda model: True)
    monkeypatch.setattr(GraphRunner, "_record", lambda *arguments: (made.append(1), record(*arguments))[1])
    return made


def assert_is_right(out, llm, prompt, **options):
    llm.model.kernels = "torch"
    params = SamplingParams(**OPTIONS | options)
    cache = type("Own", (model.KVCache,), {})(**vars(llm.model.make_kv_cache(1, 64)))  # so that nothing is reused
    tokens, logprobs = zip(*generate(llm.model, prompt, params, cache=cache), strict=True)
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
    "in place": lambda gpt, _: gpt.blocks[0].attn.qkv.weight.mul_(2),
    "in place, through .data": lambda gpt, _: gpt.blocks[0].attn.qkv.weight.data.mul_(2),
    "new data": lambda gpt, _: set_data(gpt.lm_head.weight),
    "an attribute": lambda gpt, _: setattr(gpt.blocks[1].attn, "window", 21),
    "the config": lambda gpt, _: setattr(gpt.config, "logit_scale", 1.001),
    "a module": lambda gpt, _: setattr(gpt.blocks[0], "mlp", gpt.blocks[1].mlp),
    "a table of functions": lambda _, patch: patch.setitem(model.ACTIVATIONS, "silu", F.elu),
}


@pytest.mark.filterwarnings("ignore:The .* activation kernel steps aside")
@pytest.mark.parametrize("write", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_seen(change, write, recordings, monkeypatch):
    llm, prompt = LLM(tiny_gpt("auto")), [*range(18)]
    before = write(llm, prompt, seed=0)
    CHANGES[change](llm.model, monkeypatch)
    after = write(llm, prompt, seed=0)
    assert_is_right(after, llm, prompt, seed=0)
    assert after.logprobs != pytest.approx(before.logprobs, abs=2e-4)
    assert len(recordings) == (1 if change.startswith("in place") else 2)


def test_a_server_drops_the_graphs_of_a_model_that_has_changed(recordings):
    llm = LLM(tiny_gpt("auto"))
    with ModelServer(llm) as server:
        server.submit([1], **OPTIONS).result()
        set_data(llm.model.lm_head.weight)
        out = server.submit([1], seed=0, **OPTIONS).result()
    assert_is_right(out, llm, [1], seed=0)
    assert len(recordings) == 2


def test_loops_that_run_at_once_do_not_share_a_cache():
    gpt, params = tiny_gpt("auto"), SamplingParams(**OPTIONS, seed=0)
    alone = [list(generate(gpt, [n], replace(params, seed=n))) for n in range(3)]
    together = zip(*(generate(gpt, [n], replace(params, seed=n)) for n in range(3)), strict=True)
    assert [list(each) for each in zip(*together, strict=True)] == alone


@pytest.mark.parametrize("write", WAYS.values(), ids=WAYS)
def test_a_large_cache_is_not_kept(write, recordings, monkeypatch):
    monkeypatch.setattr(caches, "free_memory", lambda device: 100_000)
    llm = LLM(tiny_gpt("auto"))
    assert write(llm, [1], seed=0) == write(llm, [1], seed=0)
    assert len(recordings) == 2 and not frontend_of(llm)._idle


def test_what_is_kept_goes_with_its_model(recordings):
    llm = LLM(tiny_gpt("auto"))
    for write in WAYS.values():
        write(llm, [1])
    left = [weakref.ref(each) for each in (llm.model, llm.model.lm_head.weight)]
    del llm
    gc.collect()
    assert len(recordings) == 2 and [each() for each in left] == [None, None]
