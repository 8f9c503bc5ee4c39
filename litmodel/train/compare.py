"""Runs side by side: the settings that differ, their final figures, and their curves."""

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.text_table import aligned
from litmodel.train.records import Row, by_flag, read_record, read_table, settings_file
from litmodel.train.settings import ObjectiveArgs, RunArgs

_RESULT = re.compile(r"final|best|(diverged-)?step-(?P<step>\d{6,})(-again)*")
_AXES = {"tokens": "Tokens seen", "seconds": "Seconds of training", "step": "Step"}
_MAIN_METRICS = ("loss", "reward")
_ABSENT = "-"


@dataclass(frozen=True)
class Run:
    name: str
    status: str
    settings: dict[str, Any]  # by flag
    rows: list[Row]
    record: dict[str, Any]

    @staticmethod
    def open(name: str) -> "Run":
        """An out_dir, or a result in one. A checkpoint stands for the run up to its step."""
        folder = Path(name).expanduser()
        if not folder.is_dir():
            raise LitModelError(f"{name} is not a folder. Give the out_dir of a run, or a result in one.")
        result = None if settings_file(folder).is_file() else _RESULT.fullmatch(folder.resolve().name)
        out_dir = folder.resolve().parent if result else folder
        if not (file := settings_file(out_dir)).is_file():
            inside = sorted(folder.glob("*/settings.yaml"))
            way_out = (
                f"Did you mean {inside[0].parent}?" if inside else "Give the out_dir of a run, or a result in one."
            )
            raise LitModelError(f"{name} is not a run, as litmodel has left no settings.yaml there. {way_out}")
        try:
            settings = by_flag(yaml.safe_load(file.read_bytes()))
        except (yaml.YAMLError, TypeError, ValueError, AttributeError) as error:
            raise LitModelError(f"{file} is damaged. Mend it, or leave that run out.") from error
        rows, status = read_table(out_dir), "finished" if (out_dir / "final").is_dir() else "unfinished"
        if result and result["step"]:
            rows, status = [row for row in rows if row["step"] <= int(result["step"])], "checkpoint"
        return Run(name, status, settings, rows, read_record(out_dir))

    def curve(self, x: str, y: str) -> tuple[list[float], list[float]]:
        rows = [row for row in self.rows if x in row and y in row]
        return [row[x] for row in rows], [row[y] for row in rows]

    def last(self, column: str) -> float | None:
        return next((row[column] for row in reversed(self.rows) if column in row), None)

    @property
    def main_metric(self) -> str:
        return "reward" if self.settings.get("objective") == "grpo" else "loss"


def table(runs: list[Run]) -> str:
    """As text, with a column for each run."""
    settings = _side_by_side([_settings(run) for run in runs])
    differing = [line for line in settings if len(set(line[1:])) > 1]
    origins = _side_by_side([_origin(run) for run in runs])  # an earlier release recorded none, which is no difference
    differing += [line for line in origins if len(set(line[1:]) - {_ABSENT}) > 1]
    figures = [line for line in _side_by_side([_figures(run) for run in runs]) if set(line[1:]) != {_ABSENT}]
    return aligned([["", *(run.name for run in runs)], *differing, *([[]] if differing else []), *figures])


def _side_by_side(columns: list[dict[str, str]]) -> list[list[str]]:
    names = dict.fromkeys(name for column in columns for name in column)
    return [[name, *(column.get(name, _ABSENT) for column in columns)] for name in names]


def _settings(run: Run) -> dict[str, str]:
    """One that an earlier release lacked counts as its default."""
    defaults = by_flag(asdict(RunArgs()) | asdict(ObjectiveArgs()))
    if not run.settings.get("model"):
        defaults |= {f"shape.{name}": getattr(Config, name) or None for name in asdict(Config())}
    settings = defaults | run.settings | {"out_dir": None}
    settings["optimizer"] = settings["optimizer"] or "torch.optim.AdamW"
    return {name: _as_text(value) for name, value in sorted(settings.items()) if value is not None}


def _origin(run: Run) -> dict[str, str]:
    """The code and the hardware, as they were when the run last started or resumed."""
    shown = {}
    for start in run.record.get("starts", [])[-1:]:
        for name, git in start["git"].items():
            label = "commit" if name == "working_directory" else f"{name} commit"
            shown[label] = git["commit"][:10] + " (dirty)" * git["dirty"]
        shown |= {f"{name} version": version for name, version in start["versions"].items()}
        shown["hardware"] = f"{start['processes']} x {start['device']}"
    return shown


def _as_text(value: Any) -> str:
    """On one line, with a path from the working directory where it lies inside that."""
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    if isinstance(value, str) and value.isprintable():
        return value.removeprefix(f"{Path.cwd()}{os.sep}")
    return json.dumps(value, ensure_ascii=False, default=str)


def _figures(run: Run) -> dict[str, str]:
    tokens, seconds, metric = run.last("tokens"), run.last("seconds"), run.main_metric
    validations = run.curve("step", f"val_{metric}")[1]
    best = min if metric == "loss" else max
    figures = [
        ("status", run.status, ""),
        ("trained parameters", run.record.get("trained_parameters"), ","),
        ("steps", run.last("step"), ","),
        ("tokens", tokens, ","),
        ("seconds", seconds, ",.1f"),
        ("tokens a second", tokens / seconds if tokens and seconds else None, ",.0f"),
        ("gradient norm", run.last("grad_norm"), ".4g"),
        (f"training {metric}", run.last(metric), ".4f"),
        (f"validation {metric}", run.last(f"val_{metric}"), ".4f"),
        (f"best validation {metric}", best(validations, default=None), ".4f"),
    ]
    for column in dict.fromkeys(name for row in run.rows for name in row if name.startswith("val_")):
        if (name := column.removeprefix("val_")) != metric:  # that of --eval.metric
            scores = run.curve("step", column)[1]
            figures += [(f"validation {name}", scores[-1], ".4f"), (f"best validation {name}", max(scores), ".4f")]
    return {name: _ABSENT if value is None else format(value, spec) for name, value, spec in figures}


def plot(runs: list[Run], file: Path) -> None:
    """Training is a thin line, and validation a thick one with dots. Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    # Earlier releases recorded neither tokens nor time, so their runs can be plotted only against the step.
    counted = [run.last("tokens") is not None for run in runs if run.rows]
    axes = ["tokens", "seconds"] * any(counted) + ["step"] * (not all(counted))
    metrics = [metric for metric in _MAIN_METRICS if any(run.main_metric == metric for run in runs)]
    figure = Figure(figsize=(max(8, 5.5 * len(axes)), 4.2 * len(metrics) + 0.25 * len(runs)), layout="constrained")
    panels = figure.subplots(len(metrics), len(axes), sharey="row", squeeze=False)

    training: dict[str, Any] = {"linewidth": 0.8, "alpha": 0.5}
    validation: dict[str, Any] = {"linewidth": 1.8, "marker": "o", "markersize": 4}
    for metric, row in zip(metrics, panels, strict=True):
        row[0].set_ylabel(metric.capitalize())
        for x, panel in zip(axes, row, strict=True):
            panel.set_xlabel(_AXES[x])
            panel.grid(alpha=0.3)
            if x == "tokens":
                panel.xaxis.set_major_formatter(EngFormatter(sep=""))  # 20k, 1.5M
            for number, run in enumerate(runs):
                if run.main_metric == metric:
                    panel.plot(*run.curve(x, metric), color=f"C{number}", **training)
                    panel.plot(*run.curve(x, f"val_{metric}"), color=f"C{number}", **validation)

    keys = [Line2D([], [], color=f"C{number}", linewidth=3) for number in range(len(runs))]
    keys += [Line2D([], [], color="grey", **training), Line2D([], [], color="grey", **validation)]
    names = [run.name.replace("$", r"\$") for run in runs]  # or matplotlib would read maths between two of them
    n_columns = max(1, 90 // (8 + max(map(len, names))))  # as many as fit
    figure.legend(keys, [*names, "training", "validation"], loc="outside lower center", ncols=n_columns, frameon=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=120)
