"""A comparison of KV caches, as a table and as a plot."""

from itertools import cycle
from pathlib import Path
from typing import Any

from litmodel.workbench.cache_quality import FULL, Comparison, Row

_HEADINGS = ["cache", "budget", "KL", "pass keys", "by depth", "MB", "prefill tok/s", "decode tok/s"]


def table(comparison: Comparison) -> str:
    """As text, with a line for each row, and then what the columns mean."""
    lines = [_HEADINGS, *map(_cells, comparison.rows)]
    name_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    text = ["  ".join([name.ljust(name_width), *map(str.rjust, figures, widths)]) for name, *figures in lines]
    positions = f"positions {comparison.first_counted} to {comparison.length - 1}"
    notes = [
        f"KL: from the full cache, in nats. In every row it is the mean over {positions} of the text.",
        "By depth: the keys from the start of the prompt to its end, with + for each that was found.",
    ]
    return "\n".join([*text, "", *notes])


def _cells(row: Row) -> list[str]:
    kl = f"{row.kl:.1e}" if 0 < abs(row.kl) < 1e-3 else f"{row.kl:.4f}"
    by_depth = "".join("+" if found else "." for found in row.found)
    costs = f"{row.n_bytes / 1e6:,.1f}", f"{row.prefill_speed:,.0f}", f"{row.decode_speed:,.1f}"
    return [row.name, str(row.budget or "-"), kl, f"{_share_found(row):.0%}", by_depth, *costs]


def _share_found(row: Row) -> float:
    return sum(row.found) / len(row.found)


def plot(comparison: Comparison, file: Path, title: str = "") -> None:
    """Quality against the budget, and against bytes, which suit a dtype too. Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(10, 7), layout="constrained")
    panels = figure.subplots(2, 2, sharex="col", sharey="row")
    markers = cycle("osD^v<>")
    for number, name in enumerate(dict.fromkeys(row.name for row in comparison.rows)):
        rows = [row for row in comparison.rows if row.name == name]
        # The markers are hollow and differ in shape, as points often coincide.
        style: dict[str, Any] = {"color": f"C{number - 1}", "fillstyle": "none", "markersize": 8}
        if name == FULL:
            style = {"color": "black", "marker": "*", "markersize": 11}
        else:
            style["marker"] = next(markers)
        style |= {"linestyle": "-" if rows[0].budget else "none", "label": _as_written(name)}
        xs = [row.budget or comparison.length for row in rows], [row.n_bytes / 1e6 for row in rows]
        ys = [row.kl for row in rows], [_share_found(row) for row in rows]
        for y, pair in zip(ys, panels, strict=True):
            for x, panel in zip(xs, pair, strict=True):
                panel.plot(x, y, **style)
                panel.grid(visible=True, alpha=0.3)
                if name == FULL:
                    panel.axhline(y[0], color="black", linewidth=0.8, linestyle=":")

    (kl, _), (by_budget, by_bytes) = panels
    kl.set_ylabel("KL from the full cache, in nats")
    by_budget.set(ylabel="Pass keys found", ylim=(-0.05, 1.05), xlabel="Budget, in tokens a head")
    by_budget.yaxis.set_major_formatter(PercentFormatter(1))
    by_budget.set_xscale("log", base=2)
    budgets = sorted({row.budget for row in comparison.rows if row.budget})
    by_budget.set_xticks([*budgets, comparison.length], [*map(str, budgets), "none"])
    by_budget.minorticks_off()
    by_bytes.set(xlabel="The cache's MB", xlim=(0, None))
    figure.suptitle(", ".join(filter(None, [_as_written(title), f"{comparison.length:,} tokens"])))
    handles, names = kl.get_legend_handles_labels()
    n_columns = max(1, 110 // (8 + max(map(len, names))))  # as many as fit
    figure.legend(handles, names, loc="outside lower center", ncols=n_columns, frameon=False)
    figure.savefig(file, dpi=120)


def _as_written(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib would read maths between two of them
