"""At real shapes, every kernel compiles to what an H100 needs. No GPU is used."""

import pytest
import torch

pytest.importorskip("triton")

from litmodel.ops import Draw
from litmodel.workbench.resources import compile_case, load_widths, tensor_cores
from litmodel.workbench.suites import find

DRAW = Draw(torch.device("meta"), torch.bfloat16, "triton", "gpu")
SUITES = [suite for suite in find()[0] if suite.kernel.backend == "triton" and suite.name != "low_rank"]  # no Triton
# What each one's large operand would be loaded by if its alignment were lost.
NARROW = {"prefill": 2, "decode": 2, "sampler": 2, "multi_lora": 2, "activation": 2, "quantized_matmul": 1}


@pytest.mark.parametrize("suite", SUITES, ids=lambda suite: suite.name)
def test_no_spills_wide_loads_and_wgmma_for_matrix_work(suite):
    cases = list(suite.cases(DRAW))
    assert cases
    for case in cases:
        assert_suits_an_h100(suite.name, case, compile_case(suite.kernel, case, "sm_90"))


def assert_suits_an_h100(name, case, launches):
    matrix_work = name != "cross_entropy" and case.work["fwd"].flops  # that one's products are cuBLAS's
    narrow = None if case.label.startswith("mxfp4") else NARROW.get(name)  # MXFP4's scales are single bytes
    assert launches, case.label
    for launch in launches:
        where = f"{case.label}: {launch.name}"
        assert launch.spills == 0 and 0 < launch.registers <= 255, where
        assert 16 in load_widths(launch.ptx) and narrow not in load_widths(launch.ptx), where
        if matrix_work and (name != "experts" or "matmul" in launch.name):  # its other launches only move rows
            is_wide = name == "prefill" and case.arguments[0].size(2) > 256  # wgmma's 64 rows would spill
            assert tensor_cores(launch.ptx) == ("mma" if is_wide else "wgmma"), where
    if name in ("decode", "quantized_matmul"):
        wanted = 132  # even one sequence should keep every multiprocessor busy
        if name == "decode" and (spec := launches[0].scalars["spec"]).window:  # unless its window has too few tiles
            wanted = min(wanted, len(case.arguments[0]) * spec.n_head // spec.group * spec.window // spec.block_k)
        assert torch.Size(launches[0].grid).numel() >= wanted, case.label
    if name == "decode":
        assert tensor_cores(launches[0].ptx) == "mma"


def test_load_widths():
    ptx = """
        @%p1 ld.global.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd1 + 0 ];
        ld.global.L1::evict_last.b16 { %rs1 }, [ %rd2 + 0 ];
        cp.async.ca.shared.global [ %r5 + 0 ], [ %rd3 + 0 ], 0x8, %r6;
        ld.shared.b32 %r7, [%r8];
    """
    assert load_widths(ptx) == [16, 8, 2]


def test_the_command_prints_a_table_and_writes_the_ptx(cli, tmp_path):
    status, out, _ = cli("kernels", "compile", "decode", "--ptx_dir", tmp_path)
    rows = out.strip().splitlines()[2:]
    assert status == 0 and len(rows) == len(list(tmp_path.glob("decode/*.ptx"))) == 19
    assert "8B, 32k tokens" in rows[0] and " mma " in rows[0] and "merge" in rows[1]
    assert ".target sm_90" in (tmp_path / "decode/8B_32k_tokens-0-decode.ptx").read_text()
