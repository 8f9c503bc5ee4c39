"""The rows of a source. Finetuning, DPO, GRPO, `evaluate` and `generate --prompts` all read theirs with `Rows`."""

import hashlib
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from copy import copy
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from litmodel.data.columns import Columns, unnested
from litmodel.data.meaning import Question, Row, read_row
from litmodel.data.reader import read_prompts, read_records
from litmodel.data.records import Record, listed
from litmodel.data.sources import ROW_SUFFIXES, TEXT_SUFFIXES, Source, find_sources, in_memory
from litmodel.errors import LitModelError
from litmodel.tokenizer.conversation import Conversation

EXAMPLE_FILE = Path(__file__).with_name("example.jsonl")  # model-written answers in the voice of a ship's captain
EXAMPLE_PAIRS = EXAMPLE_FILE.with_name("example_pairs.jsonl")  # short ones, chosen over the default model's own


class Rows(list[Row]):
    """Each row is read by its own columns, so the order of a file's rows changes none of them.

    Args:
        columns: {our name: the file's name}.
        objective: sft, dpo, grpo, generate, or score.
        is_option: Whether the caller reads the column of this name itself.
    """

    def __init__(
        self,
        data: Any,
        columns: dict[str, str] | None = None,
        encoding: str | None = None,
        objective: str = "sft",
        is_option: Callable[[str], bool] = lambda name: False,
    ) -> None:
        if not isinstance(data, str | Path):
            self.sources: list[Source] = [in_memory(data)]
        elif objective == "generate":
            self.sources = find_sources(data, (*ROW_SUFFIXES, *TEXT_SUFFIXES))
        else:
            self.sources = find_sources(data, ROW_SUFFIXES)
            _refuse_mixed_splits(self.sources, data)
        self.name = str(data if isinstance(data, str | Path) else self.sources[0])
        self.objective, self._mapping, self._encoding = objective, columns or {}, encoding
        self._columns = Columns(self._mapping, objective)

        unused: dict[str, None] = {}
        for record in self._records():
            row, others = _read(record, self._columns, objective)
            self.append(row)
            unused |= dict.fromkeys(others)
        if not self:
            raise LitModelError(f"{self.name} has no rows.")
        self._columns.check_all_were_seen(self.name)
        self._note_unused([name for name in unused if not is_option(name)])

    @cached_property
    def conversations(self) -> list[Conversation]:
        parts = (part for row in self for part in (row if isinstance(row, tuple) else [row]))
        return [part for part in parts if isinstance(part, Conversation)]

    @property
    def reward_columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self if isinstance(row, Question) for name in row.columns))

    def fingerprint_of_columns(self) -> str:
        """A hash of what the reward function gets beside the prompts, if it gets anything."""
        columns = [row.columns for row in self if isinstance(row, Question)]
        text = json.dumps(columns, default=lambda value: type(value).__name__)
        return hashlib.sha256(text.encode()).hexdigest() if columns else ""

    def place(self, index: int) -> str:
        """Where a row is, for an error."""
        return self.records([index])[index].place()

    def records(self, indices: Collection[int]) -> dict[int, Record]:
        """Some rows as the source has them. That is read again, as keeping every record would double the memory."""
        rows = {index: self[index] for index in sorted(indices)}
        found = {index: row.record for index, row in rows.items() if isinstance(row, Question)}
        if len(found) == len(rows):
            return found
        with warnings.catch_warnings(action="ignore"):  # they were given on the first reading
            records = enumerate(islice(self._records(), max(indices) + 1))
            return {index: record for index, record in records if index in rows}

    def to_score(self, records: Iterable[Record]) -> list[Row]:
        """Some of its records, as the objective "score" reads them."""
        columns = Columns(self._mapping, "score")
        return [_read(record, columns, "score")[0] for record in records]

    def answered(self) -> "Rows":
        """For the objective "score": each row with its gold reply, as finetuning would learn it."""
        twin = copy(self)
        twin[:] = [row.answered or row if isinstance(row, Question) else row for row in self]
        return twin

    def _records(self) -> Iterator[Record]:
        read = read_prompts if self.objective == "generate" else read_records
        for source in self.sources:
            yield from read(source, self._columns.are_in, self._encoding)

    def _note_unused(self, names: list[str]) -> None:
        if names:
            states = {"grpo": "only for the reward", "generate": "not in the prompt", "score": "not in the prompt"}
            state = states.get(self.objective, "not used")
            way_out = """If one belongs in the prompt, name it: --columns '{"input": "NAME"}'"""
            warnings.warn(f"Columns of {self.name} that are {state}: {listed(names)}. {way_out}.", stacklevel=3)


def _read(record: Record, columns: Columns, objective: str) -> tuple[Row, list[str]]:
    """The row, and the names of the columns that it has no use for."""
    flat = unnested(record)
    found = columns.find(flat)
    row = read_row(flat, found, objective)
    return row._replace(record=record) if isinstance(row, Question) else row, list(columns.unused(flat, found))


def _refuse_mixed_splits(sources: list[Source], name: str | Path) -> None:
    """A data set's folder often has its test rows beside its training rows, and those must not be learned."""
    if not (folder := Path(name).expanduser()).is_dir():
        return
    words = {file: set(re.split(r"[\W_\d]+", str(file).removeprefix(str(folder)).lower())) for file in sources}
    held_out = [file for file in sources if words[file] & {"test", "val", "valid", "validation", "dev", "eval"}]
    if 0 < len(held_out) < len(sources):
        raise LitModelError(
            f"{name} has {held_out[0]} beside its other files, and that looks like rows to test on. "
            f"Choose the files with a pattern in quotes, such as '{folder / '**' / 'train*'}'."
        )
