"""What a run shows on stderr: a progress bar, and the loss curve at the end."""

import math
import sys
from types import TracebackType

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from litmodel.train.fabric import is_first_process


def say(text: str) -> None:
    if is_first_process():
        print(text, file=sys.stderr)


class Bar:
    """A live bar on a terminal; twenty plain lines in a log file."""

    def __init__(self, done: int, total: int) -> None:
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False, quiet=not is_first_process())
        self.total = total
        columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
        self.progress = Progress(
            *columns,
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self.console,
            disable=not self.console.is_terminal,
            speed_estimate_period=600,
            refresh_per_second=2,
        )
        self.task = self.progress.add_task("", total=total, completed=done)

    def __enter__(self) -> "Bar":
        self.progress.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self.console.is_terminal:
            self.progress.stop()

    def update(self, step: int, figures: str) -> None:
        self.progress.update(self.task, completed=step, description=figures)
        if not self.console.is_terminal and step % math.ceil(self.total / 20) == 0:
            left = self.progress.tasks[0].time_remaining
            self.say(
                f"step {step}/{self.total}  {figures}" + (f"  {left // 60:.0f}:{left % 60:02.0f} left" if left else "")
            )

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)


def loss_curve(losses: list[float], width: int = 64, height: int = 8) -> str:
    """The training loss as a bar chart. Each column is the mean of its share of the steps."""
    columns = np.array([chunk.mean() for chunk in np.array_split(np.array(losses), min(width, len(losses)))])
    low, high = columns.min(), columns.max()
    eighths = 1 + np.round((columns - low) / (high - low or 1) * (8 * height - 1)).astype(int)
    lines = ["Training loss"]
    for row in reversed(range(height)):
        label = f"{high:.3f}" if row == height - 1 else f"{low:.3f}" if row == 0 else ""
        lines.append(f"{label:>8} │" + "".join(" ▁▂▃▄▅▆▇█"[n] for n in np.clip(eighths - 8 * row, 0, 8)).rstrip())
    return "\n".join([*lines, f"{'step':>8}  1 {len(losses):>{max(1, len(columns) - 2)}}"])
