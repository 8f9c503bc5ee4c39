"""litmodel evaluate: on rows of the user's own. tasks.py has the other kind, on lm-eval's tasks."""

import json
import sys
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path

import yaml
from jsonargparse import Namespace
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from litmodel.api import LLM
from litmodel.checkpoint.adapters import open_model
from litmodel.cli import options, tasks
from litmodel.cli.parser import Parser, Repeatable, arguments_for
from litmodel.cli.results import ResultsFolder
from litmodel.data.columns import NoSuchColumn
from litmodel.data.examples import PromptRow, choose_template
from litmodel.data.meaning import Question
from litmodel.data.rows import Rows
from litmodel.errors import LitModelError
from litmodel.scoring import report
from litmodel.scoring.matching import is_json
from litmodel.scoring.replies import answer_in, greedy_replies
from litmodel.scoring.task import Metric, Task, find_metrics, loss_on, with_gold
from litmodel.train.records import settings_file

_ONLY_FOR_DATA = ("metric", "columns", "encoding", "sys_prompt", "max_new_tokens")
_ROWS_TO_TRY = 4


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--data", type=str, help="Rows to score, from any source that finetuning takes.")
    about = "exact_match, contains, json_match, loss, or FILE.py:NAME with a reward's signature. Repeat it for several."
    add("--metric", action=Repeatable, help=f"{about} By default, those of the first four that suit the rows.")
    add("--columns", type=dict[str, str], help="Your names for the columns. By default, those of the result's run.")
    add("--encoding", type=str, help="That of the files, such as cp1252 or gbk, if it is not UTF-8 or UTF-16.")
    add("--sys_prompt", type=str, help="A system message for each row that has none. By default, each model's own.")
    add("--max_new_tokens", type=int, help="The most tokens in a reply. By default, twice the longest gold answer.")
    add("--batch_size", type=int, default=16, help="How many requests run at once.")
    add("--limit", type=int, help="Score only the first this many rows, or examples of each task.")
    add("--out_dir", type=str, default="out/evaluate", help="Where the results go. Earlier ones are renamed.")
    add("--adapter_name", type=str, help="Which of --adapters to score. With --data, by default MODEL and all of them.")
    tasks.add_arguments(parser)
    options.add_loading(parser)
    add("others", type=str, nargs="*", default=[], help="With --data: more models or adapters, to put beside MODEL.")
    parser.usage = "%(prog)s [MODEL ...] (--data FILE | --tasks NAMES) [options]"


def run(args: Namespace) -> None:
    for name in ("batch_size", "limit", "max_new_tokens"):
        if args[name] is not None and args[name] < 1:
            raise LitModelError(f"{name} must be 1 or more, not {args[name]}.")
    if (args.data is None) == (args.tasks is None):
        kinds = "--data FILE, or lm-eval's, as in --tasks piqa,winogrande (`lm-eval ls tasks` lists them)"
        raise LitModelError(f"Name the tasks to score, in one way: your own rows, as in {kinds}.")
    needs, unused = ("--data", _ONLY_FOR_DATA) if args.data is None else ("--tasks", tasks.OPTIONS)
    if given := [name for name in unused if args[name] is not None and args[name] is not False]:
        raise LitModelError(f"--{given[0]} is for {needs}. Leave it out.")
    if args.data is None:
        tasks.run(args)
    else:
        _score_rows(args)


def _score_rows(args: Namespace) -> None:
    # Whatever is wrong with the request comes out before any weights are loaded.
    given = [args.metric] if isinstance(args.metric, str) else args.metric or []
    asked = find_metrics(given, "metric", also=("loss",))
    rows = _read_rows(args)
    del rows[args.limit or len(rows) :]
    metrics = list(dict.fromkeys(asked)) or _default_metrics(rows)
    on_replies = [metric for metric in metrics if metric != "loss"]
    if needs_gold := [metric for metric in metrics if isinstance(metric, str)]:
        rows[:] = with_gold(rows, rows.name, needs_gold[0])
    task = Task(rows, rows.name, on_replies) if on_replies else None
    contenders = _contenders(args)
    for each in contenders.values():
        open_model(each.model, each.adapter, each.revision)
    folder = ResultsFolder(Path(args.out_dir))

    models = [report.Scored(name, arguments_for(LLM.load, each)) for name, each in contenders.items()]
    try:
        for scored, each in zip(models, contenders.values(), strict=True):
            _score(scored, options.load(each), rows, task, "loss" in metrics, args)
    except LitModelError as error:  # the replies took the time, so they are kept
        kept = f" The replies so far are in {folder.path}." if _write(folder, models, rows, task) else ""
        raise LitModelError(f"{str(error).rstrip('.')}.{kept}") from error
    try:
        _write(folder, models, rows, task)
    finally:  # a full disk should not cost the scores, nor a closed pipe the files
        print(f"{len(rows):,} rows of {rows.name}. Brackets hold 95% intervals.\n\n{report.tables(models, task)}")


def _read_rows(args: Namespace) -> Rows:
    """Without --columns: by those that a result was trained with, if its run is beside it and the file has them."""
    results = [args.adapter or args.model, *(args.adapters or {}).values(), *args.others]
    if args.columns is None and (trained := next(filter(None, map(_columns_of_run, results)), None)):
        with suppress(NoSuchColumn):
            rows = Rows(args.data, trained, args.encoding, "score")
            print(f"The columns are those of training: {json.dumps(trained, ensure_ascii=False)}", file=sys.stderr)
            return rows
    return Rows(args.data, args.columns, args.encoding, "score")


def _columns_of_run(result: str) -> dict[str, str] | None:
    with suppress(OSError, yaml.YAMLError, AttributeError):
        run = Path(result).expanduser().resolve().parent
        return {str(k): str(v) for k, v in yaml.safe_load(settings_file(run).read_bytes()).get("columns").items()}
    return None


def _default_metrics(rows: Rows) -> list[Metric]:
    if not all(isinstance(row, Question) for row in rows):  # plain text has only a loss
        return ["loss"]
    golds = [answer_in(row.gold) for row in rows if isinstance(row, Question) and row.gold]
    are_json = golds and all(gold.startswith(("{", "[", "```")) and is_json(gold) for gold in golds)
    return ["json_match", "exact_match", "loss"] if are_json else ["exact_match", "contains", "loss"]


def _contenders(args: Namespace) -> dict[str, Namespace]:
    """The options that load each model, by its name. They are loaded one at a time, each as it would run alone."""
    adapters, found = args.adapters or {}, {}
    if args.adapter_name is not None and args.adapter_name not in adapters:
        raise LitModelError(f"--adapters has none named {args.adapter_name!r}.")
    if args.adapter_name is None:
        chosen = [(args.adapter or args.model, args.model, args.adapter)]
        chosen += [(name, args.model, adapter) for name, adapter in adapters.items()]
    else:
        chosen = [(args.adapter_name, args.model, adapters[args.adapter_name])]
    for name, model, adapter in [*chosen, *((other, other, None) for other in args.others)]:
        if name in found:
            raise LitModelError(f"{name} is given twice.")
        found[name] = own = deepcopy(args)
        own.model, own.adapter, own.adapters = model, adapter, None
        own.revision = args.revision if model == args.model else None
    return found


def _score(scored: report.Scored, llm: LLM, rows: Rows, task: Task | None, with_loss: bool, args: Namespace) -> None:
    tokenizer, frontend = llm.tokenizer, llm.frontend
    tokenizer.chat_template = tokenizer.chat_template or choose_template(rows, tokenizer, args.sys_prompt)
    if args.sys_prompt is not None:
        tokenizer.chat_template = tokenizer.chat_format.with_sys_prompt(args.sys_prompt)
    if task:
        prompts = task.prompts(tokenizer, llm.max_seq_length)
        # A metric of the user's may look for a short gold answer at the end of a long reply.
        length = args.max_new_tokens or task.reply_length(tokenizer, at_least=256 if task.has_own_metrics else 48)
        scored.settings["max_new_tokens"] = length
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
            bar = progress.add_task("Generating", total=len(prompts))

            def answer(some: list[PromptRow]) -> None:
                advance = partial(progress.advance, bar)
                scored.replies += greedy_replies(frontend, some, length, args.batch_size, advance)
                scored.answers = task.answers(scored.replies, tokenizer)

            if task.has_own_metrics and len(prompts) > 16 * _ROWS_TO_TRY:
                answer(prompts[:_ROWS_TO_TRY])
                task.try_metrics(prompts[:_ROWS_TO_TRY], scored.replies)
            answer(prompts[len(scored.replies) :])
        scored.scores = task.score(prompts, scored.replies, tokenizer)
    if with_loss:
        scored.scores["loss"] = loss_on(rows, frontend)


def _write(folder: ResultsFolder, models: list[report.Scored], rows: Rows, task: Task | None) -> bool:
    """Whatever there is. Returns whether that was anything."""
    files = {}
    if all(model.scores and model.scores.keys() == models[0].scores.keys() for model in models):
        content = {"data": rows.name, "rows": len(rows)} | report.results(models, task)
        files["results.json"] = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    for number, model in enumerate(models, start=1):
        if task and model.replies:
            files["replies.jsonl" if number == 1 else f"replies-{number}.jsonl"] = report.replies_file(model, task)
    if files:
        folder.write(files)
    return bool(files)
