"""litmodel evaluate --data"""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import forked
import pytest
from tiny import edit_json, load

from litmodel import finetune
from litmodel.engine.frontend import Frontend
from litmodel.scoring.replies import answer_in

ROWS = [
    {"id": n, "question": f"{letter} {n}", "answer": {"a": "x", "b": "y"}[letter]} for n in range(5) for letter in "ab"
]
METRICS = """
def length(completions, answer, **_):
    return [len(text) - len(gold) for text, gold in zip(completions, answer)]

def only_a(prompts, completions):
    return [1.0 if prompt.startswith("a") else None for prompt in prompts]

def broken(completions):
    return 1 / 0

def needs(completions, nothing):
    return []
"""


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    """It answers x to a, and y to b."""
    options = {"train": {"max_steps": 80, "lr": 3e-3}, "eval": {"max_new_tokens": 0}, "val_fraction": 0}
    rows = [{"Q": row["question"], "A": row["answer"]} for row in ROWS]
    columns = {"prompt": "Q", "completion": "A"}
    return finetune(llama, method="full", data=rows, columns=columns, out_dir=tmp_path_factory.mktemp("run"), **options)


@pytest.fixture
def evaluate(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    (tmp_path / "metrics.py").write_text(METRICS)

    def run(*arguments, rows=ROWS):
        file = write(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return cli("evaluate", *arguments, "--data", file, "--out_dir", "scores", "--precision", "32-true")

    return run


def results(tmp_path):
    return json.loads((tmp_path / "scores/results.json").read_text())


def test_scores_a_confusion_table_and_the_wrong_replies_first(evaluate, tuned, tmp_path):
    rows = [*ROWS, {"id": "odd", "question": "a 1", "answer": "y", "reply": "mine"}]
    status, printed, _ = evaluate(tuned, rows=rows)
    found = results(tmp_path)
    assert status == 0 and found["rows"] == 11 and found["exact_match"] == found["contains"] == 10 / 11
    assert found["scores"]["exact_match"]["interval"] == pytest.approx([0.6226, 0.9838], abs=1e-4)
    assert found["confusion"] == {"x": {"x": 5, "y": 0, "(other)": 0}, "y": {"x": 1, "y": 5, "(other)": 0}}
    assert re.search(r"exact_match +0.909 \(0.623 to 0.984\)", printed) and re.search(r"\ny +1 +5 +0\n", printed)
    first, *rest = lines(tmp_path / "scores/replies.jsonl")
    wrong = {"row": 11, "id": "odd", "gold": "y", "reply": "x", "input_reply": "mine", "exact_match": 0}
    assert wrong.items() <= first.items() and [line["row"] for line in rest] == list(range(1, 11))


def test_models_side_by_side(evaluate, tuned, llama, tmp_path):
    printed = evaluate(llama, tuned, "--max_new_tokens", 3)[1]
    found = results(tmp_path)
    (other,) = found["others"]
    assert (found["exact_match"], other["exact_match"], other["model"]) == (0, 1, str(tuned))
    assert (found["cut_short"], other["cut_short"]) == (10, 0) and other["scores"]["exact_match"]["difference"] == 1
    assert re.search(r"exact_match +0.000 \(.*\) +1.000 \(.*\)\n +less the first's +\+1.000", printed)
    expected = [out.text.strip() for out in load(llama).generate_batch([r["question"] for r in ROWS], max_new_tokens=3)]
    assert [line["reply"] for line in lines(tmp_path / "scores/replies.jsonl")] == expected
    assert [line["reply"] for line in lines(tmp_path / "scores/replies-2.jsonl")] == list("xy" * 5)

    evaluate(tuned)
    names = {"results.json", "replies.jsonl", "results.1.json", "replies.1.jsonl", "replies-2.1.jsonl"}
    assert {path.name for path in (tmp_path / "scores").iterdir()} == names


def test_adapters_side_by_side_have_the_scores_of_training(evaluate, llama, tmp_path):
    options = {"train": {"max_steps": 2, "lr": 0.01}, "eval": {"max_new_tokens": 0}, "precision": "32-true"}
    result = finetune(llama, data=ROWS, out_dir="out", val_fraction=0.5, sys_prompt="Hm.", **options)
    table = list(csv.DictReader((tmp_path / "out/logs/csv/version_0/metrics.csv").read_text().splitlines()))
    before, *_, after = [float(row["val_loss"]) for row in table if row["val_loss"]]
    flags = "--adapters", json.dumps({"mine": str(result)}), "--metric", "loss", "--sys_prompt", "Hm."
    assert evaluate(llama, *flags, rows=tmp_path / "out/held_out.jsonl")[0] == 0
    found = results(tmp_path)
    assert [found["loss"], found["others"][0]["loss"]] == pytest.approx([before, after], abs=1e-4)
    assert found["others"][0]["model"] == "mine" and before != pytest.approx(after, abs=0.01)


USER, REPLY = {"role": "user", "content": "a 1"}, {"role": "assistant", "content": "x"}
EARLIER = [{"role": "user", "content": "b 1"}, {"role": "assistant", "content": "y"}]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"b": 1, "a": 2}}}


@pytest.mark.parametrize(
    ("row", "gold"),
    [
        ({"instruction": "a", "input": "1", "output": "x", "system": "s"}, "x"),
        ({"messages": [*EARLIER, USER, REPLY]}, "x"),
        ({"conversations": [{"from": "human", "value": "a 1"}, {"from": "gpt", "value": "x"}]}, "x"),
        ({"prompt": [USER], "completion": [REPLY]}, "x"),
        ({"prompt": "a 1", "chosen": "x", "rejected": "z"}, "x"),
        ({"chosen": [USER, REPLY], "rejected": [USER, REPLY | {"content": "z"}]}, "x"),
        ({"messages": [USER], "answer": 42}, "42"),
        ({"prompt": "a 1", "answer": {"k": [1]}}, '{"k": [1]}'),
        ({"prompt": "a 1", "reply_start": "So ", "completion": "So x"}, "So x"),
        ({"prompt": [USER, REPLY | {"content": "So "}], "completion": "x"}, "So x"),
        ({"prompt": "a 1", "completion": "<think>Hm</think> x"}, "x"),
    ],
)
def test_each_kind_of_row_has_the_prompt_of_generate_and_its_own_gold(row, gold, evaluate, cli, llama, monkeypatch):
    prompts, run_batch = [], Frontend.run_batch

    def spy(self, requests, size):
        prompts.extend(request.prompt for request in requests)
        return run_batch(self, requests, size)

    monkeypatch.setattr(Frontend, "run_batch", spy)
    assert evaluate(llama, "--max_new_tokens", 2, rows=[row])[0] == 0
    assert cli("generate", llama, "--prompts", "rows.jsonl", "--max_new_tokens", 1)[0] == 0
    assert len(prompts) == 2 and prompts[0] == prompts[1]
    (line,) = lines(Path("scores/replies.jsonl"))
    assert line["gold"] == gold and line["reply"].startswith("So") == gold.startswith("So")


def test_a_conversation_that_goes_on_is_scored_at_its_last_reply_unless_no_gold_is_needed(evaluate, llama, tmp_path):
    (tmp_path / "count.py").write_text("def turns(prompts):\n    return [len(prompt) for prompt in prompts]")
    rows = [{"messages": [USER, REPLY, *ending]} for ending in ([USER], [EARLIER[0], EARLIER[1] | {"weight": 0}])]
    for flags, gold, turns in [([], None, 3), (["--metric", "contains"], "x", 1)]:
        evaluate(llama, "--metric", "count.py:turns", *flags, "--max_new_tokens", 1, rows=rows)
        found = [(line["gold"], line["turns"]) for line in lines(tmp_path / "scores/replies.jsonl")]
        assert found == [(gold, turns)] * 2


def test_a_tool_call_is_compared_as_a_call(llama):
    tokenizer = load(llama, chat_template="chatml").tokenizer
    written = {"content": '<tool_call>\n{"name": "f", "arguments": {"a": 2, "b": 1}}\n</tool_call>'}
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert answer_in(written, tokenizer, tools) == answer_in({"content": "", "tool_calls": [CALL]})


def test_a_metric_of_ones_own(evaluate, tuned, tmp_path):
    evaluate(tuned, "--metric", "metrics.py:length", "--metric", "metrics.py:only_a", "--limit", 3)
    found = results(tmp_path)
    assert (found["length"], found["only_a"], found["rows"], list(found["scores"])) == (0, 1, 3, ["length", "only_a"])
    assert [line["only_a"] for line in lines(tmp_path / "scores/replies.jsonl")] == [1, None, 1]
    assert evaluate(tuned, "--metric", "metrics.py:only_a", rows=[{"prompt": "a"}])[0] == 0  # it needs no gold


def test_the_default_metrics_suit_the_rows(evaluate, llama, tmp_path):
    plain = [({"text": "Plain."}, ["loss"]), ({"chosen": "Good.", "rejected": "Bad."}, ["loss"])]
    for row, metrics in [*plain, ({"prompt": "a", "output": "[1]"}, ["json_match"])]:
        assert evaluate(llama, "--max_new_tokens", 1, rows=[row])[0] == 0
        assert list(results(tmp_path)["scores"])[:1] == metrics


def test_the_columns_of_training_are_used_if_the_file_has_them(evaluate, tuned, llama, tmp_path):
    (tmp_path / "test.csv").write_text("Q,A\na 1,x\nb 2,y\n")
    assert "The columns are those of training" in evaluate(llama, tuned, rows=tmp_path / "test.csv")[2]
    assert results(tmp_path)["others"][0]["exact_match"] == 1
    (tmp_path / "test.csv").write_text("Q,A\na 1,x\n,y\n")
    assert "line 3: 'Q' is empty" in evaluate(tuned, rows=tmp_path / "test.csv")[2]


def test_a_model_with_no_template_gets_that_of_training(evaluate, llama, tmp_path):
    edit_json(shutil.copytree(llama, tmp_path / "base") / "tokenizer_config.json", drop=["chat_template"])
    options = {"train": {"max_steps": 1}, "eval": {"max_new_tokens": 0}, "precision": "32-true", "val_data": ROWS}
    result = finetune("base", data=ROWS, out_dir="out", **options)
    evaluate("base", "--metric", "loss")
    assert f"| loss | {results(tmp_path)['loss']:.4f} |" in (result / "README.md").read_text()


def test_a_prompt_that_fills_the_context_counts_as_wrong(evaluate, tuned, tmp_path):
    shown = evaluate(tuned, rows=[ROWS[0], {"question": "a" * 200, "answer": "x"}])[2]
    assert re.search(r"1 of the prompts to score \(the first at .*line 2\) fill the context", shown)
    assert (results(tmp_path)["exact_match"], results(tmp_path)["cut_short"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("flags", "rows", "message"),
    [
        ([], [{"prompt": "a"}], "rows.jsonl has no gold answers, which exact_match needs"),
        ([], [ROWS[0], {"question": "a", "answer": " "}], "line 2: the row has no gold answer"),
        (["--metric", "loss"], [{"messages": [USER]}], "has no gold answers, which loss needs"),
        (["--metric", "contains"], [{"text": "a"}], "has rows of plain text"),
        (["--metric", "json_match"], ROWS, "line 1: json_match needs JSON"),
        (["--metric", "bleu"], ROWS, "metric must be exact_match, contains, json_match, loss or FILE.py:NAME"),
        (["--metric", "metrics.py:needs"], ROWS, "The metric needs cannot be called"),
        (["--metric", "metrics.py:absent"], ROWS, "has no function named 'absent'"),
        (["--num_fewshot", 0], ROWS, "--num_fewshot is for --tasks"),
        (["--tasks", "piqa"], ROWS, "in one way"),
        (["./absent"], ROWS, "There is no folder ./absent"),
    ],
)
def test_a_mistake_is_one_line_before_any_weights_load(flags, rows, message, evaluate, llama, tmp_path):
    (shutil.copytree(llama, tmp_path / "empty") / "model.safetensors").unlink()
    status, printed, shown = evaluate("empty", *flags, rows=rows)
    errors = [line for line in shown.splitlines() if not line.startswith("note:")]
    assert (status, printed, len(errors)) == (1, "", 1) and message in errors[0]


@pytest.mark.parametrize(("n_rows", "n_kept"), [(10, 10), (100, 4)])
def test_a_metric_that_raises_does_so_early_and_keeps_the_replies(n_rows, n_kept, evaluate, tuned, tmp_path):
    status, _, shown = evaluate(tuned, "--metric", "metrics.py:broken", rows=ROWS * (n_rows // 10))
    assert status == 1 and re.search(r"error: The metric broken raised ZeroDivisionError.*line 9.*in scores", shown)
    assert [line["reply"] for line in lines(tmp_path / "scores/replies.jsonl")] == list("xy" * (n_kept // 2))


@pytest.mark.parametrize(("limit", "message"), [(100, "Cannot write to"), (5000, "replies.jsonl: File too large")])
def test_a_full_disk_is_one_line(limit, message, tuned, tmp_path):
    flags = "--data", write(tmp_path / "rows.jsonl", ROWS * 5), "--out_dir", tmp_path / "scores", "--kernels", "torch"
    status, shown = forked.run("evaluate", tuned, *flags, max_file_size=limit)
    assert status == 1 and message in shown.splitlines()[-1] and "Traceback" not in shown
    assert [path.name for path in (tmp_path / "scores").iterdir()] == ["results.json"] * (limit > 100)
