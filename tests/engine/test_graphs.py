"""A replayed step equals the eager one, or is not used."""

import gc
from contextlib import contextmanager, nullcontext
from itertools import cycle, islice
from unittest.mock import Mock

import pytest
import torch
from forgetting import Forgetting
from tiny import DEVICE, assert_close, randomise, tiny_config, tiny_gpt

from litmodel import LLM, SamplingParams, adapter_v2, lora, model
from litmodel.engine import fast_decode, graphs
from litmodel.engine.fast_generate import fast_generate
from litmodel.engine.graphs import GraphRunner
from litmodel.layers.experts import run_experts
from litmodel.ops.replay import CpuGraph
from litmodel.quantize import quantize_linear

PROMPT = [3, 14, 15, 9, 26]
OPTIONS = {"max_new_tokens": 24, "temperature": 0.9, "top_k": 20, "repetition_penalty": 1.3, "seed": 7}
SAMPLED = SamplingParams(**OPTIONS)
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
    "experts": lambda: tiny_gpt(n_expert=4),
    "delta_net": lambda: tiny_gpt(recurrent="delta_net", recurrent_layers=[0], delta_key_size=16, delta_value_size=16),
    "int8": lambda: quantized("int8"),
    "lora": lambda: randomise(lora.GPT(lora.Config(**vars(tiny_config())))).to(DEVICE),
    "adapter_v2": lambda: randomise(adapter_v2.GPT(adapter_v2.Config(**vars(tiny_config())))).to(DEVICE),
}


def written(gpt, choice):
    gpt.kernels = choice
    return torch.tensor(list(fast_generate(gpt, PROMPT, SAMPLED)))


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


@pytest.mark.parametrize("name", ["llama", "longrope"])
def test_launching_a_step_ahead_changes_nothing(name, replays, monkeypatch):
    gpt = MODELS[name]()
    expected = written(gpt, "torch")
    monkeypatch.setattr(fast_decode, "_is_gpu", lambda model: True)
    assert_close(written(gpt, "auto"), expected)

    replays.clear()
    stream = fast_generate(gpt, PROMPT, SAMPLED)
    assert len(list(islice(stream, 4))) == len(replays) == 4  # the prefill gave one, so a replay is ahead


def test_a_request_with_a_logits_processor_is_still_replayed(replays):
    LLM(tiny_gpt("auto")).generate(PROMPT, max_new_tokens=24, logits_processor=lambda tokens, logits: -logits)
    assert len(replays) >= 20 and len(set(replays)) == 1


def assert_right_and_never_replayed(gpt, op, backend, replays):
    """Alone and in a batch, though nothing but this operation stands in the way."""
    expected, before = written(gpt, "torch"), op.calls[backend]
    replays.clear()
    assert_close(written(gpt, "auto"), expected)
    assert op.calls[backend] - before >= SAMPLED.max_new_tokens
    for out in LLM(gpt).generate_batch([PROMPT, PROMPT], **OPTIONS):
        assert out.tokens == expected[:, 0].tolist()
    assert not replays and graphs.can_replay(gpt, gpt.make_kv_cache(1, 4))


def test_a_step_is_not_replayed_while_attention_runs_its_reference(replays):
    gpt = tiny_gpt()
    expected, attn = written(gpt, "auto"), gpt.blocks[1].attn
    scale = attn.scale
    attn.scale = torch.tensor(3 * scale, device=DEVICE)  # no kernel takes a tensor for this
    assert_right_and_never_replayed(gpt, model.attention, "torch", replays)

    attn.scale = scale
    assert_close(written(gpt, "auto"), expected)
    assert len(replays) >= 20


def test_a_step_is_not_replayed_while_attention_falls_back_on_sdpa(replays, first_use, monkeypatch):
    only_sdpa = [kernel for kernel in model.attention.kernels if kernel.backend == "fallback"]
    monkeypatch.setattr(model.attention, "kernels", only_sdpa)
    assert_right_and_never_replayed(tiny_gpt(), model.attention, "fallback", replays)


def test_a_step_is_not_replayed_while_experts_run_as_a_loop(replays):
    """No kernel takes experts that have an unmerged LoRA."""
    gpt = randomise(lora.GPT(lora.Config(**vars(tiny_config(n_expert=4))))).to(DEVICE)
    assert_right_and_never_replayed(gpt, run_experts, "torch", replays)


def runner_of(step):
    gpt = tiny_gpt("auto")
    return GraphRunner(step, gpt, gpt.make_kv_cache(1, 4))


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
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", Mock)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: next(pool))
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream, **_: nullcontext(streams.append(stream)))
    monkeypatch.setattr(graphs, "_streams", type(graphs._streams)())
    return streams


def test_a_cuda_recording_is_made_with_the_collector_off(made_up_cuda):
    _, collecting = runner_of(None)._record_on_cuda(gc.isenabled)
    assert not collecting and gc.isenabled()


def test_a_made_up_capture_that_fails_leaves_the_stream_as_it_was(made_up_cuda, monkeypatch):
    current = ["ours"]

    @contextmanager
    def on_stream(stream):
        before, current[0] = current[0], stream
        try:
            yield
        finally:
            current[0] = before

    def failing_capture(graph, stream, **_):  # like PyTorch's, it raises before it has put the stream back
        current[0] = stream
        raise RuntimeError("operation failed during capture")

    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: current[0])
    monkeypatch.setattr(torch.cuda, "graph", failing_capture)
    with pytest.raises(RuntimeError, match="during capture"):
        runner_of(None)._record_on_cuda(tuple)
    assert current == ["ours"]


@pytest.mark.gpu
def test_a_capture_that_fails_leaves_the_stream_as_it_was(first_use):
    x, stream = torch.ones(1, device=DEVICE), torch.cuda.current_stream()
    runner = runner_of(lambda: (x * x.item(),))
    with pytest.warns(match="cannot be recorded"):
        runner(), runner()
    assert torch.cuda.current_stream() == stream


def test_live_runners_never_record_on_the_same_stream(made_up_cuda):
    lasting = runner_of(None)
    lasting._record_on_cuda(tuple)
    for _ in range(40):  # the pool of streams comes round again
        runner_of(None)._record_on_cuda(tuple)
    lasting._record_on_cuda(tuple)
    assert [index for index, stream in enumerate(made_up_cuda) if stream == made_up_cuda[0]] == [0, 41]


class Sloped(model.Attention):
    safe_to_replay = True

    def score_mod(self, score, b, h, q_idx, kv_idx):
        return score + (kv_idx - q_idx) / (h + 1)


class Inheriting(Sloped):
    def mask_mod(self, b, h, q_idx, kv_idx):
        return kv_idx != 1


class Refusing(Inheriting):
    safe_to_replay = False


def with_attention(kind, **of_the_model):
    mine = type("Mine", (model.GPT,), {"make_attention": lambda gpt, layer: kind(gpt, layer), **of_the_model})
    return randomise(mine(tiny_config())).to(DEVICE).requires_grad_(False)


@pytest.mark.filterwarnings("ignore:.*no CUDA graph")
@pytest.mark.parametrize(
    ("kind", "of_the_model", "is_replayed"),
    [
        (Sloped, {}, True),
        (Inheriting, {}, False),
        (Inheriting, {"safe_to_replay": True}, True),
        (Forgetting, {"safe_to_replay": True}, True),
        (Refusing, {"safe_to_replay": True}, False),
        (Sloped, {"predict": lambda gpt, x, batch: 2 * model.GPT.predict(gpt, x, batch)}, False),
    ],
)
def test_a_class_of_ones_own_is_replayed_only_on_its_word(kind, of_the_model, is_replayed, replays):
    gpt = with_attention(kind, **of_the_model)
    assert_close(written(gpt, "auto"), written(gpt, "torch"))
    assert len(replays) >= 20 if is_replayed else not replays


def test_a_false_word_is_found_out_by_the_first_replay(first_use):
    class Counting(model.Attention):
        safe_to_replay, calls = True, []

        def score_mod(self, score, b, h, q_idx, kv_idx):
            return score * len(self.calls)

        def forward(self, x, batch):
            self.calls.append(None)
            return super().forward(x, batch)

    with pytest.warns(UserWarning, match="differs from the eager one"):
        written(with_attention(Counting), "auto")
