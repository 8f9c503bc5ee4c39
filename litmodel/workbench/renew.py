"""After an edit, let a kernel or a shortcut run again: if it passed its cases, and those put the edit to the test."""

import ast
import gc
from functools import partial
from itertools import product
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch

from litmodel.errors import LitModelError
from litmodel.ops import Draw, Shortcut, use_kernels
from litmodel.ops.arguments import tensors_in
from litmodel.ops.backends import references_only
from litmodel.ops.comparing import error_of, run
from litmodel.ops.dispatch import Kernel
from litmodel.ops.fingerprints import PACKAGE, Fingerprint, codes_in
from litmodel.workbench.check import DTYPES, on_trial
from litmodel.workbench.coverage import Coverage
from litmodel.workbench.suites import arguments_of, suites_of


def is_stale(fingerprint: Fingerprint) -> bool:
    return not fingerprint.record or bool(fingerprint.changes())


def cover_kernel(kernel: Kernel) -> Coverage:
    """Follow the reference through every case. One that the kernel declines counts too: there, the reference runs."""
    coverage = Coverage(kernel.fingerprint)
    for observing in coverage.rounds():
        for suite, dtype in product(suites_of(kernel), DTYPES.values()):
            for case in suite.cases(Draw(torch.device("cpu"), dtype, kernel.backend)):
                with references_only(), coverage.following([kernel.op.reference], observing, case.shared):
                    kernel.op.plain(*arguments_of(kernel.op, case, training=False))
    for code, number in coverage.changed_numbers():
        if "<" not in code.co_qualname and not _matters(kernel, code, number):
            place = f"{code.co_filename}:{number.lineno}"
            coverage.other_gaps.append(f"{place}: no case's result depends on the number {number.value}")
    return coverage


def _matters(kernel: Kernel, code: CodeType, number: Any) -> bool:
    """Whether a larger number in its place changes some result. A limit that no case reaches would not."""
    tree = ast.parse(Path(code.co_filename).read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and (node.lineno, node.col_offset) == (number.lineno, number.col_offset):
            node.value = type(number.value)(1.5 * number.value + 1)
    codes = codes_in(compile(tree, code.co_filename, "exec", dont_inherit=True))
    other = next(each for each in codes if each.co_qualname == code.co_qualname)
    functions = [each for each in gc.get_referrers(code) if isinstance(each, FunctionType)]

    for suite, dtype in product(suites_of(kernel), DTYPES.values()):
        for case in suite.cases(Draw(torch.device("cpu"), dtype, kernel.backend)):
            arguments = arguments_of(kernel.op, case, training=False)
            outcome = partial(run, kernel.op.plain, arguments, set(map(id, tensors_in(arguments))))
            with references_only(), torch.no_grad():
                before = outcome()
                try:
                    for function in functions:
                        function.__code__ = other
                    after = outcome()
                except Exception:  # as for the number of an axis
                    return True
                finally:
                    for function in functions:
                        function.__code__ = code
            pairs = zip(after.results + after.arguments, before.results + before.arguments, strict=True)
            if any(error_of(*pair, 1.0) for pair in pairs):
                return True
    return False


def cover_shortcut(shortcut: Shortcut) -> Coverage:
    """A kernel's own Python is left out, as it is written to be skipped."""
    coverage = Coverage(shortcut.fingerprint, ignored=PACKAGE / "kernels")
    with on_trial(shortcut), use_kernels("torch"):
        for observing in coverage.rounds():
            torch.manual_seed(0)
            for trial in (trial for make in shortcut.case_makers for trial in make()):
                with coverage.following(trial.skips, observing):
                    trial.run(False)
    return coverage


def renew(fingerprint: Fingerprint, coverage: Coverage, **more: Any) -> list[str]:
    """Write the record, unless the cases have gaps. Those are returned."""
    if not (gaps := coverage.gaps()):
        try:
            fingerprint.renew(coverage.record() | more)
        except OSError as error:
            raise LitModelError(f"Cannot write {fingerprint.file}: {error.strerror}.") from error
    return gaps
