import re

import pytest

from litmodel import LitModelError
from litmodel.cli import COMMANDS, _open


def read(command, *arguments):
    return _open(command)[1].read([str(argument) for argument in arguments])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_in_any_unicode_encoding_joins_the_flags(encoding, tmp_path):
    (file := tmp_path / "a.yaml").write_text("prompt: é\r\nstop: end\r\n", encoding=encoding)
    args = read("generate", "--config", file, "--stop", "-->", "--raw")
    assert (args.prompt, args.stop, args.raw) == ("é", ["end", "-->"], True)


def test_a_config_of_comments_changes_nothing(tmp_path):
    (file := tmp_path / "a.yaml").write_text("# seed: 1\n\n")
    assert read("finetune_lora", "--config", file).seed == 1337


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"seed: null", "seed has no value"),
        (b"train: {max_norm: null}", "train.max_norm has no"),
        (b"data: \xe9", "UTF-8"),
        (b"train:\n  lr: 1\ntrain:\n  epochs: 2", "line 3: train is given twice"),
    ],
)
def test_a_bad_config_names_the_cause(text, message, tmp_path):
    (file := tmp_path / "a.yaml").write_bytes(text)
    with pytest.raises(LitModelError, match=message):
        read("finetune_lora", "--config", file)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--lr", "--train.lr"),
        ("--out", "--out_dir"),
        ("--sede", "--seed"),
        ("--r", "--lora_r"),
        ("--val", "--val_data"),
        ("--metrc", "--eval.metric"),
        ("--max-steps", "--train.max_steps"),
        ("--optimiser.lr", "--optimizer.lr"),
    ],
)
def test_a_mistyped_flag_gets_a_guess(typed, meant):
    with pytest.raises(LitModelError, match=rf"Did you mean {meant}\?"):
        read("finetune_lora", typed, 1)


def test_a_flag_that_takes_a_list_of_texts_may_be_repeated():
    args = read("finetune_lora", "--reward", "a.py:f", "--reward=[b.py:g, c.py:h]", "--reward", "d.py:i")
    assert args.reward == ["a.py:f", "b.py:g", "c.py:h", "d.py:i"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "a.jsonl", "--data", "b.jsonl"], "--data is given twice.*a folder or a pattern"),
        (["--train.lr=1", "--train.lr", 2], "--train.lr is given twice"),
        (["--resume", "--resume", "false"], "--resume is given twice"),
        (["--devices", 2, "--devices", 4], "--devices is given twice"),
        (["--columns.prompt", "Q", "--columns", '{"output": "A"}'], "would undo the --columns.prompt"),
    ],
)
def test_no_value_of_a_flag_is_lost(arguments, message):
    with pytest.raises(LitModelError, match=message):
        read("finetune_lora", *arguments)


def test_repeats_that_lose_nothing():
    args = read("finetune_lora", "--seed", 1, "--seed=1", "--columns", '{"output": "A"}', "--columns.prompt", "Q")
    assert (args.seed, args.columns) == (1, {"output": "A", "prompt": "Q"})


@pytest.mark.parametrize("command", COMMANDS)
def test_a_guess_is_a_flag_that_this_command_takes_a_value_for(command):
    flags = _open(command)[1].flags()
    for typed in ("--evals", "--train_", "--rewar", "--promt", "--sys", "--outt", "--optimiser", "--tasks_", "--shap"):
        with pytest.raises(LitModelError, match="is not an option") as error:
            read(command, typed, "1")
        for guess in re.findall(r"Did you mean (\S+)\?", str(error.value)):
            is_a_group = any(flag.startswith(f"{guess}.") for flag in flags)
            assert guess in flags and not guess.endswith("+") and not is_a_group


def test_a_model_given_by_a_flag_is_told_where_it_goes():
    with pytest.raises(LitModelError, match="Give MODEL straight after the command"):
        read("generate", "--model", "owner/name")
