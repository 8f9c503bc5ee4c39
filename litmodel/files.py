"""Reading and writing plain files, with errors that name the file and the way out."""

import gzip
import io
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from litmodel.errors import LitModelError

_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_DEPTH = 100  # far more than any real file has, and far less than what overflows Python's stack


class CannotWrite(LitModelError):
    """The disk is full, say. `cause` is the message without its way out, for a caller that knows a better one."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Free some space, or give another --out_dir.")
        self.cause = cause


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system's error for a failed write does not say what was being written."""
    try:
        yield
    except OSError as error:
        raise CannotWrite(f"Cannot write {path}: {error.strerror or error}") from error


@contextmanager
def open_text(path: Path, encoding: str | None = None, way_out: str = "Save the file as UTF-8") -> Iterator[TextIO]:
    """A text file, which may be gzipped, with any line ending. By default, UTF-8 or UTF-16 as any editor saves it."""
    try:
        with _open_bytes(path) as raw:
            used = encoding or json.detect_encoding(raw.peek(4)[:4])  # it suits any text, not only JSON
            yield io.TextIOWrapper(raw, used)
    except (OSError, EOFError, zlib.error) as error:
        raise LitModelError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    except UnicodeError as error:
        where = f"{path}, line {_first_bad_line(path, used)}" if path.is_file() else path
        raise LitModelError(f"{where}: this is not {encoding or 'UTF-8 or UTF-16'}. {way_out}.") from error


def _open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _first_bad_line(path: Path, encoding: str) -> int:
    with io.TextIOWrapper(_open_bytes(path), encoding, errors="replace") as file, suppress(UnicodeError):
        return next((number for number, line in enumerate(file, start=1) if "\ufffd" in line), 1)
    return 1


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def json_fault(value: Any, depth: int = 0) -> str | None:
    """What JSON can spell but we could neither tokenise nor write out again, if this value has any."""
    if isinstance(value, str):
        found = None if value.isascii() else _SURROGATE.search(value)
        return f"holds the lone surrogate {found[0]!a}, which is half of a character" if found else None
    if not isinstance(value, dict | list | tuple):
        return None
    if depth == _MAX_DEPTH:
        return "is nested too deeply"
    for item in (*value, *value.values()) if isinstance(value, dict) else value:
        if fault := json_fault(item, depth + 1):
            return fault
    return None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The JSON object in a file. An `optional` file that is absent counts as empty."""
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LitModelError(f"{path} is not valid JSON: {error}. Mend it or download it again.") from error
    if not isinstance(content, dict):
        raise LitModelError(f"{path} should hold a JSON object, not a {type(content).__name__}.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextmanager
def new_file(target: Path) -> Iterator[Path]:
    """Yield a hidden name to write to, then rename that to `target`. So it appears whole or not at all."""
    partial = target.with_name(f".{target.name}.partial")
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            _sync(partial)
            partial.replace(target)
    finally:
        with suppress(OSError):
            partial.unlink()


def replace_file(path: Path, content: bytes) -> None:
    with new_file(path) as partial:
        partial.write_bytes(content)


def absent_or_empty(folder: Path) -> Path:
    folder = folder.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise LitModelError(f"{folder} already exists and is not an empty folder. Choose another.")
    return folder


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, then rename it to `target`, which must be absent or an empty folder.

    So `target` appears whole or not at all, even if the process is killed or the power fails.
    """
    partial = target.with_name(f".{target.name}.partial-{os.getpid()}")
    try:
        with writing(target):
            partial.mkdir(parents=True)
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")):
                _sync(file)
            partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _sync(file: Path) -> None:
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())


def share_file(source: Path, target: Path) -> None:
    """As a second name for the same bytes, where the disk allows that."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)


def load_functions(given: list[Any], option: str) -> list[Callable[..., Any]]:
    """Each is a function already, or FILE.py:NAME. A file is run once, however many of its functions are named."""
    modules: dict[Path, ModuleType] = {}
    return [each if callable(each) else find_in_file(each, option, "function", modules) for each in given]


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # inside a functools.partial
    return getattr(function, "__name__", type(function).__name__)


def find_in_file(reference: Any, option: str, what: str, modules: dict[Path, ModuleType] | None = None) -> Any:
    """The function or the class that FILE.py:NAME stands for. A file that is in `modules` is not run again."""
    modules = {} if modules is None else modules
    file, _, name = str(reference).rpartition(":")
    if not file.endswith(".py"):
        raise LitModelError(f"{option} must be a {what}, or be written FILE.py:NAME. It is {reference!r:.80}.")
    if (path := Path(file).expanduser().resolve()) not in modules:
        modules[path] = import_file(path)
    if not callable(found := getattr(modules[path], name, None)):
        raise LitModelError(f"{file} has no {what} named {name!r}.")
    return found


def import_file(path: Path) -> ModuleType:
    """Run a Python file that the user has named."""
    if not path.is_file():
        raise LitModelError(f"There is no file {path}.")
    spec: Any = spec_from_file_location(f"_litmodel_user_{path.stem}", path)
    sys.modules[spec.name] = module = module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # as a script can, it may import the files beside it
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # its exit(0) would pass for our success
        raise LitModelError(f"Running {path} raised {type(error).__name__}: {error}.") from error
    return module
