"""litmodel generate --prompts FILE: many prompts in, and one line of JSON out for each, in order."""

import json
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import fields
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from litmodel.cli import options
from litmodel.cli.output_file import OutputFile, how_it_ended
from litmodel.data.examples import chat_options, note_unused_fields
from litmodel.data.meaning import Question
from litmodel.data.records import Record, is_blank, json_line, plain_name
from litmodel.data.replies import check_prompt
from litmodel.data.rows import Rows
from litmodel.engine.frontend import Frontend
from litmodel.engine.inputs import CHAT_OPTIONS
from litmodel.engine.request import RequestState
from litmodel.errors import LitModelError
from litmodel.sampling import SamplingParams
from litmodel.tokenizer.conversation import Conversation

# `Rows` reads a row's prompt, as it does in training. These other fields say how to generate from it.
_FOR_THE_REQUEST = [field.name for field in fields(SamplingParams) if field.name != "logits_processor"]
_FOR_THE_REQUEST += ["tool_choice", "parallel_tool_calls"]
_OPTIONS = [*_FOR_THE_REQUEST, "adapter_name", "raw"]
_OF_THE_PROMPT = ["prompt", "messages", "sys_prompt", "reply_start", "tools", "chat_template_kwargs"]
_ALIASES = dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_new_tokens")
# These may be meant for us, or may be the user's own notes.
_NEAR_MISSES = dict.fromkeys(("adapter", "lora", "model"), "adapter_name") | {"max_length": "max_new_tokens"}
# Where the files are, and how the work is done. A run that resumes may change these, and no other option.
_MAY_CHANGE = {"config", "prompts", "encoding", "out", "resume"}
_MAY_CHANGE |= {"max_batch_size", "device", "devices", "kernels", "draft"}


def run(args: Namespace, common: dict[str, Any]) -> None:
    """`common` has the options from the command line. A row's own take their place."""
    rows = Rows(args.prompts, args.columns, args.encoding, "generate", is_option=_is_option)
    questions = [row._replace(record=_with_typed_cells(row.record)) for row in rows if isinstance(row, Question)]
    if args.out is None:
        ends = _generate(rows, questions, args, common, None)
    else:
        file = OutputFile(Path(args.out).expanduser(), _settings_of_run(args))
        with file.locked(args.resume):
            ends = _generate(rows, questions, args, common, file)

    n_cut = sum(end.get("finish_reason") == "length" for end in ends)
    print(f"{n_cut:,} of {len(ends):,} cut short by --max_new_tokens or the end of the context", file=sys.stderr)
    if n_failed := sum("error" in end for end in ends):
        raise LitModelError(f'{n_failed} of {len(ends)} failed. Their lines of output hold an "error".')


def _generate(
    rows: Rows, questions: list[Question], args: Namespace, common: dict[str, Any], file: OutputFile | None
) -> list[dict[str, Any]]:
    """Returns how each line ended, those of an earlier run included."""
    settings = [_settings_of(question.record) for question in questions]
    records = [question.record for question in questions for _ in range(args.num_samples)]  # one for each line
    ends = file.earlier_lines(list(map(_starts_of_line, records))) if file and args.resume else []
    if n_done := len(ends):
        print(f"Resuming after line {n_done:,} of {len(records):,}", file=sys.stderr)
    if n_done == len(records):
        return ends

    frontend = options.load(args).frontend
    requests: list[RequestState] = []  # every prompt is checked before any is run
    n_rows_done, n_samples_done = divmod(n_done, args.num_samples)
    for question, own in list(zip(questions, settings, strict=True))[n_rows_done:]:
        try:
            requests += _requests(frontend, question, own, args, common)
        except LitModelError as error:
            raise LitModelError(f"{question.record.place()}: {error}") from error
    del requests[:n_samples_done]
    note_unused_fields(rows, "".join({each.tokenizer.chat_template or "" for each in requests if each.tokenizer}))

    started = time.perf_counter()
    with file.appending() if file else nullcontext() as stream:
        for request, record in zip(_in_order(frontend, requests, args.max_batch_size), records[n_done:], strict=True):
            result = {"error": str(request.error)} if request.error else options.as_json(request.completion)
            print(json_line(_echo(record, result) | result), end="", file=stream, flush=True)
            ends.append(how_it_ended(result))
    n_tokens = sum(len(request.completion.tokens) for request in requests)
    rate = n_tokens / (time.perf_counter() - started)
    print(f"{len(requests)} completions | {n_tokens} new tokens | {rate:.1f} tok/s", file=sys.stderr)
    return ends


def _settings_of_run(args: Namespace) -> dict[str, Any]:
    """A model's folder goes by its full path and the time of its weights, as a later run may have replaced those."""
    settings = {name: value for name, value in args.as_dict().items() if name not in _MAY_CHANGE}
    for name in ("model", "adapter"):
        if settings[name] and (folder := Path(settings[name]).expanduser()).is_dir():
            written = max((file.stat().st_mtime for file in folder.glob("*.safetensors")), default=0)
            settings[name] = f"{folder.resolve()} as of {datetime.fromtimestamp(written, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return settings


def _starts_of_line(record: Record) -> tuple[str, ...]:
    """A line starts with its row's own fields, which are named otherwise if the result has a message too."""
    return tuple(json_line(_echo(record, result)).removesuffix("}\n") + ", " for result in ((), ("message",)))


def _key_of(name: str) -> str:
    return _ALIASES.get(plain_name(name), plain_name(name))


def _is_option(name: str) -> bool:
    """A name that only looks like an option gets a note of its own."""
    if (key := _key_of(name)) in _OPTIONS:
        return True
    known = [each for each in (*_OPTIONS, *_OF_THE_PROMPT) if each != key]
    guesses = [_NEAR_MISSES[key]] if key in _NEAR_MISSES else get_close_matches(key, known, 1, 0.8)
    if guesses and key not in _OF_THE_PROMPT:
        warnings.warn(f"The field {name!r} is only copied to the output. Did you mean {guesses[0]}?", stacklevel=1)
        return True
    return False


def _with_typed_cells(record: Record) -> Record:
    """Where every cell is text, those of our options hold JSON, or nothing."""
    values = list(record.values)
    for index, key in enumerate(map(_key_of, record.names)):
        if record.kind != "text cells" or key == "prompt" or key not in (*_OPTIONS, *_OF_THE_PROMPT):
            continue
        if is_blank(cell := values[index]):
            values[index] = None
        elif key not in ("sys_prompt", "reply_start", "adapter_name", "regex") and (key != "stop" or cell[0] == "["):
            with suppress(ValueError, RecursionError):  # then the option says what it takes
                values[index] = json.loads(cell.lower() if cell.lower() in ("true", "false") else cell)
    return record._replace(values=values)


def _settings_of(record: Record) -> dict[str, Any]:
    """The fields that take the place of a flag, which may be in any letter case.

    A null counts as left out, as pandas writes one for each gap. Only in JSON, a null `adapter_name` asks for the base.
    """
    settings: dict[str, Any] = {}
    for name, value in zip(record.names, record.values, strict=True):
        key = _key_of(name)
        is_missing = is_blank(value) and not isinstance(value, str)
        asks_for_base = key == "adapter_name" and record.kind == "object"
        if key not in (*_OPTIONS, "tools", "reply_start") or (is_missing and not asks_for_base):
            continue
        if isinstance(value, float) and value.is_integer():  # pandas writes 2.0 for 2 in a column that has gaps
            value = int(value)
        if settings.setdefault(key, value) != value:
            raise LitModelError(f"{record.place()}: two fields give the {key}. Keep one.")
    return settings


def _requests(
    frontend: Frontend, question: Question, own: dict[str, Any], args: Namespace, common: dict[str, Any]
) -> list[RequestState]:
    raw, adapter_name = own.get("raw", args.raw), own.get("adapter_name", args.adapter_name)
    if not isinstance(raw, bool):
        raise LitModelError(f"raw must be true or false, not {raw!r}.")
    of_the_row = {name: own[name] for name in _FOR_THE_REQUEST if name in own}

    if question.conversation is None or (raw and isinstance(question.prompt, str)):
        if question.conversation and not _is_lone_text(question.conversation):
            raise LitModelError("raw turns the chat template off, so the row can have nothing around its prompt.")
        # The flags for the template are for the other rows.
        prompt, chosen = question.prompt, {name: value for name, value in common.items() if name not in CHAT_OPTIONS}
    else:
        conversation, continues = _with_flags(question, own, args, common)
        tokenizer = frontend.processor(adapter_name).require_tokenizer()
        prompt, chosen = conversation.messages, common | chat_options(conversation, continues)
        if not tokenizer.chat_template and _is_lone_text(conversation):  # a base model goes on with the text
            prompt = prompt[0]["content"]
        else:
            check_prompt(tokenizer.chat_format, conversation, continues)
    return frontend.make_requests(prompt, chosen | of_the_row, args.num_samples, raw=raw, adapter_name=adapter_name)


def _with_flags(
    question: Question, own: dict[str, Any], args: Namespace, common: dict[str, Any]
) -> tuple[Conversation, bool]:
    """The prompt, with what the flags give and the row does not; and whether its last message is to be continued."""
    row = question.conversation
    assert row
    sys_prompt = None if row.messages[0]["role"] == "system" else args.sys_prompt
    reply_start = None if question.continues or "reply_start" in own else args.reply_start
    tools = row.tools or (None if "tools" in own else common.get("tools"))
    variables = common.get("chat_template_kwargs", {}) | row.variables
    messages = options.framed(row.messages, sys_prompt, reply_start)
    return Conversation(messages, tools, variables), question.continues or reply_start is not None


def _is_lone_text(conversation: Conversation) -> bool:
    roles = [message["role"] for message in conversation.messages]
    return roles == ["user"] and not conversation.tools and not conversation.variables


def _echo(record: Record, result: Iterable[str]) -> dict[str, Any]:
    """The row's own fields come back with its result. One that would be overwritten gets a prefix."""
    taken = ("text", "tokens", "logprobs", "finish_reason", "error", *result)
    names = [plain_name(name) if plain_name(name) in (*_OPTIONS, *_OF_THE_PROMPT) else name for name in record.names]
    return record._replace(names=names).as_dict(taken)


def _in_order(frontend: Frontend, requests: list[RequestState], max_batch_size: int) -> Iterator[RequestState]:
    """Each request, as soon as it and all before it are done."""
    columns, n_given = (*Progress.get_default_columns(), MofNCompleteColumn()), 0
    console = Console(stderr=True, soft_wrap=True)  # or it would break a line of JSON to fit the terminal
    with Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as progress:
        finishing = frontend.run_batch(requests, max_batch_size)
        for _ in progress.track(finishing, total=len(requests), description="Generating"):
            while n_given < len(requests) and requests[n_given].done:
                yield requests[n_given]
                n_given += 1
