"""A benchmark as a picture: for each case, how near the ceiling it comes, and how it compares with PyTorch."""

from pathlib import Path

from litmodel.errors import LitModelError
from litmodel.workbench.bench import Measurement

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise LitModelError('The plot needs matplotlib: pip install "litmodel[plot]"') from error

_COLOURS = {"GB/s": "tab:blue", "TFLOP/s": "tab:purple"}


def plot(measurements: list[Measurement], title: str, file: Path) -> None:
    timed = [m for m in measurements if m.error is None]
    figure = Figure(figsize=(12, 1.5 + 0.26 * len(timed)), layout="constrained")
    figure.suptitle(title)
    ceiling, rivals = figure.subplots(1, 2, sharey=True)

    for row, m in enumerate(timed):
        bar = ceiling.barh(row, 100 * m.share_of_ceiling, color=_COLOURS[m.unit])
        ceiling.bar_label(bar, [m.rate_as_text], padding=3, fontsize=8)
        if m.speedup is not None:  # from 1, so that a loss points the other way
            rivals.barh(row, m.speedup - 1, left=1, color="tab:green" if m.speedup >= 1 else "tab:red")
            rivals.text(max(m.speedup, 1), row, f" {m.speedup:.2f}x {m.best_rival}", va="center", fontsize=8)

    ceiling.set_yticks(range(len(timed)), [f"{m.kernel}: {m.case}, {m.which}" for m in timed], fontsize=8)
    ceiling.set(xlabel="% of the measured ceiling", ylim=(len(timed), -1))
    ceiling.set_xlim(0, 120 * max([1, *(m.share_of_ceiling for m in timed)]))
    ceiling.axvline(100, color="grey", linewidth=1, zorder=0)
    speedups = [1, *(m.speedup for m in timed if m.speedup)]
    rivals.set_xscale("log", base=2)
    rivals.set(xlabel="Speed over PyTorch's best", xlim=(min(speedups) / 1.5, max(speedups) * 4))
    rivals.xaxis.set_major_formatter("{x:g}x")
    rivals.axvline(1, color="grey", linewidth=1)
    figure.savefig(file, dpi=110)
