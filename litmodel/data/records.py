"""A record: named values from a file, which can tell where they stand. And what the readers of all formats share."""

import codecs
import io
import json
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

from litmodel.errors import LitModelError
from litmodel.files import open_text

IsHeader = Callable[[Iterable[str]], bool]


class Record(NamedTuple):
    names: list[str]
    values: list[Any]
    place: Callable[..., str]  # for an error: () gives the file and line, and (index) those of a value. It may be slow
    # A table cannot leave a value out of a row, and in some tables every value is text.
    kind: Literal["object", "typed cells", "text cells"] = "object"

    def as_dict(self, taken: Collection[str] = ()) -> dict[str, Any]:
        """To write it out again. A name that is `taken`, or that comes twice, gets a prefix, so no value is lost."""
        fields: dict[str, Any] = {}
        for name, value in zip(self.names, self.values, strict=True):
            key = name
            while key in taken or key in fields or (key != name and key in self.names):
                key = f"input_{key}"
            fields[key] = value
        return fields


def json_line(fields: dict[str, Any]) -> str:
    """A table may hold values that JSON lacks, such as dates. They become text."""
    return json.dumps(fields, ensure_ascii=False, default=str, skipkeys=True) + "\n"


def open_data(path: Path, encoding: str | None) -> AbstractContextManager[TextIO]:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise LitModelError(f"{encoding!r} is not an encoding. Give one such as cp1252, gbk or shift_jis.") from None
    if encoding and codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"
    return open_text(path, encoding, "Name its encoding, as in --encoding cp1252, or save it as UTF-8")


@lru_cache(maxsize=1024)  # every row repeats the same few names
def plain_name(name: str) -> str:
    """A column's name without its letter case and spacing."""
    return "_".join(name.casefold().split())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN for a missing value


def listed(names: list[str]) -> str:
    """For a message, which must stay short whatever the file has."""
    return ", ".join(repr(name[:40]) for name in names[:20]) + ", ..." * (len(names) > 20)


def fixed_place(place: str, index: int | None = None) -> str:
    return place


def place_on_lines(path: Path, of_row: int, of_value: int) -> str:
    return f"{path}, line {of_value}" + (f" (in the row that starts on line {of_row})" if of_value != of_row else "")


def is_sure_header(names: list[str], is_header: IsHeader) -> bool:
    """Whether it has a pair such as prompt and response. A single word, such as "text", turns up by chance."""
    return is_header([name for name in names if not is_header([name])])
