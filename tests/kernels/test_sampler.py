"""The sampling kernel against PyTorch and the compiler. tests/test_sampling.py checks its behaviour at the edges."""

import pytest
import torch

from litmodel import SamplingParams
from litmodel.sampling import SamplingMetadata, sample

pytest.importorskip("triton")

from litmodel.kernels.compile_only import compile_for

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def assert_paths_agree(logits, options):
    params = [SamplingParams(seed=i, **row) for i, row in enumerate(options)]
    inputs = logits, SamplingMetadata.of(params, DEVICE), 1000 * torch.arange(len(options), device=DEVICE)
    assert sample(*inputs, kernels="triton")[0].tolist() == sample(*inputs)[0].tolist()


def test_the_largest_vocabulary_equals_pytorch():
    logits = 3 * randn(2, 262_144)
    logits[0, -1] = 20
    assert_paths_agree(logits.bfloat16(), [{"temperature": 0}, {"top_k": 50, "top_p": 0.9, "temperature": 2.0}])


def test_likely_tokens_that_share_a_lane_equal_pytorch():
    logits = randn(4, 4 * 4096)
    logits[:, 5::4096] += 12
    assert_paths_agree(logits, [{"top_k": 3, "temperature": 9.0}, {"top_p": 0.9}] * 2)


def test_a_row_of_equal_logits_equals_pytorch():
    assert_paths_agree(torch.zeros(3, 5000, device=DEVICE), [{"top_k": 2}, {"top_p": 1e-9}, {"min_p": 1.0}])


def compile_sample(target, dtype, batch_sizes=(4,)):
    """On meta tensors any host sync raises, so this also shows that a CUDA graph can hold the call."""
    with compile_for(target) as launches:
        for B in batch_sizes:
            logits = torch.empty(B, 128_256, dtype=dtype, device="meta")
            settings = SamplingMetadata.of([SamplingParams()] * B, "meta")
            seen = logits > 0 if dtype == torch.float32 else None  # the penalty hands the kernel fp32
            sample(logits, settings, torch.arange(B, device="meta"), seen, kernels="triton")
    return launches


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("sm_80", torch.bfloat16), ("sm_89", torch.float16), ("sm_90", torch.float32)],
)
def test_compiles_to_one_launch_with_wide_loads_and_no_spills(target, dtype):
    [launch] = compile_sample(target, dtype)
    assert launch.spills == 0
    assert "ld.global.v4" in launch.ptx
    assert "ld.global.b16" not in launch.ptx  # what half-precision logits fall back to when alignment is lost


def test_one_compilation_serves_every_batch_size():
    launches = compile_sample("sm_90", torch.bfloat16, batch_sizes=(1, 3, 16))
    assert len({launch.compiled.hash for launch in launches}) == 1
