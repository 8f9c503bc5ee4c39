"""The three commands. Each prints a kernel's table as soon as it has it, and raises at the end if any case failed."""

from __future__ import annotations

import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.table import Table

from litmodel.errors import LitModelError
from litmodel.ops import Case, Draw, Shortcut
from litmodel.ops.backends import TITLES, describe_error
from litmodel.ops.dispatch import Kernel
from litmodel.ops.fingerprints import Fingerprint
from litmodel.workbench import renew, report
from litmodel.workbench.bench import Measurement, Timer, bench, measure_ceilings
from litmodel.workbench.check import DTYPES, check, check_shortcut
from litmodel.workbench.coverage import Coverage
from litmodel.workbench.resources import compile_case, precision_of
from litmodel.workbench.sanitizer import Finding
from litmodel.workbench.suites import Suite, suites_of

if TYPE_CHECKING:
    from litmodel.workbench.compile_only import Launch

_RAN_NOTHING = "it ran none of its cases. A kernel that returns None has declined the call"
_NAME_THE_LARGEST = 'To look for int32 overflow, yield one where draw.purpose is "largest".'


class _Renewals:
    """What becomes of the fingerprints of the kernels and the shortcuts that pass."""

    def __init__(self, renewing: bool) -> None:
        self.renewing = renewing
        self.stale: list[str] = []
        self.refusals: list[str] = []

    def passed(
        self, title: str, fingerprint: Fingerprint, cover: Callable[[], Coverage], makers: list, **more: Any
    ) -> None:
        is_stale = renew.is_stale(fingerprint) or any(fingerprint.record.get(key) != more[key] for key in more)
        if not is_stale or not (self.renewing or fingerprint.record or fingerprint.is_ours):
            return
        if gaps := renew.renew(fingerprint, cover(), **more) if self.renewing else []:
            files = " or ".join(dict.fromkeys(maker.__code__.co_filename for maker in makers))
            reason = f"{title} is not renewed, as its cases do not try the edit. Add one that does, in {files}"
            self.refusals.append("\n    ".join([reason, *gaps]))
        else:
            self.stale.append(title)

    def report(self) -> None:
        if self.stale and self.renewing:
            _note(f"Renewed: {', '.join(self.stale)}.")
            if "replay" in self.stale:
                _note(
                    "A replayed decode step runs no Python, so a print or a counter in it acts only in the first steps."
                )
        elif self.stale:
            _note(
                f"The references have been edited, so these fall back until you add --renew: {', '.join(self.stale)}."
            )


def check_kernels(suites: list[Suite], shortcuts: list[Shortcut], renewing: bool, sanitize: bool = True) -> None:
    """If `renewing`, what passes may from now on stand in for its reference as it is."""
    failures: list[str] = []
    renewals = _Renewals(renewing)
    for backend, title in TITLES.items():
        kernels = list(dict.fromkeys(suite.kernel for suite in suites if suite.kernel.backend == backend))
        device = "cuda" if torch.cuda.is_available() and backend != "native" else "cpu"
        place = "in the interpreter" if backend == "triton" else "on the CPU"
        place = f"on {torch.cuda.get_device_name()}" if device == "cuda" else place
        if kernels:
            _note(f"Error and limit of the {title} kernels, {place}:\n")
        for kernel in kernels:
            # One fingerprint serves all of a kernel's cases, so to renew it takes them all.
            own = suites_of(kernel) if renewing else [suite for suite in suites if suite.kernel is kernel]
            failures += _check_kernel(kernel, own, device, renewals, sanitize)
    for shortcut in shortcuts:
        failures += _check_shortcut(shortcut, renewals)
    print("Some checks failed." if failures else "All checks passed.")
    renewals.report()
    _raise_any(failures + renewals.refusals)


def _check_kernel(kernel: Kernel, suites: list[Suite], device: str, renewals: _Renewals, sanitize: bool) -> list[str]:
    """Print its tables, and return what failed."""
    failures, passes = [], set()
    findings: dict[Finding, list[str]] = defaultdict(list)  # each with the cases in which it was found
    for suite in suites:
        results = {name: check(suite, dtype, device, sanitize) for name, dtype in DTYPES.items()}
        _show(report.check_table(suite.title, results))
        for name, by_label in results.items():
            for label, verdicts in by_label.items():
                passes |= set(verdicts)
                for which, verdict in verdicts.items():
                    where = f"{suite.title}: {label}, {name} {which}"
                    for finding in verdict.findings:
                        findings[finding].append(where)
                    if verdict.error > verdict.limit and not any(each.stops for each in verdict.findings):
                        failures.append(f"{where}: {verdict.raised or f'over the limit. {verdict.mismatch}'}")
    if sanitize and kernel.backend == "triton":
        for finding, where in _overflows(kernel, suites):
            findings[finding].append(where)
    failures = [report.finding_text(finding, cases) for finding, cases in findings.items()] + failures
    title = f"{TITLES[kernel.backend]} {kernel.op.name}"
    if passes == {"fwd"} and kernel.training and not (failures or kernel.fingerprint.is_ours):
        _note(f"{title} has no backward pass, so in training it gets the reference's gradient.\n")
    if not passes:
        failures.append(f"{title}: {_RAN_NOTHING}")
    if not failures:
        cover = partial(renew.cover_kernel, kernel)
        renewals.passed(title, kernel.fingerprint, cover, kernel.op.case_makers)
    return failures


def _overflows(kernel: Kernel, suites: list[Suite]) -> Iterator[tuple[Finding, str]]:
    """Each with the case in which it was found."""
    from litmodel.workbench.sanitizer.offsets import check_offsets  # it needs Triton

    has_large_case = False
    for suite in suites:
        offsets = check_offsets(suite)
        has_large_case |= bool(offsets.n_launches or offsets.skipped)
        for reason in offsets.skipped:
            _note(f"{suite.title} was not checked for int32 overflow at {reason}.\n")
        yield from ((finding, f"{suite.title}: {label}") for finding, label in offsets.findings)
    if not (has_large_case or kernel.fingerprint.is_ours):
        _note(f"{kernel.op.name} has no case with 2³¹ elements in a tensor. {_NAME_THE_LARGEST}\n")


def _check_shortcut(shortcut: Shortcut, renewals: _Renewals) -> list[str]:
    verdicts, known = check_shortcut(shortcut)
    if not verdicts:  # it has no use on this machine
        return []
    _show(report.shortcut_table(shortcut.name, verdicts))
    wrong = {label: each.raised or "it changes the result" for label, each in verdicts.items() if not each.passed}
    if not wrong:
        cover = partial(renew.cover_shortcut, shortcut)
        renewals.passed(shortcut.name, shortcut.fingerprint, cover, shortcut.case_makers, **known)
    return [f"{shortcut.name}: {label}: {why}" for label, why in wrong.items()]


def compile_kernels(suites: list[Suite], target: str, ptx_dir: Path | None = None) -> None:
    from litmodel.workbench.compile_only import compile_for  # it needs Triton, and the other commands may not

    with compile_for(target):  # which refuses a bad target here, once, and not as a failure of every case
        _note(f"For {target}, in {precision_of(target)}. Spills, and the widths of loads, are in bytes a thread.\n")
    failures, has_compiled = [], False
    for suite in suites:
        results: dict[str, list[Launch] | None] = {}
        for case in _cases(suite, Draw(torch.device("meta"), DTYPES[precision_of(target)], "triton", "gpu")):
            try:
                results[case.label] = compile_case(suite.kernel, case, target)
            except Exception as error:  # a kernel that is being edited may raise anything
                results[case.label] = None
                failures.append(f"{suite.name}: {case.label}: {describe_error(error)}")
        has_compiled |= any(results.values())
        if results:
            _show(report.compile_table(suite.name, results))
        if ptx_dir is not None:
            _write_ptx(ptx_dir / suite.name, results)
    if not has_compiled and not failures:
        raise LitModelError(f"Nothing was compiled, as {suites[0].name} launches no Triton, or {_RAN_NOTHING}.")
    if ptx_dir is not None:
        _note(f"Wrote the PTX to {ptx_dir}")
    _raise_any(failures)


def _cases(suite: Suite, draw: Draw) -> Iterator[Case]:
    try:
        yield from suite.cases(draw)
    except Exception as error:
        raise LitModelError(f"Cannot make the cases of {suite.name}: {describe_error(error)}") from error


def bench_kernels(suites: list[Suite], timer: Timer, out_dir: Path) -> None:
    ceilings = measure_ceilings(timer)
    precision = next(name for name, dtype in DTYPES.items() if dtype == timer.dtype)
    title = f"{timer.name}, {precision}. Ceilings: {ceilings['GB/s']:,.0f} GB/s and {ceilings['TFLOP/s']:.3g} TFLOP/s"
    print(title, end="\n\n")
    on_gpu = timer.backend == "triton"
    run = {"device": timer.name, "torch": torch.__version__, "ceilings": ceilings}
    run |= {"triton": import_module("triton").__version__} if on_gpu else {}
    results: list[Measurement] = []
    for suite in suites:
        n_before = len(results)
        for case in _cases(suite, Draw(timer.device, timer.dtype, timer.backend, "gpu" if on_gpu else "cpu")):
            results += bench(suite, case, timer, ceilings)
            _write(out_dir / "bench.json", json.dumps(run | {"results": list(map(asdict, results))}, indent=2) + "\n")
        if own := results[n_before:]:
            _show(report.bench_table(suite.name, own))
    if not results:
        raise LitModelError(f"Nothing was timed for {suites[0].name}, as {_RAN_NOTHING}.")
    for m in results:
        for baseline, reason in m.skipped.items():
            _note(f"Skipped {baseline} for {m.kernel}: {m.case}, {m.which}. {reason}")
    _note(f"Wrote {out_dir / 'bench.json'}")

    try:
        report.plot(results, title, out_dir / "bench.png")
        _note(f"Wrote {out_dir / 'bench.png'}")
    except LitModelError as error:  # the figures stand without it
        _note(str(error))
    _raise_any([f"{m.kernel}: {m.case}, {m.which}: {m.error}" for m in results if m.error])


def _write_ptx(folder: Path, results: dict[str, list[Launch] | None]) -> None:
    for label, launches in results.items():
        stem = re.sub(r"[^\w.]+", "_", label)
        for i, launch in enumerate(launches or ()):
            _write(folder / f"{stem}-{i}-{report.short_name(launch)}.{launch.language}", launch.ptx)


def _write(file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    except OSError as error:
        raise LitModelError(f"Cannot write {file}: {error.strerror}. Choose another folder.") from error


def _show(table: Table) -> None:
    Console(markup=False, highlight=False).print(table, "")


def _note(text: str) -> None:
    print(text, file=sys.stderr)


def _raise_any(failures: list[str]) -> None:
    if failures:
        raise LitModelError("\n  ".join([f"{len(failures)} failed:", *failures]))
