"""The argument parser that every command shares. Flags and their help come from the Python signatures."""

import inspect
import re
from argparse import SUPPRESS, Action
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, Namespace

from litmodel.errors import LitModelError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Parser(ArgumentParser):
    def __init__(self, name: str, summary: str) -> None:
        super().__init__(prog=f"litmodel {name}", description=summary, allow_abbrev=False, usage="%(prog)s [options]")
        self.command = name
        self.add_argument("--config", action="config", help="A YAML file of options. Flags after it override it.")

    def add_model(self, about: str = "A folder or a Hub id.") -> None:
        self.usage = "%(prog)s [MODEL] [options]"
        self.add_argument("model", type=str, nargs="?", default=DEFAULT_MODEL, help=about)

    def _get_values(self, action: Action, arg_strings: list[str]) -> Any:
        # argparse would give an absent MODEL its default, and so overwrite the one that --config named.
        absent = not action.option_strings and not arg_strings
        return SUPPRESS if absent else super()._get_values(action, arg_strings)

    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings if flag.startswith("--")]

    def read(self, arguments: list[str]) -> Namespace:
        """Parse. A true-or-false flag may stand alone, so `--raw` is `--raw true`."""
        defaults, flags, spelled = self.get_defaults(), self.flags(), []
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
            flag = argument.split("=")[0]
            if flag.startswith("--") and " " not in flag and flag != "--" and not _is_known(flag, flags):
                guess = get_close_matches(flag, flags, n=1)
                self.error(f"{flag} is not an option." + (f" Did you mean {guess[0]}?" if guess else ""))
            is_switch = argument in flags and isinstance(defaults.get(argument[2:]), bool)
            spelled.append(f"{argument}=true" if is_switch and following.lower() not in ("true", "false") else argument)
        args = self.parse_args(spelled)
        args.command = self.command
        return args

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        cause = " ".join(message.split()).rstrip(".")
        if wrong := re.search(r'key "(.+?)":.*?Expected a <class \'(\w+)\'>.*value: (.*)', cause):
            kinds = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
            cause = f"{wrong[1]} must be {kinds.get(wrong[2], wrong[2])}, not {wrong[3]}"
        raise LitModelError(f"{cause}{'' if cause.endswith('?') else '.'} See `{self.prog} --help`.")


def _is_known(flag: str, flags: list[str]) -> bool:
    return flag.rstrip("+") in flags or flag.startswith(("--columns.", "--adapters."))  # one key of a mapping


def arguments_for(function: Callable[..., Any], args: Namespace) -> dict[str, Any]:
    """Those of the parsed options that `function` takes."""
    return {name: args[name] for name in inspect.signature(function).parameters if name in args}
