"""Write a grammar in Lark's syntax, as llguidance reads it.

Each method returns an expression. `a b` is one after the other, `a | b` is either, and `a?` and `a*` are as in a regex.
A terminal is a regex with a name. There, `a & b` matches what both do, and `~a` what `a` does not.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from litmodel.tokenizer.schema import rewrite

ANY_TEXT = "/(?s:.*)/"
_NOTHING = "/[^\\s\\S]/"


class Lark:
    """`tokens` are the markers that a grammar has to name by their ids."""

    def __init__(self, tokens: dict[str, int]) -> None:
        self.schemas: dict[str, Any] = {}  # the JSON schemas that the rules refer to, by name
        self._tokens = tokens
        self._lines: list[str] = []
        self._names: dict[str, str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def marker(self, text: str) -> str:
        """A text of the format's own, which may be a token."""
        return f"<[{self._tokens[text]}]>" if text in self._tokens else literal(text)

    def json(self, schema: Any, root: Any = None) -> str:
        """JSON that fits a schema. If that is part of another, its references point into `root`."""
        if root is not None and '"$ref"' in json.dumps(schema):
            root = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
            schema = rewrite(schema | {"$defs": {"root": root}}, _with_ref_moved)
        self.schemas[name := f"json{len(self.schemas)}"] = schema
        return f"@{name}"

    def text_then(self, text: str, end: str) -> str:
        """What the terminal expression `text` matches, and then a marker.

        The text is not kept from spelling out a marker. Together with a string's length, that can be more work than
        llguidance allows. Such a call cannot be read, and so ends with an error.
        """
        if end in self._tokens:
            return f"{self.terminal(text)} {self.marker(end)}"
        # The lexer never goes back, so on its own the text would take in the marker. A lazy rule ends at the first.
        return self._define("text", f"{text} {end}", lambda: f"({text}) {literal(end)}", "[lazy]")

    def terminal(self, expression: str) -> str:
        return self._define("TEXT", expression, lambda: expression)

    def rule(self, expression: str) -> str:
        return self._define("rule", expression, lambda: expression)

    def recursive_rule(self, key: Any, make: Callable[[], str]) -> str:
        """The rule for `key`. It is named before it is made, so `make` may ask for it again."""
        return self._define("value", repr(key), make)

    def _define(self, kind: str, key: str, make: Callable[[], str], options: str = "") -> str:
        if (key := f"{kind} {key}") not in self._names:
            self._names[key] = name = f"{kind}{len(self._names)}"
            self._lines.append(f"{name}{options}: {make() or literal('')}")
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    escaped = {"/": "\\/", "\n": "\\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda found: escaped.get(found[0], found[0]), pattern) + "/"


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices) or _NOTHING})"


def without(texts: Iterable[str]) -> str:
    """For a terminal: any text that holds none of these."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} {either(map(literal, texts))} {ANY_TEXT})"


def _with_ref_moved(schema: dict[str, Any]) -> dict[str, Any]:
    ref = schema.get("$ref")
    is_path = isinstance(ref, str) and ref.split("/")[0] == "#"
    return schema | {"$ref": f"#/$defs/root{schema['$ref'][1:]}"} if is_path else schema
