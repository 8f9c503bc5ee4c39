"""litmodel generate --prompts FILE: many prompts in, and one line of JSON out for each, in order."""

import io
import json
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import fields
from difflib import get_close_matches
from functools import partial
from typing import Any

from jsonargparse import Namespace

from litmodel.cli import options
from litmodel.data.json_files import read_json_records
from litmodel.data.reader import read_records
from litmodel.data.records import Record, fixed_place, is_blank, open_data, plain_name
from litmodel.data.sources import ROW_SUFFIXES, TEXT_SUFFIXES, DataSet, Source, find_sources, suffix_of
from litmodel.engine.frontend import Frontend
from litmodel.engine.inputs import CHAT_OPTIONS
from litmodel.engine.request import RequestState
from litmodel.errors import LitModelError
from litmodel.sampling import SamplingParams

_OPTIONS = [*(field.name for field in fields(SamplingParams)), *CHAT_OPTIONS]
_OPTIONS = [name for name in _OPTIONS if name not in ("sys_prompt", "logits_processor")]
_TEXTS = ("prompt", "sys_prompt", "reply_start", "adapter_name", "regex")
_KNOWN = (*_TEXTS, "messages", "raw", *_OPTIONS)
_ALIASES = dict.fromkeys(("system", "system_prompt"), "sys_prompt")
_ALIASES |= dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_new_tokens")
# These may be meant for us, or may be the user's own notes.
_NEAR_MISSES = dict.fromkeys(("adapter", "lora", "model"), "adapter_name") | {"max_length": "max_new_tokens"}


def run(args: Namespace, common: dict[str, Any]) -> None:
    """`common` has the options from the command line. A row's own take their place."""
    sources = find_sources(args.prompts, (*ROW_SUFFIXES, *TEXT_SUFFIXES))
    rows = [(record, _settings_of(record, source)) for source in sources for record in _read(source, args.encoding)]
    if not rows:
        raise LitModelError(f"{args.prompts} holds no prompts.")
    _note_near_misses({name for record, _ in rows for name in record.names})
    frontend = options.load(args).frontend
    row_of: dict[RequestState, Record] = {}  # every prompt is checked before any is run
    for record, row in rows:
        try:
            row_of |= dict.fromkeys(_requests(frontend, row, args, common), record)
        except LitModelError as error:
            raise LitModelError(f"{record.place()}: {error}") from error

    started = time.perf_counter()
    for request in _in_order(frontend, list(row_of), args.max_batch_size):
        result = {"error": str(request.error)} if request.error else options.as_json(request.completion)
        print(json.dumps(_echo(row_of[request], result) | result, ensure_ascii=False, default=str), flush=True)
    n_tokens = sum(len(request.completion.tokens) for request in row_of)
    rate = n_tokens / (time.perf_counter() - started)
    print(f"{len(row_of)} completions | {n_tokens} new tokens | {rate:.1f} tok/s", file=sys.stderr)
    if n_failed := sum(bool(request.error) for request in row_of):
        raise LitModelError(f'{n_failed} of {len(row_of)} failed. Their lines of output hold an "error".')


def _read(source: Source, encoding: str | None) -> Iterable[Record]:
    def is_header(names: Iterable[str]) -> bool:
        return not {"prompt", "messages"}.isdisjoint(map(plain_name, names))

    if isinstance(source, DataSet) or suffix_of(source) == ".parquet":
        return read_records(source, is_header)
    if suffix_of(source) in (".csv", ".tsv", ".xlsx"):
        return map(_with_typed_cells, read_records(source, is_header, encoding))
    with open_data(source, encoding) as file:  # read once, as it may be a pipe
        text = file.read()
    if suffix_of(source) in ROW_SUFFIXES or text.lstrip().startswith('{"'):
        return read_json_records(nullcontext(io.StringIO(text)), source, is_header, string_as="prompt")
    lines = [(f"{source}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    return [Record(["prompt"], [line], partial(fixed_place, place)) for place, line in lines]


def _key_of(name: str) -> str:
    return _ALIASES.get(plain_name(name), plain_name(name))


def _with_typed_cells(record: Record) -> Record:
    """Every cell of a table is text. Those of our options hold JSON, or nothing."""
    values = list(record.values)
    for index, key in enumerate(map(_key_of, record.names)):
        cell = values[index]
        if key in _KNOWN and key != "prompt" and is_blank(cell):
            values[index] = None
        elif key in _KNOWN and key not in _TEXTS and (key != "stop" or cell.startswith("[")):
            with suppress(ValueError, RecursionError):  # then the option says what it takes
                values[index] = json.loads(cell.lower() if cell.lower() in ("true", "false") else cell)
    return record._replace(values=values)


def _settings_of(record: Record, source: Source) -> dict[str, Any]:
    """The fields that are ours, which may be in any letter case.

    In JSON, a null `adapter_name` asks for the base. A table cannot leave a cell out, so there it asks for nothing.
    """
    is_table = isinstance(source, DataSet) or suffix_of(source) in (".csv", ".tsv", ".xlsx", ".parquet")
    row: dict[str, Any] = {}
    for name, value in zip(record.names, record.values, strict=True):
        key = _key_of(name)
        if key not in _KNOWN or (value is None and (is_table or key in ("prompt", "messages"))):
            continue
        if row.setdefault(key, value) != value:
            raise LitModelError(f"{record.place()}: two fields give the {key}. Keep one.")
    if ("prompt" in row) == ("messages" in row):
        raise LitModelError(f'{record.place()} must be an object with either "prompt" or "messages".')
    return row


def _note_near_misses(names: set[str]) -> None:
    for name in sorted(names):
        if (key := _key_of(name)) not in _KNOWN:
            for meant in [_NEAR_MISSES[key]] if key in _NEAR_MISSES else get_close_matches(key, _KNOWN, 1, 0.8):
                warnings.warn(f"The field {name!r} is only copied to the output. Did you mean {meant}?", stacklevel=1)


def _requests(frontend: Frontend, row: dict[str, Any], args: Namespace, common: dict[str, Any]) -> list[RequestState]:
    prompt = row["prompt" if "prompt" in row else "messages"]
    raw = row.get("raw", args.raw)
    if not isinstance(raw, bool):
        raise LitModelError(f"raw must be true or false, not {raw!r}.")
    own = common | {name: row[name] for name in _OPTIONS if name in row}
    if raw and (framing := [name for name in ("sys_prompt", "reply_start") if row.get(name)]):
        raise LitModelError(f"{framing[0]} needs the chat template, which raw turns off.")
    if raw and isinstance(prompt, str):  # the command's options for the template are for the other rows
        own = {name: value for name, value in own.items() if name in row or name not in CHAT_OPTIONS}
    if not raw:
        reply_start = row.get("reply_start", args.reply_start)
        prompt = options.framed(prompt, row.get("sys_prompt") or args.sys_prompt, reply_start)
        own |= {} if reply_start is None else {"continue_final_message": True}
    adapter_name = row.get("adapter_name", args.adapter_name)
    return frontend.make_requests(prompt, own, args.num_samples, raw=raw, adapter_name=adapter_name)


def _echo(record: Record, result: dict[str, Any]) -> dict[str, Any]:
    """The row's own fields come back with its result. One that a result would overwrite gets a prefix."""
    taken = ("text", "tokens", "logprobs", "finish_reason", "error", *result)
    names = [plain_name(name) if plain_name(name) in _KNOWN else name for name in record.names]
    return dict(zip([f"input_{name}" if name in taken else name for name in names], record.values, strict=True))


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
