"""The finetuning tutorial's four commands, word for word, on the real SmolLM2."""

import csv
import json
import re
import shlex
import subprocess
from pathlib import Path

import llama_cpp
import pytest

from litmodel import LLM

TUTORIALS = Path(__file__).parents[2] / "tutorials"


@pytest.mark.real
def test_from_a_csv_to_an_answer_from_llama_cpp(cli, tmp_path, monkeypatch):
    llama_cli = llama_cpp.program("llama-cli")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tutorials").symlink_to(TUTORIALS)
    (block,) = re.findall(r"```bash end-to-end\n(.*?)```", (TUTORIALS / "finetuning.md").read_text(), re.DOTALL)
    *ours, theirs = map(shlex.split, block.replace("\\\n", " ").splitlines())
    assert [command[0] for command in (*ours, theirs)] == ["litmodel"] * 3 + ["llama-cli"]
    for command in ours:
        status, _, shown = cli(*command[1:])
        assert status == 0, shown
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "check": True, "timeout": 200}
    printed = subprocess.run([llama_cli, *theirs[1:], "--threads", "1"], **options).stdout
    assert re.search(r"(?m)(^|\x08| )delivery$", printed.partition(theirs[-1])[2]), printed

    scores = json.loads((tmp_path / "out/scores/results.json").read_text())
    assert scores["scores"]["exact_match"]["interval"][0] > 0.4  # chance is 0.25

    # The same greedy answers: on the task, and on longer ones that take many tokens to get right.
    with (TUTORIALS / "tickets_test.csv").open() as file:
        chats = [[{"role": "user", "content": row["message"]}] for row in csv.DictReader(file)]
    turns = ("system", "You are a helpful assistant."), ("user", "Hi"), ("assistant", "Hello!")
    earlier = [{"role": role, "content": content} for role, content in turns]
    chats += [[*earlier, {"role": "user", "content": text}] for text in ("Why is the sky blue?", "Count to ten.")]
    llm = LLM.load("out/tickets/best", precision="32-true", device="cpu")
    expected = [(out.text, out.finish_reason) for out in llm.generate_batch(chats, max_new_tokens=24)]
    with llama_cpp.serving("out/tickets.gguf") as server:
        assert [server.chat(messages, max_tokens=24) for messages in chats] == expected
