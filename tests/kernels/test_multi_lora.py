"""The kernel for many LoRAs keeps tokens apart, and seldom compiles anew. The workbench's cases check its values."""

import pytest
import torch
from answered import answered_by
from tiny import DEVICE

pytest.importorskip("triton")

from litmodel.kernels.ragged import batch_of
from litmodel.layers.multi_lora import StackedLoRA, add_each_lora
from litmodel.workbench.compile_only import compile_for


def random(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def stack_of(ranks, in_features, out_features, dtype):
    stack = StackedLoRA()
    sizes = in_features, out_features
    factors = {
        id: (random(r, sizes[0], dtype=dtype) / sizes[0] ** 0.5, random(r, sizes[1], dtype=dtype) / r**0.5)
        for id, r in ranks.items()
    }
    stack.stack(factors, n_ids=6)
    return stack


def run(stack, y, x, ids):
    with answered_by("triton", add_each_lora):
        return stack(y, x, batch_of(DEVICE, [len(ids)], adapter_ids=torch.tensor(ids, device=DEVICE)))


def test_a_token_is_untouched_by_its_neighbours():
    stack = stack_of({1: 2, 2: 19}, 40, 24, torch.float32)
    x, y = random(4, 40, dtype=torch.float32), random(4, 24, dtype=torch.float32)
    expected = run(stack, y.clone(), x, [1, 1, 1, 1])[2]
    x[:2] = stack.A[2:] = stack.B[2:] = torch.nan
    assert torch.equal(run(stack, y, x, [1, 2, 1, 0])[2], expected)


@pytest.mark.parametrize(
    ("target", "dtype", "lengths"),
    [("sm_80", torch.float16, [1]), ("sm_89", torch.float32, [300]), ("sm_90", torch.bfloat16, [*range(1, 41), 4096])],
)
def test_compiles_once_for_decode_and_once_for_prefill(target, dtype, lengths):
    with torch.device("meta"), compile_for(target) as launches, answered_by("triton", add_each_lora):
        for n in lengths:
            y, x, A, B = (torch.empty(shape, dtype=dtype) for shape in [(n, 6144), (n, 4096), (99, 4096), (99, 6144)])
            owner, table, ids = (torch.empty(shape, dtype=torch.long) for shape in [99, (n, 2), n])
            add_each_lora(y, x, A, B, owner, table, ids, max_rank=n % 64 + 1)
    distinct = {launch.compiled.hash: launch for launch in launches}.values()
    assert len(distinct) == 2 * len({n > 256 for n in lengths})
    for launch in distinct:
        assert target != "sm_90" or launch.spills == 0
        assert "ld.global.v4" in launch.ptx or "cp.async.cg" in launch.ptx
