"""litmodel generate --prompts FILE: many prompts in, and one line of JSON out for each, in order."""

import io
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, fields
from itertools import product
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from litmodel.cli import options
from litmodel.data.records import read_json_lines
from litmodel.engine.frontend import Frontend, frontend_of
from litmodel.engine.request import RequestState
from litmodel.errors import LitModelError
from litmodel.files import read_text
from litmodel.sampling import SamplingParams

_SAMPLING = [field.name for field in fields(SamplingParams)]
_KNOWN = "prompt", "messages", "adapter_name", "raw", *_SAMPLING


def run(args: Namespace, sampling: dict[str, Any]) -> None:
    path = Path(args.prompts).expanduser()
    rows = _read(path)
    frontend = frontend_of(options.load(args))
    row_of = {}  # every prompt is checked before any is run
    for (line, row), sample in product(rows, range(args.num_samples)):
        try:
            row_of[_request(frontend, row, sample, args, sampling)] = row
        except LitModelError as error:
            raise LitModelError(f"{path}, line {line}: {error}") from error

    started = time.perf_counter()
    for request in _in_order(frontend, list(row_of), args.max_batch_size):
        result = {"error": str(request.error)} if request.error else asdict(request.completion)
        print(json.dumps(_echo(row_of[request]) | result, ensure_ascii=False), flush=True)
    n_tokens = sum(len(request.completion.tokens) for request in row_of)
    rate = n_tokens / (time.perf_counter() - started)
    print(f"{len(row_of)} completions | {n_tokens} new tokens | {rate:.1f} tok/s", file=sys.stderr)
    if n_failed := sum(bool(request.error) for request in row_of):
        raise LitModelError(f'{n_failed} of {len(row_of)} failed. Their lines of output hold an "error".')


def _read(path: Path) -> list[tuple[int, dict[str, Any]]]:
    """Each row, with its line."""
    if path.suffix.lower() in (".csv", ".tsv", ".parquet"):
        raise LitModelError(f"{path} is a table. Give a text file with a prompt a line, or JSON Lines.")
    text = read_text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise LitModelError(f"{path} holds no prompts.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not lines[0][1].startswith('{"'):
        return [(number, {"prompt": line}) for number, line in lines]
    found = read_json_lines(io.StringIO(text), path)
    return [(line, _check(value, f"{path}, line {line}")) for value, line, _ in found]


def _check(row: Any, where: str) -> dict[str, Any]:
    if isinstance(row, str):
        return {"prompt": row}
    if isinstance(row, dict):  # our own keys may be in any letter case
        row = {name if (name := key.strip().lower()) in _KNOWN else key: value for key, value in row.items()}
    if not isinstance(row, dict) or ("prompt" in row) == ("messages" in row):
        raise LitModelError(f'{where} must be an object with either "prompt" or "messages".')
    return row


def _request(
    frontend: Frontend, row: dict[str, Any], sample: int, args: Namespace, sampling: dict[str, Any]
) -> RequestState:
    prompt = row["prompt" if "prompt" in row else "messages"]
    raw = row.get("raw", args.raw)
    if not isinstance(raw, bool):
        raise LitModelError(f"raw must be true or false, not {raw!r}.")
    own = sampling | {name: row[name] for name in _SAMPLING if row.get(name) is not None}
    prompt = prompt if raw else options.with_system(prompt, args.sys_prompt)
    adapter_name = row.get("adapter_name", args.adapter_name)
    return frontend.make_request(prompt, options.for_sample(own, sample), raw=raw, adapter_name=adapter_name)


def _echo(row: dict[str, Any]) -> dict[str, Any]:
    """The row's own fields come back with its result. One that a result would overwrite gets a prefix."""
    taken = ("text", "tokens", "logprobs", "finish_reason", "error")
    return {f"input_{key}" if key in taken else key: value for key, value in row.items()}


def _in_order(frontend: Frontend, requests: list[RequestState], max_batch_size: int) -> Iterator[RequestState]:
    """Each request, as soon as it and all before it are done."""
    from rich.console import Console  # here, as a single prompt should not wait for these
    from rich.progress import MofNCompleteColumn, Progress

    columns, n_given = (*Progress.get_default_columns(), MofNCompleteColumn()), 0
    console = Console(stderr=True, soft_wrap=True)  # or it would break a line of JSON to fit the terminal
    with Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as progress:
        finishing = frontend.run_batch(requests, max_batch_size)
        for _ in progress.track(finishing, total=len(requests), description="Generating"):
            while n_given < len(requests) and requests[n_given].done:
                yield requests[n_given]
                n_given += 1
