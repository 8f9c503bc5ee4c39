"""The ways in which models write a tool call.

A format is a row of parts, and a part can both `read` itself from a reply and give its `grammar`. So one description
is the parser of any call, and the grammar of a forced one. A plain string is a part that stands for itself.
"""

import json
import re
import secrets
import string
from dataclasses import dataclass
from typing import Any

from litmodel.tokenizer.arguments import GemmaJson, Json, Tagged, loads
from litmodel.tokenizer.cursor import Cursor, Reading
from litmodel.tokenizer.lark import Lark, either, literal

Function = dict[str, Any]  # of a tool: its name and its parameters. Of a call: its name and its arguments
Tools = dict[str, Function]  # by name


class Space:
    """White space. A grammar allows only these, or a small model could write nothing else until its tokens run out."""

    def __init__(self, *written: str) -> None:
        self._written = written

    def read(self, cursor: Cursor, tools: Tools, calls: list[Function]) -> Reading[None]:
        yield from cursor.spaces()

    def grammar(self, lark: Lark, tool: Function) -> str:
        return either(map(literal, self._written))


@dataclass(frozen=True)
class Filler:
    """Text that tells us nothing, up to the part `until`. Any that `pattern` matches is read, and a few are written."""

    pattern: str
    written: list[tuple[str, ...]]
    until: str

    def read(self, cursor: Cursor, tools: Tools, calls: list[Function]) -> Reading[None]:
        if not re.fullmatch(self.pattern, (yield from cursor.until(self.until, "{"))):
            raise ValueError("it has more than a call has, and that would be lost")

    def grammar(self, lark: Lark, tool: Function) -> str:
        return either(" ".join(map(lark.marker, texts)) for texts in self.written)


@dataclass(frozen=True)
class Name:
    """The function's name, which any character of `until` ends."""

    until: str

    def read(self, cursor: Cursor, tools: Tools, calls: list[Function]) -> Reading[None]:
        yield from cursor.spaces()
        name = (yield from cursor.until(*self.until)).rstrip()
        if name not in tools and not re.fullmatch(r'[^\s<>{}"]+', name):
            raise ValueError("not a name")
        calls.append({"name": name})

    def grammar(self, lark: Lark, tool: Function) -> str:
        return literal(tool["name"])


@dataclass(frozen=True)
class Arguments:
    """The arguments of the function that was just named."""

    notation: Json | Tagged

    def read(self, cursor: Cursor, tools: Tools, calls: list[Function]) -> Reading[None]:
        schema = arguments_schema(tools[name]) if (name := calls[-1]["name"]) in tools else True
        calls[-1]["arguments"] = _as_arguments((yield from self.notation.read(cursor, schema)))

    def grammar(self, lark: Lark, tool: Function) -> str:
        return self.notation.grammar(lark, arguments_schema(tool))


@dataclass(frozen=True)
class JsonCall:
    """The name and the arguments in one JSON object."""

    key: str = "arguments"
    in_a_list: bool = False
    is_marked: bool = True  # if not, only a tool's name tells a call from an answer that happens to be JSON

    def read(self, cursor: Cursor, tools: Tools, calls: list[Function]) -> Reading[None]:
        found = yield from Json().read(cursor, True)
        if self.in_a_list and not (isinstance(found, list) and found):
            raise ValueError("not a list of calls")
        for call in found if self.in_a_list else [found]:
            if not isinstance(call, dict) or not isinstance(name := call.get("name"), str) or not name:
                raise ValueError("not a call")
            given = [call[key] for key in call.keys() - {"name", "id", "type"}]
            if len(given) > 1 or call.keys() - {"name", "id", "type", "arguments", "parameters"}:
                raise ValueError("it has more than a call has, and that would be lost")
            if not self.is_marked and not (name in tools and given):
                raise ValueError("not a call")
            calls.append({"name": name, "arguments": _as_arguments(given[0] if given else {})})

    def grammar(self, lark: Lark, tool: Function) -> str:
        # The lexer never goes back. With the pieces that JSON has, an answer in JSON can start as a call does.
        pieces = "{", '"name"', ": ", json.dumps(tool["name"], ensure_ascii=False), ", ", f'"{self.key}"', ": "
        call = f'{" ".join(map(literal, pieces))} {lark.json(arguments_schema(tool))} "}}"'
        return f'"[" {call} "]"' if self.in_a_list else call


Part = str | Space | Filler | Name | Arguments | JsonCall


class CallFormat:
    """`start` is what a call starts with, if not its first part. `tokens` are the markers within its fillers."""

    def __init__(self, *parts: Part, start: str = "", tokens: tuple[str, ...] = ()) -> None:
        self._parts, self.start = parts, start or str(parts[0])
        in_arguments = [text for part in parts if isinstance(part, Arguments) for text in part.notation.markers]
        # Those of its texts that may be tokens.
        self.markers = *(part for part in parts if isinstance(part, str)), *in_arguments, *tokens

    def read(self, cursor: Cursor, tools: Tools) -> Reading[list[Function]]:
        """The call that starts at the cursor, or several in one list. Raises ValueError if there is none."""
        calls: list[Function] = []
        for part in self._parts:
            if not isinstance(part, str):
                yield from part.read(cursor, tools, calls)
            # A model may stop in place of its last marker. If it was cut off there, more arguments may have been due.
            elif not (part is self._parts[-1] and (yield from cursor.at_end()) and not cursor.was_cut):
                yield from cursor.expect(part)
        return calls

    def grammar(self, lark: Lark, tool: Function) -> str:
        """One call of this tool."""
        parts = [lark.marker(part) if isinstance(part, str) else part.grammar(lark, tool) for part in self._parts]
        return " ".join([*parts, Space("\n", "").grammar(lark, tool)])  # Nemotron's templates end the line


_BREAK, _NO_SPACE = Space("\n"), Space("")

# <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>, of Qwen 2.5, Qwen 3, Granite 4 and SmolLM3.
HERMES = CallFormat("<tool_call>", _BREAK, JsonCall(), _BREAK, "</tool_call>")

# <tool_call><function=add><parameter=a>1</parameter></function></tool_call>, of Qwen3-Coder and Qwen 3.5.
QWEN_XML = CallFormat(
    *("<tool_call>", _BREAK, "<function=", Name(until="<>\n"), ">", _BREAK),
    Arguments(Tagged(("<parameter=", ">"), ("", "</parameter>"), "</function>", padding="\n", in_python=True)),
    *("</function>", _BREAK, "</tool_call>"),
)

# <tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>. GLM-4.5 adds line breaks.
GLM = CallFormat(
    *("<tool_call>", Name(until="<{\n"), Space("\n", "")),
    Arguments(Tagged(("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>"), "</tool_call>", gaps=("\n", ""))),
    "</tool_call>",
)

# <|tool_call>call:add{a:1,unit:<|"|>cm<|"|>}<tool_call|>, of Gemma 4.
GEMMA = CallFormat(
    "<|tool_call>", _NO_SPACE, "call:", Name(until="<{\n"), Arguments(GemmaJson()), _NO_SPACE, "<tool_call|>"
)

# to=functions.add<|channel|>commentary json<|message|>{"a": 1}, as gpt-oss's template has it. The model itself
# names the channel first: <|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}
_HEADER = r"(<\|channel\|>|<\|constrain\|>|[\w\s])*"
HARMONY_CALL = CallFormat(
    Filler(_HEADER, [(" ",), ("<|channel|>", "commentary ")], until="to=functions."),
    *("to=functions.", Name(until="< \n")),
    Filler(_HEADER, [("<|channel|>", "commentary json"), (" ", "<|constrain|>", "json")], until="<|message|>"),
    *("<|message|>", Arguments(Json())),
    start=" to=functions.",
    tokens=("<|channel|>", "<|constrain|>"),
)

# [TOOL_CALLS]add[ARGS]{"a": 1}, and the same again for each further call. Some models write an id after the name.
_ID = Filler(r"(\[CALL_ID]\w*)?", [("",)], until="[ARGS]")
MISTRAL = CallFormat("[TOOL_CALLS]", Name(until="[{\n"), _ID, "[ARGS]", Arguments(Json()), tokens=("[CALL_ID]",))

# [TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}], of Mistral's earlier models.
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", Space(" ", ""), JsonCall(in_a_list=True))

# {"name": "add", "parameters": {"a": 1}}, of Llama 3.
LLAMA = CallFormat(JsonCall("parameters", is_marked=False), start="{")

FORMATS = HERMES, QWEN_XML, GLM, GEMMA, HARMONY_CALL, MISTRAL, MISTRAL_LIST, LLAMA


def as_tool_call(function: Function) -> dict[str, Any]:
    """In OpenAI's form. Mistral's templates take no id but one of nine letters and digits."""
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": call_id, "type": "function", "function": function}


def arguments_schema(tool: Function) -> dict[str, Any]:
    """The arguments are an object. A tool with an empty list of them takes none, where any other object takes any."""
    given = tool.get("parameters")
    schema = (given if given and isinstance(given, dict) else {"properties": {}}) | {"type": "object"}
    has_more = schema.keys() & {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}
    takes_none = schema.get("properties") == {} and not has_more and not schema.get("required")
    return schema | {"additionalProperties": False} if takes_none else schema


def _as_arguments(given: Any) -> dict[str, Any]:
    arguments = loads(given) if isinstance(given, str) else given  # some models write them as OpenAI sends them
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    return arguments
