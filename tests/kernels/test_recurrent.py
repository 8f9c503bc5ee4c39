"""The kernels of the recurrent layers. Their edge cases are checked with the others', in tests/workbench."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from tiny import DEVICE, assert_close, tiny_gpt, tokens
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from litmodel import GPT, Config, KVCache
from litmodel.errors import LitModelError
from litmodel.kernels import dispatch, recurrent
from litmodel.kernels.cpu.replay import CpuGraph
from litmodel.kernels.dispatch import Kernels, Unchecked
from litmodel.kernels.probes import batch_with
from litmodel.layers.delta_net import delta_rule
from litmodel.layers.short_conv import causal_conv
from litmodel.model import Batch

SIZES = {"delta_key_heads": 1, "delta_key_size": 12, "delta_value_size": 10}
kinds = pytest.mark.parametrize("kind", ["delta_net", "short_conv"])


@pytest.fixture(params=["torch", "fallback", "native", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    if request.param == "native" and DEVICE != "cpu":
        pytest.skip("the tensors are on the GPU")
    return request.param


def batch_of(backend, new, starts=None):
    """With `starts`, it has a cache. A back end that leaves the work to the source raises."""
    ranges = [range(start, start + n) for start, n in zip(starts or [0] * len(new), new, strict=True)]
    return batch_with(
        Kernels() if backend == "torch" else Unchecked(backend),
        input_pos=torch.tensor([position for each in ranges for position in each], device=DEVICE),
        input_pos_maxp1=torch.tensor([each.stop for each in ranges], device=DEVICE),
        cu_seqlens=torch.tensor([0, *accumulate(new)], device=DEVICE),
        kv_cache=starts and KVCache([], []),
        decoding=bool(starts) and set(new) == {1},
    )


def over_a_chunk(backend):
    return 20 if backend == "triton" else 70


def delta_inputs(n, heads=2):
    q, k = torch.randn(2, n, 1, 12, device=DEVICE)
    decay, beta = torch.rand(2, n, heads, device=DEVICE)
    return [q, k, torch.randn(n, heads, 10, device=DEVICE), -decay / 8, beta]


def by_transformers(function, *inputs, memory=None):
    options = {"initial_state": memory, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    y, memory = function(*(x[None] for x in inputs), **options)
    return y[0], memory


def recurrent_gpt(kind, kernels):
    return tiny_gpt(kernels, recurrent=kind, n_layer=1, block_size=128, conv_bias=True, **SIZES)


def dirty_cache(model, rows):
    cache = model.make_kv_cache(rows, 128)
    for state in cache.states[0]:
        state.fill_(torch.nan)
    return cache


def test_a_prompt_and_then_a_step_equal_transformers(backend):
    n = over_a_chunk(backend)
    inputs, memory = delta_inputs(n + 1), torch.randn(1, 2, 12, 10, device=DEVICE)
    prompt, step = zip(*(x.split(n) for x in inputs), strict=True)
    y, after_prompt = by_transformers(qwen.torch_chunk_gated_delta_rule, *prompt, memory=memory)
    assert_close((delta_rule(*prompt, memory, batch_of(backend, [n], [3])), memory), (y, after_prompt))
    y, after_step = by_transformers(qwen.torch_recurrent_gated_delta_rule, *step, memory=after_prompt)
    assert_close((delta_rule(*step, memory, batch_of(backend, [1], [n + 3])), memory), (y, after_step))


def test_packed_gradients_equal_those_of_transformers_for_each_row(backend):
    if backend == "native":
        pytest.skip("the CPU kernels have no backward pass")
    lengths = [3, over_a_chunk(backend)]
    inputs = [x.requires_grad_() for x in delta_inputs(sum(lengths))]
    rows = zip(*(x.split(lengths) for x in inputs), strict=True)
    theirs = torch.cat([by_transformers(qwen.torch_chunk_gated_delta_rule, *row)[0] for row in rows])
    ours, dy = delta_rule(*inputs, None, batch_of(backend, lengths)), torch.randn_like(theirs)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, inputs, dy), torch.autograd.grad(theirs, inputs, dy))


def test_one_key_that_is_written_again_and_again_keeps_the_gradients_right(backend):
    if backend == "native":
        pytest.skip("the CPU kernels have no backward pass")
    n = over_a_chunk(backend)
    q, k, v, decay, beta = delta_inputs(n, heads=1)
    inputs = [x.requires_grad_() for x in (q, k[:1].repeat(n, 1, 1), v, decay / 100, 1 - beta / 10)]
    theirs, _ = by_transformers(qwen.torch_recurrent_gated_delta_rule, *inputs)
    ours, dy = delta_rule(*inputs, None, batch_of(backend, [n])), torch.randn_like(theirs)
    assert_close(torch.autograd.grad(ours, inputs, dy), torch.autograd.grad(theirs, inputs, dy))


def test_the_convolution_equals_transformers(backend):
    if backend == "fallback":
        pytest.skip("the source is PyTorch's own convolution already")
    x, weight, bias = (torch.randn(shape, device=DEVICE) for shape in [(9, 21), (21, 1, 4), (21,)])
    past, chunks = torch.full((1, 3, 21), torch.nan, device=DEVICE), [(0, 2), (2, 3), (3, 8), (8, 9)]
    ours = [causal_conv(x[a:b], weight, bias, past, batch_of(backend, [b - a], [a])) for a, b in chunks]
    assert_close(torch.cat(ours), qwen.causal_conv1d_fn(x.T[None], weight[:, 0], bias)[0].T)
    assert torch.equal(past[0], x[-3:])


@kinds
@torch.no_grad()
def test_packed_and_cached_both_equal_each_sequence_alone(kind, kernels):
    model, rows = recurrent_gpt(kind, "torch"), [tokens(n) for n in (40, 3, 7)]
    alone = [model(row[None])[0] for row in rows]
    model.kernels = kernels
    packed = model(torch.cat(rows)[None], cu_seqlens=torch.tensor([0, 40, 43, 43, 50], device=DEVICE))
    assert_close(packed[0], torch.cat(alone))

    cache, state_rows = dirty_cache(model, 4), torch.tensor([3, 0, 2], device=DEVICE)
    for ranges in ([(0, 20), (0, 0), (0, 1)], [(20, 39), (0, 2), (1, 6)], [(39, 40), (2, 3), (6, 7)]):
        own = [torch.arange(*each, device=DEVICE) for each in ranges]
        idx, expected = (torch.cat([x[at] for x, at in zip(xs, own, strict=True)]) for xs in (rows, alone))
        if len(idx) == 3:
            logits = model(idx[:, None], torch.stack(own), kv_cache=cache, state_rows=state_rows)
        else:
            bounds = torch.tensor([0, *accumulate(map(len, own))], device=DEVICE)
            logits = model(idx[None], torch.cat(own), kv_cache=cache, cu_seqlens=bounds, state_rows=state_rows)
        assert_close(logits.flatten(0, 1), expected)
    assert all(state[1].isnan().all() for state in cache.states[0])


@kinds
def test_training_gives_the_gradients_of_the_source(kind, kernels):
    model, idx, dy = recurrent_gpt(kind, "torch").requires_grad_(), tokens(2, 9), torch.randn(2, 9, 61, device=DEVICE)
    expected = torch.autograd.grad(model(idx), list(model.parameters()), dy)
    model.kernels = kernels
    for ours, theirs in zip(torch.autograd.grad(model(idx), list(model.parameters()), dy), expected, strict=True):
        assert_close(ours / theirs.abs().max(), theirs / theirs.abs().max())  # they differ widely in size


@kinds
@torch.inference_mode()
def test_a_replay_on_the_cpu_follows_the_tokens_the_positions_and_the_rows(kind):
    model, idx = recurrent_gpt(kind, "torch").cpu(), tokens(2, 4).cpu()
    expected, cache = model(idx), dirty_cache(model, 2)
    model.kernels = "native"
    token, position, row = torch.zeros(3, 1, dtype=torch.long)
    model(token[None], position, kv_cache=cache, state_rows=row)  # the kernels are checked on first use
    with CpuGraph() as graph:
        logits = model(token[None], position, kv_cache=cache, state_rows=row)
    for t in range(4):
        for sequence in range(2):
            token[0], position[0], row[0] = idx[sequence, t], t, sequence
            graph.replay()
            assert_close(logits[0, 0], expected[sequence, t])
    row[0] = 2
    with pytest.raises(LitModelError, match="row 2"):
        graph.replay()


@kinds
@pytest.mark.parametrize(
    ("state_rows", "cause"),
    [(None, "states for 2"), ([0, 1], "each of the 3"), ([0, 1, 2], "row 2"), ([0, 1, -1], "-1")],
)
def test_a_row_that_the_cache_lacks_is_refused(kind, state_rows, cause):
    model = recurrent_gpt(kind, "auto").cpu()
    cache, state_rows = model.make_kv_cache(3, 8, n_states=2), state_rows and torch.tensor(state_rows)
    with pytest.raises(LitModelError, match=cause):
        model(tokens(3, 2).cpu(), kv_cache=cache, state_rows=state_rows)


@pytest.mark.parametrize("new", [[1, 1], [3, 2]], ids=["decode", "prefill"])
def test_on_a_gpu_a_row_that_the_cache_lacks_touches_no_memory(new):
    """The host cannot look at the rows there, so this calls the kernels as they would be called."""
    conv = pytest.importorskip("litmodel.kernels.conv")
    batch = replace(batch_of("triton", new, [5, 5]), state_rows=torch.tensor([-1, 2], device=DEVICE))
    memory, past = torch.zeros(4, 2, 12, 10, device=DEVICE), torch.zeros(4, 3, 8, device=DEVICE)
    recurrent.with_triton(*delta_inputs(sum(new)), memory[1:3], batch)
    conv.causal_conv(past.new_ones(sum(new), 8), past.new_ones(8, 1, 4), None, past[1:3], batch)
    assert not memory.any() and not past.any()


@pytest.mark.parametrize(
    ("n_tokens", "expected"),
    [(1, ["conv", "step"]), (2048, ["conv", "rms_norm", "rms_norm", "prepare", "scan"])],
    ids=["decode", "prefill"],
)
@torch.no_grad()
def test_a_layer_never_syncs_and_has_nothing_baked_in(n_tokens, expected, monkeypatch):
    """Meta tensors have no values, so no position or row can reach the host, a grid or a scalar."""
    triton, launched = pytest.importorskip("triton"), []
    with torch.device("meta"):
        model = GPT(Config(n_layer=1, n_embd=64, n_head=16, recurrent="delta_net", delta_value_heads=48))
    model.to("meta", torch.bfloat16).kernels = "torch"  # for the RoPE tables, which are no part of this layer
    idx, rows = (torch.empty(shape, dtype=torch.long, device="meta") for shape in [(1, n_tokens), (1,)])
    batch = replace(Batch.gather(model, idx, idx, kv_cache=model.make_kv_cache(4, 8)), state_rows=rows)
    batch = replace(batch, kernels=Kernels.choose("triton", idx.device))
    x = torch.empty(n_tokens, 64, dtype=torch.bfloat16, device="meta")
    with pytest.importorskip("litmodel.kernels.compile_only").compile_for("sm_90"), monkeypatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", lambda kernel, *_, **__: launched.append(kernel.__name__))
        model.blocks[0].attn(x, batch)
    assert launched == [f"{name}_kernel" for name in [*expected, "rms_norm"]]

    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):  # so the check can fail
        model.blocks[0].attn(x, replace(batch, kernels=Kernels()))


def test_the_chunks_keep_only_their_inputs_and_one_memory_each():
    inputs, kept = [x.requires_grad_() for x in delta_inputs(256)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda _: None):
        delta_rule(*inputs, None, batch_of("fallback", [256]))
    assert 0 < sum(kept) <= sum(x.numel() for x in inputs) + 4 * (2 * 12 * 10)


def test_autocast_does_not_round_the_chunks():
    inputs = delta_inputs(70)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours = delta_rule(*inputs, None, batch_of("fallback", [70]))
    assert_close(ours, delta_rule(*inputs, None, batch_of("torch", [70])))


def test_a_replaced_function_takes_effect(first_use, monkeypatch):
    model, idx = recurrent_gpt("delta_net", "auto"), tokens(1, 5)
    before = model(idx)
    monkeypatch.setattr("litmodel.layers.delta_net.unit_length", torch.tanh)
    with pytest.warns(UserWarning, match="unit_length in layers/delta_net.py has changed"):
        after = model(idx)
    model.kernels = "torch"
    assert_close(after, model(idx))
    assert not torch.allclose(after, before, atol=1e-3)


@pytest.mark.parametrize("name", ["causal_conv", "delta_rule"])
def test_a_kernel_that_leaves_the_state_as_it_was_fails_its_probe(name, first_use, monkeypatch):
    kernel = dispatch.OPERATIONS[name].function("native")
    monkeypatch.setattr(f"litmodel.kernels.cpu.recurrent.{name}", lambda *x: kernel(*x[:-2], x[-2].clone(), x[-1]))
    model = recurrent_gpt("delta_net", "native").cpu()
    with pytest.raises(LitModelError, match=f"{name} kernel steps aside: on cpu it differs"):
        model(tokens(1, 5).cpu(), kv_cache=model.make_kv_cache(1, 8))
