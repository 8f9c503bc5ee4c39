"""generate --prompts FILE --out FILE"""

import json
import os
import shutil
import signal
import time

import forked
import pytest
from filelock import FileLock

ROWS = [{"id": n, "message": "é", "prompt": f"Say {n}", "max_new_tokens": 2 + n % 3} for n in range(7)]
ROWS[3] |= {"logit_bias": {"258": 99}}  # this one ends by itself


@pytest.fixture
def command(llama, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    sampling = "--temperature", 1, "--seed", 0, "--num_samples", 2, "--device", "cpu"
    return ["generate", llama, "--prompts", tmp_path / "rows.json", *sampling, "--out", tmp_path / "out.jsonl"]


def test_the_file_has_what_stdout_would(cli, command, tmp_path):
    status, printed, shown = cli(*command)
    assert (status, printed) == (0, "") and "12 of 14 cut short" in shown
    assert (tmp_path / "out.jsonl").read_text() == cli(*command[:-2])[1]


def test_a_file_that_is_cut_anywhere_resumes_to_the_same_lines(cli, command, tmp_path):
    cli(*command)
    whole = (file := tmp_path / "out.jsonl").read_bytes()
    ends = [index + 1 for index, byte in enumerate(whole) if byte == 10]
    inside_a_character = whole.index("é".encode(), ends[4]) + 1
    for size in (0, 5, ends[0] - 1, ends[0], ends[1], inside_a_character, len(whole) - 1, len(whole)):
        file.write_bytes(whole[:size] + b"\0" * 9 * (size == ends[0]))
        status, _, shown = cli(*command, "--resume", "--max_batch_size", 3)
        assert status == 0 and "12 of 14 cut short" in shown and file.read_bytes() == whole, size


def test_after_kill_9_no_row_is_lost_or_doubled(cli, llama, tmp_path):
    (tmp_path / "rows.txt").write_text("".join(f"Say {n}\n" for n in range(200)))
    file = tmp_path / "out.jsonl"
    command = "generate", llama, "--prompts", tmp_path / "rows.txt", "--max_new_tokens", 9, "--out", file
    with forked.started([*command, "--max_batch_size", 1]) as process:
        while process.is_alive() and not (file.exists() and file.stat().st_size):
            time.sleep(0.005)
    assert process.exitcode == -signal.SIGKILL and 0 < len(before := file.read_bytes().splitlines()) < 200
    assert cli(*command, "--resume")[0] == 0
    after = file.read_bytes().splitlines()
    assert [json.loads(line)["prompt"] for line in after] == [f"Say {n}" for n in range(200)]
    assert after[: len(before) - 1] == before[:-1]


def test_a_full_disk_is_one_line_and_the_run_resumes(cli, command, tmp_path):
    status, shown = forked.run(*command, "--kernels", "torch", max_file_size=2000)
    assert status == 1 and shown.splitlines()[-1].endswith("File too large. Free some space, and add --resume true.")
    assert "Traceback" not in shown and "Resuming after line" in cli(*command, "--resume")[2]
    lines = (tmp_path / "out.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["id"] for line in lines] == sorted([*range(7)] * 2)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (ROWS, [], "already exists. Add --resume true"),
        (ROWS, ["--resume", "--top_k", 5], "top_k was None, and is now 5"),
        (ROWS[:2] + ROWS[3:], ["--resume"], "its line 5 is not that of the row"),
        (ROWS[:3], ["--resume"], "more than the 6 lines"),
    ],
)
def test_the_file_of_another_run_is_left_as_it_is(rows, flags, message, cli, command, tmp_path):
    cli(*command)
    before = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    status, _, shown = cli(*command, *flags)
    assert status == 1 and message in shown and (tmp_path / "out.jsonl").read_bytes() == before


def test_a_file_of_the_users_is_not_taken_for_a_line_that_was_cut_short(cli, command, tmp_path):
    (tmp_path / "out.jsonl").write_text("my notes")
    assert cli(*command, "--resume")[0] == 1 and (tmp_path / "out.jsonl").read_text() == "my notes"
    before = (tmp_path / "rows.json").read_bytes()
    assert cli(*command[:-1], tmp_path / "rows.json", "--resume")[0] == 1
    assert (tmp_path / "rows.json").read_bytes() == before


def test_a_model_that_was_replaced_does_not_go_on_with_the_file(cli, command, llama, tmp_path):
    command[1] = shutil.copytree(llama, tmp_path / "best")
    cli(*command)
    os.utime(tmp_path / "best/model.safetensors", (0, 0))
    assert "best as of 1970-01-01" in cli(*command, "--resume")[2]


def test_a_second_run_is_refused(cli, command, tmp_path):
    with FileLock(tmp_path / ".out.jsonl.lock"):
        assert "Another run is writing" in cli(*command, "--resume")[2]
