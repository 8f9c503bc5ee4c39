"""Reading and writing plain files, with errors that name the file and the way out."""

import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from litmodel.errors import LitModelError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A text file as any editor saves it: UTF-8 or UTF-16, with or without a byte-order mark, with any line ending."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])  # it suits any text, not only JSON
            yield io.TextIOWrapper(raw, encoding)
    except OSError as error:
        raise LitModelError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        where = f"{path}, line {_first_bad_line(path, encoding)}" if path.is_file() else path
        raise LitModelError(f"{where}: this is not UTF-8 or UTF-16. Save the file as UTF-8.") from error


def _first_bad_line(path: Path, encoding: str) -> int:
    with path.open(encoding=encoding, errors="replace") as file:
        return next((number for number, line in enumerate(file, start=1) if "\ufffd" in line), 1)


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The JSON object in a file. An `optional` file that is absent counts as empty."""
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise LitModelError(f"{path} is not valid JSON: {error}. Mend it or download it again.") from error
    if not isinstance(content, dict):
        raise LitModelError(f"{path} should hold a JSON object, not a {type(content).__name__}.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, then rename it to `target`, which must be absent or an empty folder.

    So `target` appears whole or not at all, even if the process is killed or the power fails.
    """
    partial = target.with_name(f".{target.name}.partial-{os.getpid()}")
    try:
        partial.mkdir(parents=True)
        yield partial
        for file in partial.iterdir():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        partial.replace(target)
    except OSError as error:
        raise LitModelError(f"Cannot write {target}: {error}. Free some space, or give another --out_dir.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
