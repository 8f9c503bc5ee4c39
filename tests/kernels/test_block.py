"""The two operations that reach across a block: one token through matvecs, and LoRA that keeps fewer tensors."""

import runpy
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from tiny import DEVICE, assert_close, randomise, tiny_config, tiny_gpt, tokens
from torch.utils.checkpoint import checkpoint

pytest.importorskip("triton")

from litmodel import KVCache, lora, model
from litmodel.attach import train_only_the_adapter
from litmodel.kernels import autotune, dispatch, matvec, spans
from litmodel.quantize import quantize_linear
from litmodel.workbench.cases._models import LLAMA_1B, LLAMA_8B

COUNTS = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "bench_counts.py")))


@pytest.mark.parametrize("penalty", [False, True])
def test_the_launches_of_a_decode_step(penalty):
    layer, outside = COUNTS.decode_launches(LLAMA_1B, penalty, matvec_wins=True)
    assert layer == {"matvec_kernel": 4, "rope_kernel": 1, "decode_kernel": 1, "merge_kernel": 1}
    assert outside.total() == 7 + penalty, outside


def test_the_bytes_that_a_layer_of_8b_lora_saves(monkeypatch):
    kept = COUNTS.layer_bytes(LLAMA_8B, 4096)
    monkeypatch.setattr(dispatch.Kernels, "low_rank", lambda *_: None)
    assert COUNTS.layer_bytes(LLAMA_8B, 4096) - kept == 4096 * (4096 + 4096 + 14336) * 2  # two norms, the activation
    assert kept <= 440e6


@pytest.fixture
def race(monkeypatch):
    """A stubbed timer, by which a step takes `seconds` if it launches the matvec kernel, and else 1."""
    race, launch = SimpleNamespace(seconds=0.5, launches=0, timings=0), matvec.launch

    def counting(*arguments, **constants):
        race.launches += 1
        launch(*arguments, **constants)

    def seconds(step):
        race.timings, before = race.timings + 1, race.launches
        step()
        return race.seconds if race.launches > before else 1

    monkeypatch.setattr(matvec, "launch", counting)
    monkeypatch.setattr(autotune, "timer_for", lambda device: seconds)
    monkeypatch.setattr(autotune, "_verdicts", {})
    monkeypatch.setattr(autotune, "_ROUNDS", 1)
    monkeypatch.setattr(dispatch, "_noted", set())
    return race


@torch.no_grad()
def decoded(gpt, kernels, cache_class=KVCache):
    """The logits of one token after a prompt."""
    idx, cache = torch.tensor([[3, 14, 15]], device=DEVICE), cache_class(**vars(gpt.make_kv_cache(1, 4)))
    gpt.kernels = "torch"
    gpt(idx[:, :2], kv_cache=cache)
    gpt.kernels = kernels
    return gpt(idx[:, 2:], torch.tensor([2], device=DEVICE), kv_cache=cache)


@pytest.mark.parametrize(("seconds", "launches"), [(0.9, 8), (1.1, 0)])
def test_the_faster_way_is_timed_once_and_then_taken(race, seconds, launches):
    gpt, race.seconds = tiny_gpt(sliding_window=2, sliding_layers=[1], rope_local_base=30.0), seconds
    expected = decoded(gpt, "torch")
    assert_close(decoded(gpt, "triton"), expected)
    race.launches = 0
    assert_close(decoded(gpt, "triton"), expected)
    assert (race.timings, race.launches) == (2, launches)


def test_with_no_timer_nothing_is_decided(race, monkeypatch):
    question = partial(autotune.is_faster, lambda: "ours", lambda: "theirs", torch.device("cuda"), ())
    timers = [None, lambda step: {"ours": 1, "theirs": 2}[step()], None]
    monkeypatch.setattr(autotune, "timer_for", lambda device: timers.pop(0))
    assert [question(), question(), question()] == [False, True, True]
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not question()


def test_only_a_gpu_that_is_not_recording_has_a_timer(monkeypatch):
    cuda = MagicMock(device=nullcontext, **{"Event.return_value.elapsed_time.return_value": 250})
    monkeypatch.setattr(autotune, "torch", MagicMock(cuda=cuda))
    cuda.is_current_stream_capturing.return_value = True
    assert autotune.timer_for(torch.device("cuda")) is None
    cuda.is_current_stream_capturing.return_value = False
    assert autotune.timer_for(torch.device("cpu")) is None
    assert autotune.timer_for(torch.device("cuda"))(lambda: None) == 0.25


OTHER_BLOCKS = [
    {"norm": "layer"},
    {"post_norms": True},
    {"pre_norms": False},
    {"parallel_residual": True},
    {"residual_scale": 0.5},
    {"gated_mlp": False},
    {"qk_norm": "all"},
    {"query_growth": 0.5, "rope_original_block_size": 1},
    {"attention_gate": True},
]


@pytest.mark.parametrize("changes", OTHER_BLOCKS, ids=lambda changes: next(iter(changes)))
def test_a_block_of_another_kind_keeps_its_own_lines(race, changes):
    gpt = tiny_gpt(n_layer=1, **changes)
    assert_close(decoded(gpt, "triton"), decoded(gpt, "torch"))


class Rounding(KVCache):
    def write(self, layer, slots, k, v):
        return super().write(layer, slots, k.round(), v.round())


def test_hooks_subclasses_and_edits_take_effect_after_the_matvec_has_won(race, monkeypatch):
    gpt = tiny_gpt(n_layer=1)
    block, before = gpt.blocks[0], decoded(gpt, "triton")
    assert race.launches

    def assert_takes_effect(*cache_class):
        after = decoded(gpt, "torch", *cache_class)
        assert not torch.allclose(after, before, atol=1e-3)
        assert_close(decoded(gpt, "triton", *cache_class), after)

    for module in (block.norm_1, block.attn, block.mlp.down):
        with module.register_forward_hook(lambda _, inputs, y: 2 * y):
            assert_takes_effect()
    assert_takes_effect(Rounding)
    with monkeypatch.context() as patch, pytest.warns(match="matvec kernel steps aside: model.py has changed"):
        project = model.Attention.project
        patch.setattr(model.Attention, "project", lambda *arguments: [2 * x for x in project(*arguments)])
        assert_takes_effect()
    quantize_linear(block.mlp.down, "int4")
    assert_takes_effect()


def test_a_wrong_matvec_is_caught(race, first_use, monkeypatch):
    gpt, right = tiny_gpt(n_layer=1), matvec.matvec
    monkeypatch.setattr(matvec, "matvec", lambda *arguments: 1.02 * right(*arguments))
    with pytest.warns(match="matvec kernel steps aside: .* differs from the source"):
        assert_close(decoded(gpt, "triton"), decoded(gpt, "torch"))


def test_a_change_to_one_steps_sequence_ids_does_not_reach_the_next():
    idx = tokens(3, 1)
    spans.locate(idx, None, None, None).sequence_ids.add_(1)
    where = spans.locate(idx, None, None, None)
    assert (where.sequence_ids.tolist(), where.cu_seqlens.tolist()) == ([0, 1, 2], [0, 1, 2, 3])


def lora_gpt(dtype=torch.float32, **changes):
    gpt = randomise(lora.GPT(lora.Config(**vars(tiny_config(n_layer=1)) | changes))).to(DEVICE, dtype).train()
    train_only_the_adapter(gpt)
    gpt.wte.requires_grad_()  # so that the block's input needs a gradient, as that of a later block does
    return gpt


def gradients(gpt, kernels):
    torch.manual_seed(1)
    gpt.kernels, trained = kernels, [parameter for parameter in gpt.parameters() if parameter.requires_grad]
    return torch.autograd.grad(gpt(tokens(1, 5)).float().square().mean(), trained)


@pytest.mark.parametrize("variant", ["plain", "checkpointed", "dropout", "quantised"])
def test_loras_gradients_are_unchanged_to_the_last_bit(variant, monkeypatch):
    gpt = lora_gpt(torch.bfloat16, lora_dropout=0.3 * (variant == "dropout"))
    block, answers, low_rank = gpt.blocks[0], [], dispatch.Kernels.low_rank
    if variant == "checkpointed":
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if variant == "quantised":
        quantize_linear(block.mlp.down, "int8")

    monkeypatch.setattr(dispatch.Kernels, "low_rank", lambda *args: answers.append(y := low_rank(*args)) or y)
    ours = gradients(gpt, "triton")
    assert len(answers) >= 4 and all(y is not None for y in answers)
    monkeypatch.setattr(dispatch.Kernels, "low_rank", lambda *_: None)
    torch.testing.assert_close(ours, gradients(gpt, "triton"), rtol=0, atol=0)


def test_a_hook_that_pytorch_cannot_see_reaches_loras_gradients():
    def round_in_secret(module, inputs, y):
        y.data = y.data.round()

    gpt = lora_gpt()
    gpt.blocks[0].norm_2.register_forward_hook(round_in_secret)
    gpt.blocks[0].mlp.down.register_forward_pre_hook(lambda module, inputs: round_in_secret(module, (), inputs[0]))
    assert_close(gradients(gpt, "triton"), gradients(gpt, "torch"))


def test_a_replaced_low_rank_sum_takes_effect_with_a_note(first_use, monkeypatch):
    gpt = lora_gpt()
    monkeypatch.setattr(lora, "add_low_rank", lambda y, x, A, B, scale: y + (x @ A.T).tanh() @ B.T)
    with pytest.warns(match="low_rank kernel steps aside: lora.py has changed"):
        assert_close(gradients(gpt, "triton"), gradients(gpt, "torch"))
