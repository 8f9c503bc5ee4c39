"""The README and the tutorials cannot drift: their code runs, their commands parse and their links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest

from litmodel.cli import COMMANDS, _open

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "tutorials").glob("*.md"))]
# These have the reader save a file or edit one of ours.
EDITS = [page for page in PAGES if re.search(r"^```(diff|python file=)", page.read_text(), flags=re.MULTILINE)]
MY_TASK = """
task: my_task
dataset_path: json
dataset_kwargs: {data_files: rows.json}
test_split: train
output_type: loglikelihood
doc_to_text: question
doc_to_target: answer
"""


def blocks(page):
    """(language, what follows it on the fence, text)"""
    return re.findall(r"^```(\w*) ?(.*)\n((?:.*\n)*?)```$", page.read_text(), flags=re.MULTILINE)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@each(PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```$|`[^`\n]*`", "", page.read_text())  # `kernel[grid](...)` is code
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert page.name == "README.md" or f"(tutorials/{page.name})" in PAGES[0].read_text()


@each([page for page in PAGES if page not in EDITS and any(kind == "bash" for kind, *_ in blocks(page))])
def test_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "".join(text for kind, _, text in blocks(page) if kind == "bash").replace("\\\n", " ")
    for path in re.findall(r"(?:scripts|config_hub|tests)/[\w./-]+", text):
        assert (ROOT / path).exists(), path
    for name, rest in re.findall(r"\blitmodel (\w+)(.*)", text):
        assert name in COMMANDS
        arguments = shlex.split(re.split(r" [>|] ", rest)[0], comments=True)
        if "out/mine/settings.yaml" in arguments:  # a run would have written it
            arguments[arguments.index("out/mine/settings.yaml")] = "config_hub/finetune/smollm2-135m/lora.yaml"
        _open(name)[1].read(arguments)


@pytest.mark.real
@each([page for page in PAGES if page not in EDITS and any(block[:2] == ("python", "") for block in blocks(page))])
def test_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks").mkdir()  # what the page on evaluating takes the reader to have
    (tmp_path / "rows.json").write_text('[{"question": "Two and two make", "answer": "four"}]')
    (tmp_path / "tasks" / "mine.yaml").write_text(MY_TASK)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    names = {}
    for kind, note, text in blocks(page):
        if (kind, note) == ("python", ""):
            exec(compile(text, page.name, "exec"), names)
    assert len(names) > 1


@pytest.mark.real
@each(EDITS)
def test_an_edit_works_from_end_to_end(page, tmp_path, request):
    """Follows the page, word for word, on a copy of the package."""
    if "litmodel kernels" in page.read_text():
        pytest.importorskip("triton")
    for folder in "litmodel", "config_hub":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path), "no_proxy": "*"}, "text": True}

    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, **options)

    def start_server(command):
        """On a free port. Returns its URL."""
        server = subprocess.Popen([sys.executable, "-m", *command, "--port=0"], stderr=subprocess.PIPE, **options)
        request.addfinalizer(server.communicate)
        request.addfinalizer(server.kill)
        for line in server.stderr:
            assert not re.search("falls back|not replayed|cannot be recorded", line)
            if found := re.search(r"http://127\S+/v1", line):
                return found[0]
        pytest.fail("The server did not start.")

    # A command that fails must give one of these reasons, or name a line of the reader's just as the page shows it.
    named_lines = re.findall(r"^ *(\w+\.py:\d+: .+)", page.read_text(), flags=re.MULTILINE)
    reasons = "|".join(map(re.escape, named_lines)) or "over the limit|is not renewed"

    # Blocks of one kind that follow one another are joined, so those of Python share a process and their names.
    for (kind, note), alike in groupby(blocks(page), key=lambda block: block[:2]):
        text = "".join(text for *_, text in alike)
        if note.startswith("file="):
            (tmp_path / note.removeprefix("file=")).write_text(text)
        elif kind == "diff":
            for hunk in re.split(r"^--- ", text, flags=re.MULTILINE)[1:]:
                name, *lines = hunk.splitlines(keepends=True)
                old, new = ("".join(line[1:] for line in lines if line[0] != dropped) for dropped in "+-")
                source = (file := tmp_path / name.strip()).read_text()
                assert source.count(old) == 1, old
                file.write_text(source.replace(old, new))
        elif note == "background":
            url = start_server(shlex.split(text))
        elif kind in ("python", "bash"):
            text = text.replace("http://127.0.0.1:8000/v1", url) if note == "needs-server" else text
            commands = [["-c", text]] if kind == "python" else [["-m", *shlex.split(c)] for c in text.splitlines()]
            for command in commands:
                result = python(*command)
                assert result.returncode == (note == "fails"), result.stdout + result.stderr
                assert note != "fails" or re.search(reasons, result.stderr), result.stderr
                assert "```diff" in page.read_text() or "falls back" not in result.stderr, result.stderr
    assert all((tmp_path / plot).exists() for plot in re.findall(r"--plot (\S+)", page.read_text()))
