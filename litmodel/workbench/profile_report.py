"""A profile's figures, and the table that shows them."""

from collections.abc import Iterator
from dataclasses import dataclass

from litmodel.workbench.timeline import OUTSIDE

_OUR_KERNELS = "litmodel."


@dataclass(frozen=True)
class Row:
    """The calls of one operation in one phase that went the same way."""

    phase: str  # "prefill" or "decode"; and of a training step, "forward" or "backward"
    name: str
    backend: str  # "triton", "native" or "torch"
    kernel: str | None  # the function that ran in place of the reference. For "torch", it is PyTorch's fused operations
    reason: str | None  # why no Triton or native kernel ran
    calls: int
    seconds: float  # of all the calls, less those of the operations that they called
    bytes: int | None  # the least that they must read and write. None if other operations did the work
    flops: int | None
    share: float | None  # of the phase's time
    share_of_peak: float | None
    peak: str | None  # "bandwidth" or "arithmetic": the one that leaves the work the less room


@dataclass(frozen=True)
class Replay:
    """What became of the decode step. If it is replayed, the times are those of one step, with nothing watching."""

    reason: str | None  # why it is not replayed
    seconds: float | None = None
    eager_seconds: float | None = None


@dataclass(frozen=True, repr=False)
class Profile:
    """What `LLM.profile` returns. Print it for the table, or go through it for the rows."""

    rows: list[Row]
    phases: dict[str, str]  # what each one ran
    replay: Replay
    device: str
    peaks: dict[str, float]  # as measured, in "GB/s" and "TFLOP/s"
    is_interpreted: bool  # if so, the seconds say nothing about speed, and no row has a share

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        headings = ["back end", "calls", *([] if self.is_interpreted else ["ms", "share", "of peak"])]
        cells = {row: self._cells(row) for row in self.rows}
        widths = [max(map(len, column)) for column in zip(["", *headings], *cells.values(), strict=True)]

        def line(own: list[str], remark: str) -> str:
            padded = [*map(str.ljust, own[:2], widths[:2]), *map(str.rjust, own[2:], widths[2:])]
            return "  ".join([*padded, remark]).rstrip()

        lines = []
        for phase, about in self.phases.items():
            rows = [row for row in self.rows if row.phase == phase]
            total = "" if self.is_interpreted else f", {1e3 * sum(row.seconds for row in rows):,.1f} ms"
            lines += [f"{phase.capitalize()}: {about}{total}", line(["", *headings], "")]
            lines += [line(cells[row], _remark(row)) for row in rows]
            lines += [_about_replay(self.replay), ""] if phase == "decode" else [""]
        return "\n".join([*lines, *self._notes()])

    def _cells(self, row: Row) -> list[str]:
        what_ran = [row.name, row.backend, str(row.calls or "")]
        if self.is_interpreted:
            return what_ran
        of_peak = "" if row.share_of_peak is None else f"{row.share_of_peak:.0%} {_LETTERS[row.peak]}"
        return [*what_ran, f"{1e3 * row.seconds:,.2f}", f"{row.share:.0%}", of_peak]

    def _notes(self) -> Iterator[str]:
        if self.is_interpreted:
            yield "Triton ran in the interpreter, whose times say nothing about speed. So none are shown."
            return
        if self.peaks:
            bandwidth = f"B is bandwidth, {self.peaks['GB/s']:,.1f} GB/s in a copy"
            arithmetic = f"A is arithmetic, {self.peaks['TFLOP/s']:.3g} TFLOP/s in a matmul"
            yield f"Peaks on {self.device}: {bandwidth}. {arithmetic}."
        if self.device != "cpu":
            yield "The host waits for the device around each call, so a small operation's time is mostly its launch."


_LETTERS: dict[str | None, str] = {"bandwidth": "B", "arithmetic": "A"}


def _remark(row: Row) -> str:
    """Why there was no kernel, or whose it was."""
    if row.name == OUTSIDE:
        return ""
    if row.kernel and not row.kernel.startswith(_OUR_KERNELS):
        return "; ".join(filter(None, [row.reason, f"ran {row.kernel}"]))
    return f"{row.reason}; ran the fallback" if row.reason and row.kernel else row.reason or ""


def _about_replay(replay: Replay) -> str:
    if replay.seconds is None or replay.eager_seconds is None:
        return f"The step is not replayed: {replay.reason}."
    times = f"{1e3 * replay.seconds:,.2f} ms, against {1e3 * replay.eager_seconds:,.2f} ms eagerly"
    return f"The step is replayed, in {times}. The rows are of eager steps."
