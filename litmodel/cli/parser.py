"""The argument parser that every command shares. Flags and their help come from the Python signatures."""

import inspect
import re
from argparse import SUPPRESS, Action
from collections.abc import Callable
from contextlib import chdir, suppress
from difflib import get_close_matches
from functools import wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NoReturn, Union, get_args, get_origin

import yaml
from jsonargparse import ArgumentParser, DefaultHelpFormatter, Namespace, get_loader

from litmodel.config import DEFAULT_MODEL
from litmodel.errors import LitModelError
from litmodel.files import read_text

_FLAG = re.compile(r"-h|--\w\S*")
_CLASS_PATHS = ("--optimizer", "--lr_scheduler")
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text in quotes",
    dict: """a mapping such as '{"a": "b"}'""",
    list: """a list such as '["a", "b"]'""",
}


class _Help(DefaultHelpFormatter):
    def _get_help_string(self, action: Action) -> str:
        """No Python types, and no "default: null": the text says what leaving an option out means."""
        if action.dest.endswith("print_config"):
            return "Print the options as a YAML file for --config, and exit."
        shown = action.default not in (None, SUPPRESS, [])
        return (action.help or "") + (" (default: %(default)s)" if shown else "")


class Repeatable(Action):
    """Like argparse's "append", but --config may have given one value that is not in a list."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        earlier = [] if args.get(self.dest) is None else args[self.dest]
        args[self.dest] = [*earlier, value] if isinstance(earlier, list) else [earlier, value]


class _ClassPath(Action):
    """Gathers a class and its arguments into jsonargparse's `class_path` and `init_args`, but imports nothing."""

    def __call__(self, parser: Any, args: Any, text: Any, flag: str | None = None) -> None:
        earlier = _as_class_spec(args.get(self.dest))
        try:
            given = _as_class_spec(get_loader("yaml")(text) if text.startswith("{") or text == "null" else text)
        except yaml.YAMLError:
            parser.error(f"{self.dest} is not valid YAML: {text}")
        if given and given.get("class_path", earlier.get("class_path")) == earlier.get("class_path"):
            with suppress(TypeError):  # what is no mapping is refused by its reader
                init_args = {**(earlier.get("init_args") or {}), **given.get("init_args", {})}
                given = earlier | given | {"init_args": init_args}
        args[self.dest] = given or None  # another class starts with no arguments


def _as_class_spec(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {} if value is None else {"class_path": value}


class Parser(ArgumentParser):
    def __init__(self, name: str, summary: str) -> None:
        super().__init__(prog=f"litmodel {name}", description=summary, allow_abbrev=False, usage="%(prog)s [options]")
        self.command, self.formatter_class = name, _Help
        self.add_argument("--config", action="config", help="A YAML file of options. Flags after it override it.")

    def add_model(self, about: str = "A folder or a Hub id.") -> None:
        self.usage = "%(prog)s [MODEL] [options]"
        self.add_argument("model", type=str, nargs="?", default=DEFAULT_MODEL, help=about)

    def add_class_path(self, flag: str, about: str, example: str) -> None:
        how = f"A class: its import path, or FILE.py:NAME. Its arguments follow it, such as {flag}.{example}."
        self.add_argument(flag, action=_ClassPath, metavar="CLASS", help=f"{how} {about}")

    def add_model_class(self) -> None:
        self.add_argument("--model_class", type=str, help="FILE.py:NAME, your own subclass of GPT. The file is run.")
        about = """Values for the fields that it adds to Config, such as '{"slope": 0.5}'."""
        self.add_argument("--model_config", type=dict[str, Any], help=about)

    def _get_values(self, action: Action, arg_strings: list[str]) -> Any:
        # argparse would give an absent MODEL its default, and so overwrite the one that --config named.
        absent = not action.option_strings and not arg_strings
        return SUPPRESS if absent else super()._get_values(action, arg_strings)

    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings if flag.startswith("--")]

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        """A --config file is Unicode whatever the locale (PowerShell's `>` writes UTF-16), and may be empty."""
        text = read_text(Path(path).expanduser())
        with suppress(yaml.YAMLError, RecursionError):  # jsonargparse says what is wrong with such a file
            if key := _repeated_key(yaml.compose(text, yaml.SafeLoader)):
                self.error(f"{path}, line {key.start_mark.line + 1}: {key.value} is given twice. Keep one")
        is_empty = not re.search(r"^\s*[^#\s]", text, re.MULTILINE)
        with chdir(Path(path).expanduser().parent):  # a file that it names, such as a shape, is found from there
            return self.parse_string("{}" if is_empty else text, str(path), *args, **kwargs)

    def read(self, arguments: list[str]) -> Namespace:
        defaults = self.get_defaults()
        for action in self._actions:
            _explain_wrong_types(action, self.error)
        args = self.parse_args(self._nest_init_args(self._keep_repeats(self._spell_out(arguments, defaults))))
        for action in self._actions:  # jsonargparse lets a file's null through, whatever the type
            may_be_null = NoneType in get_args(getattr(action, "_typehint", None))
            if defaults.get(action.dest) is not None and args.get(action.dest) is None and not may_be_null:
                self.error(f"{action.dest} has no value. Give it one, or leave it out.")
        args.command = self.command
        return args

    def _spell_out(self, arguments: list[str], defaults: Namespace) -> list[str]:
        """A switch may stand alone, so `--raw` is `--raw true`; and a value may start with a dash: `--stop ---`."""
        flags = self.flags()
        rest, spelled = list(arguments), []
        while rest:
            argument = rest.pop(0)
            following = rest[0] if rest else ""
            flag = argument.split("=")[0]
            if _FLAG.fullmatch(flag) and flag != "-h" and _whole_of(flag) not in flags:
                self.error(f"{flag} is not an option. {self._hint_for(flag)}")
            if argument in flags and isinstance(defaults.get(argument[2:]), bool):
                argument += "" if following.lower() in ("true", "false") else "=true"
            elif argument in flags and following.startswith("-") and not _FLAG.fullmatch(following.split("=")[0]):
                argument += f"={rest.pop(0)}"
            spelled.append(argument)
        return spelled

    def _hint_for(self, typed: str) -> str:
        name = typed[2:].replace("-", "_")
        if any(action.dest == name for action in self._actions if not action.option_strings):
            return f"Give {name.upper()} straight after the command, with no flag."
        if (whole := get_close_matches(typed.partition(".")[0], _CLASS_PATHS, 1, 0.8)) and whole[0] in self.flags():
            return f"Did you mean {whole[0]}{''.join(typed.partition('.')[1:])}?"
        # --train is only a group of flags, and --reward+ only another way to write one.
        groups = {flag.partition(".")[0] for flag in self.flags() if "." in flag}
        flags = sorted((flag for flag in self.flags() if flag not in groups and not flag.endswith("+")), key=len)
        guesses = [flag for flag in flags if re.search(rf"[-._]{re.escape(name)}(?![^._])", flag)]  # whole words
        guesses += [flag for flag in flags if re.search(rf"[-._]{re.escape(name)}", flag)]
        spellings = {flag.rpartition(".")[2].lstrip("-"): flag for flag in flags} | {flag[2:]: flag for flag in flags}
        guesses += [spellings[close] for close in get_close_matches(name, spellings, n=1)]
        return f"Did you mean {guesses[0]}?" if guesses else ""

    def _keep_repeats(self, arguments: list[str]) -> list[str]:
        """argparse would keep only the last value of a flag. Texts join a list if it takes one; others are refused."""
        action_of = {flag: action for action in self._actions for flag in action.option_strings}
        first_value: dict[str, str] = {}
        kept = list(arguments)
        for index, argument in enumerate(arguments):
            flag, equals, value = argument.partition("=")
            if not _FLAG.fullmatch(flag) or flag == "--config" or isinstance(action_of.get(flag), Repeatable):
                continue
            value = value if equals else "".join(arguments[index + 1 : index + 2])
            # `--columns.prompt Q` and `--reward+ f` each set a part of what the bare flag would replace.
            earlier = [name for name in first_value if flag in (name, _whole_of(name))]
            if earlier and not flag.endswith("+"):
                if _takes_texts(action_of.get(flag)):
                    kept[index] = argument.replace(flag, f"{flag}+", 1)  # jsonargparse's way to append
                elif earlier != [flag] or first_value[flag] != value:
                    self.error(_given_twice(flag, earlier[-1]))
            first_value.setdefault(flag, value)
        return kept

    def _nest_init_args(self, arguments: list[str]) -> list[str]:
        """`--optimizer.momentum 0.9` is short for `--optimizer '{init_args: {momentum: 0.9}}'`."""
        rest, nested = list(arguments), []
        while rest:
            flag, equals, text = (argument := rest.pop(0)).partition("=")
            whole, _, name = flag.partition(".")
            if whole in _CLASS_PATHS and name:
                if not equals and (not rest or _FLAG.fullmatch(rest[0])):
                    self.error(f"{flag} needs a value")
                value = text if equals else rest.pop(0)
                with suppress(yaml.YAMLError):  # then it is text
                    value = get_loader("yaml")(value)
                is_key = name in ("class_path", "init_args")
                spec = {name: value} if is_key else {"init_args": {name.removeprefix("init_args."): value}}
                argument = f"{whole}={yaml.safe_dump(spec, default_flow_style=True)}"
            nested.append(argument)
        return nested

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        cause = " ".join(message.split()).rstrip(".")
        raise LitModelError(f"{cause}{'' if cause.endswith('?') else '.'} See `{self.prog} --help`.")


def _explain_wrong_types(action: Any, fail: Callable[[str], NoReturn]) -> None:
    """jsonargparse would list each Python type that it tried. Say what the option takes instead."""
    hint = getattr(action, "_typehint", None)
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    kinds = [_KINDS[kind] for choice in choices if (kind := get_origin(choice) or choice) in _KINDS]
    if not kinds:
        return
    check = action._check_type

    @wraps(check)
    def checked(value: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return check(value, *args, **kwargs)
        except TypeError:
            fail(f"{action.dest} must be {' or '.join(kinds)}, not {value}")

    action._check_type = checked


def _takes_texts(action: Action | None) -> bool:
    hint = getattr(action, "_typehint", None)
    return list[str] in (hint, *get_args(hint))


def _given_twice(flag: str, earlier: str) -> str:
    if earlier != flag:
        return f"{flag} would undo the {earlier} before it. Put {flag} first"
    of_files = ", with a folder or a pattern such as 'rows/*.jsonl'" * (flag in ("--data", "--val_data", "--prompts"))
    return f"{flag} is given twice, and one value would be lost. Give it once{of_files}"


def _repeated_key(node: yaml.Node | None) -> yaml.Node | None:
    """YAML's readers keep the last value of a key that comes twice, and say nothing."""
    seen = []
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if repeated := key if key.value in seen else _repeated_key(value):
            return repeated
        seen.append(key.value)
    return None


def _whole_of(flag: str) -> str:
    """A flag may also set one key of a mapping, or add to a list. This is the flag for all of it."""
    start = flag.partition(".")[0]
    mappings = "--columns", "--adapters", "--chat_template_kwargs", "--model_config", *_CLASS_PATHS
    return start if start in mappings else flag.rstrip("+")


def arguments_for(function: Callable[..., Any], args: Namespace) -> dict[str, Any]:
    """Those of the parsed options that `function` takes."""
    return {name: args[name] for name in inspect.signature(function).parameters if name in args}
