"""The three commands. Each prints a kernel's table as soon as it has it, and raises at the end if any case failed."""

from __future__ import annotations

import json
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from rich.console import Console
from rich.table import Table

from litmodel.errors import LitModelError
from litmodel.kernels.backends import TITLES
from litmodel.kernels.probes import describe
from litmodel.workbench import renew, report
from litmodel.workbench.bench import Measurement, Timer, bench, measure_ceilings
from litmodel.workbench.case import Cases
from litmodel.workbench.cases import on_backend
from litmodel.workbench.check import DTYPES, check
from litmodel.workbench.resources import compile_case, precision_of

if TYPE_CHECKING:
    from litmodel.kernels.compile_only import Launch


def check_kernels(kernels: dict[str, Cases], backends: list[str], renewing: bool, with_shortcuts: bool) -> None:
    """If `renewing`, each fast path that passes is from now on allowed to stand in for the source as it is."""
    failures: list[str] = []
    passed = renew.sound_shortcuts() if with_shortcuts else {}
    for backend in backends:
        device = "cuda" if torch.cuda.is_available() and backend != "native" else "cpu"
        place = "in the interpreter" if backend == "triton" else "on the CPU"
        place = f"on {torch.cuda.get_device_name()}" if device == "cuda" else place
        _note(f"Error and limit of the {TITLES[backend]} kernels, {place}:\n")
        for name, cases in on_backend(kernels, backend).items():
            own_failures = _check_kernel(name, cases, backend, device)
            failures += own_failures
            passed |= {} if own_failures else renew.covered_by(name, backend)
    print("Some checks failed." if failures else "All checks passed.")

    if (stale := renew.stale(passed)) and renewing:
        renew.renew(passed)
        _note(f"Renewed: {', '.join(stale)}.")
        if "replay" in stale:
            _note("A replayed decode step runs no Python, so a print or a counter in it acts only in the first steps.")
    elif stale:
        _note(f"The source has been edited, so these step aside until you add --renew: {', '.join(stale)}.")
    _raise_any(failures)


def _check_kernel(name: str, cases: Cases, backend: str, device: str) -> list[str]:
    """Print its table, and return what failed."""
    results = {case.label: {d: check(case, DTYPES[d], device, backend) for d in DTYPES} for case in cases.edge}
    _show(report.check_table(f"{TITLES[backend]} {name}", results))
    return [
        f"{TITLES[backend]} {name}: {label}, {dtype} {which}: {verdict.raised or 'over the limit'}"
        for label, by_dtype in results.items()
        for dtype, verdicts in by_dtype.items()
        for which, verdict in verdicts.items()
        if not verdict.passed
    ]


def compile_kernels(kernels: dict[str, Cases], target: str, ptx_dir: Path | None = None) -> None:
    from litmodel.kernels.compile_only import compile_for  # it needs Triton, and the other commands may not

    with compile_for(target):  # which refuses a bad target here, once, and not as a failure of every case
        _note(f"For {target}, in {precision_of(target)}. Spills, and the widths of loads, are in bytes a thread.\n")
    failures = []
    for name, cases in kernels.items():
        results: dict[str, list[Launch] | None] = {}
        for case in cases.real:
            try:
                results[case.label] = compile_case(case, target)
            except Exception as error:  # a kernel that is being edited may raise anything
                results[case.label] = None
                failures.append(f"{name}: {case.label}: {describe(error)}")
        _show(report.compile_table(name, results))
        if ptx_dir is not None:
            _write_ptx(ptx_dir / name, results)
    if ptx_dir is not None:
        _note(f"Wrote the PTX to {ptx_dir}")
    _raise_any(failures)


def bench_kernels(kernels: dict[str, Cases], timer: Timer, out_dir: Path) -> None:
    ceilings = measure_ceilings(timer)
    precision = next(name for name, dtype in DTYPES.items() if dtype == timer.dtype)
    title = f"{timer.name}, {precision}. Ceilings: {ceilings['GB/s']:,.0f} GB/s and {ceilings['TFLOP/s']:.3g} TFLOP/s"
    print(title, end="\n\n")
    on_gpu = timer.backend == "triton"
    run = {"device": timer.name, "torch": torch.__version__, "ceilings": ceilings}
    run |= {"triton": import_module("triton").__version__} if on_gpu else {}
    results: list[Measurement] = []
    for name, cases in kernels.items():
        for case in cases.real if on_gpu else cases.laptop:
            results += bench(name, case, timer, ceilings)
            _write(
                out_dir / "bench.json", json.dumps(run | {"results": [m.as_json() for m in results]}, indent=2) + "\n"
            )
        if own := [m for m in results if m.kernel == name]:
            _show(report.bench_table(name, own))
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
