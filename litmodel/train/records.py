"""The plain files in which a run is recorded: its settings, its table of metrics, and what it ran on.

Nothing here needs torch, so `litmodel compare` starts at once.
"""

import csv
import io
import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from litmodel.errors import LitModelError
from litmodel.files import read_json, replace_file, writing

TABLE_FILE = "logs/csv/version_0/metrics.csv"
RECORD_FILE = "logs/litmodel-run.json"
RECORD_VERSION = 1

Row = dict[str, float]


def settings_file(out_dir: Path) -> Path:
    """settings.yaml, unless the user has a file of that name. Ours lists every option of a run."""
    usual = out_dir / "settings.yaml"
    if not usual.exists():
        return usual
    with suppress(OSError, yaml.YAMLError, AttributeError):
        options = yaml.safe_load(usual.read_bytes())
        if {"out_dir", "resume", "strategy", "logger_name", "train", "eval"} <= options.keys():
            return usual
    return out_dir / "litmodel-settings.yaml"


def by_flag(settings: dict[str, Any]) -> dict[str, Any]:
    """Each setting under the name of its flag, such as "train.lr"."""
    flat = dict(settings)
    for group in ("shape", "train", "eval"):
        flat |= {f"{group}.{name}": value for name, value in (flat.pop(group, None) or {}).items()}
    for option in ("optimizer", "lr_scheduler"):
        if isinstance(choice := flat.get(option), dict):
            flat[option] = choice.get("class_path")
            flat |= {f"{option}.{name}": value for name, value in (choice.get("init_args") or {}).items()}
    return flat


class Table:
    """metrics.csv: a row for each step, and one for each validation. A row is written at once, so a kill loses none.

    It goes on after step `n_done`. Rows from beyond that are dropped, as their steps will be taken again.
    """

    def __init__(self, out_dir: Path, n_done: int) -> None:
        self._out_dir, self._file = out_dir, out_dir / TABLE_FILE
        self._rewrite([row for row in read_table(out_dir) if row["step"] <= n_done] if n_done else [])
        for file in set(_tables_in(out_dir)) - {self._file}:
            file.replace(file.with_name("merged-into-version_0.csv"))

    def add(self, row: Row) -> None:
        if row.keys() - self._columns:
            self._rewrite([*read_table(self._out_dir), row])
            return
        with writing(self._file), self._file.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def sync(self) -> None:
        """Before a checkpoint is saved, so that even a power cut leaves every row that it has behind it."""
        with writing(self._file), self._file.open("ab") as file:
            os.fsync(file.fileno())

    def _rewrite(self, rows: list[Row]) -> None:
        self._columns = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
        writer = csv.DictWriter(text := io.StringIO(), self._columns)
        writer.writeheader()
        writer.writerows(rows)
        replace_file(self._file, text.getvalue().encode())


def read_table(out_dir: Path) -> list[Row]:
    """Without the empty cells. Earlier releases began another file at each resume, which takes over from its start."""
    rows: list[Row] = []
    for file in _tables_in(out_dir):
        if later := _read_rows(file):
            rows = [row for row in rows if row["step"] < later[0]["step"]] + later
    return rows


def _tables_in(out_dir: Path) -> list[Path]:
    files = filter(Path.is_file, out_dir.glob("logs/csv/version_*/metrics.csv"))
    return sorted(files, key=lambda file: (len(file.parent.name), file.parent.name))


def _read_rows(file: Path) -> list[Row]:
    whole_lines = file.read_bytes().rpartition(b"\n")[0]  # a kill or a full disk may have cut the last one short
    try:
        rows = csv.DictReader(io.StringIO(whole_lines.decode("utf-8-sig"), newline=""))
        return [{"step": int(row["step"])} | {k: _number(cell) for k, cell in row.items() if cell} for row in rows]
    except (ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
        raise LitModelError(f"{file} is damaged. Mend it, or move it away to do without its rows.") from error


def _number(cell: str) -> float:
    return int(cell) if cell.isdecimal() else float(cell)


def read_record(out_dir: Path) -> dict[str, Any]:
    """Empty for a run of an earlier release."""
    record = read_json(file := out_dir / RECORD_FILE, optional=True)
    if record and (version := record.get("format_version")) != RECORD_VERSION:
        raise LitModelError(f"{file} has format version {version}; this litmodel reads {RECORD_VERSION}. Upgrade.")
    return record


def write_record(out_dir: Path, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": RECORD_VERSION} | record, indent=2)
    replace_file(out_dir / RECORD_FILE, f"{text}\n".encode())


def commits() -> dict[str, dict[str, Any]]:
    """Of the working directory's repository, and of litmodel's own checkout if that is another."""
    package = Path(__file__).parent
    folders = {"working_directory": Path()}
    is_checkout = _git(package, "ls-files", "__init__.py")  # a package that is installed inside a repository is not
    if is_checkout and _git(package, "rev-parse", "--show-toplevel") != _git(Path(), "rev-parse", "--show-toplevel"):
        folders["litmodel"] = package
    found = {name: _git(folder, "rev-parse", "HEAD") for name, folder in folders.items()}
    return {name: {"commit": commit, "dirty": _is_dirty(folders[name])} for name, commit in found.items() if commit}


def _is_dirty(folder: Path) -> bool:
    """A new Python file counts, as it may be what ran. Other new files, such as results, do not."""
    changed = _git(folder, "status", "--porcelain", "--untracked-files=no")
    new = _git(folder, "ls-files", "--others", "--exclude-standard", ":/*.py")
    return changed != "" or new != ""


def _git(folder: Path, *arguments: str) -> str | None:
    """None if there is no git, or no repository."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        return subprocess.run(command, capture_output=True, check=True, errors="replace", timeout=60).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
