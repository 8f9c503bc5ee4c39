"""What the sanitizer reports."""

import linecache
import re
import sys
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Literal, NamedTuple

Kind = Literal[
    "out of bounds", "race", "no barrier", "int32 overflow", "input changed", "unwritten", "TF32", "half sum"
]


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file.removeprefix(f'{Path.cwd()}/')}:{self.number}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()


@dataclass(frozen=True)
class Finding:
    """Two are equal if they are of one kind and on one line, so a bug is reported once for all programs and cases."""

    kind: Kind
    lines: tuple[Line, ...]  # the line itself, and then those that called its function
    what: str = field(compare=False)
    cure: str = field(compare=False)
    is_backward: bool = field(default=False, compare=False)

    @property
    def stops(self) -> bool:
        """Whether the launch ended there."""
        return self.kind == "out of bounds"

    @property
    def is_meant(self) -> bool:
        """Whether one of its lines says so, in a comment such as `# sanitizer: allow race`."""
        comment = re.compile(rf"#.*\bsanitizer: allow\b.*\b{self.kind}\b")
        return not self.stops and any(comment.search(line.source) for line in self.lines)


def lines_in_kernel() -> tuple[Line, ...]:
    """The line that the interpreter is running, and then those that led there from the start of the kernel."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_qualname != "GridExecutor.__call__":
        if not is_machinery(file := frame.f_code.co_filename):
            lines.append(Line(file, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


@cache
def is_machinery(file: str) -> bool:
    """Whether this file is Triton's own, or one of ours that runs a kernel for it."""
    here, triton = Path(__file__).parent, find_spec("triton")
    folders = [here, here.parent.parent / "ops", *(triton and triton.submodule_search_locations or ())]
    return any(Path(file).is_relative_to(folder) for folder in folders)
