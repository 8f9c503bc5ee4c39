"""litmodel compare_caches"""

import sys
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from jsonargparse import Namespace

from litmodel.api import LLM
from litmodel.caches import POLICIES
from litmodel.cli import options
from litmodel.cli.parser import Parser, Repeatable, arguments_for
from litmodel.files import read_text, write_json, writing
from litmodel.workbench import cache_report
from litmodel.workbench.cache_quality import choose_settings, compare_caches


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    about = "sinks, h2o, snapkv or FILE.py:NAME. Your own run beside all three, unless you name some of those too."
    add("--cache", action=Repeatable, help=f"{about} '[]' is none at all.")
    add("--cache_budget", action=Repeatable, help="Tokens a head. By default, 1/8, 1/4 and 1/2 of --length.")
    add("--kv_dtype", action=Repeatable, help="bf16, fp16 or int8. Each is measured with no policy.")
    add("--text", type=str, help="A text file to measure on. By default, the prose of Python's own help.")
    add("--length", type=int, default=1024, help="How many tokens the text, and each prompt with its reply, has.")
    add("--n_pass_keys", type=int, default=5, help="How many prompts hide a number to find, each at another depth.")
    add("--seed", type=int, default=0, help="For those numbers.")
    add("--out_dir", type=str, default="out/compare_caches", help="Where results.json and plot.png go, over any there.")
    options.add_loading(parser, many_adapters=False, one_cache=False)
    parser.epilog = "--cache, --cache_budget and --kv_dtype each take several: repeat the flag, or write 128,256."


def run(args: Namespace) -> None:
    caches, dtypes = _as_list(args.cache), _as_list(args.kv_dtype)
    if args.cache is None or (caches and all(":" in each for each in caches)):
        caches = [*POLICIES, *caches]
    budgets: list[Any] = [int(each) if each.isdecimal() else each for each in _as_list(args.cache_budget)]
    choose_settings(caches, budgets, dtypes, args.length)  # now, so that a slip does not wait for the model to load
    text = None if args.text is None else read_text(Path(args.text).expanduser())
    with writing(out_dir := Path(args.out_dir).expanduser()):
        out_dir.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=out_dir).close()
    if not (can_plot := find_spec("matplotlib") is not None):
        warnings.warn('There will be no plot, as that needs matplotlib: pip install "litmodel[plot]"', stacklevel=1)

    lists: dict[str, Any] = {"cache": caches, "cache_budget": budgets, "kv_dtype": dtypes}
    loading = {name: value for name, value in arguments_for(LLM.load, args).items() if name not in lists}
    llm = LLM.load(args.model, **loading)
    comparison = compare_caches(
        llm, **lists, text=text, length=args.length, n_pass_keys=args.n_pass_keys, seed=args.seed
    )

    config = loading | {name: args[name] for name in ("model", "text", "seed")}
    config |= {"device": str(llm.model.device), "dtype": str(llm.model.dtype)}
    results, picture = out_dir / "results.json", out_dir / "plot.png"
    try:
        with writing(out_dir):
            write_json(results, asdict(comparison) | {"config": config})
            picture.unlink(missing_ok=True)  # an earlier run's would pass for this one's
            if can_plot:
                cache_report.plot(comparison, picture, args.model)
    finally:  # a full disk should not cost the table, nor a closed pipe the files
        print(cache_report.table(comparison))
    if 2 * sum(found := comparison.rows[0].found) <= len(found):
        warnings.warn("Even the full cache misses half of the pass keys or more, so they say little.", stacklevel=1)
    print(f"Wrote {results}" + f" and {picture}" * can_plot, file=sys.stderr)


def _as_list(given: Any) -> list[str]:
    """The values of a flag that may be repeated, and may have several each time: `a,b` or `[a, b]`."""
    texts = map(str, given if isinstance(given, list) else [] if given is None else [given])
    parts = (part.strip(" '\"") for text in texts for part in text.removeprefix("[").removesuffix("]").split(","))
    return [part for part in parts if part]
