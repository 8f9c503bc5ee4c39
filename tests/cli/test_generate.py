import io
import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from importlib.metadata import version
from unittest.mock import Mock

import pytest
from flags import replaced
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from tiny import edit_json, load

from litmodel import GPT
from litmodel.cli import COMMANDS, main
from litmodel.engine.frontend import Frontend
from litmodel.ops import compiling

SHORT = ("--max_new_tokens", 8, "--precision", "32-true")


def type_in(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_help_does_not_import_torch():
    script = "import sys; from litmodel.cli import main; main(['--help']); sys.exit('torch' in sys.modules)"
    listing = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(name in listing for name in COMMANDS)


def test_version(cli):
    assert cli("--version")[1] == f"litmodel {version('litmodel')}\n"


@pytest.mark.parametrize(("typed", "expected"), [("mer", "merge_lora"), ("finetune_lora --train.ep", "--train.epochs")])
def test_shell_completion(typed, expected, cli):
    press_tab = f"COMP_WORDS=(litmodel {typed}); COMP_CWORD={len(typed.split())}; _litmodel; echo ${{COMPREPLY[@]}}"
    assert subprocess.check_output(["bash", "-c", cli("--completion")[1] + press_tab], text=True).strip() == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli(name, "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "--config" in text and "type:" not in text and "default: null" not in text


@pytest.mark.parametrize("prompt", ["Hi", "null", "a: [1]", "- 12", "--a b", "-x", "---"])
def test_the_completion_alone_goes_to_stdout(prompt, cli, llama):
    status, out, figures = cli("generate", "--raw", llama, "--prompt", prompt, *SHORT)
    assert (status, out) == (0, load(llama).generate(prompt, raw=True, max_new_tokens=8).text + "\n")
    assert all(words in figures for words in ("time to first token", "tok/s", "peak memory"))


def test_the_printed_speed_leaves_out_compiling(cli, llama, monkeypatch):
    clock, forward = Mock(return_value=0.0), GPT.forward

    def half_a_second_and_a_slow_compiler(*arguments, **options):
        clock.return_value += 0.5
        with compiling.compiling("a kernel"):
            clock.return_value += 100
        return forward(*arguments, **options)

    monkeypatch.setattr(compiling, "_durations", [])
    monkeypatch.setattr(compiling, "_announced", set())
    monkeypatch.setattr("time.perf_counter", clock)
    monkeypatch.setattr(GPT, "forward", half_a_second_and_a_slow_compiler)
    shown = cli("generate", llama, "--prompt", "Hi", "--kernels", "torch", "--ignore_eos", *SHORT)[2]
    assert shown.count("Compiling a kernel") == 1
    assert "time to first token 0.50 s | 2.0 tok/s" in shown


def test_stdin_and_the_system_prompt(cli, llama, monkeypatch):
    type_in(monkeypatch, "\ufeffHé\r\n".encode())
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hé"}]
    out = cli("generate", llama, "--sys_prompt", "Be brief.", "--json", *SHORT)[1]
    assert json.loads(out)["tokens"] == load(llama).generate(messages, max_new_tokens=8).tokens


def test_samples_have_consecutive_seeds(cli, llama):
    flags = ["--num_samples", 2, "--seed", 5, "--temperature", 1, "--json", "true", "--kernels", "torch"]
    out = cli("generate", llama, "--prompt", "Hi", *flags, *SHORT)[1]
    expected = [asdict(load(llama).generate("Hi", seed=seed, temperature=1, max_new_tokens=8)) for seed in (5, 6)]
    assert [json.loads(line) for line in out.split("\n")[:-1]] == expected


def test_a_printed_config_repeats_the_run(cli, llama, capsys, tmp_path):
    flags = [llama, "--prompt", "12", "--top_k", 5, "--seed", 1, "--stop", "zz", "--stop", "yy", *SHORT]
    with pytest.raises(SystemExit):
        cli("generate", *flags, "--print_config")
    (tmp_path / "run.yaml").write_text(capsys.readouterr().out)
    assert cli("generate", "--config", tmp_path / "run.yaml")[:2] == (0, cli("generate", *flags)[1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top_p", 1.5], "top_p must be"),
        (["--top_k", "many"], "top_k must be a whole number, not many"),
        (["--top-k", 3], "Did you mean --top_k?"),
        (["--num_samples", 0], "num_samples"),
        (["--raw", "--sys_prompt", "x"], "--sys_prompt"),
        (["--prompt", "x" * 200, "--raw"], "200 tokens, but the context holds 128"),
        (["--encoding", "gbk"], "--encoding is for the file that --prompts names"),
        (["--config", "missing.yaml"], "missing.yaml"),
    ],
)
def test_a_mistake_gets_one_line(flags, message, cli, llama):
    status, out, error = cli("generate", llama, *replaced(["--prompt", "Hi"], *flags))
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error


def test_a_pipe_gets_utf8_whatever_the_locale(llama, monkeypatch):
    monkeypatch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["generate", str(llama), "--prompt", "Hi", "--regex", "é🦙"]) == 0
    assert pipe.buffer.getvalue().decode() == "é🦙\n"


@pytest.mark.parametrize("ids", ["258", 258.5, [[258]]])
def test_an_end_token_that_is_no_id_is_refused(ids, cli, llama, tmp_path):
    edit_json(shutil.copytree(llama, tmp_path / "model") / "generation_config.json", eos_token_id=ids)
    assert "eos_token_id in" in cli("generate", tmp_path / "model", "--prompt", "Hi")[2]


def test_the_chat_prompt_has_pasting_editing_help_and_survives_ctrl_c(cli, llama, monkeypatch):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    paste, left, ctrl_c = "\x1b[200~a\nb\nc\x1b[201~", "\x1b[D", "\x03"
    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        keys.send_text(f"{paste}\r/help\rlost{ctrl_c}to{left}w\rx\x1b\ry\r/exit\r")
        status, out, shown = cli("chat", llama, *SHORT)
    llm, messages = load(llama), []
    for text in ("a\nb\nc", "two", "x\ny"):
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": llm.generate(messages, max_new_tokens=int(SHORT[1])).text})
    assert (status, out) == (0, "".join(f"{message['content']}\n" for message in messages[1::2]))
    assert shown.count("/exit or Ctrl-D leaves") == 2 and "Alt-Enter" in shown


def test_chat_keeps_the_conversation_through_ctrl_c(cli, llama, monkeypatch):
    prompts, write = [], Frontend.stream

    def interrupted_once(frontend, request, **cached):
        prompts.append(request.tokenizer.decode(request.prompt))
        for piece in write(frontend, request, **cached):
            yield piece
            if len(prompts) == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(Frontend, "stream", interrupted_once)
    type_in(monkeypatch, b"one\n\ntwo\n/clear\nthree\n/exit\nfour\n")
    assert cli("chat", llama, *SHORT)[0] == 0
    said = [[word for word in ("one", "two", "three") if word in prompt] for prompt in prompts]
    assert said == [["one"], ["one", "two"], ["three"]]
