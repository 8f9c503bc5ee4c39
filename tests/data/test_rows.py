"""Every format, shape and way of saving a file gives the same rows, and a mistake is named with its line."""

import csv
import gzip
import io
import json
import sys

import openpyxl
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
        return messages_of(Rows(path, columns))

    return run


def messages_of(rows):
    return [row if isinstance(row, str) else row.messages for row in rows]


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
    "title with a comma": ("csv", "Exported, by me, today\n" + table()),
    "joined": ("csv", table([HEADER, CELLS[0], HEADER, *CELLS[1:]])),
    "joined with marks": ("csv", table([HEADER, CELLS[0]]) + "\ufeff" + table([HEADER, *CELLS[1:]], quoting=1)),
    "joined in another order": (
        "csv",
        table([HEADER, CELLS[0], *(r[::-1] for r in (["INSTRUCTION", " Input", "Output"], *CELLS[1:]))]),
    ),
    "wrapped with a text": ("json", json.dumps({"text": "My data set", "data": RECORDS})),
    "objects over several lines": ("jsonl", "\n".join(json.dumps(record, indent=1) for record in RECORDS)),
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
        assert messages_of(Rows(path)) == CLEAN
    parquet.write_table(pyarrow.table({"prompt": ["a", "b"], "completion": [1.0, float("nan")]}), path)
    with pytest.raises(LitModelError, match="row 2: 'completion' is null"):
        Rows(path)
    with pytest.raises(LitModelError, match="as Parquet"):
        read("parquet", "not Parquet")


def test_a_missing_pyarrow_names_the_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(LitModelError, match=r'pip install "litmodel\[parquet\]"'):
        read("parquet", "")


IGNORED_Q = {"role": "user", "content": "Q", "weight": 0}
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
        ({"prompt": chat("Q", None), "completion": chat(None, "A")}, None, [IGNORED_Q, *chat(None, "A")]),
        ({"prompt": json.dumps(chat("Q", None)), "completion": "A"}, None, [IGNORED_Q, *chat(None, "A")]),
        ({"instruction": "R", "output": "B", "history": [["Q", "A"]]}, None, chat("Q", "A") + chat("R", "B")),
        ({"instruction": "R", "output": "B", "history": '[["Q", 1]]'}, None, chat("Q", "1") + chat("R", "B")),
        ({"instruction": "", "input": "Q", "output": "A", "history": [], "tools": ""}, None, chat("Q", "A")),
        ({"instruction": "Q", "text": "T", "output": "A"}, {"input": "text"}, chat("Q\n\nT", "A")),
        ({"prompt": "Q", "context": "C", "output": "A"}, {"input": ""}, chat("Q", "A")),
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


def test_what_a_wrapper_has_beside_its_rows_is_named(read):
    with pytest.warns(UserWarning, match="Skipped beside the rows of .*: 'system'"):
        assert read("json", json.dumps({"system": "S", "data": RECORDS})) == CLEAN


def test_a_row_means_the_same_wherever_it_stands(read):
    records = [{"text": "T"}, {"question": "Q", "answer": "A"}, {"messages": chat("R", "B")}, RECORDS[0]]
    expected = ["T", chat("Q", "A"), chat("R", "B"), CLEAN[0]]
    for first in range(4):
        assert read("jsonl", lines(records[first:] + records[:first])) == expected[first:] + expected[:first]
    cells = [["prompt", "output", "messages"], ["Q", "A", ""], ["", "", json.dumps(chat("R", "B"))]]
    assert read("csv", table(cells)) == expected[1:3]


def test_a_part_of_a_content_may_be_reasoning_or_a_call(read):
    parts = [{"type": "reasoning", "text": "Hm."}, {"type": "text", "value": "A"}]
    parts.append({"type": "tool_call", "value": '{"name": "add", "arguments": {"a": 1}}'})
    ((_, reply),) = read("jsonl", lines([{"messages": chat("Q", parts)}]))
    assert (reply["content"], reply["reasoning_content"], reply["tool_calls"][0]["function"]) == ("A", "Hm.", CALL)


def test_whole_conversations_that_lack_the_rows_history_are_refused():
    with pytest.raises(LitModelError, match="lacks a message of the row's prompt"):
        Rows([{"history": [["H", "I"]], "chosen": chat("Q", "A"), "rejected": chat("Q", "B")}], objective="dpo")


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
        ("csv", "prompt,output\na,b\nc,café\n".encode("cp1252"), None, "line 3: this is not UTF-8.*--encoding"),
        ("csv", "prompt,output\n", None, "has no rows"),
        ("csv", "", None, "has no rows"),
        ("json", "[]", None, "has no rows"),
        ("json", '[\n{"text": "a"},\n"b"]', None, "line 3: a row must be an object"),
        ("jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', None, "line 2: invalid JSON"),
        ("jsonl", '{"text": "a"}\n{"txet": "b"}\n', None, "line 2: the columns are 'txet'"),
        ("jsonl", '{"text": "a", "Text": "b"}\n', None, "line 1: the text could be in"),
        ("jsonl", '{"text": "\\ud83d"}', None, "line 1: 'text' holds"),
        ("jsonl", '{"prompt": "a", "output": ["b"]}', None, "'output' is not text"),
        ("jsonl", lines([{"messages": chat("Q", None)}]), None, "line 1: 'messages' has no reply"),
        ("jsonl", lines([{"messages": [{"role": "Bob", "content": "a"}]}]), None, "the role 'Bob' in message 1"),
        ("xlsx", "", None, "as an Excel workbook"),
        ("docx", "", None, "ends in one of"),
        ("jsonl.gz", gzip.compress(lines().encode(), mtime=0)[:-9], None, "Cannot read .*data.jsonl.gz"),
        ("csv", "Q,A\nWhat is plain writing called?,text\nc,d\n", None, "the columns are 'Q', 'A'.*--columns"),
        ("csv", "Q,A\na,b\nquestion,answer\nc,d\n", None, "the columns are 'Q', 'A'.*--columns"),
        ("csv", 'Q,A\n"a\ntext\nb",c\n', None, "the columns are 'Q', 'A'.*--columns"),
        (
            "tsv",
            'prompt\toutput\nQuote\t"To be\na\tb\nHeight\t6 feet 2"\n',
            None,
            "line 2: .* on line 4 .*separate rows",
        ),
        ("tsv", 'prompt\toutput\n"To be\tHamlet\nHeight\t6 feet 2"\n', None, "line 2: .* on line 3 .*separate rows"),
        ("jsonl", '{"text": "a"}\n' * 700 + '{"text": "a", "id": ["\\udc00"]}', None, "line 701: 'id' holds the lone"),
        ("jsonl", '{"text": "a"}\n{"text": "a", "x": ' + "[" * 5000 + "]" * 5000 + "}", None, "line 2: .*too deeply"),
        ("jsonl", '{"text": "a"}\n{"text": "a", "x": ' + "[" * 500 + "]" * 500 + "}", None, "line 2: .*too deeply"),
        ("jsonl", '{"text": 1' + "0" * 5000 + "}", None, "line 1: .*too long"),
        ("jsonl", lines([RECORDS[0] | {"images": ["a.png"]}]), None, "line 1: 'images' cannot be used"),
        ("jsonl", lines([RECORDS[0] | {"label": True}, RECORDS[0] | {"label": False}]), None, "line 2: 'label'.*bad"),
        ("jsonl", lines([RECORDS[0] | {"weight": 0.5}]), None, "'weight' cannot be used"),
        ("jsonl", lines([RECORDS[0] | {"history": ["a"]}]), None, "'history' must be a list of pairs"),
        ("jsonl", lines([RECORDS[0] | {"tools": "[1"}]), None, "'tools' is not valid JSON"),
        ("jsonl", lines([{"messages": [IGNORED_Q | {"weight": 0.5}]}]), None, "the weight 0.5 in message 1"),
        ("jsonl", lines([{"messages": [IGNORED_Q | {"train_detail": [1]}]}]), None, "'train_detail' in message 1"),
        ("jsonl", lines([{"messages": chat([{"type": "image"}], "A")}]), None, r"content\[0\] .* of type 'image'"),
        ("jsonl", lines([{"messages": chat([{"type": "image", "text": ""}], "A")}]), None, "of type 'image'"),
        ("jsonl", lines([{"messages": chat("Q", [{"text": "A", "train": False}])}]), None, "a weight of its own"),
        ("jsonl", lines([RECORDS[0] | {"loss_weight": 0}]), None, "'loss_weight' cannot be used"),
        ("jsonl", lines([RECORDS[0] | {"reply_start": "No"}]), None, "does not start with the row's reply_start"),
        ("jsonl", lines(), {"input": "passage"}, "asks for 'passage', but no row"),
        ("jsonl", '{"text": "a"}\n{"text": "b", "text": "c"}', None, "line 2: an object has two values for 'text'"),
        ("jsonl", lines([{"messages": [IGNORED_Q | {"Content": "R"}]}]), None, "'content' twice in message 1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(read, suffix, text, columns, message):
    with pytest.raises(LitModelError, match=message):
        read(suffix, text, columns)


ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"maximum": 2.5}}}}
CALL = {"name": "add", "arguments": {"a": 1}}
AS_SENT = CALL | {"arguments": '{"a": 1}'}


@pytest.mark.parametrize(
    ("call", "result", "tools"),
    [
        (
            {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": AS_SENT}]},
            {"role": "tool", "content": '{"sum": 1}'},
            {"tools": [{"type": "function", "function": ADD}]},
        ),
        (
            {"role": "assistant", "function_call": AS_SENT},
            {"role": "function", "content": {"sum": 1}},
            {"functions": [ADD]},
        ),
        (
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": '{"sum": 1}'},
            {"tools": json.dumps([ADD])},
        ),
    ],
    ids=["OpenAI", "OpenAI's older form", "LLaMA-Factory"],
)
@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_tool_use_reads_the_same_in_every_shape(tmp_path, call, result, tools):
    variables = {"chat_template_kwargs": {"enable_thinking": False}}
    (file := tmp_path / "a.jsonl").write_text(
        lines([{"messages": [*chat("Q", None), call, result]} | tools | variables])
    )
    (row,) = Rows(file)
    assert row.messages[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "tool", "content": '{"sum": 1}'},
    ]
    assert (row.tools, row.variables) == ([{"type": "function", "function": ADD}], {"enable_thinking": False})


def test_parquet_does_not_give_one_call_the_arguments_of_another(tmp_path):
    import pyarrow.parquet

    calls = [CALL, {"name": "add", "arguments": {"b": 2}}]
    records = [{"messages": [*chat("Q", None), {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := tmp_path / "a.parquet")
    assert [row.messages[1]["tool_calls"][0]["function"] for row in Rows(file)] == calls


@pytest.mark.parametrize("key", ["weight", "loss_weight", "train", "training", "loss"])
@pytest.mark.parametrize("no", [0, False, 0.0])
def test_each_trainers_way_to_skip_a_reply(read, key, no):
    messages = [*chat("Q", "A"), *chat("R", "B")]
    given = [messages[0], messages[1] | {key: no}, messages[2], messages[3] | {key: 1}]
    assert [each.get("weight") for each in read("jsonl", lines([{"messages": given}]))[0]] == [None, 0, None, None]


def test_columns_that_are_not_used_are_listed_once(read):
    rows = [{"instruction": "Sum up.", "text": "An article.", "output": "A", "empty": ""}] * 2
    with pytest.warns(UserWarning) as notes:
        read("jsonl", lines([*rows, rows[0] | {"late": 1}]))
    assert len(notes) == 1 and """not used: 'text', 'late'. If""" in str(notes[0].message)
    assert """--columns '{"input": "NAME"}'""" in str(notes[0].message)


def test_a_row_that_holds_a_list_of_texts_is_no_wrapper(read):
    row = {"text": "T", "spans": [{"text": "no"}]}
    assert read("jsonl", lines([row, row])) == ["T", "T"]
    assert read("json", json.dumps({"prompt": "Q", "completion": "A", "sources": [{"text": "no"}]})) == [chat("Q", "A")]


def test_a_named_encoding(tmp_path):
    (file := tmp_path / "a.csv").write_bytes("prompt,output\nÿþ?,café\n".encode("cp1252"))
    assert messages_of(Rows(file, encoding="cp1252")) == [chat("ÿþ?", "café")]
    for wrong, message in [("ascii", "line 2: this is not ascii"), ("nope", "not an encoding"), ("zip", "not an enc")]:
        with pytest.raises(LitModelError, match=message):
            Rows(file, encoding=wrong)


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About these rows"])
    for name, rows in {"one": [["Title"], [], HEADER, [*CELLS[0][:2], 3]], "two": [HEADER, *CELLS[1:]]}.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := tmp_path / "a.xlsx")
    with pytest.warns(UserWarning) as notes:
        assert messages_of(Rows(file)) == CLEAN
    assert "sheet 'Sheet'" in str(notes[0].message) and "'Title'" in str(notes[1].message)
    book["one"].append(["Q"])
    book.save(file)
    with pytest.raises(LitModelError, match="sheet 'one', row 5: 'output' is empty"):
        Rows(file)


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_merged_cell_belongs_to_each_of_its_rows_and_to_its_first_column(tmp_path):
    book = openpyxl.Workbook()
    for row in [["system", *HEADER], ["Be brief.", "Q1", "I", "A1"], ["", "Q2", "", "A2"], ["", "", "", "A3"]]:
        book.active.append(row)
    book.active.append(["", "Q4", "", "A4"])
    shared_system, wide_prompt, tall_row, empty = ["A2:A4"], ["B3:C4"], ["B5:B6", "D5:D6"], ["F2:G3", "A20:A21"]
    book.active["B7"], book.active["D7"] = "Q5", "A5"
    for cells in shared_system + wide_prompt + tall_row + empty:
        book.active.merge_cells(cells)
    book.save(file := tmp_path / "a.xlsx")
    brief = [chat(*turns, system="Be brief.") for turns in [("Q1\n\nI", "A1"), ("Q2", "A2"), ("Q2", "A3")]]
    assert messages_of(Rows(file)) == [*brief, chat("Q4", "A4"), chat("Q5", "A5")]


def test_a_folder_or_a_pattern_of_shards(tmp_path):
    (tmp_path / "a-0.jsonl.gz").write_bytes(gzip.compress(lines(RECORDS[:1]).encode()))
    (tmp_path / "a-1.csv.gz").write_bytes(gzip.compress(table([HEADER, *CELLS[1:]]).encode("utf-16")))
    (tmp_path / "README.md").write_text("About")
    (tmp_path / "dataset_info.json").write_text("{}")
    with pytest.warns(UserWarning, match="Skipped in .*: README.md, dataset_info.json"):
        assert messages_of(rows := Rows(tmp_path)) == CLEAN
    assert rows.place(2) == f"{tmp_path / 'a-1.csv.gz'}, line 3"
    (tmp_path / "test-0.jsonl").write_text(lines())
    assert messages_of(Rows(tmp_path / "a-*")) == CLEAN
    with pytest.raises(LitModelError, match="test-0.jsonl beside its other files"):
        Rows(tmp_path)
    with pytest.raises(LitModelError, match="no file matches"):
        Rows(tmp_path / "b-*")


def test_a_data_set(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "owner" / "name").mkdir(parents=True)
    (folder / "train.jsonl").write_text(lines(), encoding="utf-8")
    (folder / "test.jsonl").write_text(lines(RECORDS[2:]), encoding="utf-8")
    for suffix, expected in {":train": CLEAN, ":test": CLEAN[2:], ":default:train[:2]": CLEAN[:2]}.items():
        assert messages_of(Rows(f"{folder}{suffix}")) == expected
    with pytest.raises(LitModelError, match="Unknown split.*owner/name:SPLIT"):
        Rows(f"{folder}:dev")

    datasets.load_dataset(str(folder)).save_to_disk(saved := tmp_path / "saved")
    assert [messages_of(Rows(name)) for name in (saved, f"{saved}:test", saved / "test")] == [CLEAN, *[CLEAN[2:]] * 2]

    load_dataset = datasets.load_dataset  # a Hub id takes the same call; here it is led to the folder
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *a, **k: load_dataset(str(tmp_path / name), *a, **k))
    assert messages_of(rows := Rows("owner/name")) == CLEAN and rows.place(1) == "owner/name, row 2"
    with pytest.raises(LitModelError, match="no file or folder owner/rows.jsonl"):
        Rows("owner/rows.jsonl")


def test_the_example_file_has_distinct_questions_in_one_style():
    rows = messages_of(Rows(EXAMPLE_FILE))
    assert len({row[0]["content"] for row in rows}) == 120
    assert all(row[1]["content"].startswith("Ahoy! ") for row in rows)
