"""Records from CSV, TSV and Excel: find the header, and name the cells under it."""

import csv
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from litmodel.data.records import (
    IsHeader,
    Record,
    fixed_place,
    is_blank,
    is_sure_header,
    open_data,
    place_on_lines,
    plain_name,
)
from litmodel.data.sources import suffix_of
from litmodel.errors import LitModelError

_DELIMITERS = ",\t;|"
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's hint
_MAX_TITLE_LINES = 50


def read_csv(path: Path, is_header: IsHeader, encoding: str | None) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # the default refuses a cell of a long document
    with open_data(path, encoding) as file:
        lines = (line.removeprefix("\ufeff") for line in file)  # where files were joined, each may have a BOM
        top = list(islice(lines, _MAX_TITLE_LINES))
        n_titles, style = _find_header(top, is_header, suffix_of(path))
        _note_titles(path, [line for line in top[:n_titles] if not _DECLARED_DELIMITER.fullmatch(line)])
        yield from _under_header(_csv_rows(chain(top[n_titles:], lines), style, path, n_titles))


def _csv_rows(lines: Iterable[str], style: dict[str, Any], path: Path, n_before: int) -> Iterator[Record]:
    """Each row's cells, with no names yet."""
    raw: list[str] = []  # the lines of the row that is being read

    def remember(line: str) -> str:
        raw.append(line)
        return line

    line = n_before + 1
    try:
        for cells in csv.reader(map(remember, lines), strict=True, **style):
            if style["delimiter"] == "\t" and len(raw) > 1 and _are_rows(raw[0], raw[-1], width=len(cells)):
                raise LitModelError(
                    f'{path}, line {line}: a " here and one on line {line + len(raw) - 1} make one cell of lines that '
                    'look like separate rows. Write a " that belongs to the text as "", in a cell inside quotes.'
                )
            if not _DECLARED_DELIMITER.fullmatch("".join(raw)):
                yield Record([], cells, partial(_place_of_cell, path, line, cells))
            line += len(raw)
            raw.clear()
    except csv.Error as error:
        raise LitModelError(
            f"{path}, line {line}: a quoted cell is not closed properly ({error}). "
            'Put double quotes around the whole cell, and write a quote inside it as "".'
        ) from error


def _are_rows(first: str, last: str, width: int) -> bool:
    """Many programs write TSV with no quoting at all. Would both lines be rows, if quotes meant nothing?"""
    return first.count("\t") == last.count("\t") >= max(1, width - 1) and not last.startswith("\t")


def _under_header(rows: Iterator[Record]) -> Iterator[Record]:
    """The first row names the cells of the others."""
    names = next(rows, Record([], [], str)).values
    known = sorted(map(plain_name, names))
    for _, cells, place, _ in rows:
        if not all(map(is_blank, cells[len(names) :])):
            raise LitModelError(
                f"{place()}: the row has {len(cells)} cells, but the header has {len(names)}. "
                "Put double quotes around a cell that holds the delimiter."
            )
        cells = (cells + [""] * len(names))[: len(names)]
        if max(map(len, cells), default=0) < 100 and sorted("_".join(c.casefold().split()) for c in cells) == known:
            names = cells  # files that were joined repeat their header, perhaps in another order
        else:
            yield Record(names, cells, place, "text cells")


def _find_header(lines: list[str], is_header: IsHeader, suffix: str) -> tuple[int, dict[str, Any]]:
    """The number of lines above the header, and its style. `csv.Sniffer` is misled by prose, and a header is not."""
    delimiters = "\t" + _DELIMITERS if suffix == ".tsv" else _DELIMITERS
    options = []
    in_a_table: set[int] = set()  # lines that are rows under an earlier line, whatever words they hold
    for number, line in enumerate(lines):
        if declared := _DECLARED_DELIMITER.fullmatch(line):
            delimiters = declared[1]
            continue
        for delimiter in delimiters:
            style: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            reader = csv.reader(lines[number:], **style)
            names = next(csv.reader([line], **style), [])
            n_names = sum(bool(name.strip()) for name in names)
            # A title with a comma looks like a table's first line, so a sure header may come straight after it.
            is_row = number in in_a_table and (number - 1 in in_a_table or not is_sure_header(names, is_header))
            # If no line is a header that we know, the likeliest one still serves to tell the user what was found.
            rank = is_header(names) and not is_row, n_names > 1, n_names > 0, -number, len(names)
            options.append((rank, number, style))
            if n_names > 1 and names[-1].strip():
                for cells in reader:
                    if len(cells) != len(names):
                        break
                    in_a_table.update(range(number + 1, number + reader.line_num))
    _, number, style = max(options, key=lambda option: option[0], default=((), 0, {}))
    return number, style


def _note_titles(where: Path | str, lines: list[str]) -> None:
    if titles := [line.strip() for line in lines if line.strip(_DELIMITERS + " \n")]:
        more = f" and {len(titles) - 1} more lines" if len(titles) > 1 else ""
        warnings.warn(f"Skipped above the header of {where}: {titles[0][:60]!r}{more}.", stacklevel=2)


def _place_of_cell(path: Path, first_line: int, cells: list[str], index: int = 0) -> str:
    return place_on_lines(path, first_line, first_line + sum(cell.count("\n") for cell in cells[:index]))


def read_workbook(path: Path, is_header: IsHeader) -> Iterator[Record]:
    """Every sheet that has a header. A formula gives the value that Excel last computed."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError as error:
        raise LitModelError(f'Reading {path} needs python-calamine: pip install "litmodel[xlsx]"') from error
    try:
        book = CalamineWorkbook.from_path(path)
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=True) for name in book.sheet_names}
    except (OSError, CalamineError) as error:
        raise LitModelError(f"Cannot read {path} as an Excel workbook: {error}") from error

    tables = {}
    for name, sheet in sheets.items():
        rows = [[_cell_as_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
        _fill_merged_cells(rows, sheet.merged_cell_ranges)
        lines = ["\t".join(re.sub(r'[\s"]', " ", cell) for cell in row) for row in rows[:_MAX_TITLE_LINES]]
        n_titles = _find_header(["sep=\t", *lines], is_header, "")[0] - 1
        if rows:
            tables[f"{path}, sheet {name!r}"] = rows, lines, n_titles
    usable = [where for where, (rows, _, n_titles) in tables.items() if is_header(rows[n_titles])] or list(tables)[:1]
    for where, (rows, lines, n_titles) in tables.items():
        if where not in usable:
            warnings.warn(f"Skipped {where}, which has none of the columns that a row needs.", stacklevel=2)
            continue
        _note_titles(where, lines[:n_titles])
        numbered = (Record([], row, partial(fixed_place, f"{where}, row {n}")) for n, row in enumerate(rows, start=1))
        yield from _under_header(islice(numbered, n_titles, None))


def _fill_merged_cells(rows: list[list[str]], ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """A cell that is merged down several rows belongs to each of them, though the file has its value only in the first.

    Across columns it counts once, in the leftmost, or a prompt that spans two columns would be said twice. A row with
    nothing of its own stays blank, as it only makes the row above it taller.
    """
    has_content = [not all(map(is_blank, row)) for row in rows]
    for (top, left), (bottom, _) in ranges:
        for number in range(top + 1, min(bottom + 1, len(rows))):
            if has_content[number] and left < len(rows[number]):  # an empty range may lie beyond the last value
                rows[number][left] = rows[top][left]


def _cell_as_text(cell: Any) -> str:
    """Excel keeps every number as a float, and shows 15 digits of it."""
    return f"{cell:.15g}" if isinstance(cell, float) else json.dumps(cell) if isinstance(cell, bool) else str(cell)
