"""The kernels compile for GPUs that are unlike an H100. `litmodel kernels compile --target X` tries every case."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from litmodel.kernels.attention import flash
from litmodel.kernels.attention.decode import decode_attention
from litmodel.kernels.attention.prefill import prefill_attention
from litmodel.ops import Draw
from litmodel.workbench import compile_only
from litmodel.workbench.check import DTYPES
from litmodel.workbench.compile_only import TARGETS, compile_for
from litmodel.workbench.resources import compile_case, load_widths, precision_of, tensor_cores
from litmodel.workbench.suites import find


def compile_real(name_and_label, target):
    name, label = name_and_label.split(": ")
    [suite] = [suite for suite in find(name)[0] if suite.kernel.backend == "triton"]
    cases = suite.cases(Draw(torch.device("meta"), DTYPES[precision_of(target)], "triton", "gpu"))
    return compile_case(suite.kernel, next(case for case in cases if case.label == label), target)


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_attention_fits_a_t4_with_no_spills():
    q, kv = empty(512, 32, 128).requires_grad_(), empty(512, 8, 128)
    cache, lengths = empty(1, 8, 16, 256), empty(1, dtype=torch.long)
    with compile_for("sm_75") as launches:  # which raises if a kernel needs more than 64 KB
        prefill_attention(q, kv, kv, empty(2, dtype=torch.long), scale=0.1).backward(torch.empty_like(q))
        decode_attention(empty(1, 16, 256), cache, cache.clone(), lengths, lengths, scale=0.1)
    assert [launch.spills for launch in launches] == [0] * 4


def test_the_widest_heads_fit_a_t4_even_in_fp32():
    q = empty(512, 8, 256, dtype=torch.float32).requires_grad_()
    with compile_for("sm_75") as launches:
        prefill_attention(q, q, q, empty(2, dtype=torch.long), scale=0.1).backward(torch.empty_like(q))
    assert len(launches) == 3


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_small_tiles_give_the_same_attention(monkeypatch, head_size):
    monkeypatch.setattr(flash, "hardware", lambda device: TARGETS["sm_75"])
    qkv, dy = torch.randn(3, 37, 1, head_size, requires_grad=True), torch.randn(37, 1, head_size)
    ours = prefill_attention(*qkv, torch.tensor([0, 37]), scale=head_size**-0.5)
    theirs = F.scaled_dot_product_attention(*qkv.transpose(1, 2), is_causal=True).transpose(0, 1)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, qkv, dy), torch.autograd.grad(theirs, qkv, dy))


@pytest.mark.parametrize(
    ("target", "label", "instruction"),
    [
        ("sm_75", "multi_lora: 8B qkv, 8 x 512", None),  # if Triton learns to use them, take larger tiles
        ("sm_100", "quantized_matmul: int8 8B down, 2k rows", "tcgen5"),
        ("sm_120", "decode: 0.6B, 256 x 1k paged", "mma"),
        ("gfx942", "decode: 0.6B, 256 x 1k paged", "mfma"),
        ("gfx1100", "decode: 0.6B, 256 x 1k paged", "wmma"),
    ],
)
def test_a_real_case_fits_and_its_matrix_instruction_is_named(target, label, instruction):
    launches = compile_real(label, target)
    assert launches
    for launch in launches:
        assert launch.spills == 0 and launch.registers > 0, launch.name
        assert tensor_cores(launch.ptx) == instruction and 16 in load_widths(launch.ptx), launch.name


def test_too_much_tensor_memory_raises(monkeypatch):
    monkeypatch.setattr(compile_only, "_TENSOR_MEMORY", 32)
    with pytest.raises(compile_only.OutOfResources, match="tensor memory"):
        compile_real("quantized_matmul: int8 8B down, 2k rows", "sm_100")


def test_amd_load_widths():
    assembly = "buffer_load_dwordx4 v[0:3], v4\n global_load_ushort v1, v2\n global_load_b64 v[0:1]\n ds_load_b32 v1"
    assert load_widths(assembly) == [16, 8, 2]


def test_the_command_compiles_for_a_t4_in_fp16(cli, tmp_path):
    status, _, err = cli("kernels", "compile", "cross_entropy", "--target", "sm_75", "--ptx_dir", tmp_path)
    ptx = next(tmp_path.glob("*/*.ptx")).read_text()
    assert status == 0 and "in fp16" in err and ".f16" in ptx and "bf16" not in ptx
