"""Triton = PyTorch on caches that round, forget or evict."""

import math
from dataclasses import replace

import pytest
import torch
from answered import answered_by
from tiny import DEVICE, assert_close, tiny_gpt, tokens

pytest.importorskip("triton")

from litmodel import buffers
from litmodel.caches.settings import CacheSettings
from litmodel.kernels.attention import decode
from litmodel.kernels.attention.triton import with_triton as attend
from litmodel.kernels.ragged import batch_of
from litmodel.kernels.rope.triton import with_triton as rotate
from litmodel.model import KVCache, attention, rotate_and_cache
from litmodel.spans import Received, Windowed
from litmodel.workbench.compile_only import TARGETS

BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8


def normal(*shape):
    return torch.randn(*shape, device=DEVICE)


def in_an_arena(x):
    """The same tensor, with padding behind each slot, and other layers' bytes (all NaN) between its rows."""
    rows, n_groups, row_length, width = x.shape
    shape = rows, 3, n_groups, row_length, (width + 4) * x.element_size()
    return torch.full(shape, -1, dtype=INT8, device=DEVICE).view(x.dtype)[:, 1, :, :, :width].copy_(x)


def cached(new, lengths, dtype, head_size=16, page_size=None, window=None):
    """k, v and a batch. There is NaN in every slot that no query may read."""
    row_length = page_size or max(lengths) + 3
    n_pages = math.ceil(max(lengths) / row_length)
    kv = normal(2, len(lengths), 2, n_pages * row_length, head_size)
    for sequence, (n, length) in enumerate(zip(new, lengths, strict=True)):
        kv[:, sequence, :, length:] = math.nan
        kv[:, sequence, :, : max(0, length - n - window + 1) if window else 0] = math.nan
    kv, table = kv.unflatten(3, (n_pages, -1)).transpose(2, 3).flatten(1, 2), None
    if page_size:
        order = torch.randperm(kv.size(1), device=DEVICE)
        kv, table = kv[:, order], order.argsort().view(-1, n_pages)
    k, v = (in_an_arena(buffers.encode(x, dtype)) for x in kv)
    return k, v, batch_of(DEVICE, new, lengths, kv_cache=KVCache([k], [v]), page_table=table)


def check_attention(q, k, v, batch, window=None, softcap=None, sinks=None):
    """In 16 bits, the weights and the result are each rounded once."""
    y = attend(q, k, v, batch, 0.3, window, softcap, sinks, None, None)
    expected = attention.reference(q.double(), k, v, replace(batch, received=None), 0.3, window, softcap, sinks)
    tolerance = 1e-5 if q.dtype == FP32 else torch.finfo(q.dtype).eps
    assert y.dtype == q.dtype
    torch.testing.assert_close(y.double(), expected, rtol=tolerance, atol=tolerance * expected.abs().max().item() / 2)


@pytest.fixture
def split_keys(monkeypatch):
    monkeypatch.setattr(decode, "hardware", lambda device: TARGETS["sm_89"]._replace(multiprocessors=4))


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "head_size", "page_size"),
    [
        (FP32, INT8, 20, None),
        (BF16, INT8, 80, 12),
        (FP16, INT8, 16, 12),
        (FP32, BF16, 16, 12),
        (FP16, BF16, 16, None),
        (BF16, FP16, 16, None),
    ],
    ids=str,
)
def test_both_kernels_read_a_cache_of_another_dtype(dtype, cache_dtype, head_size, page_size):
    k, v, batch = cached([9, 2], [80, 37], cache_dtype, head_size, page_size)
    check_attention(normal(11, 2, head_size).to(dtype), k, v, batch, softcap=1.5 if page_size else None)


@pytest.mark.parametrize("cache_dtype", [INT8, FP16], ids=str)
def test_keys_with_a_huge_channel_are_not_rounded_to_bf16(cache_dtype):
    k, v, batch = cached([1], [30], FP32)
    k[..., 0] += 100
    k, v = buffers.encode(k, cache_dtype), buffers.encode(v, cache_dtype)
    check_attention(normal(1, 4, 16).add(2).to(BF16), k, v, batch)


def test_small_values_in_int8_do_not_vanish_in_fp16():
    k, _, batch = cached([1], [100], INT8)
    v = buffers.encode(2e-4 * (2 + normal(1, 2, 103, 16)), INT8)
    check_attention(normal(1, 2, 16).half(), k, v, batch)


def test_int8_keys_that_are_the_values_too(split_keys):
    k, _, batch = cached([1], [70], INT8, head_size=48, page_size=16)
    check_attention(normal(1, 4, 48), k, k, batch)


def test_an_int8_cache_whose_scales_are_not_aligned_is_declined():
    k, v, batch = cached([1], [5], INT8, head_size=18)
    x = normal(1, 2, 18)
    assert attend(x, k, v, batch, 0.3, None, None, None, None, None) is None
    assert rotate(x, x, x, None, False, 0, batch) is None


def test_pages_that_have_left_the_window_are_not_read(split_keys):
    k, v, batch = cached([11, 3, 1], [90, 50, 70], FP32, page_size=8, window=13)
    check_attention(normal(15, 2, 16), k, v, replace(batch, windowed=Windowed(13, 8)), window=13)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "pairs", "interleaved"),
    [
        (FP32, INT8, 12, False),
        (BF16, INT8, 5, True),
        (FP16, INT8, 0, False),
        (BF16, FP16, 12, False),
        (FP16, BF16, 5, True),
        (FP32, BF16, 12, False),
    ],
    ids=str,
)
def test_a_write_gives_the_bits_that_encode_does(dtype, cache_dtype, pairs, interleaved):
    k, v = normal(2, 6, 3, 24).to(dtype)
    k[0, 0], v[0, 1] = 0, 0
    v[1] = torch.arange(-12, 12) + 0.5  # with a scale of 1, each lies halfway between two codes
    v[1, :, 0] = 127
    rope = tuple(normal(2, 6, 1, pairs).to(dtype)) if pairs else None
    ours, theirs = ([in_an_arena(buffers.encode(x, cache_dtype)) for x in torch.ones(2, 4, 3, 5, 24)] for _ in range(2))
    slots = tuple(torch.tensor([[3, 0, 1, 1, 2, 3], [4, 0, 2, 3, 1, 0]], device=DEVICE))
    batch = batch_of(DEVICE, [6], kv_cache=KVCache([ours[0]], [ours[1]]), cache_slots=slots)
    rotated, *_ = rotate(k, k, v, rope, interleaved, 0, batch)  # the keys are the queries too
    KVCache([theirs[0]], [theirs[1]]).write(0, slots, rotated, v)
    assert all(map(torch.equal, ours, theirs))


def test_a_nan_is_still_one_in_int8():
    x, cache = normal(1, 1, 16), torch.zeros(1, 1, 1, 20, dtype=INT8, device=DEVICE)
    x[..., 3] = math.nan
    slots = tuple(torch.zeros(2, 1, dtype=torch.long, device=DEVICE))
    rotate(x, x, x, None, False, 0, batch_of(DEVICE, [1], kv_cache=KVCache([cache], [cache]), cache_slots=slots))
    assert buffers.decode(cache).isnan().all()


def check_received(q, k, v, batch, first_query, softcap=None, sinks=None):
    totals = 1 + torch.rand(*k.shape[:3], 1, device=DEVICE)
    ours, theirs = Received(in_an_arena(totals), first_query), Received(totals.clone(), first_query)
    check_attention(q, k, v, replace(batch, received=ours), softcap=softcap, sinks=sinks)
    attention.reference(q.double(), k, v, replace(batch, received=theirs), 0.3, None, softcap, sinks)
    assert not torch.equal(theirs.totals, totals)
    assert_close(ours.totals, theirs.totals)


def test_received_restarts_at_the_first_query_and_is_left_alone_before_it():
    k, v, batch = cached([1, 1, 1], [35, 36, 37], FP32)
    check_received(normal(3, 6, 16), k, v, batch, first_query=35, sinks=2 + normal(6))


def test_received_with_split_keys(split_keys):
    k, v, batch = cached([1], [70], INT8, page_size=12)
    check_received(normal(1, 4, 16), k, v, batch, first_query=0, softcap=1.5, sinks=2 + normal(4))


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "first_query"), [(FP32, FP32, 0), (BF16, INT8, 38), (FP32, BF16, 38)], ids=str
)
def test_received_in_a_ragged_batch(dtype, cache_dtype, first_query):
    k, v, batch = cached([14, 0, 3, 9], [45, 7, 43, 9], cache_dtype, page_size=12)
    check_received(normal(26, 6, 16).to(dtype), k, v, batch, first_query, softcap=1.5)


def test_received_from_queries_in_any_order():
    k, v, batch = cached([4], [50], FP32)
    batch = replace(batch, input_pos=torch.tensor([20, 49, 3, 33], device=DEVICE))
    check_received(normal(4, 2, 16), k, v, batch, first_query=10)


def test_padding_rows_may_share_a_page():
    k, v, batch = cached([1, 1, 1], [9, 1, 1], FP32, page_size=12)
    batch.page_table[2] = batch.page_table[1]
    ours, theirs = (Received(torch.ones_like(k[..., :1]), 0) for _ in range(2))
    q, row = normal(3, 2, 16), batch.page_table[0, 0]
    attend(q, k, v, replace(batch, received=ours), 0.3, None, None, None, None, None)
    attention.reference(q, k, v, replace(batch, received=theirs), 0.3, None, None)
    assert_close(ours.totals[row], theirs.totals[row])


def logits_in_chunks(gpt, idx, sizes):
    """A chunk is cut short where the cache must evict."""
    cache, logits, start = gpt.make_kv_cache(len(idx), idx.size(1)), [], 0
    for size in sizes:
        positions = torch.arange(start, start := start + min(size, cache.make_room(start)), device=DEVICE)
        logits.append(gpt(idx[:, positions], positions, kv_cache=cache))
    return torch.cat(logits, dim=1)


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"sliding_window": 5}, {}),
        ({"sliding_window": 5}, {"kv_dtype": "int8"}),
        ({"kv_latent_size": 16, "head_size": 8}, {"kv_dtype": "int8"}),
        ({}, {"cache": "h2o", "budget": 24}),
        ({"attention_sinks": True}, {"cache": "snapkv", "budget": 24, "kv_dtype": "int8"}),
    ],
    ids=str,
)
def test_a_whole_model(changes, settings):
    gpt, idx = tiny_gpt(n_layer=1, latent_key_size=8, latent_value_size=8, **changes), tokens(1, 40)
    CacheSettings.read(**settings).apply_to(gpt)
    expected = logits_in_chunks(gpt, idx, [20, 3, 1, 10, 1, 1])
    with answered_by("triton", attention, rotate_and_cache):
        assert_close(logits_in_chunks(gpt, idx, [20, 3, 1, 10, 1, 1]), expected)
