"""The attention kernels fit small GPUs at odd shapes, and seldom compile anew. No GPU is needed."""

import re

import pytest
import torch

pytest.importorskip("triton")

import triton
from answered import answered_by
from triton.runtime.errors import OutOfResources

from litmodel.kernels.attention import flash
from litmodel.kernels.attention.decode import decode_attention
from litmodel.kernels.attention.prefill import prefill_attention
from litmodel.kernels.ragged import batch_of
from litmodel.model import KVCache, attention
from litmodel.spans import Received
from litmodel.workbench.compile_only import TARGETS, compile_for
from litmodel.workbench.resources import load_widths

LLAMA_8B, LLAMA_1B = (32, 8, 128, torch.bfloat16), (32, 8, 64, torch.bfloat16)


def ints(*shape):
    return torch.empty(shape, dtype=torch.int64, device="meta")


class Layer:
    """One attention layer's calls, on meta tensors: any host sync would raise."""

    def __init__(self, n_head, n_groups, head_size, dtype, **rule):
        self.heads, self.head_size, self.dtype = [n_head, n_groups, n_groups], head_size, dtype
        self.rule = rule | {"scale": head_size**-0.5}

    def empty(self, *shape):
        return torch.empty(*shape, self.head_size, dtype=self.dtype, device="meta")

    def cache(self, n_sequences, length, paged):
        rows = self.empty(1000, self.heads[1], 16) if paged else self.empty(n_sequences, self.heads[1], length)
        return rows, torch.empty_like(rows), ints(n_sequences, triton.cdiv(length, 16)) if paged else None

    def train(self, n_tokens=4096, n_sequences=2):
        q, k, v = self.empty(n_tokens, sum(self.heads)).requires_grad_().split(self.heads, dim=1)
        y = prefill_attention(q, k, v, ints(n_sequences + 1), **self.rule)
        y.backward(torch.empty_like(y))

    def prefill(self, n_tokens=4096, n_sequences=2, paged=False):
        q, (k, v, table) = self.empty(n_tokens, self.heads[0]), self.cache(n_sequences, n_tokens, paged)
        prefill_attention(q, k, v, ints(n_sequences + 1), ints(n_tokens), ints(n_sequences), table, **self.rule)

    def decode(self, length=4096, n_sequences=1, paged=False):
        q, (k, v, table) = self.empty(n_sequences, self.heads[0]), self.cache(n_sequences, length, paged)
        decode_attention(q, k, v, ints(n_sequences), ints(n_sequences), table, **self.rule)


@pytest.mark.parametrize(
    ("target", "shape", "rule"),
    [
        ("sm_80", (14, 2, 24, torch.float16), {"window": 512, "softcap": 50.0}),
        ("sm_89", (71, 1, 96, torch.float16), {}),
        ("sm_89", (48, 1, 256, torch.bfloat16), {}),
        ("sm_89", (14, 2, 80, torch.float32), {}),
        ("sm_89", (14, 2, 256, torch.float32), {}),
    ],
    ids=str,
)
def test_odd_shapes_fit(target, shape, rule):
    layer = Layer(*shape, **rule)
    with compile_for(target) as launches:
        layer.train()
        layer.decode(paged=True)
    assert len(launches) == 5
    for x in launches:
        assert x.shared_memory <= TARGETS["sm_89"].shared_memory and f".target {target}" in x.ptx
        assert not re.search(r"mma\S*\.tf32", x.ptx)


def test_lengths_1_to_40_and_any_batch_size_share_their_compilations():
    layer = Layer(*LLAMA_1B)
    with compile_for("sm_90") as launches:
        for n in range(1, 41):
            layer.train(n, n_sequences=n // 2 + 1)
            layer.prefill(n, n_sequences=n // 2 + 1)
            layer.prefill(16 * n, paged=True)
            layer.decode(n, n_sequences=n)
    assert len(launches) == 40 * 6
    assert len({x.compiled.hash for x in launches}) == 6


def tiles_in_flight(launch):
    """For each operand that the compiler has pipelined, how many of its tiles are in shared memory at once."""
    buffers = re.findall(r"local_alloc[^\n]*: \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xbf16", launch.compiled.asm["ttgir"])
    return [int(count) for count in buffers]


def test_paged_decode_is_double_buffered_even_on_a_consumer_card():
    with compile_for("sm_89") as launches:
        Layer(16, 8, 128, torch.bfloat16).decode(n_sequences=256, paged=True)
    assert [tiles_in_flight(x) for x in launches] == [[2, 2]]


def test_a_latent_is_read_once_and_fits_a_consumer_card():
    layer = Layer(128, 1, 576, torch.bfloat16)
    latents, _, table = layer.cache(64, 4096, paged=True)
    with compile_for("sm_89") as launches:
        decode_attention(layer.empty(64, 128), latents, latents, ints(64), ints(64), table, **layer.rule)
    assert [(x.spills, tiles_in_flight(x)) for x in launches] == [(0, [2, 2])]  # its 512 channels, and its 64


@pytest.mark.parametrize(
    ("new", "tokens_each", "expected"),
    [
        ([8, 8], 8, ["decode", "merge"]),
        ([9, 9], 9, ["prefill"]),
        ([1, 2, 4], None, ["decode", "merge"]),
        ([500], None, ["prefill"]),
        ([1, 2, 497], None, ["decode", "merge", "prefill"]),
    ],
    ids=str,
)
def test_a_few_queries_go_to_the_decode_kernel_with_no_sync(new, tokens_each, expected):
    layer = Layer(*LLAMA_1B)
    k, v, table = layer.cache(len(new), 512, paged=True)
    batch = batch_of("meta", new, kv_cache=KVCache([k], [v]), page_table=table, tokens_each=tokens_each)
    with compile_for("sm_90") as launches, answered_by("triton", attention):
        attention(layer.empty(sum(new), 32), k, v, batch, layer.rule["scale"], None, None)
    assert [x.name.removesuffix("_kernel") for x in launches] == expected


def test_an_int8_cache_is_read_in_wide_loads_and_received_attention_needs_no_sync_or_atomics():
    k, v = torch.empty(2, 1000, 8, 16, 80, dtype=torch.int8, device="meta")[..., :68]
    received = Received(torch.empty(1000, 8, 16, 1, device="meta"), first_query=0)
    batch = batch_of("meta", [1] * 256, kv_cache=KVCache([k], [v]), page_table=ints(256, 32), received=received)
    with compile_for("sm_89") as launches, answered_by("triton", attention):
        attention(Layer(*LLAMA_1B).empty(256, 32), k, v, batch, 0.1, None, None)
    assert [x.name for x in launches] == ["decode_kernel", "received_kernel"]
    for x in launches:
        assert x.spills == 0 and not re.search(r"\b(atom|red)\.", x.ptx)
        assert min(load_widths(x.ptx)) >= 4 and 16 in load_widths(x.ptx)  # no code is loaded by itself


def test_a_batch_too_large_for_a_grids_second_axis():
    with compile_for("sm_90") as launches:
        Layer(*LLAMA_1B).decode(n_sequences=70_000, paged=True)
        Layer(*LLAMA_1B).prefill(70_000, n_sequences=70_000)
    assert launches and all(x.grid[0] >= 70_000 for x in launches)


def test_too_much_shared_memory_raises_and_triton_is_left_as_it_was(monkeypatch):
    before = triton.runtime.driver._active, triton.JITFunction.run
    monkeypatch.setitem(flash.TILES["decode"], 128, flash.Tiles(16, 64, 4, 6))
    with pytest.raises(OutOfResources, match="shared memory"), compile_for("sm_86"):
        Layer(*LLAMA_8B).decode()
    assert (triton.runtime.driver._active, triton.JITFunction.run) == before
