"""The `litmodel` command. Only the chosen command's module is imported, so `litmodel --help` answers at once."""

import io
import os
import sys
import warnings
from importlib import import_module
from typing import Any

from litmodel.errors import LitModelError
from litmodel.methods import SUMMARIES

# name -> (module, summary). The module has `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "generate": ("generate", "Complete a prompt."),
    "chat": ("chat", "Talk with a model."),
    "download": ("download", "Fetch a model from the Hugging Face Hub, for use offline."),
    "serve": ("serve", "Put a model and its adapters behind OpenAI's HTTP API."),
    "evaluate": ("evaluate", "Score models on rows of your own, or on lm-eval tasks."),
    **{f"finetune_{method}": ("finetune", summary) for method, summary in SUMMARIES.items()},
    "finetune_full": ("finetune", "Train all of a model's weights."),
    "pretrain": ("pretrain", "Train a model on plain text, from random weights or from a checkpoint."),
    "compare": ("compare", "Show how training runs differ, and plot their losses."),
    "compare_caches": ("compare_caches", "Measure the quality, size and speed of KV cache policies and dtypes."),
    "merge_lora": ("merge_lora", "Fold a LoRA adapter into its base, and save a Hugging Face model."),
    "quantize": ("quantize", "Save a model in int8 or int4."),
    "export": ("export", "Save a model as a GGUF file, for llama.cpp and Ollama."),
    "profile": ("profile", "Show which kernels ran, why the others did not, and where the time went."),
    "kernels": ("kernels", "Check, compile or time the kernels."),
}

# Completes commands and flags in bash and zsh, without starting Python. Anything else completes as a file name.
_COMPLETION = """\
if [ -n "$ZSH_VERSION" ]; then autoload -U +X bashcompinit && bashcompinit; fi
_litmodel() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} choices=
  if [ "$COMP_CWORD" = 1 ]; then
    choices="{commands} --help --version"
  elif [[ $word == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{cases}
    esac
  fi
  COMPREPLY=($(compgen -W "$choices" -- "$word"))
}}
complete -o default -F _litmodel litmodel"""


def main(argv: list[str] | None = None) -> int:
    """Run a command. Results go to stdout; progress, figures and errors go to stderr."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        # A model can write any character. A terminal shows what it can; a file or a pipe gets them all.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            warnings.filterwarnings("default", module="litmodel")
            _dispatch(name, arguments)
            print(end="", flush=True)  # a write that fails must fail here, not at exit
    except LitModelError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # `| head` has seen enough
        _discard_stdout()
        return 141
    except OSError as error:  # a full disk, say
        try:
            print(end="", flush=True)
            where = f": {error.filename}" if error.filename else ""
        except OSError:
            _discard_stdout()
            where = ", while writing to stdout"
        print(f"error: {error.strerror or error}{where}.", file=sys.stderr)
        return 1
    return 0


def _discard_stdout() -> None:
    """Or Python would complain again when it flushed stdout at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(name: str, arguments: list[str]) -> None:
    if name in ("-h", "--help"):
        commands = "\n".join(f"  {name:<21}{summary}" for name, (_, summary) in COMMANDS.items())
        print(f"usage: litmodel COMMAND [options]\n\n{commands}\n\n`litmodel COMMAND --help` lists its options.")
        print("`litmodel --version` gives the version, and `litmodel --completion` a script for bash or zsh.")
    elif name == "--version":
        from importlib.metadata import version

        print(f"litmodel {version('litmodel')}")
    elif name == "--completion":
        cases = [f'      {name}) choices="{" ".join(_open(name)[1].flags())}" ;;' for name in COMMANDS]
        print(_COMPLETION.format(commands=" ".join(COMMANDS), cases="\n".join(cases)))
    elif name in COMMANDS:
        command, parser = _open(name)
        command.run(parser.read(arguments))
    else:
        raise LitModelError(f"{name!r} is not a command. The commands are: {', '.join(COMMANDS)}.")


def _open(name: str) -> tuple[Any, Any]:
    """A command's module, and its parser."""
    from litmodel.cli.parser import Parser

    module, summary = COMMANDS[name]
    command, parser = import_module(f"litmodel.cli.{module}"), Parser(name, summary)
    command.add_arguments(parser)
    return command, parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"note: {message}", file=sys.stderr)
