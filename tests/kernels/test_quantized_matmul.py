"""The quantised kernels equal "dequantise, then multiply", and compile well for real GPUs."""

import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE
from torch.utils.flop_counter import FlopCounterMode

pytest.importorskip("triton")

from litmodel.kernels import models
from litmodel.kernels.quantized_matmul import triton as launcher
from litmodel.kernels.quantized_matmul.triton import with_triton
from litmodel.quantize import Int4, Int8, Layout
from litmodel.workbench.compile_only import TARGETS, compile_for
from litmodel.workbench.resources import loop_instructions

each_kind = pytest.mark.parametrize("kind", [Int8, Int4])


def assert_right(y, x, weight, bias):
    """A half-precision product rounds W and y once each; fp32 also shows the rounding of its sums."""
    w, bias = weight.dequantize().double(), None if bias is None else bias.double()
    exact = F.linear(x.double(), w, bias)
    typical_term = F.linear(x.double().square(), w.square()).sqrt()
    allowed = torch.finfo(x.dtype).eps * (exact.abs() + 2 * typical_term) + 1e-5 * typical_term
    assert (y.dtype, y.shape) == (x.dtype, exact.shape)
    assert ((y - exact).abs() <= allowed).all()


def random_weight(kind, out_features, in_features):
    channel_sizes = torch.rand(out_features, 1, device=DEVICE) + 0.1
    return kind((torch.randn(out_features, in_features, device=DEVICE) + 0.3) * channel_sizes)


@pytest.mark.parametrize("rows", [1, 5])
@each_kind
def test_strides_are_honoured(kind, rows):
    weight, bias = random_weight(kind, 20, 72), torch.randn(40, device=DEVICE)[::2]
    for columns in (slice(3, 75), slice(1, 145, 2)):
        x = torch.full((rows, 150), torch.nan, device=DEVICE)[:, columns].normal_()
        assert_right(with_triton(x, weight, bias), x, weight, bias)


@pytest.mark.parametrize("n_splits", [None, 2, 8])  # with 8, some splits have nothing to do
@each_kind
def test_splitting_k(kind, n_splits):
    weight = random_weight(kind, 70, 261)
    x, bias = torch.randn(5, 261, device=DEVICE), torch.randn(70, device=DEVICE)
    assert_right(with_triton(x, weight, bias, n_splits=n_splits), x, weight, bias)


@each_kind
def test_offsets_past_32_bits(kind):
    weight, stride = random_weight(kind, 8, 64), 2**30 + 16
    x = torch.empty(2 * stride + 64, dtype=torch.float16, device=DEVICE).as_strided((3, 64), (stride, 1))
    x.copy_(torch.randn(3, 64))  # on a CPU, pages that are never touched cost nothing
    assert_right(with_triton(x, weight, None), x, weight, None)


def launches_for(target, kind, out_features, in_features, row_counts, dtype=torch.bfloat16):
    """On meta tensors, where a host sync would raise."""
    weight = kind(torch.empty(1, in_features, device="meta"))
    weight = weight.select_rows(torch.zeros(out_features, dtype=torch.long, device="meta"))
    with compile_for(target) as launches:
        for rows in row_counts:
            with_triton(torch.empty(rows, in_features, dtype=dtype, device="meta"), weight, None)
    return [launch for launch in launches if launch.name != "add_splits_kernel"]


@pytest.mark.parametrize(("kind", "target"), [(Int8, "sm_89"), (Int4, "sm_80")])
def test_fits_older_cards(kind, target):
    (launch,) = launches_for(target, kind, 4096, 4096, (40,))
    assert "mma.sync" in launch.ptx


@each_kind
def test_on_a_t4_cublas_does_all_the_arithmetic_of_a_prompt(kind):
    """Only cuBLAS uses that card's tensor cores. The weights are those of an 8B model's head, 1 GB in fp16."""
    with FlopCounterMode(display=False) as in_torch:
        launches = launches_for("sm_75", kind, 128256, 4096, (512,), torch.float16)
    assert in_torch.get_total_flops() == 2 * 512 * 128256 * 4096
    assert {launch.name for launch in launches} == {"dequantize_kernel"}
    assert all(launch.spills == 0 and 2 * 4096 * launch.scalars["N"] <= 2**27 for launch in launches)


def test_on_a_t4_a_batch_of_decode_steps_reads_only_the_codes():
    (launch,) = launches_for("sm_75", Int4, 4096, 14336, (64,), torch.float16)
    assert launch.name == "quantized_matmul_kernel" and launch.spills == 0


@pytest.mark.parametrize(("dtype", "has_bias"), [(torch.float16, True), (torch.float32, False)], ids=str)
@each_kind
def test_a_t4s_slabs_make_the_whole_product(kind, dtype, has_bias, monkeypatch):
    monkeypatch.setattr(launcher, "hardware", lambda device: TARGETS["sm_75"])
    monkeypatch.setattr(launcher, "_SLAB", 128 * 72)
    weight, x = random_weight(kind, 300, 72), torch.randn(65, 72, dtype=dtype, device=DEVICE)
    bias = torch.randn(300, dtype=dtype, device=DEVICE) if has_bias else None
    assert_right(with_triton(x, weight, bias), x, weight, bias)


@each_kind
def test_even_a_few_rows_fill_an_h100_and_use_its_tensor_cores(kind):
    one, few = launches_for("sm_90", kind, 4096, 14336, (1, 8))
    assert all(torch.Size(launch.grid).numel() >= 2 * 132 for launch in (one, few))
    assert "wgmma.mma_async" in few.ptx and "cp.async.cg" in few.ptx


@each_kind
def test_fp32_is_not_tf32(kind):
    (launch,) = launches_for("sm_90", kind, 100, 261, (5,), torch.float32)
    assert "tf32" not in launch.ptx


@each_kind
def test_row_counts_share_compilations(kind):
    launches = launches_for("sm_90", kind, 4096, 14336, range(1, 41))
    assert len({launch.compiled.hash for launch in launches}) == 3


@pytest.mark.parametrize(("format", "group_size"), [("int4", 32), ("uint4", 128)])
def test_instructions_a_weight(format, group_size):
    """The matvec must unpack its codes faster than an H100's memory delivers them."""
    weight = models.random_weight(Layout.of(format, 14336, group_size), 4096, torch.device("meta"))
    with compile_for("sm_90") as launches:
        with_triton(torch.empty(1, 14336, dtype=torch.bfloat16, device="meta"), weight, None)
    loop = loop_instructions(launches[0])
    weights = 32 * sum("LDG.E.128" in each for each in loop) - 4 * 32  # a thread's, a turn. Four loads are of x
    print(f"{format}: {len(loop)} instructions for {weights} weights, {len(loop) / weights:.2f} a weight")
    assert weights == 32 * launches[0].scalars["BLOCK_N"] and len(loop) <= 4 * weights
    assert not any("FTZ" in each for each in loop)  # which would take the codes, as subnormal numbers, for zeros


@pytest.mark.parametrize("size", [2.0**-66, 2.0**29])
def test_the_matvec_is_right_at_both_ends_of_its_range(size):
    weight, x = random_weight(Int4, 9, 64), torch.randn(1, 64, device=DEVICE) * size
    assert_right(with_triton(x, weight, None), x, weight, None)
