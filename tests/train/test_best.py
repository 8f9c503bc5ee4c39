"""--eval.metric, best/, early stopping, the held-out rows, the model card and --sys_prompt."""

import json
import re
import shutil
import signal

import forked
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from tiny import assert_close, edit_json, load

from litmodel import LitModelError, finetune
from litmodel.train.records import read_table

ROWS = [{"id": n, "prompt": f"secret {n}", "completion": "x"} for n in range(20)]
METRICS = """
import os, signal
from pathlib import Path

def scripted(completions, trainer_state):
    step = trainer_state.global_step
    for name, act in {"kill": lambda: os.kill(os.getpid(), signal.SIGKILL), "raise": lambda: 1 / 0}.items():
        if (flag := Path(__file__).with_name(f"{name}-{step}")).exists():
            flag.unlink()
            act()
    return [[0.9, 0.2, 0.5, 0.4, 0.7, 0.1, 0.3, 0.6, 0.0, 1.0][step]] * len(completions)

def letters(completions):
    return [sum(map(ord, text)) for text in completions]
"""


@pytest.fixture
def command(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    (tmp_path / "metrics.py").write_text(METRICS)
    return ["finetune_lora", llama, "--data", "rows.json", "--device", "cpu", "--kernels", "torch"]


SCRIPTED = "--eval.metric", "metrics.py:scripted", "--eval.max_new_tokens", 1, "--eval.interval", 1
STOPS_AT_7 = *SCRIPTED, "--train.max_steps", 9, "--eval.patience", 3, "--train.save_interval", 3


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def weights(folder):
    return (folder / "adapter_model.safetensors").read_bytes()


def curve(out_dir, column):
    return [(row["step"], row[column]) for row in read_table(out_dir) if column in row]


def train(llama, out_dir, steps=5, eval=(), **options):
    options = {"data": ROWS, "device": "cpu", "train": {"max_steps": steps, "lr": 0.01, "save_interval": 1}} | options
    return finetune(llama, out_dir=out_dir, eval={"max_new_tokens": 4} | dict(eval), **options)


def test_the_metric_sees_the_replies_of_the_weights_in_training(llama, tmp_path):
    seen = []

    def record(prompts, completions, id, completion, trainer_state):
        assert prompts == [f"secret {n}" for n in id] and completion == ["x"] * 4
        seen.append((trainer_state.global_step, prompts, completions))
        return [0.0] * len(prompts)

    train(llama, tmp_path, steps=10, val_fraction=0.2, eval={"metric": record})
    assert [step for step, *_ in seen] == [0, 2, 4, 6, 8, 10]
    for step, prompts, completions in seen[::2]:
        llm = load(tmp_path / f"step-{step:06}" if step else llama, device="cpu")
        assert completions == [out.text for out in llm.generate_batch(prompts, max_new_tokens=4)]
    assert seen[0][2] != seen[-1][2]
    held_out = [json.loads(line) for line in (tmp_path / "held_out.jsonl").read_text().splitlines()]
    assert held_out == [row for row in ROWS if row["prompt"] in seen[0][1]]


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_metric_leaves_training_as_it_is(objective, llama, tmp_path):
    rows = ROWS if objective == "sft" else [{"prompt": row["prompt"], "chosen": "x", "rejected": "y"} for row in ROWS]
    options = {"steps": 3, "data": rows, "objective": objective, "lora_dropout": 0.1}
    plain = train(llama, tmp_path / "a", **options)
    assert weights(plain) == weights(train(llama, tmp_path / "b", eval={"metric": "contains"}, **options))
    assert len(curve(tmp_path / "b", "val_contains")) == 4


def test_a_reply_has_room_for_a_long_gold_answer(llama, tmp_path):
    def length(completion_ids):
        return list(map(len, completion_ids))

    train(llama, tmp_path, 1, {"metric": length}, val_data=[{"prompt": "a", "completion": "b" * 9}])
    assert curve(tmp_path, "val_length")[0] == (0, 18)


def test_a_metric_in_grpo_may_be_the_reward(llama, tmp_path):
    def reward(completions):
        return [len(text.encode()) for text in completions]

    train(llama, tmp_path, 1, {"metric": reward}, objective="grpo", reward=reward, max_new_tokens=4, num_samples=2)
    assert len(curve(tmp_path, "val_reward")) == len(curve(tmp_path, "val_greedy_reward")) == 2


@pytest.mark.parametrize("metric", [None, "exact_match"])
def test_with_no_metric_or_a_level_one_best_has_the_lowest_loss(metric, llama, tmp_path):
    train(llama, tmp_path, val_data=[{"prompt": "secret", "completion": "other words"}], eval={"metric": metric})
    step, _ = min(curve(tmp_path, "val_loss")[1:], key=lambda point: point[1])
    assert step < 5 and weights(tmp_path / "best") == weights(tmp_path / f"step-{step:06}")
    assert not (tmp_path / "held_out.jsonl").exists()


def test_the_run_stops_early_and_ends_with_the_scores(cli, command, tmp_path):
    status, printed, shown = cli(*command, *STOPS_AT_7[:-1], 1, "--out_dir", "out")
    out = tmp_path / "out"
    assert (status, printed) == (0, "out/final\n") and "Stopped early, after step 7 of 9" in shown
    assert weights(out / "best") == weights(out / "step-000004") and weights(out / "final") == weights(
        out / "step-000007"
    )
    assert re.search(r"base +best \(step 4\) +final \(step 7\)\nscripted +0.900 .* 0.700 .* 0.600", shown)
    assert "The scripted did not improve" in shown and "Try it: litmodel generate out/best" in shown
    assert re.search(r"best validation scripted +0.9000", cli("compare", "out")[1])

    assert "already finished" in cli(*command, *STOPS_AT_7, "--out_dir", "out", "--resume")[2]
    assert cli(*command, *SCRIPTED, "--train.max_steps", 9, "--out_dir", "out", "--resume")[0] == 0
    assert weights(out / "best") == weights(out / "final")
    assert weights(out / "previous-1/best") == weights(out / "step-000004")


@pytest.mark.parametrize("flag", ["kill-2", "kill-5", "kill-7", "raise-4", "raise-7"])
def test_a_run_that_is_cut_off_ends_as_an_unbroken_one(flag, cli, command, tmp_path):
    (tmp_path / flag).touch()
    status, shown = forked.run(*command, *STOPS_AT_7, "--out_dir", "out", cwd=tmp_path)
    assert status == (-signal.SIGKILL if "kill" in flag else 1)
    assert "kill" in flag or re.search(r"error: The metric scripted raised Zero.*saved in out/step-", shown)
    for arguments in (["--out_dir", "out", "--resume"], ["--out_dir", "unbroken"]):
        assert forked.run(*command, *STOPS_AT_7, *arguments, cwd=tmp_path)[0] == 0
    for name in ("best", "final", "."):
        ours, unbroken = (contents(tmp_path / run / name) | {"settings.yaml": 0} for run in ("out", "unbroken"))
        assert ours == unbroken
    assert curve(tmp_path / "out", "val_scripted") == curve(tmp_path / "unbroken", "val_scripted")
    assert (tmp_path / "out/previous-1").exists() == (flag == "kill-2")  # that one had no checkpoint to go on from


def test_a_best_from_after_the_checkpoint_gives_way_to_the_checkpoints_own(cli, command, tmp_path):
    (tmp_path / "kill-5").touch()
    forked.run(*command, *STOPS_AT_7, "--out_dir", "out", cwd=tmp_path)
    card = tmp_path / "out/best/README.md"
    assert "after step 4 of" in card.read_text()
    later = weights(card.parent)
    assert cli(*command, *SCRIPTED, "--train.max_steps", 3, "--out_dir", "out", "--resume")[0] == 0
    assert "after step 2 of" in card.read_text() and weights(card.parent) != later


def test_an_edited_card_or_a_file_in_best_is_kept_and_does_not_stop_a_resume(llama, tmp_path):
    train(llama, tmp_path, steps=2)
    (tmp_path / "best/README.md").write_text("mine")
    (tmp_path / "best/notes.txt").write_text("mine")
    train(llama, tmp_path, steps=4, resume=True)
    kept = contents(tmp_path / "previous-1/best")
    assert kept["README.md"] == kept["notes.txt"] == b"mine" and "notes.txt" not in contents(tmp_path / "best")


def test_the_run_goes_on_if_best_is_taken_away(llama, tmp_path):
    def takes_it(completions, trainer_state):
        if trainer_state.global_step == 2:
            (tmp_path / "best").rename(tmp_path / "mine")
        return [-trainer_state.global_step] * len(completions)

    train(llama, tmp_path, 3, {"metric": takes_it})
    assert weights(tmp_path / "mine") == weights(tmp_path / "step-000001")
    assert weights(tmp_path / "best") == weights(tmp_path / "final")


def test_a_new_run_is_refused_the_held_out_rows_that_it_would_move(llama, tmp_path):
    train(llama, tmp_path, steps=1)
    with pytest.raises(LitModelError, match="val_data is .*held_out.jsonl, which a new run moves aside"):
        train(llama, tmp_path, val_data=tmp_path / "held_out.jsonl")


def test_two_processes_get_the_scores_of_one(command, tmp_path):
    flags = "--eval.metric", "metrics.py:letters", "--eval.max_new_tokens", 3, "--train.max_steps", 2
    for n in (1, 2):
        status, shown = forked.run(
            *command, *flags, "--val_fraction", 0.25, "--devices", n, "--out_dir", n, cwd=tmp_path
        )
        assert status == 0, shown
    assert curve(tmp_path / "1", "val_letters") == curve(tmp_path / "2", "val_letters")
    assert (tmp_path / "2/best/README.md").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval": {"metric": "f1"}}, "eval.metric must be exact_match, contains, json_match or FILE.py:NAME, not 'f1'"),
        ({"eval": {"metric": "json_match"}}, "json_match needs JSON"),
        ({"eval": {"metric": lambda completions, label: []}}, "cannot be called: missing .* 'label'"),
        ({"eval": {"metric": "contains"}, "data": [{"text": "abc"}] * 9}, "no gold answer"),
        ({"eval": {"metric": "contains"}, "val_fraction": 0}, "eval.metric needs rows to validate on"),
        ({"eval": {"patience": 2}, "val_fraction": 0}, "eval.patience needs rows to validate on"),
        ({"eval": {"patience": 0}}, "eval.patience must be above 0"),
        ({"eval": {"metric": "contains"}, "strategy": "fsdp", "devices": 2}, "Use --strategy ddp"),
        ({"sys_prompt": "Hi", "data": [{"text": "abc"}]}, "no place for sys_prompt"),
        ({"sys_prompt": "Hi<|end|>"}, "sys_prompt spells a marker"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(options, message, llama, tmp_path):
    with pytest.raises(LitModelError, match=message):
        train(llama, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_metric_that_raises_does_so_before_the_first_step(llama, tmp_path):
    with pytest.raises(LitModelError, match="The metric <lambda> raised ZeroDivisionError"):
        train(llama, tmp_path, eval={"metric": lambda completions: 1 / 0})
    assert read_table(tmp_path) == []


@pytest.mark.parametrize("method", ["lora", "full", "adapter"])
def test_the_card_has_the_scores_and_lines_that_load_the_result_but_no_row(method, llama, tmp_path, monkeypatch):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    train(llama, tmp_path / "out", 2, {"metric": "exact_match"}, method=method, data=tmp_path / "rows.json")
    monkeypatch.chdir(shutil.copytree(tmp_path / "out/final", tmp_path / "handed_on"))
    card = ModelCard.load("README.md")
    assert card.data.library_name == ("peft" if method == "lora" else None) and llama.name in card.text
    assert "secret" not in card.content and str(tmp_path) not in card.content
    losses = dict(curve(tmp_path / "out", "val_loss"))
    for line in (
        f"| loss | {losses[0]:.4f} | {losses[2]:.4f} |",
        "| Training | `rows.json` | 18 |",
        "| train.lr | `0.01` |",
    ):
        assert line in card.text
    blocks, names = re.findall(r"```python\n(.*?)```", card.text, re.DOTALL), {}
    assert len(blocks) == (1 if method == "adapter" else 2)
    for block in blocks:
        exec(block.replace('("Hello")', '("Hello", max_new_tokens=1)'), names)
    if method != "adapter":
        with torch.no_grad():
            assert_close(names["llm"].logits([[1, 2, 3]]).cpu(), names["model"](torch.tensor([[1, 2, 3]])).logits)


REFUSES_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No') }}{% endif %}"
    "<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("template", ["own", None, REFUSES_SYSTEM], ids=["own", "none", "refuses"])
def test_a_system_prompt_is_trained_with_and_kept(template, llama, tmp_path):
    base, text = shutil.copytree(llama, tmp_path / "base"), 'Use <think>, "é" {{ a }} %}\\n\n'
    if template != "own":
        edit_json(base / "tokenizer_config.json", chat_template=template)
    result = train(base, tmp_path / "a", 1, sys_prompt=text, data=[*ROWS, ROWS[0] | {"system": "Own."}])
    by_column = train(
        base, tmp_path / "b", 1, data=[*(row | {"system": text} for row in ROWS), ROWS[0] | {"system": "Own."}]
    )
    for name, tensor in load_file(by_column / "adapter_model.safetensors").items():
        assert torch.equal(tensor, load_file(result / "adapter_model.safetensors")[name])

    ours, plain = load(result).tokenizer, load(by_column).tokenizer
    theirs, question = transformers.AutoTokenizer.from_pretrained(result), {"role": "user", "content": "Hi"}
    expected = plain.render_chat([{"role": "system", "content": text}, question])
    assert ours.render_chat([question]) == expected and ours.chat_format.think_markers is None
    assert theirs.apply_chat_template([question], tokenize=False, add_generation_prompt=True) == expected
    other = [{"role": "system", "content": "Other."}, question]
    assert ours.render_chat(other) == plain.render_chat(other)

    again = load(train(result, tmp_path / "c", 1, sys_prompt="New.")).tokenizer
    assert "New." in again.render_chat([question]) and "Use" not in again.chat_template
