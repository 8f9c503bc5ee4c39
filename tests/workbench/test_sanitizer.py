"""Each bug that only a GPU would show is named with its line, and the same kernel without the bug passes."""

import re
import runpy
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from litmodel import op
from litmodel.ops import Case
from litmodel.workbench.check import check
from litmodel.workbench.mismatch import pattern_of
from litmodel.workbench.sanitizer.offsets import check_offsets
from litmodel.workbench.suites import Suite, find


def suite_of(kernel, reference, make, **options):
    operation = op(lambda x: reference(x))
    operation.kernel("triton", **{"training": False} | options)(kernel)
    return Suite(operation.kernels[0], lambda draw: [Case("the case", (make(draw),))])


def verdicts_on(
    kernel, reference, make=lambda draw: draw.normal(4, 128), dtype=torch.float32, sanitize=True, **options
):
    return check(suite_of(kernel, reference, make, **options), dtype, "cpu", sanitize)["the case"]


def found(*arguments, **options):
    """The kind of each finding, its line's source, and what it says. With no finding, the numbers must be right."""
    verdict = verdicts_on(*arguments, **options)["fwd"]
    assert verdict.findings or verdict.passed, verdict
    return [f"{each.kind} | {each.lines[0].source} | {each.what}" for each in verdict.findings]


def is_only(findings, pattern):
    return len(findings) == 1 and re.search(pattern, findings[0])


def launching(kernel, grid, *constants, make=lambda x: torch.empty_like(x)):
    def launch(x):
        kernel[grid](x, y := make(x), *constants)
        return y

    return launch


@triton.jit
def copy_kernel(x, y, stride, N_READ: tl.constexpr, N_WRITTEN: tl.constexpr, ATOMIC: tl.constexpr = False):
    row, c = tl.program_id(0), tl.arange(0, 8)
    values = tl.load(x + row * stride + c, mask=c < N_READ, other=0)
    if ATOMIC:
        tl.atomic_add(y + row * 6 + c, values, mask=c < N_WRITTEN)
    else:
        tl.store(y + row * 6 + c, values, mask=c < N_WRITTEN)


@pytest.mark.parametrize(
    ("n_rows", "constants", "finding"),
    [
        (3, (6, 6, 6), None),
        (3, (6, 6, 6, True), None),
        (3, (6, 7, 6), r"bounds \| values = tl.load.*Program \(2,\) loads x\[3, 0\], but its shape is \(3, 6\)"),
        (3, (-6, 6, 6), r"bounds .*Program \(1,\) loads x\[-1, 0\]"),
        (3, (6, 6, 7, True), r"bounds \| tl.atomic_add.*Program \(2,\) atomically updates y\[3, 0\]"),
    ],
)
def test_an_access_out_of_bounds(n_rows, constants, finding):
    launch = launching(copy_kernel, (n_rows,), *constants, make=torch.zeros_like)
    findings = found(launch, torch.clone, lambda draw: draw.normal(3, 6))
    assert is_only(findings, finding) if finding else not findings


def test_a_stray_store_is_stopped_though_it_would_land_in_another_argument():
    memory = torch.zeros(12)

    def launch(x):
        copy_kernel[(1,)](memory[6:].copy_(x), memory[:6], 6, 6, 8)

    assert is_only(found(launch, torch.clone, lambda draw: draw.ints([1] * 6)), r"bounds .* stores y\[6\]")
    assert memory.tolist() == [0] * 6 + [1] * 6


@pytest.mark.parametrize(("stride", "finding"), [(7, None), (6, r"loads x\[0, 6\].*strides are \(7, 1\)")])
def test_the_gap_between_the_rows_of_a_slice_is_not_the_tensors(stride, finding):
    launch = launching(copy_kernel, (3,), stride, 6, 6, make=lambda x: x.new_empty(3, 6))
    findings = found(launch, torch.clone, lambda draw: draw.sliced().normal(3, 6))
    assert is_only(findings, finding) if finding else not findings


@triton.jit
def described_kernel(x, y, n_rows):
    tile = x.load([0, 0])
    tl.make_tensor_descriptor(y, [n_rows, 128], [128, 1], [8, 128]).store([0, 0], tile)


@pytest.mark.parametrize(("rows", "finding"), [((4, 4), None), ((5, 4), r"loads x\[4, 0\]"), ((4, 5), r"stores y\[4")])
def test_a_descriptor_may_not_claim_more_than_its_tensor_has(rows, finding):
    def launch(x):
        described_kernel[(1,)](
            TensorDescriptor(x, [rows[0], 128], [128, 1], [8, 128]), y := torch.empty_like(x), rows[1]
        )
        return y

    findings = found(launch, torch.clone)
    assert is_only(findings, finding) if finding else not findings


@triton.jit
def column_sum_kernel(x, y, shares, flags, HOW: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, 128)
    values = tl.load(x + row * 128 + c)
    if HOW == "plain":
        tl.store(y + c, tl.load(y + c) + values)
    if HOW == "meant":
        tl.store(y + c, tl.load(y + c) + values)  # sanitizer: allow race
    if HOW == "atomic" or HOW == "first zeroes":
        if HOW == "first zeroes" and row == 0:
            tl.store(y + c, 0.0)
        tl.atomic_add(y + c, values)
    if HOW == "lock" or HOW == "a lock each":
        lock = flags + row if HOW == "a lock each" else flags
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(y + c, tl.load(y + c) + values)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)
    if "counter" in HOW:
        tl.store(shares + row * 128 + c, values)
        tl.debug_barrier()
        n_done = tl.atomic_add(flags, 1, sem="relaxed" if HOW == "relaxed counter" else "acq_rel")
        if (row if HOW == "unread counter" else n_done) == 3:
            tl.store(y + c, tl.sum(tl.load(shares + tl.arange(0, 4)[:, None] * 128 + c), 0))


RACES = {
    "atomic": None,
    "lock": None,
    "counter": None,
    "meant": None,
    "plain": r"race \| tl.store.*Program \(1,\) loads y\[0\], which program \(0,\) stores at .*test_sanitizer.py:\d+",
    "first zeroes": r"race \| tl.atomic_add.*Program \(1,\) atomically updates y\[0\], which program \(0,\) stores",
    "a lock each": r"race .*Program \(1,\) loads y\[0\]",
    "relaxed counter": r"race .*Program \(3,\) loads shares\[0, 0\]",
    "unread counter": r"race .*Program \(3,\) loads shares\[0, 0\]",
}


@pytest.mark.parametrize(("how", "finding"), RACES.items(), ids=RACES)
def test_a_race_between_programs(how, finding):
    def launch(x):
        column_sum_kernel[(4,)](x, y := x.new_zeros(128), torch.empty_like(x), x.new_zeros(4, dtype=torch.int32), how)
        return y

    findings = found(launch, lambda x: x.sum(0))
    assert is_only(findings, finding) if finding else not findings
    assert verdicts_on(launch, lambda x: x.sum(0), sanitize=False)["fwd"].passed  # the numbers do not show it


@triton.jit
def one_row_kernel(x, y, HOW: tl.constexpr):
    c = tl.arange(0, 128)
    if HOW == "lanes":
        tl.store(y + c[None, :] + 0 * tl.arange(0, 4)[:, None], tl.load(x + c + tl.arange(0, 4)[:, None] * 128))
    else:
        tl.store(y + c, tl.load(x + c + 128 * (3 if HOW == "equal" else tl.program_id(0))))


def test_two_stores_to_one_address_race_unless_their_values_are_equal():
    def findings(how, grid):
        return found(launching(one_row_kernel, grid, how, make=lambda x: x.new_empty(128)), lambda x: x[3])

    assert not findings("equal", (4,))
    assert is_only(findings("unequal", (4,)), r"race .*Program \(1,\) stores y\[0\], which program \(0,\) stores")
    assert is_only(findings("lanes", (1,)), r"race .*stores y\[0\] from two lanes")


@triton.jit
def flip_kernel(x, y, HOW: tl.constexpr, BARRIER: tl.constexpr):
    c = tl.arange(0, 512)
    if HOW == "read back":
        tl.store(y + c, tl.load(x + c))
        if BARRIER:
            tl.debug_barrier()
        flipped = tl.load(y + 511 - c)
        tl.debug_barrier()
    if HOW == "overwrite":
        tl.store(y + c, tl.load(x + c))
        tl.debug_barrier()
        flipped = tl.load(y + 511 - c)
        if BARRIER:
            tl.debug_barrier()
    if HOW == "scalar":
        tl.store(y, 2.0)
        if BARRIER:
            tl.debug_barrier()
        flipped = tl.load(x + 511 - c) * tl.load(y) / 2
        tl.debug_barrier()
    if HOW == "own lanes":
        tl.store(y + c, tl.load(x + 511 - c) / 2)
        flipped = 2 * tl.load(y + c)
    tl.store(y + c, flipped)


@pytest.mark.parametrize(
    ("how", "finding"),
    [
        ("read back", r"no barrier \| flipped = .*loads y\[3, 127\], which another of its threads stores"),
        ("overwrite", r"no barrier \| tl.store\(y \+ c, flipped\).*which another of its threads loads"),
        ("scalar", r"no barrier \| flipped = .*loads y\[0, 0\]"),
        ("own lanes", None),
    ],
)
def test_a_programs_threads_need_a_barrier(how, finding):
    assert not found(launching(flip_kernel, (1,), how, True), lambda x: x.flip(0, 1))
    findings = found(launching(flip_kernel, (1,), how, False), lambda x: x.flip(0, 1))
    assert is_only(findings, finding) if finding else not findings


@triton.jit
def double_kernel(x, y, n):
    c = tl.arange(0, 512)
    tl.store(y + c, 2 * tl.load(x + c), mask=c < n)


def test_an_input_may_change_only_if_the_reference_or_the_kernel_says_so():
    in_place = launching(double_kernel, (1,), 512, make=lambda x: x)
    assert is_only(found(in_place, lambda x: 2 * x), r"input changed \| tl.store.*stores y\[0, 0\]")
    assert not found(in_place, lambda x: 2 * x, overwrites="x")
    assert not found(in_place, lambda x: x.mul_(2))


def test_a_backward_pass_may_not_change_the_gradient_that_it_is_given():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, dy):
            double_kernel[(1,)](dy, dy, 512)
            return dy

    verdicts = verdicts_on(lambda x: Double.apply(x), lambda x: 2 * x, training=True)
    assert verdicts["fwd"].passed and [each.kind for each in verdicts["bwd"].findings] == ["input changed"]


def test_memory_that_nothing_wrote_is_neither_returned_nor_read():
    short = launching(double_kernel, (1,), 384)
    assert is_only(found(short, lambda x: 2 * x), r"unwritten .*stores y\[3, 0\].*the last row \(128 of 4 x 128\)")
    twice = found(lambda x: launching(double_kernel, (1,), 512)(short(x)), lambda x: 4 * x)
    assert re.search(r"unwritten \| tl.store.*loads x\[3, 0\], which nothing has written since", twice[0])

    def finished_by_torch(x):
        (y := short(x))[3] = 2 * x[3]
        return launching(double_kernel, (1,), 512)(y)

    assert not found(finished_by_torch, lambda x: 4 * x)


@triton.jit
def square_kernel(x, y, PRECISION: tl.constexpr):
    i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    tl.store(y + i, tl.dot(tl.load(x + i), tl.load(x + i), input_precision=PRECISION))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("precision", [None, "ieee", "tf32"])
def test_an_fp32_dot_must_say_how_exact_it_is(precision, dtype):
    findings = found(
        launching(square_kernel, (1,), precision), lambda x: x @ x, lambda draw: draw.normal(16, 16), dtype
    )
    assert [each.split(" | ")[0] for each in findings] == ["TF32"] * (precision is None and dtype == torch.float32)


@triton.jit
def long_sum_kernel(x, y, HOW: tl.constexpr, DTYPE: tl.constexpr):
    c = tl.arange(0, 16)
    total = tl.zeros((16,), DTYPE)
    if HOW == "at once":
        total = tl.sum(tl.load(x + c[:, None] * 16 + c).to(DTYPE), 0)
    else:
        for row in range(16):
            values = tl.load(x + row * 16 + c)
            total = total + values if HOW == "loop" else (total.to(tl.float32) + values).to(DTYPE)
    tl.store(y + c, total)


@pytest.mark.parametrize("how", ["at once", "loop", "rounded"])
def test_a_long_sum_in_half_precision(how):
    def findings(dtype):
        launch = launching(long_sum_kernel, (1,), how, dtype, make=lambda x: x.new_empty(16))
        return found(launch, lambda x: x.sum(0), lambda draw: draw.normal(16, 16).round(), torch.float16)

    assert not findings(tl.float32)
    assert is_only(findings(tl.float16), r"half sum \| total = .*fp16")


@triton.jit
def gather_kernel(x, y, rows, n_rows, SIZE: tl.constexpr, HOW: tl.constexpr, WIDE: tl.constexpr):
    """Only x may be large."""
    row, c = tl.program_id(0), tl.arange(0, SIZE)
    if HOW == "loaded":
        row = tl.load(rows + row)
    if HOW == "loop":
        for i in range(n_rows):
            tl.store(y + c, tl.load(x + (i.to(tl.int64) if WIDE else i) * SIZE + c))
    elif HOW == "running":
        offset = tl.zeros((), tl.int64 if WIDE else tl.int32)
        for _ in range(n_rows):
            tl.store(y + c, tl.load(x + offset + c))
            offset += SIZE
    elif HOW == "too late":
        tl.store(y + c, tl.load(x + (row.to(tl.int64) * SIZE if WIDE else (row * SIZE).to(tl.int64)) + c))
    else:
        tl.store(y + c, tl.load(x + (row.to(tl.int64) if WIDE else row) * SIZE + c))


@pytest.mark.parametrize("how", ["grid", "loaded", "loop", "running", "too late"])
def test_an_offset_that_overflows_at_a_real_shape(how):
    def findings(n_rows, wide):
        def launch(x):
            rows = x.new_empty(1, dtype=torch.int32)
            gather_kernel[(n_rows if how in ("grid", "too late") else 1,)](
                x, y := x.new_empty(4096), rows, n_rows, 4096, how, wide
            )
            return y

        offsets = check_offsets(suite_of(launch, lambda x: x[0], lambda draw: draw.normal(n_rows, 4096)))
        assert not offsets.skipped
        return [f"{each.kind} | {each.lines[0].source} | {each.what}" for each, _ in offsets.findings]

    assert not findings(2**19, wide=False)  # its last offset is the last that fits
    assert not findings(2**19 + 1, wide=True)
    assert is_only(findings(2**19 + 1, wide=False), r"int32 overflow \| .*SIZE.*2,147,483,648 for x\[524288, 0\]")


@pytest.mark.parametrize(
    "suite", [each for each in find()[0] if each.kernel.backend == "triton"], ids=lambda suite: suite.name
)
def test_no_offset_of_ours_overflows(suite):
    offsets = check_offsets(suite)
    assert (offsets.findings, offsets.skipped) == ([], [])
    assert offsets.n_launches or suite.name == "low_rank"  # which has no Triton of its own


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ((-1,), "the last row (8 of 5 x 8)"),
        ((slice(None), slice(5, None)), "the last 3 columns (15 of 5 x 8)"),
        ((slice(1, 3), 0), "rows 1 to 2, in column 0 (2 of 5 x 8)"),
        ((slice(None), slice(1, None, 2)), "one column in every 2, from 1 on (20 of 5 x 8)"),
        ((), "everywhere (40 of 5 x 8)"),
        ((2, 3), "one element of 5 x 8"),
        (([0, 1, 4], [7, 0, 2]), "scattered (3 of 5 x 8)"),
    ],
)
def test_a_pattern_in_words(where, words):
    (marked := torch.zeros(5, 8, dtype=torch.bool))[where] = True
    assert pattern_of(marked) == words


def test_a_mismatch_names_its_worst_element():
    def launch(x):
        (y := 2 * x)[3] += 1
        y[3, 7] += 1
        return y

    verdict = verdicts_on(launch, lambda x: 2 * x, lambda draw: draw.normal(4, 128).fill_(1))["fwd"]
    assert verdict.mismatch == "In the result, [3, 7] is 4 and should be 2. Wrong: the last row (128 of 4 x 128)"


RACY = """
    import triton
    import triton.language as tl

    from litmodel import op

    @op
    def total(x):
        return x.sum(0)

    @triton.jit
    def add(y, value):
        tl.store(y, tl.load(y) + value)

    @triton.jit
    def total_kernel(x, y):
        add(y, tl.load(x + tl.program_id(0)))

    @total.kernel("triton")
    def with_triton(x):
        total_kernel[(len(x),)](x, y := x.new_zeros(()))
        return y

    @total.cases
    def cases(draw):
        yield draw.normal(2).fill_(1)
"""


def test_the_command_names_the_line_once_and_a_flag_turns_it_off(cli, mine):
    file = mine(RACY)
    status, out, err = cli("kernels", "check", file)
    assert status == 1 and out.count(" race") == 3 and "1 failed" in err
    assert "mine.py:13: race" in err and re.search(r"called from .*mine.py:17", err) and "tl.atomic_add" in err
    assert cli("kernels", "check", file, "--sanitize", "false")[0] == 0


def test_the_mutation_script_breaks_a_kernel_and_mends_it():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "mutate_kernels.py"))
    suite = next(each for each in find("causal_conv")[0] if each.kernel.backend == "triton")
    traces = list(script["trace_cases"](suite))
    mutant = next(each for each in script["all_mutants"]() if re.match("causal_conv.* barrier", str(each)))
    assert script["try_out"](mutant, traces) == (False, "no barrier")
