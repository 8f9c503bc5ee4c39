"""The sampling kernel against PyTorch and the compiler. tests/test_sampling.py checks its behaviour at the edges."""

import pytest
import torch
from answered import answered_by
from tiny import DEVICE

from litmodel import SamplingParams
from litmodel.sampling import SamplingMetadata, choose, sample

pytest.importorskip("triton")

from litmodel.workbench.compile_only import compile_for


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def assert_equals_the_reference(logits, options):
    params = [SamplingParams(seed=i, **row) for i, row in enumerate(options)]
    inputs = logits, SamplingMetadata.of(params, DEVICE), 1000 * torch.arange(len(options), device=DEVICE)
    with answered_by("triton", sample):
        tokens, logprobs = sample(*inputs)
    assert tokens.tolist() == choose.reference(*inputs).tolist()
    # Over a large vocabulary, PyTorch's own fp32 log_softmax can be 3e-5 off, by an amount that varies with the CPU.
    exact = logits.double().log_softmax(dim=-1).gather(-1, tokens[:, None])[:, 0]
    torch.testing.assert_close(logprobs, exact.float())


def test_the_largest_vocabulary_equals_pytorch():
    logits = 3 * randn(3, 262_144)
    logits[0, -1] = 20
    logits[2, 200_000:] += 4  # the draw falls in the second block of groups
    assert_equals_the_reference(
        logits.bfloat16(), [{"temperature": 0}, {"top_k": 50, "top_p": 0.9, "temperature": 2.0}, {}]
    )


def test_likely_tokens_that_share_a_group_equal_pytorch():
    logits = randn(4, 4 * 4096)
    logits[:, 4100:4104] += 12
    assert_equals_the_reference(logits, [{"top_k": 3, "temperature": 9.0}, {"top_p": 0.9}] * 2)


def test_a_row_of_equal_logits_equals_pytorch():
    assert_equals_the_reference(torch.zeros(3, 5000, device=DEVICE), [{"top_k": 2}, {"top_p": 1e-9}, {"min_p": 1.0}])


def test_logprobs_that_need_a_gradient_get_one():
    logits, settings = randn(1, 50).requires_grad_(), SamplingMetadata.of([SamplingParams(seed=0)], DEVICE)
    with answered_by("triton", choose):
        tokens, logprobs = sample(logits, settings, torch.tensor([0], device=DEVICE))
    expected = torch.nn.functional.one_hot(tokens, 50) - logits.softmax(dim=-1)
    torch.testing.assert_close(torch.autograd.grad(logprobs, logits)[0], expected)


def compile_sample(target, dtype, batch_sizes=(4,)):
    """On meta tensors any host sync raises, so this also shows that a CUDA graph can hold the call."""
    with compile_for(target) as launches, answered_by("triton", sample):
        for B in batch_sizes:
            logits = torch.empty(B, 128_256, dtype=dtype, device="meta")
            settings = SamplingMetadata.of([SamplingParams()] * B, "meta")
            seen = logits > 0 if dtype == torch.float32 else None
            sample(logits, settings, torch.arange(B, device="meta"), seen)
    return launches


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("sm_80", torch.bfloat16), ("sm_89", torch.float16), ("sm_90", torch.float32)],
)
def test_many_programs_share_a_row_with_wide_loads_and_no_spills(target, dtype):
    summarising, choosing = compile_sample(target, dtype)
    assert (summarising.grid, choosing.grid) == ((4, 63), (4,))
    for launch in (summarising, choosing):
        assert launch.spills == 0 and "ld.global.v4" in launch.ptx
    assert "ld.global.b16" not in summarising.ptx  # how half-precision logits are loaded when alignment is lost


def test_one_compilation_serves_every_batch_size():
    launches = compile_sample("sm_90", torch.bfloat16, batch_sizes=(1, 3, 16))
    assert len({launch.compiled.hash for launch in launches}) == 2  # one for each of the two kernels
