"""What the commands show: a table for each kernel, 80 columns wide, and a plot of a benchmark."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table
from rich.text import Text

from litmodel.errors import LitModelError
from litmodel.workbench.bench import Measurement
from litmodel.workbench.check import DTYPES, Verdict
from litmodel.workbench.resources import load_widths, tensor_cores
from litmodel.workbench.sanitizer import Finding

if TYPE_CHECKING:
    from litmodel.workbench.compile_only import Launch

_FAILED = Text("FAILED", "bold red")
_COLOURS = {"GB/s": "tab:blue", "TFLOP/s": "tab:purple"}


def check_table(kernel: str, results: dict[str, dict[str, dict[str, Verdict]]]) -> Table:
    """`results` is by dtype, then case, then pass. A dash marks inputs that the kernel leaves to PyTorch."""
    table = _table({kernel: 26, "": 3}, dict.fromkeys(DTYPES, 15))
    for label in dict.fromkeys(label for by_label in results.values() for label in by_label):
        row = [by_label.get(label, {}) for by_label in results.values()]
        for which in ("fwd", "bwd"):
            if any(which in verdicts for verdicts in row):
                table.add_row(label if which == "fwd" else "", which, *(_verdict(each.get(which)) for each in row))
    return table


def finding_text(finding: Finding, cases: list[str]) -> str:
    """The line, what happened there, the usual cure, and the cases in which it was found."""
    line, *callers = finding.lines
    others = f", and {len(cases) - 1} more" if len(cases) > 1 else ""
    parts = [f"{line}: {finding.kind}", f"    {line.source}", *(f"called from {caller}" for caller in callers)]
    return "\n    ".join([*parts, finding.what, finding.cure, f"Found in {cases[0]}{others}."])


def shortcut_table(shortcut: str, verdicts: dict[str, Verdict]) -> Table:
    table = _table({shortcut: 45}, {"with it and without": 30})
    for label, verdict in verdicts.items():
        table.add_row(label, _verdict(verdict))
    return table


def compile_table(kernel: str, results: dict[str, list[Launch] | None]) -> Table:
    """`results` is by case, with None for one that failed."""
    table = _table({kernel: 21, "launch": 17}, {"regs": 4, "spills": 6, "shared": 6, "matrix": 6, "loads": 10})
    for label, launches in results.items():
        if launches is None:
            table.add_row(label, _FAILED)
        for i, launch in enumerate(launches or ()):
            widths = load_widths(launch.ptx)
            table.add_row(
                "" if i else label,
                "\n".join([short_name(launch), *_tuned_values(launch)]),
                str(launch.registers),
                Text(str(launch.spills), "bold red" if launch.spills else ""),
                f"{math.ceil(launch.shared_memory / 1024)} KB",
                tensor_cores(launch.ptx) or "-",
                Text(" ".join(map(str, widths)), "" if 16 in widths else "bold red"),
            )
    return table


def bench_table(kernel: str, measurements: list[Measurement]) -> Table:
    table = _table({kernel: 21, "": 4}, {"µs": 8, "±": 4, "rate": 11, "ceiling": 7, "vs PyTorch's best": 17})
    for m in measurements:
        if m.ours is None:
            table.add_row(m.case, m.which, _FAILED)
            continue
        versus = Text(f"{m.speedup:.2f}x {m.best_baseline}", "red" if m.speedup < 1 else "") if m.speedup else ""
        time, spread = f"{m.ours.seconds * 1e6:.1f}", f"{m.ours.spread / 2:.0%}"
        table.add_row(m.case, m.which, time, spread, m.rate_as_text, f"{m.share_of_ceiling:.0%}", versus)
    return table


def plot(measurements: list[Measurement], title: str, file: Path) -> None:
    """For each case, how near the roofline it comes, and how it compares with PyTorch."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise LitModelError('The plot needs matplotlib: pip install "litmodel[plot]"') from error
    timed = [m for m in measurements if m.error is None]
    figure = Figure(figsize=(12, 1.5 + 0.26 * len(timed)), layout="constrained")
    figure.suptitle(title)
    ceiling, baselines = figure.subplots(1, 2, sharey=True)

    for row, m in enumerate(timed):
        bar = ceiling.barh(row, 100 * m.share_of_ceiling, color=_COLOURS[m.unit])
        ceiling.bar_label(bar, [m.rate_as_text], padding=3, fontsize=8)
        if m.speedup is not None:  # from 1, so that a loss points the other way
            baselines.barh(row, m.speedup - 1, left=1, color="tab:green" if m.speedup >= 1 else "tab:red")
            baselines.text(max(m.speedup, 1), row, f" {m.speedup:.2f}x {m.best_baseline}", va="center", fontsize=8)

    ceiling.set_yticks(range(len(timed)), [f"{m.kernel}: {m.case}, {m.which}" for m in timed], fontsize=8)
    ceiling.set(xlabel="% of the measured ceiling", ylim=(len(timed), -1))
    ceiling.set_xlim(0, 120 * max([1, *(m.share_of_ceiling for m in timed)]))
    ceiling.axvline(100, color="grey", linewidth=1, zorder=0)
    speedups = [1, *(m.speedup for m in timed if m.speedup)]
    baselines.set_xscale("log", base=2)
    baselines.set(xlabel="Speed over PyTorch's best", xlim=(min(speedups) / 1.5, max(speedups) * 4))
    baselines.xaxis.set_major_formatter("{x:g}x")
    baselines.axvline(1, color="grey", linewidth=1)
    figure.savefig(file, dpi=110)


def short_name(launch: Launch) -> str:
    return launch.name.strip("_").removesuffix("_kernel")


def _tuned_values(launch: Launch) -> list[str]:
    """What tells an autotuned kernel's rows apart."""
    if (config := launch.config) is None:
        return []
    values = [f" {name}={value}" for name, value in config.kwargs.items()]
    return [*values, f" {config.num_warps} warps {config.num_stages} stages"]


def _table(words: dict[str, int], figures: dict[str, int]) -> Table:
    """Columns by heading, with the least width of each."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for heading, width in (words | figures).items():
        table.add_column(heading, min_width=width, justify="left" if heading in words else "right", overflow="fold")
    return table


def _verdict(verdict: Verdict | None) -> Text:
    if verdict and verdict.findings:
        return Text(verdict.findings[0].kind, "bold red")
    if verdict is None or verdict.raised:
        return _FAILED if verdict else Text("-")
    if verdict.limit == 0:
        text = f"{verdict.error} wrong"
    else:
        text = f"{_short(verdict.error)} {'<' if verdict.passed else '>'} {_short(verdict.limit)}"
    return Text(text, "" if verdict.passed else "bold red")


def _short(x: float) -> str:
    return f"{x:.1e}".replace("e-0", "e-").replace("e+0", "e+") if x else "0"
