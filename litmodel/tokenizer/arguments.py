"""The three notations for a call's arguments. Each can `read` them from a reply, and give the `grammar` of them."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from litmodel.files import json_fault
from litmodel.tokenizer.cursor import Cursor, Reading
from litmodel.tokenizer.lark import ANY_TEXT, Lark, either, literal, regex, without
from litmodel.tokenizer.schema import Branch, Schema, admits, lists_its_properties, schema_of_property

_MAX_DEPTH = 50  # a call must fit within the depth that a conversation may have
_MAX_READINGS = 100  # of one call's arguments, each by another branch of their schema
_QUOTED = [rf"""{quote}(?:[^{quote}\\]|\\[\\'"ntrxuU])*+{quote}""" for quote in "'\""]
_NUMBER = r"[-\d][-+.e\d]*+(?!\w)"
_PRINTED_BY_PYTHON = re.compile(f"(?:{'|'.join([*_QUOTED, _NUMBER, 'True|False|None'])}|[][{{}},: \n])++")


class Json:
    """{"unit": "cm", "sizes": [1, 2]}"""

    markers: tuple[str, ...] = ()  # those of its texts that may be tokens

    def read(self, cursor: Cursor, schema: Any) -> Reading[Any]:
        return (yield from self._value(cursor, 0))

    def grammar(self, lark: Lark, schema: Any) -> str:
        return lark.json(schema)

    def _value(self, cursor: Cursor, depth: int) -> Reading[Any]:
        if depth > _MAX_DEPTH:
            raise ValueError("nested too deeply")
        yield from cursor.spaces()
        if (yield from cursor.accept("[")):
            return (yield from _separated(cursor, lambda: self._value(cursor, depth + 1), "]"))
        if (yield from cursor.accept("{")):
            return dict((yield from _separated(cursor, lambda: self._member(cursor, depth + 1), "}")))
        if (text := (yield from self._string(cursor))) is not None:
            return text
        return self._word((yield from cursor.until(*',[]{}<" \t\r\n')))

    def _member(self, cursor: Cursor, depth: int) -> Reading[tuple[str, Any]]:
        yield from cursor.spaces()
        key = yield from self._key(cursor)
        yield from cursor.spaces()
        yield from cursor.expect(":")
        return key, (yield from self._value(cursor, depth))

    def _key(self, cursor: Cursor) -> Reading[str]:
        if (key := (yield from self._string(cursor))) is None:
            raise ValueError("a key is missing")
        return key

    def _string(self, cursor: Cursor) -> Reading[str | None]:
        if not (yield from cursor.accept('"')):
            return None
        parts = [(yield from cursor.until('"', "\\"))]
        while (yield from cursor.accept("\\")):
            for escaped in '"\\':  # these two would otherwise be taken for the end, or for another escape
                if (yield from cursor.accept(escaped)):
                    break
            else:
                escaped = ""
            parts += "\\", escaped, (yield from cursor.until('"', "\\"))
        yield from cursor.expect('"')
        return loads(f'"{"".join(parts)}"')

    def _word(self, word: str) -> Any:
        return loads(word)


class GemmaJson(Json):
    """{sizes:[1,2],unit:<|"|>cm<|"|>}. Keys are bare and sorted, the quote is a token, and nothing is escaped."""

    quote = '<|"|>'
    markers = (quote,)
    _ends_key = ":", ",", "{", "}", quote

    def grammar(self, lark: Lark, schema: Any) -> str:
        return self._grammar_of(lark, Schema(schema), schema)

    def _grammar_of(self, lark: Lark, whole: Schema, part: Any) -> str:
        def value(inner: Any) -> str:
            return self._grammar_of(lark, whole, inner)

        def member(key: str, inner: Any) -> str:
            return f'{key} ":" {value(inner)}'

        def of_branch(branch: Branch) -> str:
            kind = branch["type"]
            if kind == "string":
                return f"{lark.marker(self.quote)} {lark.text_then(_text(branch), self.quote)}"
            if kind in ("array", "object") and "enum" in branch:
                return either(value(_schema_of(each)) for each in branch["enum"])
            if kind == "array":
                return f'"[" {_items(branch, value)} "]"'
            if kind == "object":
                any_key = f'/[^\\s"](?s:.*)/ & {without(self._ends_key)}'
                return f'"{{" {_members(lark, branch, member, any_key, literal(","), order=str.lower)} "}}"'
            return '("null" | "None")' if kind == "null" else lark.json(branch, whole.root)

        return lark.recursive_rule((id(whole.root), part), lambda: either(map(of_branch, whole.branches(part))))

    def _key(self, cursor: Cursor) -> Reading[str]:
        key = yield from self._string(cursor)
        return (yield from cursor.until(*self._ends_key)).rstrip() if key is None else key

    def _string(self, cursor: Cursor) -> Reading[str | None]:
        if not (yield from cursor.accept(self.quote)):
            return (yield from super()._string(cursor))
        text = yield from cursor.until(self.quote)
        yield from cursor.expect(self.quote)
        return text

    def _word(self, word: str) -> Any:
        return None if word == "None" else loads(word)  # the first templates write null so


@dataclass(frozen=True)
class Tagged:
    """One argument after another, each within tags. A string is bare text, and any other value is JSON.

    So the text does not say whether 1 is a number or a string, and the tool's schema has to.
    """

    key: tuple[str, str]  # the tags around each
    value: tuple[str, str]
    followed_by: str  # what comes after the last argument
    padding: str = ""  # stands on both sides of a value, and is no part of it
    gaps: tuple[str, ...] = ("\n",)  # the white space that may follow a key or a value, outside their tags
    in_python: bool = False  # whether templates may write a value as Python prints it: True, None or ['a']

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(tag for tag in (*self.key, *self.value) if len(tag) > 1)

    def read(self, cursor: Cursor, schema: Any) -> Reading[Any]:
        texts: dict[str, str] = {}
        while (yield from cursor.accept(self.key[0])):
            key = yield from cursor.until(self.key[1], self.key[0], "\n")
            yield from cursor.expect(self.key[1])
            if self.value[0]:
                yield from cursor.spaces()
                yield from cursor.expect(self.value[0])
            if key in texts:
                raise ValueError("one of two values would be lost")
            texts[key] = (yield from self._read_text(cursor)).removeprefix(self.padding).removesuffix(self.padding)
        return self._typed(texts, schema)

    def _read_text(self, cursor: Cursor) -> Reading[str]:
        """A value, its closing tag, and the white space after that."""
        closes, parts = self.value[1], []
        is_padded = yield from cursor.sees(self.padding)
        while True:
            # The next key stops us too, or a value whose closing tag is missing would swallow the next.
            parts.append((yield from cursor.until(closes, self.key[0])))
            yield from cursor.expect(closes)
            gap = yield from cursor.spaces()
            # A value may be XML. If it is padded, then a tag with no padding is part of it, unless the call goes on.
            if not is_padded or parts[-1].endswith(self.padding):
                return "".join(parts)
            if (yield from cursor.sees(self.key[0])) or (yield from cursor.sees(self.followed_by)):
                return "".join(parts)
            parts.append(closes)
            cursor.unread(gap)

    def _typed(self, texts: dict[str, str], schema: Any) -> dict[str, Any]:
        """The schema may be a union of objects. The one that the most arguments fit gives the types."""
        whole, readings = Schema(schema), []
        judge = Schema(schema)  # a long value can use up all the steps that one of these allows
        for branch in _branches(whole, schema)[:_MAX_READINGS] or [{}]:
            allowed = {key: _branches(whole, schema_of_property(branch, key)) for key in texts}
            values = {key: self._value_of(text, allowed[key], judge) for key, text in texts.items()}
            n_wrong = sum(not judge.fits(allowed[key], value) for key, value in values.items())
            n_missing = sum(name not in texts for name in branch.get("required", ()))
            readings.append((n_wrong + n_missing, values))
        return min(readings, key=lambda reading: reading[0])[1]

    def _value_of(self, text: str, branches: list[Branch], judge: Schema) -> Any:
        """Where a string is allowed, the text is one, unless it spells a value of another type that fits."""
        may_be_string = any(branch["type"] == "string" for branch in branches)
        for read in [loads, _python_literal] if self.in_python or not may_be_string else [loads]:
            with suppress(ValueError):
                value = read(text.strip())
                is_other = text == text.strip() and not isinstance(value, str)
                # A model may also put quotes around a member of an enum. They go only if the text does not fit.
                is_likelier = is_other or not judge.fits(branches, text)
                if not may_be_string or (is_likelier and judge.fits(branches, value)):
                    return value
        return text

    def grammar(self, lark: Lark, schema: Any) -> str:
        whole, gap = Schema(schema), either(map(literal, self.gaps))

        def member(key: str, inner: Any) -> str:
            opens = f"{gap} {lark.marker(self.value[0])}" if self.value[0] else ""
            value = f"{opens} {literal(self.padding)} {self._grammar_of(lark, whole, inner)}"
            return f"{lark.marker(self.key[0])} {key} {lark.marker(self.key[1])} {value} {gap}"

        any_key = "/[^<>\\n]+/"
        objects = [branch for branch in whole.branches(schema) if branch["type"] == "object"]
        return either(_members(lark, branch, member, any_key) for branch in objects)

    def _grammar_of(self, lark: Lark, whole: Schema, part: Any) -> str:
        """A value, and its closing tag."""
        branches, end = whole.branches(part), self.padding + self.value[1]
        in_json = [branch for branch in branches if branch["type"] not in ("string", "null", "boolean")]
        words = [value for value in (True, False, None) if any(admits(branch, value) for branch in branches)]
        spellings = (json.dumps, repr) if self.in_python else (json.dumps,)
        texts = [literal(spell(value)) for value in words for spell in spellings]
        strings = [branch for branch in branches if branch["type"] == "string"]
        texts += map(_text, strings)
        if in_json and any("enum" not in branch for branch in strings):
            # The lexer never goes back, so it takes JSON for text, and a string's rules must not bar that.
            texts.append(_text({"pattern": r"^[-0-9\[{]"}))
        choices = [lark.text_then(text, end) for text in texts]  # in one terminal, llguidance would not limit its work
        if self.padding and any(admits(branch, "") for branch in strings):
            choices.append(lark.text_then(literal(""), self.value[1]))  # a model may pad an empty string only once
        if in_json:
            choices.append(f"{lark.json({'anyOf': in_json}, whole.root)} {lark.marker(end)}")
        return either(choices)


def loads(text: str) -> Any:
    """JSON that a client can be sent, and can send back."""
    try:
        value = json.loads(text, strict=False)  # models put real line breaks in strings
        json.dumps(value, allow_nan=False)  # it refuses NaN and 9e999
    except RecursionError as error:
        raise ValueError("nested too deeply") from error
    if fault := json_fault(value, _MAX_DEPTH):
        raise ValueError(f"it {fault}")
    return value


def _branches(whole: Schema, part: Any) -> list[Branch]:
    """A part of a schema that cannot be worked out says nothing, and the other parts still count."""
    try:
        return whole.branches(part)
    except (ValueError, RecursionError):
        return Schema(True).branches(True)


def _python_literal(text: str) -> Any:
    """A value that JSON has too, as Python prints it. Nothing is run."""
    is_word_or_holds_values = text in ("True", "False", "None") or text.startswith(("[", "{"))
    if not (is_word_or_holds_values and _PRINTED_BY_PYTHON.fullmatch(text)):  # Python warns about some other texts
        raise ValueError("not a value")
    try:
        value = ast.literal_eval(text)
        if loads(json.dumps(value)) == value:
            return value
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError("not a value") from error
    raise ValueError("it holds a tuple, or a key that is no string")


def _separated(cursor: Cursor, read_item: Callable[[], Reading[Any]], close: str) -> Reading[list[Any]]:
    """Items with commas between them, and the bracket that closes them."""
    items: list[Any] = []
    yield from cursor.spaces()
    while not (yield from cursor.accept(close)):
        if items:
            yield from cursor.expect(",")
        items.append((yield from read_item()))
        yield from cursor.spaces()
    return items


def _text(branch: Branch) -> str:
    """For a terminal: a bare string that fits a branch."""
    demands = []
    if "enum" in branch:
        demands.append(either(map(literal, branch["enum"])))
    if branch.keys() & {"minLength", "maxLength"}:
        demands.append(f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/")
    if "pattern" in branch:
        demands.append(_searching_for(branch["pattern"]))
    return f"({' & '.join(demands) or ANY_TEXT})"


def _searching_for(pattern: str) -> str:
    """A schema's pattern may match any part of a string, unless it has anchors. A terminal must match all of it."""
    before = "" if re.search(r"(?<![\[\\])\^", pattern) else ANY_TEXT
    after = "" if re.search(r"(?<!\\)\$", pattern) else ANY_TEXT
    return f"({before} {regex(f'(?:{pattern})')} {after})"


def _members(
    lark: Lark,
    branch: Branch,
    member: Callable[[str, Any], str],
    any_key: str,
    separator: str = "",
    order: Callable[[str], str] | None = None,
) -> str:
    """An object's members. Those that it names come in the schema's order, or sorted. Any others may come anywhere."""
    required = branch.get("required", [])
    names = list(dict.fromkeys([*branch.get("properties", ()), *required]))
    other_key = f"{any_key} & ~{either(map(literal, names))}"
    others = [
        member(lark.terminal(f"{other_key} & {_searching_for(pattern)}"), schema)
        for pattern, schema in branch.get("patternProperties", {}).items()
    ]
    unlisted = branch.get("additionalProperties", not (others or lists_its_properties(branch)))
    if unlisted is not False:
        others.append(member(lark.terminal(other_key), unlisted))
    other = lark.rule(either(others)) if others else ""
    more = f"({separator} {other})*" if others else ""

    # From the last name to the first, two rules for the members from there on. One is for when some other member
    # has come before them, and the other for when none has, so that no separator is due.
    later, first = more, f"({other} {more})?" if others else '""'
    for name in reversed(sorted(names, key=order) if order else names):
        if (schema := schema_of_property(branch, name)) is False and name not in required:
            continue
        this = lark.rule(member(literal(name), schema))
        choices = [f"{this} {later}"] + [first] * (name not in required)
        later = lark.rule(f"{more} ({separator} {this}){'' if name in required else '?'} {later}")
        first = lark.rule(either(choices + [f"{other} {later}"] * bool(others)))
    return first


def _items(branch: Branch, value: Callable[[Any], str]) -> str:
    """An array's items, with commas between them."""
    least, most, rest = branch.get("minItems", 0), branch.get("maxItems"), branch.get("items", True)
    leading = (branch.get("prefixItems") or [rest])[:most]
    items = ""
    if rest is not False and most not in range(len(leading) + 1):
        counts = max(least - len(leading), 0), "" if most is None else most - len(leading)
        items = '("," {}){{{},{}}}'.format(value(rest), *counts)
    for index, schema in reversed(list(enumerate(leading))):
        comma = '","' if index else ""
        items = f"({comma} {value(schema)} {items}){'' if index < least else '?'}"
    return items


def _schema_of(value: Any) -> dict[str, Any]:
    """The schema that only this value fits, spelled out for each thing that it holds."""
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [*map(_schema_of, value)], "minItems": len(value), "items": False}
    if isinstance(value, dict):
        properties = {key: _schema_of(each) for key, each in value.items()}
        return {"type": "object", "properties": properties, "required": [*value], "additionalProperties": False}
    return {"const": value}
