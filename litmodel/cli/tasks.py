"""litmodel evaluate --tasks: on lm-eval's tasks."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from jsonargparse import Namespace

from litmodel.api import LLM
from litmodel.cli import options
from litmodel.cli.parser import Parser, arguments_for
from litmodel.cli.results import ResultsFolder
from litmodel.errors import LitModelError

OPTIONS = ("include_path", "num_fewshot", "apply_chat_template", "confirm_run_unsafe_code", "seed")
_SEEDS = ("random_seed", "numpy_random_seed", "torch_random_seed", "fewshot_random_seed")


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--tasks", type=str | list[str], help="lm-eval tasks, groups or patterns, such as piqa,arc_*.")
    add("--include_path", type=str, help="A folder of your own task files.")
    add("--num_fewshot", type=int, help="Solved examples to put before each question. By default, as the task says.")
    add("--apply_chat_template", type=bool, default=False, help="Put the questions in the model's chat template.")
    add("--confirm_run_unsafe_code", type=bool, default=False, help="Allow tasks that run the code the model writes.")
    add("--seed", type=int, help="For the choice of solved examples, and for sampling. By default, lm-eval's seeds.")


def run(args: Namespace) -> None:
    patterns = _check(args)
    from litmodel.evaluate import EngineLM, Tasks  # here, as --help must work without lm-eval

    with redirect_stdout(sys.stderr):  # lm-eval prints some of its progress
        tasks = Tasks(patterns, None if args.include_path is None else Path(args.include_path).expanduser())
        for name, task in tasks.loaded["tasks"].items():
            if getattr(task, "MULTIMODAL", False):
                raise LitModelError(f"{name} needs images or sound, and litmodel's models read only text.")
            if getattr(task, "UNSAFE_CODE", False) and not args.confirm_run_unsafe_code:
                raise LitModelError(f"{name} runs code that the model writes. To allow it: --confirm_run_unsafe_code")
        folder = ResultsFolder(Path(args.out_dir))
        llm = options.load(args)
        results = _evaluate(EngineLM(llm, batch_size=args.batch_size, adapter_name=args.adapter_name), tasks, args)

    loading = arguments_for(LLM.load, args) | {"adapter_name": args.adapter_name}
    results["config"] |= {"model": args.model, "model_args": loading, "model_dtype": str(llm.model.dtype)}
    results["config"] |= {"device": str(llm.model.device), "apply_chat_template": args.apply_chat_template}
    _report(results, folder)


def _check(args: Namespace) -> list[str]:
    """The names in --tasks, once all that can be checked without lm-eval has been."""
    if args.others:
        raise LitModelError("--tasks scores one model at a time. Only --data puts several side by side.")
    if args.num_fewshot is not None and args.num_fewshot < 0:
        raise LitModelError(f"num_fewshot must be 0 or more, not {args.num_fewshot}.")
    if args.seed is not None and not 0 <= args.seed < 2**32:  # NumPy's range
        raise LitModelError(f"seed must be from 0 to {2**32 - 1}, not {args.seed}.")
    if args.adapters and args.adapter_name is None:
        raise LitModelError("Choose one of --adapters with --adapter_name, or leave them out to score the base model.")
    names = args.tasks.split(",") if isinstance(args.tasks, str) else args.tasks or []
    if not (names := [name.strip() for name in names if name.strip()]):
        raise LitModelError("Name the tasks to score, as in --tasks piqa,winogrande. `lm-eval ls tasks` lists them.")
    return names


def _evaluate(model: Any, tasks: Any, args: Namespace) -> Any:
    from lm_eval import simple_evaluate

    names = ("batch_size", "limit", "num_fewshot", "apply_chat_template", "confirm_run_unsafe_code")
    settings = {name: args[name] for name in names} | ({} if args.seed is None else dict.fromkeys(_SEEDS, args.seed))
    try:
        return simple_evaluate(model, tasks=tasks.names, task_manager=tasks, log_samples=False, **settings)
    except (AssertionError, ValueError, TemplateError) as error:  # how lm-eval refuses a task or its data
        raise LitModelError(f"lm-eval could not run the tasks: {type(error).__name__}: {error}") from error


def _report(results: dict[str, Any], folder: ResultsFolder) -> None:
    from lm_eval.utils import handle_non_serializable, make_table

    try:
        folder.write({"results.json": json.dumps(results, indent=2, default=handle_non_serializable) + "\n"})
    finally:  # a full disk should not cost the scores, nor a closed pipe the file
        print(make_table(results))
        if results.get("groups"):
            print(make_table(results, "groups"))
