"""Triton = PyTorch for attention, in the corners that the workbench's cases leave out."""

import math
from itertools import accumulate

import pytest
import torch
from answered import answered_by
from tiny import DEVICE, tiny_gpt, tokens

pytest.importorskip("triton")

from litmodel import LitModelError
from litmodel.kernels.attention import decode, flash
from litmodel.kernels.attention.decode import decode_attention
from litmodel.kernels.attention.prefill import prefill_attention
from litmodel.kernels.ragged import batch_of
from litmodel.model import KVCache, attention
from litmodel.ops import backends
from litmodel.workbench.compile_only import TARGETS


def assert_close(actual, expected, roundings=2):
    """The reference is fp64. In 16 bits, the weights and the result are each rounded once, by at most eps / 2."""
    tolerance = 1e-5 if actual.dtype == torch.float32 else roundings * torch.finfo(actual.dtype).eps / 2
    scale = expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance * scale / 2)


def ints(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def boundaries(lengths, dtype=torch.int64):
    return ints([0, *accumulate(lengths)], dtype)


def reference(q, k, v, cu_seqlens, input_pos=None, maxp1=None, *, scale, window=None, softcap=None, sinks=None):
    in_cache = {"input_pos": input_pos, "input_pos_maxp1": maxp1, "kv_cache": KVCache([k], [v])} if k.ndim == 4 else {}
    batch = batch_of(q.device, cu_seqlens.diff().tolist(), **in_cache)
    return attention.reference(q.double(), k.double(), v.double(), batch, scale, window, softcap, sinks)


def fused_qkv(n_tokens, n_head, n_groups, head_size, dtype):
    qkv = torch.randn(n_tokens, n_head + 2 * n_groups, head_size, device=DEVICE).to(dtype)
    return qkv.split([n_head, n_groups, n_groups], dim=1)


def dense_cache(lengths, n_groups, head_size, dtype):
    """Keys and values with NaN in every unused slot."""
    kv = torch.randn(2, len(lengths), n_groups, max(lengths) + 9, head_size, device=DEVICE).to(dtype)
    for row, length in enumerate(lengths):
        kv[:, row, :, length:] = math.nan
    return kv[0], kv[1]


def check_with_gradients(q, k, v, cu_seqlens, **rule):
    ours, theirs = [x.detach().requires_grad_() for x in (q, k, v)], [x.double().requires_grad_() for x in (q, k, v)]
    y, expected = prefill_attention(*ours, cu_seqlens, **rule), reference(*theirs, cu_seqlens, **rule)
    assert y.is_contiguous() and y.dtype == q.dtype
    assert_close(y, expected)
    dy = torch.randn_like(y)
    gradients, expected_gradients = torch.autograd.grad(y, ours, dy), torch.autograd.grad(expected, theirs, dy.double())
    # On one scale, as in a fused qkv: dq alone cancels to 0 where a query has one key. The saved y is a third rounding.
    assert_close(torch.cat(gradients, dim=1), torch.cat(expected_gradients, dim=1), roundings=3)


def check_decode(q, k, v, lengths, n_splits=None, **rule):
    maxp1 = ints(lengths)
    y = decode_attention(q, k, v, maxp1 - 1, maxp1, n_splits=n_splits, **rule)
    assert_close(y, reference(q, k, v, boundaries([1] * len(q)), maxp1 - 1, maxp1, **rule))
    return y


@pytest.mark.parametrize("window", [1, 31, 32, 33, 64, 65])
def test_windows_at_the_size_of_a_tile(window):
    check_with_gradients(*fused_qkv(100, 1, 1, 16, torch.float32), boundaries([100]), scale=0.3, window=window)


@pytest.mark.parametrize("window", [None, 40])
def test_positions_in_any_order_and_past_a_shared_input_pos_maxp1(window):
    where = boundaries([4, 3]), ints([90, 2, 65, 33, 40, 41, 0]), ints(80).expand(2)
    q, (k, v) = fused_qkv(7, 2, 1, 16, torch.float32)[0], dense_cache([80, 42], 1, 16, torch.float32)
    rule = {"scale": 0.3, "window": window}
    assert_close(prefill_attention(q, k, v, *where, **rule), reference(q, k, v, *where, **rule))
    where = ints([90, 41]), ints(80).expand(2)
    assert_close(decode_attention(q[:2], k, v, *where, **rule), reference(q[:2], k, v, ints([0, 1, 2]), *where, **rule))


def test_decode_with_many_splits_and_scores_that_would_overflow():
    q, (k, v) = fused_qkv(1, 2, 1, 16, torch.float32)[0], dense_cache([700], 1, 16, torch.float32)
    check_decode(q.round(), k.round(), v, [700], n_splits=40, scale=8 * math.log(2))


@pytest.mark.parametrize("n_splits", [1, 3])
def test_a_padding_row_gives_zeros(n_splits):
    q, (k, v) = fused_qkv(2, 2, 1, 16, torch.float32)[0], dense_cache([0, 1], 1, 16, torch.float32)
    y = decode_attention(q, k, v, ints([0, 0]), ints([0, 1]), scale=0.3, n_splits=n_splits)
    assert_close(y, torch.stack((torch.zeros_like(q[0]), v[1, :, 0].expand(2, 16))).double())


@pytest.mark.parametrize(
    ("n_head", "n_groups", "head_size", "dtype"),
    [
        (14, 2, 24, torch.float32),
        (48, 1, 64, torch.float32),
        (48, 1, 64, torch.bfloat16),
        (7, 1, 80, torch.float16),
        (2, 2, 96, torch.bfloat16),
        (2, 1, 128, torch.float32),
        (2, 1, 256, torch.bfloat16),
        (2, 1, 256, torch.float32),
        (1, 1, 512, torch.bfloat16),
    ],
    ids=str,
)
def test_odd_head_sizes_and_groups(n_head, n_groups, head_size, dtype):
    n_tokens = 3 if n_head > 7 else 37
    q, k, v = fused_qkv(n_tokens, n_head, n_groups, head_size, dtype)
    check_with_gradients(q, k, v, boundaries([n_tokens]), scale=head_size**-0.5)
    check_decode(q[:1], *dense_cache([70], n_groups, head_size, dtype), [70], n_splits=2, scale=head_size**-0.5)


def test_strides_are_honoured():
    q, k, v = fused_qkv(9, 4, 2, 64, torch.float32)
    head_first = k.transpose(0, 1).contiguous().transpose(0, 1)
    check_with_gradients(q[..., :50], head_first[..., :50], v[..., 7:57], boundaries([4, 5]), scale=0.2)
    k, v = dense_cache([9, 5], 2, 64, torch.float32)
    slot_first = v.transpose(1, 2).contiguous().transpose(1, 2)
    check_decode(q[::5, :, :50], k[..., :50], slot_first[..., :50], [9, 5], scale=0.2)


def test_the_gradient_of_a_sum_has_strides_of_zero():
    q, k, v = fused_qkv(9, 2, 1, 16, torch.float32)
    q = q.clone().requires_grad_()
    ours, theirs = (
        torch.autograd.grad(function(q, k, v, boundaries([9]), scale=0.3).sum(), q)[0]
        for function in (prefill_attention, reference)
    )
    assert_close(ours, theirs.double())


@pytest.mark.parametrize("far_axis", [0, 1, 2], ids=["row", "head", "slot"])
def test_offsets_past_two_to_the_31(far_axis):
    """Each stride fits 32 bits, but twice it does not. Memory that is never touched costs a CPU nothing."""
    strides = [144, 48, 16, 1]
    strides[far_axis] = 2**30
    try:
        k = torch.empty(2**31 + 1024, dtype=torch.float16, device=DEVICE).as_strided((3, 3, 3, 16), strides)
    except RuntimeError:
        pytest.skip("needs 4 GB of address space")
    k.copy_(torch.randn(3, 3, 3, 16))
    q, maxp1 = fused_qkv(3, 3, 3, 16, torch.float16)[0], ints([3, 3, 3], torch.int32)
    y = check_decode(q, k, k, [3, 3, 3], scale=0.3).double()
    table = ints([[0], [1], [2]], torch.int32)
    assert_close(decode_attention(q, k, k, maxp1 - 1, maxp1, table, scale=0.3), y)
    assert_close(prefill_attention(q, k, k, boundaries([1, 1, 1], torch.int32), maxp1 - 1, maxp1, scale=0.3), y)
    if far_axis < 2:
        check_with_gradients(k[:, :, 0], k[:, :, 1], k[:, :, 2], boundaries([3], torch.int32), scale=0.3)


def test_a_gradient_through_a_cache_is_refused_not_dropped():
    q, (k, v) = torch.randn(1, 2, 16, device=DEVICE, requires_grad=True), dense_cache([3], 1, 16, torch.float32)
    where = ints([2]), ints([3])
    for y in decode_attention(q, k, v, *where, scale=1), prefill_attention(q, k, v, ints([0, 1]), *where, scale=1):
        with pytest.raises(LitModelError, match="no gradient through a KV cache"):
            y.sum().backward()


def test_sinks_in_half_precision_that_take_all_of_the_weight_or_none():
    q, k, v = fused_qkv(9, 4, 1, 16, torch.bfloat16)
    sinks = torch.tensor([-math.inf, 1, 2, 200], dtype=q.dtype, device=DEVICE, requires_grad=True)
    exact = sinks.double()
    y = prefill_attention(q, k, v, boundaries([9]), scale=0.3, sinks=sinks)
    expected = reference(q, k, v, boundaries([9]), scale=0.3, sinks=exact)
    assert_close(y, expected)
    (ours,), (theirs,) = torch.autograd.grad(y, sinks, q), torch.autograd.grad(expected, exact, q.double())
    assert_close(ours, theirs, roundings=3)
    check_decode(q[:1], *dense_cache([70], 1, 16, q.dtype), [70], n_splits=3, scale=0.3, sinks=sinks.detach())


def test_the_wrong_number_of_sinks_is_refused():
    q, k, v = fused_qkv(1, 2, 1, 16, torch.float32)
    with pytest.raises(LitModelError, match="each of the 2 heads, not 3"):
        prefill_attention(q, k, v, ints([0, 1]), scale=1, sinks=q.new_zeros(3))


def test_short_and_long_sequences_in_any_order_with_split_keys(monkeypatch):
    monkeypatch.setattr(decode, "hardware", lambda device: TARGETS["sm_89"]._replace(multiprocessors=8))
    new, lengths = [9, 3, 0, 8, 1], [50, 80, 1, 8, 70]
    positions = ints([*range(41, 50), 79, 2, 40, *range(8), 69])
    q, (k, v) = fused_qkv(21, 2, 1, 16, torch.float32)[0], dense_cache(lengths, 1, 16, torch.float32)
    batch, sinks = batch_of(DEVICE, new, lengths, kv_cache=KVCache([k], [v]), input_pos=positions), q.new_tensor([1, 3])
    with answered_by("triton", attention):
        y = attention(q, k, v, batch, 0.3, 45, None, sinks)
    assert_close(y, reference(q, k, v, boundaries(new), positions, ints(lengths), scale=0.3, window=45, sinks=sinks))


@pytest.mark.parametrize(
    ("head_size", "grad", "target", "limit"),
    [(584, False, "sm_90", 576), (576, True, "sm_90", 512), (512, False, "sm_75", 256)],
)
def test_a_head_too_wide_for_the_gpu_falls_back(head_size, grad, target, limit, first_use, monkeypatch):
    monkeypatch.setattr(flash, "hardware", lambda device: TARGETS[target])
    q, k, v = (x.clone().requires_grad_(grad) for x in fused_qkv(3, 1, 1, head_size, torch.float32))
    monkeypatch.setattr(backends, "backends_for", lambda choice, device: ("triton",))  # as "auto" means on a GPU
    with pytest.warns(match=f"falls back.*head sizes up to {limit}, not {head_size}"):
        y = attention(q, k, v, batch_of(DEVICE, [3]), 0.05, None, None)
    assert_close(y, reference(q, k, v, boundaries([3]), scale=0.05))


@pytest.mark.parametrize("changes", [{"attention_sinks": True}, {"kv_latent_size": 16, "head_size": 8}], ids=str)
def test_a_model_checks_a_few_guesses_as_it_would_without_a_cache(changes):
    gpt, idx = tiny_gpt(n_layer=1, n_head=2, latent_key_size=8, latent_value_size=8, **changes), tokens(2, 14)
    expected, cache, positions = gpt(idx), gpt.make_kv_cache(2, 14), ints(range(14))
    with answered_by("triton", attention):
        logits = [gpt(idx[:, part], positions[part], kv_cache=cache) for part in (slice(10), slice(10, 14))]
    assert_close(torch.cat(logits, dim=1), expected.double())


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one():
    q, k, v = (x.to("cuda:1") for x in fused_qkv(40, 2, 1, 16, torch.float32))
    with torch.cuda.device(0):
        check_with_gradients(q, k, v, boundaries([40]).to("cuda:1"), scale=0.3)
