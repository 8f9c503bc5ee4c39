"""The kernels of the recurrent layers. Their edge cases are checked with the others', in tests/workbench."""

from dataclasses import replace
from importlib.util import find_spec
from itertools import accumulate

import pytest
import torch
from answered import answered_by
from tiny import DEVICE, assert_close, tiny_gpt, tokens
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from litmodel import GPT, Config, KVCache, LitModelError, use_kernels
from litmodel.kernels import ragged
from litmodel.kernels.delta_rule import fallback
from litmodel.layers.delta_net import delta_rule
from litmodel.layers.short_conv import causal_conv
from litmodel.model import Batch

SIZES = {"delta_key_heads": 1, "delta_key_size": 12, "delta_value_size": 10}
kinds = pytest.mark.parametrize("kind", ["delta_net", "short_conv"])


def run(backend, op, *arguments):
    if backend == "fallback":  # it cannot be chosen by name
        return fallback.in_chunks(*arguments)
    with answered_by(backend, op):
        return op(*arguments)


def backends(*names):
    marks = {
        "native": pytest.mark.skipif(DEVICE != "cpu", reason="the tensors are on the GPU"),
        "triton": pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed"),
    }
    return pytest.mark.parametrize("backend", [pytest.param(name, marks=marks.get(name, ())) for name in names])


def batch_of(new, starts=None):
    """With `starts`, it has a cache."""
    no_heads = [torch.empty(len(new), 0, 128, 0, device=DEVICE)]
    lengths = starts and [start + n for start, n in zip(starts, new, strict=True)]
    return ragged.batch_of(DEVICE, new, lengths, kv_cache=starts and KVCache(no_heads, no_heads))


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


@backends("torch", "fallback", "native", "triton")
def test_a_prompt_and_then_a_step_equal_transformers(backend):
    n = over_a_chunk(backend)
    inputs, memory = delta_inputs(n + 1), torch.randn(1, 2, 12, 10, device=DEVICE)
    prompt, step = zip(*(x.split(n) for x in inputs), strict=True)
    y, after_prompt = by_transformers(qwen.torch_chunk_gated_delta_rule, *prompt, memory=memory)
    assert_close((run(backend, delta_rule, *prompt, memory, batch_of([n], [3])), memory), (y, after_prompt))
    y, after_step = by_transformers(qwen.torch_recurrent_gated_delta_rule, *step, memory=after_prompt)
    assert_close((run(backend, delta_rule, *step, memory, batch_of([1], [n + 3])), memory), (y, after_step))


@backends("torch", "fallback", "triton")
def test_packed_gradients_equal_those_of_transformers_for_each_row(backend):
    lengths = [3, over_a_chunk(backend)]
    inputs = [x.requires_grad_() for x in delta_inputs(sum(lengths))]
    rows = zip(*(x.split(lengths) for x in inputs), strict=True)
    theirs = torch.cat([by_transformers(qwen.torch_chunk_gated_delta_rule, *row)[0] for row in rows])
    ours, dy = run(backend, delta_rule, *inputs, None, batch_of(lengths)), torch.randn_like(theirs)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, inputs, dy), torch.autograd.grad(theirs, inputs, dy))


@backends("torch", "fallback", "triton")
def test_one_key_that_is_written_again_and_again_keeps_the_gradients_right(backend):
    n = over_a_chunk(backend)
    q, k, v, decay, beta = delta_inputs(n, heads=1)
    inputs = [x.requires_grad_() for x in (q, k[:1].repeat(n, 1, 1), v, decay / 100, 1 - beta / 10)]
    theirs, _ = by_transformers(qwen.torch_recurrent_gated_delta_rule, *inputs)
    ours, dy = run(backend, delta_rule, *inputs, None, batch_of([n])), torch.randn_like(theirs)
    assert_close(torch.autograd.grad(ours, inputs, dy), torch.autograd.grad(theirs, inputs, dy))


@backends("torch", "native", "triton")
def test_the_convolution_equals_transformers(backend):
    x, weight, bias = (torch.randn(shape, device=DEVICE) for shape in [(9, 21), (21, 1, 4), (21,)])
    past, chunks = torch.full((1, 3, 21), torch.nan, device=DEVICE), [(0, 2), (2, 3), (3, 8), (8, 9)]
    ours = [run(backend, causal_conv, x[a:b], weight, bias, past, batch_of([b - a], [a])) for a, b in chunks]
    assert_close(torch.cat(ours), qwen.causal_conv1d_fn(x.T[None], weight[:, 0], bias)[0].T)
    assert torch.equal(past[0], x[-3:])


@kinds
@torch.no_grad()
def test_packed_and_cached_both_equal_each_sequence_alone(kind, kernels, unchecked):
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
def test_training_gives_the_gradients_of_the_reference(kind, kernels, unchecked):
    model, idx, dy = recurrent_gpt(kind, "torch").requires_grad_(), tokens(2, 9), torch.randn(2, 9, 61, device=DEVICE)
    expected = torch.autograd.grad(model(idx), list(model.parameters()), dy)
    model.kernels = kernels
    for ours, theirs in zip(torch.autograd.grad(model(idx), list(model.parameters()), dy), expected, strict=True):
        assert_close(ours / theirs.abs().max(), theirs / theirs.abs().max())  # they differ widely in size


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
    conv, delta = (pytest.importorskip(f"litmodel.kernels.{name}.triton") for name in ("causal_conv", "delta_rule"))
    batch = replace(batch_of(new, [5, 5]), state_rows=torch.tensor([-1, 2], device=DEVICE))
    memory, past = torch.zeros(4, 2, 12, 10, device=DEVICE), torch.zeros(4, 3, 8, device=DEVICE)
    delta.with_triton(*delta_inputs(sum(new)), memory[1:3], batch)
    conv.with_triton(past.new_ones(sum(new), 8), past.new_ones(8, 1, 4), None, past[1:3], batch)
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
    from litmodel.workbench.compile_only import compile_for

    with torch.device("meta"):
        model = GPT(Config(n_layer=1, n_embd=64, n_head=16, recurrent="delta_net", delta_value_heads=48))
    model.to("meta", torch.bfloat16)
    idx, rows = (torch.empty(shape, dtype=torch.long, device="meta") for shape in [(1, n_tokens), (1,)])
    batch = replace(Batch.gather(model, idx, idx, kv_cache=model.make_kv_cache(4, 8)), state_rows=rows)
    x = torch.empty(n_tokens, 64, dtype=torch.bfloat16, device="meta")
    with compile_for("sm_90"), use_kernels("triton"), monkeypatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", lambda kernel, *_, **__: launched.append(kernel.__name__))
        model.blocks[0].attn(x, batch)
    assert launched == [f"{name}_kernel" for name in [*expected, "rms_norm"]]

    with (
        pytest.raises((RuntimeError, NotImplementedError), match="meta"),
        use_kernels("torch"),
    ):
        model.blocks[0].attn(x, batch)


def test_the_chunks_keep_only_their_inputs_and_one_memory_each():
    inputs, kept = [x.requires_grad_() for x in delta_inputs(256)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda _: None):
        run("fallback", delta_rule, *inputs, None, batch_of([256]))
    assert 0 < sum(kept) <= sum(x.numel() for x in inputs) + 4 * (2 * 12 * 10)


def test_autocast_does_not_round_the_chunks():
    inputs = delta_inputs(70)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours = run("fallback", delta_rule, *inputs, None, batch_of([70]))
    assert_close(ours, run("torch", delta_rule, *inputs, None, batch_of([70])))


def test_a_replaced_function_takes_effect(first_use, monkeypatch):
    model, idx = recurrent_gpt("delta_net", "auto"), tokens(1, 5)
    before = model(idx)
    monkeypatch.setattr("litmodel.layers.delta_net.unit_length", torch.tanh)
    with pytest.warns(UserWarning, match="unit_length in delta_net.py has changed"):
        after = model(idx)
    model.kernels = "torch"
    assert_close(after, model(idx))
    assert not torch.allclose(after, before, atol=1e-3)


@pytest.mark.parametrize("op", [causal_conv, delta_rule], ids=lambda op: op.name)
def test_a_kernel_that_leaves_the_state_as_it_was_fails_the_check_on_first_use(op, first_use, monkeypatch):
    monkeypatch.setattr(op, "kernels", op.kernels)  # so the one below goes when the test ends

    @op.kernel("native")
    def forgetful(*arguments):
        *inputs, state, batch = arguments
        return op.reference(*inputs, state.clone(), batch)

    model = recurrent_gpt("delta_net", "native").cpu()
    with pytest.raises(LitModelError, match=f"{op.name} kernel falls back: on cpu its result differs"):
        model(tokens(1, 5).cpu(), kv_cache=model.make_kv_cache(1, 8))
