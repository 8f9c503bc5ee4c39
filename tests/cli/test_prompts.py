import json

import pytest
from tiny import load
from tiny_adapters import save_adapter

FLAGS = ("--max_new_tokens", 6, "--precision", "32-true", "--max_batch_size", 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_has_a_prompt_a_line(encoding, cli, llama, tmp_path):
    (tmp_path / "p.txt").write_bytes("Héllo there\r\n\r\n12\r\nBye".encode(encoding))
    status, out, shown = cli("generate", llama, "--prompts", tmp_path / "p.txt", *FLAGS)
    rows = [json.loads(line) for line in out.split("\n")[:-1]]
    assert status == 0 and "3/3" in shown and [row["prompt"] for row in rows] == ["Héllo there", "12", "Bye"]
    assert all(row["text"] == load(llama).generate(row["prompt"], max_new_tokens=6).text for row in rows)


def test_json_lines_have_their_own_settings_and_keep_their_order(cli, llama, tmp_path):
    save_adapter(llama, tmp_path / "a")
    messages = [{"role": "user", "content": "Hi"}]
    rows = [
        {"id": 7, "prompt": "Hi", "max_new_tokens": 30, "text": "mine"},
        {"messages": messages, "adapter_name": None, "num_beams": 2},
        {"prompt": [1, 2], "max_new_tokens": 1},
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    adapter = ["--adapters", json.dumps({"a": str(tmp_path / "a")}), "--adapter_name", "a"]
    out = [
        json.loads(line)
        for line in cli("generate", llama, "--prompts", tmp_path / "p.jsonl", *adapter, *FLAGS)[1].split("\n")[:-1]
    ]
    base, tuned = load(llama), load(tmp_path / "a")
    expected = [tuned.generate("Hi", max_new_tokens=30), base.generate("Hi", num_beams=2, max_new_tokens=6)]
    assert [row["tokens"] for row in out] == [e.tokens for e in (*expected, tuned.generate([1, 2], max_new_tokens=1))]
    assert (out[0]["id"], out[0]["input_text"]) == (7, "mine")

    single = cli("generate", llama, "--prompt", "Hi", "--adapters.a", tmp_path / "a", "--adapter_name", "a", *FLAGS)
    assert single[1] == tuned.generate("Hi", max_new_tokens=6).text + "\n"


@pytest.mark.parametrize(
    "line",
    [
        '{"prompt": ',
        '{"query": "x"}',
        '{"prompt": null}',
        '{"prompt": "x", "top_p": 7}',
        '{"prompt": "x", "id": "\\ud800"}',
    ],
)
def test_a_bad_line_is_named_before_anything_runs(line, cli, llama, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "fine"}\n\n' + line)
    status, out, error = cli("generate", llama, "--prompts", tmp_path / "p.jsonl")
    assert (status, out) == (1, "") and "line 3" in error


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", '{"prompt": "Hé", "system": "Be brief.", "max_tokens": 3, "adapter": "a", "temprature": 1}'),
        ("p.csv", "Prompt,System,max_tokens,adapter,temprature,seed\nHé,Be brief.,3,a,1,"),
    ],
)
def test_other_tools_names_for_a_field_are_applied_or_named(name, content, cli, llama, tmp_path):
    (tmp_path / name).write_text(content, encoding="cp1252")
    status, out, shown = cli("generate", llama, "--prompts", tmp_path / name, "--encoding", "cp1252", *FLAGS)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hé"}]
    assert status == 0 and json.loads(out)["tokens"] == load(llama).generate(messages, max_new_tokens=3).tokens
    assert (
        "'adapter' is only copied to the output. Did you mean adapter_name?" in shown and "mean temperature?" in shown
    )


def test_a_list_of_rows_in_a_file_of_any_name_is_read_as_rows_and_every_field_comes_back(cli, llama, tmp_path):
    (tmp_path / "rows").write_text(json.dumps([{"prompt": "Hi", "text": "a", "input_text": "b"}], indent=1))
    line = json.loads(cli("generate", llama, "--prompts", tmp_path / "rows", *FLAGS)[1])
    assert (line["text"], line["input_input_text"], line["input_text"]) == (
        load(llama).generate("Hi", max_new_tokens=6).text,
        "a",
        "b",
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "prompt,max_new_tokens,raw\nHi,2.0,False\nHi,NaN,"),
        ("p.json", '[{"prompt":"Hi","max_new_tokens":2.0}, {"prompt":"Hi","max_new_tokens":null,"raw":null}]'),
    ],
)
def test_a_gap_as_pandas_writes_it_leaves_the_flag_in_force(name, content, cli, llama, tmp_path):
    (tmp_path / name).write_text(content)
    out = cli("generate", llama, "--prompts", tmp_path / name, "--ignore_eos", *FLAGS)[1]
    assert [len(json.loads(line)["tokens"]) for line in out.split("\n")[:-1]] == [2, 6]
