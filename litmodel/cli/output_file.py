"""generate --prompts FILE --out FILE: a line of JSON for each completion, in a file that a later run can go on with.

The lines are in the order of the rows, so the whole lines in the file say how far a run got.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from litmodel.errors import LitModelError
from litmodel.files import CannotWrite, read_json, replace_file, writing


def how_it_ended(line: dict[str, Any]) -> dict[str, Any]:
    """All that need be kept of a line, to count those that failed or were cut short."""
    return {name: line[name] for name in ("finish_reason", "error") if name in line}


class OutputFile:
    """`settings` are the options that decide what is generated. They are kept in a hidden file beside it."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._settings = path, json.loads(json.dumps(settings))
        self._settings_file = path.with_name(f".{path.name}.settings.json")
        self._n_bytes = 0  # of the lines that are kept

    @contextmanager
    def locked(self, resume: bool) -> Iterator[None]:
        """One run writes it at a time. Nothing in it is changed yet."""
        if self.path.exists() and not self.path.is_file():
            raise LitModelError(f"{self.path} is not a file. Give --out a name such as answers.jsonl.")
        lock = FileLock(self.path.with_name(f".{self.path.name}.lock"))
        try:
            with writing(self.path):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with suppress(Timeout):
                    lock.acquire(blocking=False)
            if not lock.is_locked:
                raise LitModelError(f"Another run is writing {self.path}. Wait for it, or give another --out.")
            if self.path.exists() and self.path.stat().st_size:
                self._check_may_resume(resume)
            yield
        except CannotWrite as error:
            raise LitModelError(f"{error.cause}. Free some space, and add --resume true.") from error
        finally:
            lock.release()

    def _check_may_resume(self, resume: bool) -> None:
        if not resume:
            raise LitModelError(f"{self.path} already exists. Add --resume true to go on, or give another --out.")
        before = read_json(self._settings_file, optional=True)
        for name, now in self._settings.items():
            if before.get(name, now) != now:
                raise self._cannot_resume(f"{name} was {before[name]!r:.300}, and is now {now!r:.300}")

    def earlier_lines(self, starts: list[tuple[str, ...]]) -> list[dict[str, Any]]:
        """How each of the whole lines ended. `starts` has the ways in which each line may begin: with its row."""
        ends: list[dict[str, Any]] = []
        if not self.path.exists():
            return ends
        with self.path.open("rb") as file:
            for number, line in enumerate(file):
                if number == len(starts):
                    raise self._cannot_resume(f"it has more than the {len(starts):,} lines that these rows give")
                expected = [start.encode() for start in starts[number]]
                line = line.rstrip(b"\0")  # a power cut can leave these
                if not any(line.startswith(start) or start.startswith(line) for start in expected):
                    raise self._cannot_resume(f"its line {number + 1:,} is not that of the row in the same place")
                if not line.endswith(b"\n"):  # a kill or a full disk cut it short, so it is generated again
                    break
                try:
                    fields = json.loads(line)
                except ValueError:
                    raise self._cannot_resume(f"its line {number + 1:,} is not valid JSON") from None
                ends.append(how_it_ended(fields))
                self._n_bytes += len(line)
        return ends

    def _cannot_resume(self, cause: str) -> LitModelError:
        return LitModelError(f"Cannot resume {self.path}: {cause}. Run it as it was begun, or give another --out.")

    @contextmanager
    def appending(self) -> Iterator[TextIO]:
        replace_file(self._settings_file, json.dumps(self._settings, indent=2).encode())
        with writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
            file.truncate(self._n_bytes)
            yield file
            os.fsync(file.fileno())
