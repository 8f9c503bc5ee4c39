"""litmodel generate --prompts FILE: many prompts in, and one line of JSON out for each, in order."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, fields
from itertools import product
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from litmodel.api import LLM
from litmodel.cli import options
from litmodel.engine.job import Job
from litmodel.errors import LitModelError
from litmodel.sampling import SamplingParams

_SAMPLING = [field.name for field in fields(SamplingParams)]
Rows = dict[int, dict[str, Any]]  # by line


def run(args: Namespace, sampling: dict[str, Any]) -> None:
    path = Path(args.prompts).expanduser()
    rows = _read(path)
    llm = options.load(args)
    lines = {}  # every prompt is checked before any is run
    for line, sample in product(rows, range(args.num_samples)):
        try:
            lines[_job(llm, rows[line], sample, args, sampling)] = line
        except LitModelError as error:
            raise LitModelError(f"{path}, line {line}: {error}") from error

    started, n_tokens, n_failed = time.perf_counter(), 0, 0
    for job in _in_order(llm, list(lines), args.max_batch_size):
        out = job.transcript.completion
        n_tokens, n_failed = n_tokens + len(out.tokens), n_failed + bool(job.error)
        result = {"error": str(job.error)} if job.error else asdict(out)
        print(json.dumps(_echo(rows[lines[job]]) | result, ensure_ascii=False), flush=True)
    rate = n_tokens / (time.perf_counter() - started)
    print(f"{len(lines)} completions | {n_tokens} new tokens | {rate:.1f} tok/s", file=sys.stderr)
    if n_failed:
        raise LitModelError(f'{n_failed} of {len(lines)} failed. Their lines of output hold an "error".')


def _read(path: Path) -> Rows:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise LitModelError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LitModelError(f"{path}, line {line}: this is not Unicode text. Save the file as UTF-8.") from error
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise LitModelError(f"{path} holds no prompts.")
    if path.suffix.lower() in (".csv", ".tsv", ".parquet"):
        raise LitModelError(f"{path} is a table. Give a text file with a prompt a line, or JSON Lines.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not next(iter(lines.values())).startswith('{"'):
        return {number: {"prompt": line} for number, line in lines.items()}
    return {number: _parse(line, f"{path}, line {number}") for number, line in lines.items()}


def _parse(line: str, where: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise LitModelError(f"{where} is not JSON ({error}). JSON Lines has one whole object a line.") from error
    row = {"prompt": row} if isinstance(row, str) else row
    if isinstance(row, dict):
        known = ("prompt", "messages", "adapter_name", "raw", *_SAMPLING)
        row = {name if (name := key.strip().lower()) in known else key: value for key, value in row.items()}
    if not isinstance(row, dict) or ("prompt" in row) == ("messages" in row):
        raise LitModelError(f'{where} must be an object with either "prompt" or "messages".')
    return row


def _job(llm: LLM, row: dict[str, Any], sample: int, args: Namespace, sampling: dict[str, Any]) -> Job:
    prompt, raw = row["prompt" if "prompt" in row else "messages"], row.get("raw", args.raw)
    if not isinstance(raw, bool):
        raise LitModelError(f"raw must be true or false, not {raw!r}.")
    own = sampling | {name: row[name] for name in _SAMPLING if row.get(name) is not None}
    prompt = prompt if raw else options.with_system(prompt, args.sys_prompt)
    return llm._job(prompt, raw, row.get("adapter_name", args.adapter_name), options.for_sample(own, sample))


def _echo(row: dict[str, Any]) -> dict[str, Any]:
    """The row's own fields come back with its result. One that a result would overwrite gets a prefix."""
    taken = ("text", "tokens", "logprobs", "finish_reason", "error")
    return {f"input_{key}" if key in taken else key: value for key, value in row.items()}


def _in_order(llm: LLM, jobs: list[Job], max_batch_size: int) -> Iterator[Job]:
    """Each job, as soon as it and all before it are done."""
    from rich.console import Console  # here, as a single prompt should not wait for these
    from rich.progress import MofNCompleteColumn, Progress

    columns, n_given = (*Progress.get_default_columns(), MofNCompleteColumn()), 0
    console = Console(stderr=True, soft_wrap=True)  # or it would break a line of JSON to fit the terminal
    with Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as progress:
        finishing = llm._engine(jobs, max_batch_size).run(jobs)
        for _ in progress.track(finishing, total=len(jobs), description="Generating"):
            while n_given < len(jobs) and jobs[n_given].done:
                yield jobs[n_given]
                n_given += 1
