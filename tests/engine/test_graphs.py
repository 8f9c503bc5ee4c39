"""A replayed step equals the eager one, or is not used."""

import gc
from contextlib import nullcontext
from itertools import cycle
from unittest.mock import Mock

import pytest
import torch
from tiny import DEVICE, assert_close, randomise, tiny_config, tiny_gpt

from litmodel import SamplingParams, adapter_v2, lora, model
from litmodel.engine import fast_decode, graphs
from litmodel.engine.graphs import GraphRunner
from litmodel.generate import generate
from litmodel.kernels.cpu.replay import CpuGraph
from litmodel.quantize import quantize_linear

PROMPT = [3, 14, 15, 9, 26]
SAMPLED = SamplingParams(max_new_tokens=24, temperature=0.9, top_k=20, repetition_penalty=1.3, seed=7)
LONG = {"rope_scaling": "longrope", "rope_short_factors": [1.0] * 12, "rope_long_factors": [4.0] * 12}


def quantized(mode):
    gpt = tiny_gpt()
    for linear in [module for module in gpt.blocks.modules() if isinstance(module, model.Linear)]:
        quantize_linear(linear, mode)
    return gpt


MODELS = {
    "llama": tiny_gpt,
    "classic": lambda: tiny_gpt(positions="learned", norm="layer", gated_mlp=False, qkv_bias=True, activation="gelu"),
    "gemma": lambda: tiny_gpt(
        sliding_window=4, attention_softcap=2.0, logit_softcap=4.0, qk_norm="head", post_norms=True
    ),
    "longrope": lambda: tiny_gpt(**LONG, rope_original_block_size=17),
    "int8": lambda: quantized("int8"),
    "lora": lambda: randomise(lora.GPT(lora.Config(**vars(tiny_config())))).to(DEVICE),
    "adapter_v2": lambda: randomise(adapter_v2.GPT(adapter_v2.Config(**vars(tiny_config())))).to(DEVICE),
}


def written(gpt, choice):
    gpt.kernels = choice
    return torch.tensor(list(generate(gpt, PROMPT, SAMPLED)))


@pytest.fixture
def replays(monkeypatch):
    kind, calls = torch.cuda.CUDAGraph if DEVICE == "cuda" else CpuGraph, []
    replay = kind.replay
    monkeypatch.setattr(kind, "replay", lambda graph: (calls.append(graph), replay(graph)))
    return calls


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_replayed_equals_eager(make, replays):
    gpt = make()
    assert_close(written(gpt, "auto"), written(gpt, "torch"))
    assert len(replays) >= 20 and len(set(replays)) == 1


def test_a_model_whose_attention_steps_aside_is_not_replayed_and_others_still_are(replays, first_use, monkeypatch):
    def find_fault(name, backend, device, dtype, grad, shapes):
        return "it is wrong" if name == "decode" and backend != "fallback" and shapes[0][2] == 40 else None

    monkeypatch.setattr("litmodel.kernels.probes.find_fault", find_fault)
    with pytest.warns(match="decode kernel steps aside") as notes:
        written(tiny_gpt(head_size=40), "auto")
    assert len(notes) == 1 and not replays
    written(tiny_gpt(), "auto")
    assert len(replays) >= 20


@pytest.mark.parametrize("name", ["llama", "longrope"])
def test_launching_a_step_ahead_changes_nothing_and_stays_inside_the_cache(name, monkeypatch):
    gpt, call, steps = MODELS[name](), GraphRunner.__call__, []
    expected = written(gpt, "torch")
    monkeypatch.setattr(fast_decode, "_is_gpu", lambda model: True)
    monkeypatch.setattr(GraphRunner, "__call__", lambda self: (steps.append(1), call(self))[1])
    assert_close(written(gpt, "auto"), expected)
    assert len(steps) == 23  # one for each token but the first: LongRoPE wastes the one that its prefill replaces

    steps.clear()
    stream = generate(gpt, PROMPT, SAMPLED)
    assert [(next(stream), len(steps))[1] for _ in range(4)] == [0, 2, 3, 4]


def runner_of(step):
    gpt = tiny_gpt("auto")
    return GraphRunner(step, "generate.decode", gpt, gpt.make_kv_cache(1, 4))


def test_a_recording_with_a_value_baked_in_is_caught(first_use):
    x, count = torch.ones(1, device=DEVICE), [0]
    runner, results = runner_of(lambda: (x * count[0],)), []
    with pytest.warns(match="differs from the eager one"):
        for count[0] in range(6):
            results.append(int(runner()[0]))
    assert results == [0, 1, 2, 3, 4, 5] and not runner.replays


def test_a_step_that_looks_at_a_value_runs_eagerly(first_use):
    x = torch.ones(1, device=DEVICE)
    runner = runner_of(lambda: (x * x.item(),))
    with pytest.warns(match="cannot be recorded"):
        assert [(x.fill_(n), int(runner()[0]))[1] for n in range(5)] == [0, 1, 4, 9, 16]


@pytest.fixture
def made_up_cuda(monkeypatch):
    """Returns the streams that recordings were made on."""
    streams, pool = [], cycle(range(32))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: next(pool))
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream, **_: nullcontext(streams.append(stream)))
    monkeypatch.setattr(graphs, "_streams", type(graphs._streams)())
    return streams


def test_a_cuda_recording_is_made_with_the_collector_off(made_up_cuda):
    _, collecting = runner_of(None)._record_on_cuda(gc.isenabled)
    assert not collecting and gc.isenabled()


def test_live_runners_never_record_on_the_same_stream(made_up_cuda):
    lasting = runner_of(None)
    lasting._record_on_cuda(tuple)
    for _ in range(40):  # the pool of streams comes round again
        runner_of(None)._record_on_cuda(tuple)
    lasting._record_on_cuda(tuple)
    assert [index for index, stream in enumerate(made_up_cuda) if stream == made_up_cuda[0]] == [0, 41]
