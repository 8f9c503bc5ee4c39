"""Every format, shape and way of saving a file gives the same rows, and a mistake is named with its line."""

import csv
import io
import json
import sys

import pytest

from litmodel import LitModelError
from litmodel.data.rows import EXAMPLE_FILE, Rows

HEADER = ["instruction", "input", "output"]
CELLS = [["Add, then say; why", "1\n2", "3"], ['Say "é"', "", "é\u2028😀"], ["Price?", "", "1.50"]]
RECORDS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]


def chat(prompt, response, system=None):
    turns = [("system", system), ("user", prompt), ("assistant", response)]
    return [{"role": role, "content": content} for role, content in turns if content]


CLEAN = [chat("Add, then say; why\n\n1\n2", "3"), chat('Say "é"', "é\u2028😀"), chat("Price?", "1.50")]


def table(rows=(HEADER, *CELLS), **style):
    csv.writer(text := io.StringIO(), lineterminator="\n", **style).writerows(rows)
    return text.getvalue()


def lines(records=RECORDS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.fixture
def read(tmp_path):
    def run(suffix, text, columns=None):
        path = tmp_path / f"data.{suffix}"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Rows(path, columns)

    return run


FILES = {
    "csv": ("csv", table()),
    "tsv": ("tsv", table(delimiter="\t")),
    "array": ("json", json.dumps(RECORDS, indent=2)),
    "wrapped": ("json", json.dumps({"version": 1, "tags": ["a"], "data": RECORDS}, indent=2)),
    "lines": ("jsonl", lines()),
    "lines called json": ("JSON", lines()),
    "blank lines": ("jsonl", "\n" + lines().replace("}\n", "}\n \n")),
    "numbers": ("jsonl", lines().replace('"3"', "3").replace('"1.50"', "1.50")),
    "null input": ("jsonl", lines().replace(': ""', ": null")),
    "key case": ("jsonl", lines().replace('"output"', '"Output "')),
    "semicolons": ("csv", table(delimiter=";")),
    "sep line": ("csv", "sep=~\n" + table(delimiter="~")),
    "header case": ("csv", table([[" Instruction", "INPUT ", "Output"], *CELLS])),
    "blank rows": ("csv", "\n" + table([HEADER, [], CELLS[0], ["", " ", ""], *CELLS[1:], []])),
    "title": ("csv", 'My "data, final\n\n' + table(delimiter=";")),
    "extra columns": ("csv", table([["", *HEADER, "text"], *(["0", *cells, "x"] for cells in CELLS)])),
    "joined": ("csv", table([HEADER, CELLS[0], HEADER, *CELLS[1:]])),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, name, encoding, newline):
    suffix, text = FILES[name]
    assert read(suffix, text.replace("\n", newline).encode(encoding)) == CLEAN


def test_a_very_long_cell(read):
    assert read("csv", table([["text"], ["a, b " * 50_000]])) == ["a, b " * 50_000]


def test_parquet(tmp_path, read):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "rows.parquet"
    for records in (RECORDS, [{"messages": messages} for messages in CLEAN]):
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
        assert Rows(path) == CLEAN
    parquet.write_table(pyarrow.table({"prompt": ["a", "b"], "completion": [1.0, float("nan")]}), path)
    with pytest.raises(LitModelError, match="row 2: 'completion' is null"):
        Rows(path)
    with pytest.raises(LitModelError, match="as Parquet"):
        read("parquet", "not Parquet")


def test_a_missing_pyarrow_names_the_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(LitModelError, match=r'pip install "litmodel\[parquet\]"'):
        read("parquet", "")


SHARE_GPT = [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    "record, columns, expected",
    [
        ({"prompt": "Q", "completion": "A"}, None, chat("Q", "A")),
        ({"question": "Q", "answer": "A", "system": "S"}, None, chat("Q", "A", "S")),
        ({"instruction": "Q", "context": "C", "response": "A"}, None, chat("Q\n\nC", "A")),
        ({"messages": chat("Q", "A") * 2, "prompt": "Q"}, None, chat("Q", "A") * 2),
        ({"messages": json.dumps(chat("Q", "A")), "system": "S"}, None, chat("Q", "A", "S")),
        ({"messages": chat([{"type": "text", "text": "Q"}], "A")}, None, chat("Q", "A")),
        ({"conversations": SHARE_GPT}, None, chat("Q", "A", "S")),
        ({"text": " T\n"}, None, " T\n"),
        ({"q": "Q", "a": "A", "answer": "no"}, {"prompt": "Q", "completion": "A"}, chat("Q", "A")),
        ({"input": "Q", "output": "A"}, {"prompt": "input"}, chat("Q", "A")),
        ({"prompt": "Q", "completion": "A", "body": "T"}, {"text": "body"}, "T"),
    ],
)
def test_shapes(read, record, columns, expected):
    assert read("jsonl", lines([record]), columns) == [expected]


def test_a_later_row_may_have_an_input_that_the_first_lacks(read):
    assert read("jsonl", lines([{"instruction": "Price?", "output": "1.50"}, RECORDS[0]])) == [CLEAN[2], CLEAN[0]]


NULL = {"instruction": "a", "input": "b\nc", "output": None}


@pytest.mark.parametrize(
    "suffix, text",
    [
        ("jsonl", "\n" + lines(RECORDS * 13 + [NULL])),
        ("json", "\n" + json.dumps(RECORDS * 2 + [RECORDS[0], NULL], indent=2)),
        ("json", json.dumps({"data": RECORDS * 2 + [RECORDS[0], NULL]}, indent=2)),
        ("csv", "Title\n\n" + table([HEADER, *CELLS * 9, NULL.values()])),
    ],
    ids=["lines", "array", "wrapped", "csv"],
)
def test_a_null_output_on_line_41_says_line_41(read, suffix, text):
    assert text.split("\n")[40].endswith(("null}", "null", 'c",'))
    with pytest.raises(LitModelError, match=rf"data.{suffix}, line 41\b.*'output' is (null|empty)"):
        read(suffix, text)


@pytest.mark.parametrize(
    "suffix, text, columns, message",
    [
        ("csv", "Q;A\na;b\n", None, "the columns are 'Q', 'A'.*--columns"),
        ("csv", "Q,A\na,b\n", {"prompt": "Q", "completion": "B"}, "asks for 'b', but the columns are 'Q', 'A'"),
        ("csv", "Q,A\na,b\n", {"Q": "prompt"}, "has the key 'Q'"),
        ("csv", "prompt,answer,output\na,b,c\n", None, "could be in 'answer' or in 'output'"),
        ("csv", "prompt,output\na,b\nc,d, e\n", None, "line 3: the row has 3 cells"),
        ("csv", 'prompt,output\na,b\n"c,d\ne,f\n', None, "line 3: a quoted cell"),
        ("csv", "prompt,output\na,b\nc,café\n".encode("cp1252"), None, "line 3: this is not UTF-8"),
        ("csv", "prompt,output\n", None, "has no rows"),
        ("csv", "", None, "has no rows"),
        ("json", "[]", None, "has no rows"),
        ("json", '[\n{"text": "a"},\n"b"]', None, "line 3: a row must be an object"),
        ("jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', None, "line 2: invalid JSON"),
        ("jsonl", '{"text": "a"}\n{"txet": "b"}\n', None, "line 2: the row has no 'text'"),
        ("jsonl", '{"text": "a", "Text": "b"}\n', None, "line 1: the text could be in"),
        ("jsonl", '{"text": "\\ud83d"}', None, "line 1: 'text' holds"),
        ("jsonl", '{"prompt": "a", "output": ["b"]}', None, "'output' is not text"),
        ("jsonl", lines([{"messages": chat("Q", None)}]), None, "line 1: 'messages' has no reply"),
        ("jsonl", lines([{"messages": [{"role": "Bob", "content": "a"}]}]), None, "the role 'Bob' in message 1"),
        ("xlsx", "", None, "ends in one of"),
    ],
)
def test_a_mistake_is_named(read, suffix, text, columns, message):
    with pytest.raises(LitModelError, match=message):
        read(suffix, text, columns)


def test_the_example_file_has_distinct_questions_in_one_style():
    rows = Rows(EXAMPLE_FILE)
    assert len({row[0]["content"] for row in rows}) == 120
    assert all(row[1]["content"].startswith("Ahoy! ") for row in rows)
