"""What a file says, as records, whichever format it is in."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from litmodel.data.json_files import read_json_records
from litmodel.data.records import IsHeader, Record, fixed_place, is_blank, open_data
from litmodel.data.sources import ROW_SUFFIXES, DataSet, Source, suffix_of
from litmodel.data.tables import read_csv, read_workbook
from litmodel.errors import LitModelError
from litmodel.files import json_fault

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?{\s*"')


def read_records(source: Source, is_header: IsHeader, encoding: str | None = None) -> Iterator[Record]:
    """All but blank records. `is_header` tells the names of a row from a title or a wrapper around the rows."""
    if isinstance(source, DataSet):
        records = _data_set(source)
    elif (suffix := suffix_of(source)) in _JSON_SUFFIXES:
        records = read_json_records(open_data(source, encoding), source, is_header)
    elif suffix in (".csv", ".tsv"):
        records = read_csv(source, is_header, encoding)
    elif suffix == ".xlsx":
        records = read_workbook(source, is_header)
    elif suffix == ".parquet":
        records = _parquet(source)
    else:
        raise LitModelError(f"{source} is not a data file. Give one that ends in one of {', '.join(ROW_SUFFIXES)}.")
    return (record for record in records if not all(map(is_blank, record.values)))


def read_prompts(source: Source, is_header: IsHeader, encoding: str | None = None) -> Iterator[Record]:
    """The same, but a row may be just a text: a string in JSON, or a line of any other file or of a pipe."""
    if isinstance(source, DataSet) or suffix_of(source) in set(ROW_SUFFIXES) - set(_JSON_SUFFIXES):
        yield from read_records(source, is_header, encoding)
        return
    with open_data(source, encoding) as file:  # a pipe can be read only once
        text = file.read()
    if suffix_of(source) in _JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(text):
        yield from read_json_records(nullcontext(io.StringIO(text)), source, is_header, string_as="prompt")
        return
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield Record(["prompt"], [line], partial(fixed_place, f"{source}, line {number}"))


def _parquet(path: Path) -> Iterator[Record]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise LitModelError(f'Reading {path} needs pyarrow: pip install "litmodel[parquet]"') from error
    try:
        with parquet.ParquetFile(path) as file:
            yield from _arrow_rows(path, (row for batch in file.iter_batches(1024) for row in batch.to_pylist()))
    except (OSError, pyarrow.ArrowException) as error:
        raise LitModelError(f"Cannot read {path} as Parquet: {error}") from error


def _data_set(source: DataSet) -> Iterator[Record]:
    try:
        yield from (_python_rows if isinstance(source.rows, list) else _arrow_rows)(source, source.rows)
    except ImportError as error:  # a column of images or sounds needs a library to decode it
        raise LitModelError(f"Cannot read {source}: {error}") from error


def _python_rows(source: Source, rows: Iterable[Any]) -> Iterator[Record]:
    for number, given in enumerate(rows, start=1):
        row = _as_plain_python(given)
        if fault := json_fault(row) if isinstance(row, dict) else 'must be a dictionary, such as {"prompt": ...}':
            raise LitModelError(f"{source}, row {number}: it {fault}.")
        yield Record(list(map(str, row)), list(row.values()), partial(fixed_place, f"{source}, row {number}"))


def _as_plain_python(value: Any, depth: int = 0) -> Any:
    """pandas gives NumPy's arrays and numbers, and a missing value of its own."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    value = value.tolist() if type(value).__module__ == "numpy" else value
    if depth > 100:  # `json_fault` refuses it
        return value
    if isinstance(value, Mapping):
        return {key: _as_plain_python(item, depth + 1) for key, item in value.items()}
    return [_as_plain_python(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def _arrow_rows(source: Source, rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    for number, row in enumerate(rows, start=1):
        values = [_without_filler(value) for value in row.values()]
        yield Record(list(row), values, partial(fixed_place, f"{source}, row {number}"), "typed cells")


def _without_filler(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all of them, with null for those that it lacked."""
    if isinstance(value, dict):
        return {key: _without_filler(item) for key, item in value.items() if item is not None}
    return [_without_filler(item) for item in value] if isinstance(value, list) else value
