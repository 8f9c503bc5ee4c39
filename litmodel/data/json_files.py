"""Records from JSON and JSON Lines."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from litmodel.data.records import IsHeader, Record, is_sure_header, listed, place_on_lines
from litmodel.errors import LitModelError
from litmodel.files import json_fault

_BETWEEN_VALUES = re.compile(r"[\s\ufeff,]*")  # files that were joined have byte-order marks in the middle


class _Number(float):
    """As text, it is what the file has: 1.50 stays "1.50"."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class _RepeatedKey(Exception):
    """Its argument is the key."""


class _JsonValue(NamedTuple):
    value: Any
    line: int  # where it starts
    text: str  # as it was written


def read_json_records(
    opened: AbstractContextManager[TextIO], path: Path, is_header: IsHeader, string_as: str | None = None
) -> Iterator[Record]:
    """People mix up .json and .jsonl, so both are read as a series of rows and lists of rows.

    With `string_as`, a row may be just a string, which is then the value of that name.
    """
    with opened as file:
        values = _json_values(file, path)
        first_two = list(islice(values, 2))
        for found in chain(first_two, values):
            keys = _way_into_wrapper(found.value, is_header) if len(first_two) == 1 else []
            value = found.value[keys[0]] if keys else found.value
            if keys and (others := [name for name in found.value if name != keys[0]]):
                warnings.warn(f"Skipped beside the rows of {path}: {listed(others)}.", stacklevel=2)
            rows = [([*keys, i], row) for i, row in enumerate(value)] if isinstance(value, list) else [(keys, value)]
            for to_row, row in rows:
                place = partial(_place_in_json, path, found, to_row, row)
                row = {string_as: row} if string_as and isinstance(row, str) else row
                if not isinstance(row, dict):
                    raise LitModelError(f'{place()}: a row must be an object, such as {{"prompt": "...", ...}}.')
                if fault := json_fault(row):
                    name = next(name for name in row if json_fault({name: row[name]}))
                    raise LitModelError(f"{place()}: {name[:40]!a} {fault}.")
                yield Record(list(row), list(row.values()), place)


def _way_into_wrapper(value: Any, is_header: IsHeader) -> list[Any]:
    """["data"] for a file such as {"version": 1, "data": [rows]}, and [] for one that is a single row."""
    if not isinstance(value, dict):
        return []
    lists = [key for key, item in value.items() if type(item) is list and item and type(item[0]) is dict]
    if len(lists) != 1 or is_header(lists):
        return []
    holds_rows = is_header(value[lists[0]][0]) and not is_sure_header(list(value), is_header)
    return lists if holds_rows or not is_header(value) else []


def _json_values(file: TextIO, path: Path) -> Iterator[_JsonValue]:
    """One after another, with little more than one of them in memory."""
    decoder = json.JSONDecoder(parse_float=_Number, parse_constant=lambda _: None, object_pairs_hook=_as_object)
    text, start, line = "", 0, 1
    while True:
        if start == len(text):
            text, start = file.readline(), 0
            if not text:
                return
        gap: Any = _BETWEEN_VALUES.match(text, start)
        line += gap[0].count("\n")
        if (start := gap.end()) == len(text):
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            goes_on = error.pos == len(text)
            if not (goes_on and (more := file.read(8 * (len(text) - start)) + file.readline())):
                raise _invalid_json(error, start, path, line) from error
            text, start = text[start:] + more, 0
        except _RepeatedKey as error:
            raise LitModelError(f"{path}, from line {line}: an object has two values for {error}. Keep one.") from None
        except (RecursionError, ValueError) as error:
            cause = "is nested too deeply" if isinstance(error, RecursionError) else "has a number that is too long"
            raise LitModelError(f"{path}, line {line}: the JSON {cause}.") from error
        else:
            yield _JsonValue(value, line, text[start:end])
            line += text.count("\n", start, end)
            start = end


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Left alone, `json` keeps the last value of a key that comes twice, and says nothing."""
    found = dict(pairs)
    if len(found) < len(pairs) and (lost := [key for key, value in pairs if found[key] != value]):
        raise _RepeatedKey(repr(lost[0][:40]))
    return found


def _invalid_json(error: json.JSONDecodeError, start: int, path: Path, line: int) -> LitModelError:
    text = error.doc
    # A line that breaks off is noticed only on the next one, or at the end of the file.
    line_end = text.find("\n", start, error.pos)
    if line_end > start + 1 and (error.pos == len(text) or text.startswith("\n{", error.pos - 1)):
        error = json.JSONDecodeError("The value is not closed", text, line_end)
    line += text.count("\n", start, error.pos)
    cause = error.msg.removesuffix(" at")
    near = text[max(error.pos - 15, 0) : error.pos + 15]
    return LitModelError(f"{path}, line {line}: invalid JSON. {cause} at column {error.colno}, near {near!r}.")


def _place_in_json(path: Path, within: _JsonValue, keys: list[Any], row: Any, index: int | None = None) -> str:
    """`keys` lead from the value `within` to the row."""

    def line_of(keys: list[Any]) -> int:
        return within.line + within.text.count("\n", 0, _offset_of(within.text, keys))

    first = line_of(keys)
    return place_on_lines(path, first, first if index is None else line_of([*keys, list(row)[index]]))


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
    try:
        offset, value = 0, decoder.decode(text)
    except RecursionError:  # this parser gives up sooner than the fast one
        return 0
    for key in keys:
        offset, value = value[key]
    return offset
