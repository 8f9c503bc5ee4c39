"""What a file says: records of named values, each of which can tell the line that it stands on."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from litmodel.errors import LitModelError
from litmodel.files import open_text

_IsHeader = Callable[[Iterable[str]], bool]

_BETWEEN_VALUES = re.compile(r"[\s\ufeff,]*")  # files that were joined have byte-order marks in the middle
_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 50


class Record(NamedTuple):
    names: list[str]
    values: list[Any]
    line_of: Callable[..., int]  # () gives the record's first line, and (index) that of a value. It may be slow


def place(path: Path, line: int) -> str:
    return f"{path}, {'row' if path.suffix.lower() == '.parquet' else 'line'} {line}"


def read_records(path: Path, is_header: _IsHeader) -> Iterator[Record]:
    """The records of a file. `is_header` tells the names of a row from a title or a wrapper around the rows."""
    readers = {".json": _json, ".jsonl": _json, ".ndjson": _json, ".csv": _table, ".tsv": _table, ".parquet": _parquet}
    if not path.exists():
        raise LitModelError(f"The data file {path} does not exist.")
    if path.is_dir() or path.suffix.lower() not in readers:
        raise LitModelError(f"{path} is not a data file. Give a file that ends in one of {', '.join(readers)}.")
    return readers[path.suffix.lower()](path, is_header)


# JSON and JSON Lines


class JsonValue(NamedTuple):
    value: Any
    line: int  # where it starts
    text: str  # as it was written


def read_json_lines(file: TextIO, path: Path, *, may_span_lines: bool = False, **options: Any) -> Iterator[JsonValue]:
    """The JSON values of an open file, one after another. `options` are those of `json.loads`."""
    decoder = json.JSONDecoder(**options)
    for line, text in enumerate(file, start=1):
        start = end = 0
        while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
            line += text.count("\n", start, gap.end())
            start = gap.end()
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                if not (may_span_lines and (rest := file.read())):
                    raise _invalid_json(error, start, path, line) from error
                text += rest
            except RecursionError as error:
                raise LitModelError(f"{place(path, line)}: the JSON is nested too deeply to be a row.") from error
            else:
                yield JsonValue(value, line, text[start:end])


def _invalid_json(error: json.JSONDecodeError, start: int, path: Path, line: int) -> LitModelError:
    text = error.doc
    # A line that breaks off is noticed only on the next one, or at the end of the file.
    line_end = text.find("\n", start, error.pos)
    if line_end > start + 1 and (error.pos == len(text) or text.startswith("\n{", error.pos - 1)):
        error = json.JSONDecodeError("The value is not closed", text, line_end)
    line += text.count("\n", start, error.pos)
    cause = error.msg.removesuffix(" at")
    near = text[max(error.pos - 15, 0) : error.pos + 15]
    return LitModelError(f"{place(path, line)}: invalid JSON. {cause} at column {error.colno}, near {near!r}.")


def _json(path: Path, is_header: _IsHeader) -> Iterator[Record]:
    """People mix up the two suffixes, so both are read as a series of rows and lists of rows."""
    as_written = {"parse_int": str, "parse_float": str, "parse_constant": lambda _: None}  # 1.50 stays "1.50"
    with open_text(path) as file:
        for number, found in enumerate(read_json_lines(file, path, may_span_lines=True, **as_written)):
            value: Any = found.value
            keys: list[str] = []
            if number == 0 and isinstance(value, dict) and not is_header(value):
                lists = [key for key, item in value.items() if type(item) is list and item and type(item[0]) is dict]
                if len(lists) == 1:  # as in {"version": 1, "data": [...]}
                    value, keys = value[lists[0]], lists
            if isinstance(value, list):
                yield from (_json_record(row, found, [*keys, index], path) for index, row in enumerate(value))
            else:
                yield _json_record(value, found, keys, path)


def _json_record(row: Any, within: JsonValue, keys: list[Any], path: Path) -> Record:
    """`keys` lead from the value `within` to the row."""

    def line_of(index: int | None = None) -> int:
        to_value = keys if index is None else [*keys, list(row)[index]]
        return within.line + within.text.count("\n", 0, _offset_of(within.text, to_value))

    if not isinstance(row, dict):
        example = '{"prompt": "...", "completion": "..."}'
        raise LitModelError(f"{place(path, line_of())}: a row must be an object, such as {example}.")
    return Record(list(row), list(row.values()), line_of)


def _offset_of(text: str, keys: list[Any]) -> int:
    """Where a nested value starts in valid JSON. Only the standard library's slow, pure-Python parser can be asked."""

    def with_offset(scan: Any) -> Any:
        def scan_once(text: str, start: int) -> Any:
            value, end = scan(text, start)
            return (start, value), end

        return scan_once

    decoder: Any = json.JSONDecoder()
    parse_object, parse_array = decoder.parse_object, decoder.parse_array
    decoder.parse_object = lambda at, strict, scan, *hooks: parse_object(at, strict, with_offset(scan), *hooks)
    decoder.parse_array = lambda at, scan: parse_array(at, with_offset(scan))
    decoder.scan_once = import_module("json.scanner").py_make_scanner(decoder)
    offset, value = 0, decoder.decode(text)
    for key in keys:
        offset, value = value[key]
    return offset


# CSV and TSV


def _table(path: Path, is_header: _IsHeader) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # the default refuses a cell of a long document
    with open_text(path) as file:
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
                    yield Record(names, values, partial(_line_of_cell, line, cells))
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
            rank = is_header(names), n_names > 1, n_names > 0, -number, len(names)
            options.append((rank, number, style))
    _, number, style = max(options, key=lambda option: option[0], default=((), 0, {}))
    return number, style


def _line_of_cell(first_line: int, cells: list[str], index: int = 0) -> int:
    return first_line + sum(cell.count("\n") for cell in cells[:index])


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
                yield Record(list(row), list(row.values()), partial(_line_of_cell, number, []))
    except (OSError, pyarrow.ArrowException) as error:
        raise LitModelError(f"Cannot read {path} as Parquet: {error}") from error
