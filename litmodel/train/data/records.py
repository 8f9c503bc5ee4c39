"""Files -> records: named values, and the line that they stand on."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from litmodel.errors import LitModelError

_IsHeader = Callable[[Iterable[str]], bool]

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)  # 1.50 stays "1.50"
_GAP = re.compile(r"[\s\ufeff,:]*")  # what stands between two JSON values
_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 50


class Record(NamedTuple):
    line: int
    names: list[str]
    values: list[Any]
    lines_before: Callable[[int], int] = lambda index: 0  # from `line` to a value; worked out only for an error


def place(path: Path, line: int) -> str:
    return f"{path}, {'row' if path.suffix.lower() == '.parquet' else 'line'} {line}"


def read_records(path: Path, is_header: _IsHeader) -> Iterator[Record]:
    """The records of a file. `is_header` tells the names of a row from a title or a wrapper around the rows."""
    readers = {".json": _json, ".jsonl": _json, ".ndjson": _json, ".csv": _table, ".tsv": _table, ".parquet": _parquet}
    if not path.exists():
        raise LitModelError(f"The data file {path} does not exist.")
    if path.is_dir() or path.suffix.lower() not in readers:
        raise LitModelError(f"{path} is not a data file. Give a file that ends in one of {', '.join(readers)}.")
    try:
        yield from readers[path.suffix.lower()](path, is_header)
    except OSError as error:
        raise LitModelError(f"Cannot read {path}: {error}.") from error
    except UnicodeError as error:
        with _open(path, errors="replace") as file:
            line = next((number for number, text in enumerate(file, start=1) if "\ufffd" in text), 1)
        raise LitModelError(f"{place(path, line)}: this is not UTF-8 or UTF-16. Save the file as UTF-8.") from error


def _open(path: Path, errors: str = "strict") -> TextIO:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))  # by the byte-order mark or the zero bytes, so not only for JSON
    return path.open(encoding=encoding, errors=errors)


# JSON and JSON Lines. People mix up the two suffixes, so both are read as a series of objects and arrays.


def _json(path: Path, is_header: _IsHeader) -> Iterator[Record]:
    with _open(path) as file:
        text = file.read()
    line, counted = 1, 0
    try:
        for start, value in _json_rows(text, is_header):
            line, counted = line + text.count("\n", counted, start), start
            if not isinstance(value, dict):
                example = '{"prompt": "...", "completion": "..."}'
                raise LitModelError(f"{place(path, line)}: a row must be an object, such as {example}.")
            yield Record(line, list(value), list(value.values()), partial(_lines_before_member, text, start, value))
    except json.JSONDecodeError as error:
        cause, near = error.msg.removesuffix(" at"), text[max(error.pos - 15, 0) : error.pos + 15]
        raise LitModelError(
            f"{place(path, error.lineno)}: invalid JSON. {cause} at column {error.colno}, near {near!r}."
        ) from error
    except RecursionError as error:
        raise LitModelError(f"{path} is nested too deeply to be a list of rows.") from error


def _json_rows(text: str, is_header: _IsHeader) -> Iterator[tuple[int, Any]]:
    for number, (start, value) in enumerate(_values(text, 0)):
        if number == 0 and isinstance(value, dict) and not is_header(value):
            lists = [key for key, item in value.items() if isinstance(item, list) and item and type(item[0]) is dict]
            if len(lists) == 1:  # as in {"version": 1, "data": [...]}
                start, value = _member_starts(text, start)[lists[0]], value[lists[0]]
        if isinstance(value, list):
            yield from islice(_values(text, start + 1), len(value))
        else:
            yield start, value


def _values(text: str, position: int) -> Iterator[tuple[int, Any]]:
    """The JSON values from a position on, each with its own, which `json.loads` would not tell."""
    while (gap := _GAP.match(text, position)) and (start := gap.end()) < len(text):
        try:
            value, position = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that breaks off is only noticed on the next one.
            end = text.find("\n", start, error.pos)
            if end > start + 1 and (error.pos == len(text) or text[error.pos - 1 : error.pos + 1] == "\n{"):
                raise json.JSONDecodeError("The value is not closed", text, end) from error
            raise
        yield start, value


def _member_starts(text: str, start: int) -> dict[str, int]:
    """Where each value of the valid object at `start` begins."""
    _, end = _DECODER.raw_decode(text, start)
    items = _values(text[start + 1 : end - 1], 0)
    return {key: start + 1 + offset for (_, key), (offset, _) in zip(items, items, strict=True)}


def _lines_before_member(text: str, start: int, members: dict[str, Any], index: int) -> int:
    return text.count("\n", start, _member_starts(text, start)[list(members)[index]])


# CSV and TSV


def _table(path: Path, is_header: _IsHeader) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # the default refuses a cell of a long document
    with _open(path) as file:
        n_titles, style = _find_header(list(islice(file, _MAX_TITLE_LINES)), is_header, path.suffix.lower())
        file.seek(0)
        reader = csv.reader(islice(file, n_titles, None), strict=True, **style)
        line = n_titles + 1
        try:
            names = next(reader, [])
            line = n_titles + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise LitModelError(
                        f"{place(path, line)}: the row has {len(cells)} cells, but the header has {len(names)}. "
                        f"Put double quotes around a cell that holds {style['delimiter']!r}."
                    )
                if cells != names:  # files that were joined repeat their header
                    values = (cells + [""] * len(names))[: len(names)]
                    yield Record(line, names, values, partial(_lines_before_cell, cells))
                line = n_titles + reader.line_num + 1
        except csv.Error as error:
            raise LitModelError(
                f"{place(path, line)}: a quoted cell is not closed properly ({error}). "
                'Put double quotes around the whole cell, and write a quote inside it as "".'
            ) from error


def _find_header(lines: list[str], is_header: _IsHeader, suffix: str) -> tuple[int, dict[str, Any]]:
    """The number of lines above the header, and its style. `csv.Sniffer` is misled by prose, and a header is not."""
    delimiters = "\t" + _DELIMITERS if suffix == ".tsv" else _DELIMITERS
    options = []
    for number, line in enumerate(lines):
        if declared := re.fullmatch(r'"?sep=(.)"?\s*', line, re.IGNORECASE):  # Excel's hint
            delimiters = declared[1]
            continue
        for delimiter in delimiters:
            style: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            names = next(csv.reader([line], **style), [])
            n_names = sum(bool(name.strip()) for name in names)
            # If no line is a header that we know, the likeliest one still serves to tell the user what was found.
            options.append(((is_header(names), n_names > 1, n_names > 0, -number, len(names)), number, style))
    _, number, style = max(options, key=lambda option: option[0], default=((), 0, {}))
    return number, style


def _lines_before_cell(cells: list[str], index: int) -> int:
    return sum(cell.count("\n") for cell in cells[:index])


# Parquet


def _parquet(path: Path, is_header: _IsHeader) -> Iterator[Record]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise LitModelError(f'Reading {path} needs pyarrow: pip install "litmodel[parquet]"') from error
    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=4096) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield Record(number, list(row), list(row.values()))
    except pyarrow.ArrowException as error:
        raise LitModelError(f"Cannot read {path} as Parquet: {error}") from error
