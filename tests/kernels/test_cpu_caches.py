"""The C kernels and SDPA on each kind of cache: rings, narrow dtypes, policies, and a cache with its own `read`."""

from functools import partial

import pytest
import torch
from answered import answered_by
from tiny import assert_close, tiny_gpt

from litmodel import KVCache, SamplingParams, generate
from litmodel.buffers import KV_DTYPES, Buffer, decode, encode
from litmodel.caches import POLICIES, CacheSettings
from litmodel.kernels.attention import shrink
from litmodel.kernels.ragged import batch_of
from litmodel.model import attention, rotate_and_cache
from litmodel.ops.arguments import tensors_in
from litmodel.ops.replay import CpuGraph
from litmodel.spans import Received, Windowed

PROMPT = torch.randint(61, (100,), generator=torch.Generator().manual_seed(0)).tolist()
LATENT = {"kv_latent_size": 20, "latent_key_size": 12, "latent_value_size": 10, "head_size": 8, "n_query_groups": 4}


def model_with(kv_dtype=None, cache=None, budget=None, **changes):
    model = tiny_gpt(block_size=128, **changes).cpu()
    CacheSettings.read(kv_dtype, cache, budget).apply_to(model)
    return model


@torch.no_grad()
def in_turns(model, kernels, ends=(3, 30, 31, 37, 49, 90, 91, 92, 100)):
    """The logits after each turn of a chat, and the cache. The turns take each route through the kernels."""
    model.kernels, cache = kernels, model.make_kv_cache(1, 128)
    for buffer in (*cache.k, *cache.v):
        buffer.fill_(-1 if buffer.dtype == torch.int8 else torch.nan)  # four bytes of -1 are a NaN too
    turns = zip((0, *ends), ends, strict=False)
    return torch.cat([generate.prefill(model, cache, PROMPT[:end], start) for start, end in turns]), cache


def with_c(model):
    with answered_by("native", attention, rotate_and_cache):
        return in_turns(model, "native")


@pytest.mark.parametrize("changes", [{}, {"attention_softcap": 1.5, "attention_sinks": True}], ids=["plain", "cap"])
def test_rings_give_the_logits_of_no_cache(changes):
    model = model_with(sliding_window=7, **changes)
    expected = model(torch.tensor([PROMPT]))[0, [2, 29, 30, 36, 48, 89, 90, 91, 99]]
    logits, cache = with_c(model)
    assert cache.k[0].size(2) < 30
    assert_close(logits, expected)


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 7}, LATENT], ids=["plain", "ring", "latent"])
@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
def test_a_narrow_cache_gives_the_logits_of_the_reference(kv_dtype, changes):
    """A number on the edge between two codes may round either way. So the measure is what rounding itself costs."""
    model = model_with(kv_dtype, **changes)
    (logits, cache), (expected, _) = with_c(model), in_turns(model, "torch")
    model.kv_dtype = None
    unrounded, _ = in_turns(model, "torch")
    assert cache.k[0].dtype == KV_DTYPES[kv_dtype]
    assert (logits - expected).norm() < (unrounded - expected).norm() / 5


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_keeps_the_same_tokens_as_in_the_reference(name):
    model = model_with(cache=name, budget=80, attention_sinks=True)
    (logits, cache), (expected, plain) = with_c(model), in_turns(model, "torch")
    assert_close(logits, expected)
    assert_close(cache.received, plain.received)
    assert cache.history.evicted_at > 0 and all(map(torch.equal, cache.positions.values(), plain.positions.values()))


@pytest.mark.parametrize("name", POLICIES)
def test_generating_under_a_policy(name):
    model = model_with(cache=name, budget=24)
    written = partial(generate.generate, model, PROMPT[:40], SamplingParams(max_new_tokens=20, temperature=1, seed=0))
    expected, model.kernels = torch.tensor(list(written())), "native"
    with answered_by("native", attention, rotate_and_cache):
        assert_close(torch.tensor(list(written())), expected)


@torch.no_grad()
def test_a_replayed_step_adds_up_what_keys_receive():
    """The sums start anew at slot 5, which comes after the step that is recorded."""
    q, (k, v), (totals, expected) = torch.randn(1, 4, 8), torch.randn(2, 1, 2, 40, 8), torch.ones(2, 1, 2, 40, 1)
    batch_at = partial(batch_of, "cpu", [1], kv_cache=KVCache([k], [v]))
    batch = batch_at([2], received=Received(totals, 5))
    with answered_by("native", attention):
        attention(q, k, v, batch, 0.3, None, None)
        with CpuGraph() as graph:
            y = attention(q, k, v, batch, 0.3, None, None)
    for length in range(3, 41):
        batch.input_pos.fill_(length - 1)
        batch.input_pos_maxp1.fill_(length)
        graph.replay()
        assert_close(y, attention.plain(q, k, v, batch_at([length], received=Received(expected, 5)), 0.3, None, None))
        assert_close(totals, expected)


def written_by_c(k, v, rope, dtype):
    """The cache, with a row for each token."""
    buffers = [encode(torch.zeros_like(k), dtype)[:, :, None] for _ in "kv"]
    slots = torch.arange(len(k)), torch.zeros(len(k), dtype=torch.long)
    batch = batch_of("cpu", [len(k)], kv_cache=KVCache(buffers[:1], buffers[1:]), cache_slots=slots)
    with answered_by("native", rotate_and_cache):
        return [x[:, :, 0] for x in rotate_and_cache(k, k, v, rope, False, 0, batch)[1:]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_rounded_as_pytorch_does(dtype):
    """Every value, every tie between two of them, and the floats on either side of those."""
    values = torch.arange(2**15, dtype=torch.int16).view(dtype).float()
    ties = torch.cat([values[:-1] + values.diff() / 2, torch.tensor([65520.0])])
    x = torch.cat([values, ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2)])
    x = torch.cat([x, -x]).view(-1, 2, 64)
    for stored in written_by_c(x, x, None, dtype):
        torch.testing.assert_close(stored, x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_int8_has_the_very_bytes_of_the_reference():
    sizes = 10.0 ** torch.linspace(-30, 30, 2000)[:, None, None]
    halves = torch.randint(-254, 255, (2000, 2, 37)) / 2  # many of these are ties
    x = torch.cat([torch.randn(2000, 2, 37) * sizes, halves, torch.zeros(1, 2, 37)])
    for stored in written_by_c(x, x, None, torch.int8):
        assert torch.equal(stored, encode(x, torch.int8))


def test_int8_is_within_half_a_code_at_any_angle_and_keeps_a_nan():
    (k, v), angle = torch.randn(2, 50, 2, 24), torch.randn(50, 1, 12)
    k[7, 1, 3] = torch.nan
    rope = angle.cos(), angle.sin()
    _, exact, _ = rotate_and_cache.plain(k, k, v, rope, False, 0, batch_of("cpu", [50]))
    step = exact.abs().amax(dim=-1, keepdim=True) / 127
    stored = decode(written_by_c(k, v, rope, torch.int8)[0])
    torch.testing.assert_close(stored / step, exact / step, rtol=0, atol=0.5001, equal_nan=True)
    assert stored[7, 1].isnan().all()


def test_the_check_on_first_use_copies_only_a_few_pages_of_an_arena():
    arena = torch.full((1000, 2, 2, 16, 8), torch.nan)
    k, v = arena.unbind(1)
    arena[-3:].normal_()  # all that the window reaches
    table, windowed = torch.arange(1000)[None], Windowed(window=20, page_size=16)
    batch = batch_of("cpu", [12], [16000], kv_cache=KVCache([k], [v]), page_table=table, windowed=windowed)
    small = shrink(torch.randn(12, 4, 8), k, v, batch, 0.3, 20, None)
    assert max(x.untyped_storage().nbytes() for x in tensors_in(small)) < arena.nbytes / 50
    assert not small[1].is_contiguous()
    assert_close(attention.plain(*small), attention.plain(small[0], k, v, batch, 0.3, 20, None))


class Centred(KVCache):
    """It stores each value less its mean, and adds that again as it reads."""

    means = Buffer(width=1)

    def write(self, layer, slots, k, v):
        self.means[layer][slots[0], :, slots[1]] = mean = v.mean(dim=-1, keepdim=True)
        return super().write(layer, slots, k, v - mean)

    def read(self, layer, keys, values, sequence):
        keys, values = super().read(layer, keys, values, sequence)
        return keys, values + sequence.filled(self.means[layer])[0]


@pytest.mark.parametrize("window", [None, 7])
def test_sdpa_takes_a_cache_with_its_own_read(window):
    model = model_with(sliding_window=window)
    expected, _ = in_turns(model, "torch")
    model.cache_class = Centred
    with answered_by("fallback", attention):
        assert_close(in_turns(model, "auto")[0], expected)
