"""Break our Triton kernels, one place at a time, and count how many of these mutants `litmodel kernels check` catches.

    python scripts/mutate_kernels.py                  a sample of 40, which is always the same
    python scripts/mutate_kernels.py --all
    python scripts/mutate_kernels.py --all --only "norm/|barrier"

A mutant lives in memory only. It meets the cases that run its line, the quickest first, until one fails.

One that survives counts against us unless it is harmless, which means one of two things. It lacks a cast to fp32, and
yet stores the same bits in every case, in bf16 and in fp16. Or `HARMLESS` below gives the reason.
"""

import argparse
import ast
import linecache
import random
import re
import sys
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from litmodel import kernels
from litmodel.ops import Case, Draw
from litmodel.ops.interpreter import StrictBuilder
from litmodel.workbench.check import DTYPES, Verdict, check_case
from litmodel.workbench.sanitizer.offsets import check_offsets
from litmodel.workbench.suites import Suite, find

FOLDER = Path(kernels.__file__).parent
SAME_BITS = "it stores the same bits"
# By a pattern for the function's name, the kind of mutant and the call.
HARMLESS = {
    r"\w+_kernel int64 cast: head.to|(locate_gate|fade_across) int64|_load_rotated int64": (
        "it takes 2²⁴ tokens in one call to overflow, with up to 128 heads or pairs"
    ),
    r"locate int64 cast: tl.arange|locate_kv int64 cast: \(slot|rope_kernel int64 cast: tl.load\(offsets": (
        "it steps within one head of a tile or a page, which would need 2³¹ elements"
    ),
    r"select_kv int64": "it takes a page table of 2³¹ entries",
    r"_load_scales int64": "it takes a matrix of 2³⁶ weights",
    r"add_splits_kernel int64": "k is split only if the result has a few tiles for each multiprocessor",
    r"rms_norm_backward_kernel int64 cast: tl.program_id": "d_weights has at most four rows for each multiprocessor",
    r"merge_kernel mask: tl.store\(lse": "the other programs store the same value",
    r"add_into mask": "the other lanes add zero, at offsets that are clamped to the tensor",
}


@dataclass
class Mutant:
    kind: str
    file: Path
    function: ast.FunctionDef
    call: ast.Call
    replacement: str

    def __str__(self) -> str:
        return f"{self.file.relative_to(FOLDER)}:{self.call.lineno} {self.kind}: {ast.unparse(self.call)}"

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within this block, the function has the mutant's source, for the interpreter and for the compiler."""
        module = import_module(".".join(["litmodel.kernels", *self.file.relative_to(FOLDER).with_suffix("").parts]))
        function = deepcopy(self.function, {id(self.call): ast.parse(self.replacement, mode="eval").body})
        function.decorator_list = []
        source, file = ast.unparse(function) + "\n", f"<{self}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        made: dict[str, Any] = {}
        exec(compile(source, file, "exec"), vars(module), made)
        with patch.multiple(getattr(module, function.name), fn=made[function.name], _src=source):
            yield


def mutations(call: ast.Call) -> Iterator[tuple[str, str]]:
    """Each way to break this call: its kind, and what stands in the call's place."""
    name, args = ast.unparse(call.func), [ast.unparse(each) for each in call.args]
    keywords = {each.arg: ast.unparse(each.value) for each in call.keywords}

    def without(*dropped: str) -> str:
        return ast.unparse(ast.Call(call.func, call.args, [each for each in call.keywords if each.arg not in dropped]))

    if name.startswith("tl.") and "mask" in keywords:
        yield "mask", without("mask", "other")
    if name == "tl.atomic_add":
        pointers, values, mask = *args[:2], keywords.get("mask")
        yield "atomic", f"tl.store({pointers}, {values}, mask={mask})"
        yield "atomic", f"tl.store({pointers}, tl.load({pointers}, mask={mask}) + {values}, mask={mask})"
    if name == "tl.debug_barrier":
        yield "barrier", "None"
    if "input_precision" in keywords:
        yield "input_precision", without("input_precision")
    if (name == "tl.cast" or name.endswith(".to")) and args[-1] in ("tl.int64", "tl.float32") and not keywords:
        yield f"{args[-1].removeprefix('tl.')} cast", args[0] if name == "tl.cast" else name.removesuffix(".to")


def all_mutants() -> Iterator[Mutant]:
    for file in sorted(FOLDER.rglob("*.py")):
        for function in ast.parse(file.read_text()).body:
            if isinstance(function, ast.FunctionDef) and "triton.jit" in "".join(
                map(ast.unparse, function.decorator_list)
            ):
                for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
                    yield from (Mutant(kind, file, function, call, new) for kind, new in mutations(call))


class Trace(NamedTuple):
    """What one case runs of the kernels as they are."""

    seconds: float
    suite: Suite
    index: int
    lines: set[tuple[str, int]]


def cases_of(suite: Suite, dtype: str) -> list:
    """They are made afresh for each mutant, as a kernel may write to its arguments."""
    return list(suite.cases(Draw(torch.device("cpu"), DTYPES[dtype])))


def trace_cases(suite: Suite) -> Iterator[Trace]:
    def note_line(frame: Any, event: str, _: Any) -> Any:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return note_line

    for index, case in enumerate(cases_of(suite, "fp32")):
        lines: set[tuple[str, int]] = set()
        start, folder = time.process_time(), str(FOLDER)
        sys.settrace(
            lambda frame, *_, folder=folder: note_line if frame.f_code.co_filename.startswith(folder) else None
        )
        check_case(suite.kernel, case, torch.float32, sanitize=False)
        sys.settrace(None)
        yield Trace(time.process_time() - start, suite, index, lines)


class Run(NamedTuple):
    failures: list[Verdict]
    stored: int  # a checksum of all that the kernels stored


def run(suite: Suite, case: Case, dtype: str, sanitize: bool) -> Run:
    checksum, store = 0, StrictBuilder.create_masked_store

    def noting_store(builder: StrictBuilder, pointers: Any, value: Any, mask: Any, *rest: Any) -> None:
        nonlocal checksum
        checksum = zlib.crc32(value.data[mask.data.astype(bool)].tobytes(), checksum)
        store(builder, pointers, value, mask, *rest)

    with patch.object(StrictBuilder, "create_masked_store", noting_store):
        verdicts = check_case(suite.kernel, case, DTYPES[dtype], sanitize)
    return Run([verdict for verdict in verdicts.values() if not verdict.passed], checksum)


@cache
def unbroken(suite: Suite, index: int, dtype: str) -> Run:
    return run(suite, cases_of(suite, dtype)[index], dtype, sanitize=True)


def first_failure(mutant: Mutant, traces: list[Trace], sanitize: bool) -> tuple[Verdict | None, bool]:
    """Also, whether it lacks a cast to fp32 and still stores the very bits that the kernel does, in every case."""
    is_alike = bool(traces) and mutant.kind == "float32 cast"
    for dtype in ("bf16", "fp16") if mutant.kind == "float32 cast" else ("fp32",):
        cases = {suite: cases_of(suite, dtype) for suite in {trace.suite for trace in traces}}
        for _, suite, index, _ in traces:
            with mutant.in_place():
                failures, stored = run(suite, cases[suite][index], dtype, sanitize)
            if failures and not unbroken(suite, index, dtype).failures:
                return max(failures, key=lambda verdict: len(verdict.findings)), False
            is_alike = is_alike and stored == unbroken(suite, index, dtype).stored
    return None, is_alike


def try_out(mutant: Mutant, traces: list[Trace]) -> tuple[bool, str | None]:
    """Whether it is caught without the sanitizer, and how it is caught with it."""
    lines = {(str(mutant.file), number) for number in range(mutant.call.lineno, (mutant.call.end_lineno or 0) + 1)}
    traces = [trace for trace in traces if trace.lines & lines]
    if mutant.kind == "int64 cast":
        with mutant.in_place():
            overflows = any(check_offsets(suite).findings for suite in dict.fromkeys(each.suite for each in traces))
        is_wrong = first_failure(mutant, traces[:1], sanitize=False)[0] is not None  # no small case can overflow
        return is_wrong, "int32 overflow" if overflows else "numbers" if is_wrong else None
    verdict, is_alike = first_failure(mutant, traces, sanitize=True)
    if verdict is None:
        return False, SAME_BITS if is_alike else None
    if not verdict.findings:
        return True, "an error" if verdict.raised else "numbers"
    return first_failure(mutant, traces, sanitize=False)[0] is not None, verdict.findings[0].kind


def why_harmless(mutant: Mutant) -> str | None:
    text = f"{mutant.function.name} {mutant.kind}: {ast.unparse(mutant.call)}"
    return next((reason for pattern, reason in HARMLESS.items() if re.match(pattern, text)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all", action="store_true", help="Every mutant, and not a sample.")
    parser.add_argument("--only", default="", help="Those whose line in the report matches this regular expression.")
    options = parser.parse_args()
    mutants = [mutant for mutant in all_mutants() if re.search(options.only, str(mutant))]
    if not options.all:
        mutants = random.Random(0).sample(mutants, min(40, len(mutants)))
    suites = [suite for suite in find()[0] if suite.kernel.backend == "triton"]
    traces = sorted((trace for suite in suites for trace in trace_cases(suite)), key=lambda trace: trace.seconds)

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for mutant in mutants:
        is_caught_without, how = try_out(mutant, traces)
        reason = SAME_BITS if how == SAME_BITS else None if how else why_harmless(mutant)
        print(
            f"{'harmless' if reason else how or 'SURVIVED':15} {mutant}" + (f"  ({reason})" if reason else ""),
            flush=True,
        )
        for row in (mutant.kind, "all"):
            counts[row].update(
                mutants=1, harmless=bool(reason), without=is_caught_without, caught=bool(how and not reason)
            )

    print(f"\n{'dropped':16} mutants  harmless  of the rest, caught without the sanitizer, and with it")
    for row, n in sorted(counts.items(), key=lambda item: item[0] == "all"):
        shares = (f"{n[key]:4} ({n[key] / max(1, n['mutants'] - n['harmless']):4.0%})" for key in ("without", "caught"))
        print(f"{row:16} {n['mutants']:7} {n['harmless']:9}  {'  '.join(shares)}")


if __name__ == "__main__":
    main()
