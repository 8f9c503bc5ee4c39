"""The ways in which models write a tool call: how to read each, and how to spell one for a grammar.

`spell` gives texts and schemas, with a tuple for a sequence, a list for a choice and `...` for a line of free text.
"""

import json
import re
import secrets
import string
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

Function = dict[str, Any]  # of a tool: its name and its parameters. Of a call: its name and its arguments


@dataclass(frozen=True)
class Schema:
    """JSON that fits it."""

    schema: Any


class Hermes:
    """<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>, as Qwen 2.5, Qwen 3 and SmolLM3 write it."""

    start, end = "<tool_call>", "</tool_call>"  # with no start, a call is the whole reply; with no end, the rest of it
    markers: tuple[str, ...] = start, end  # those of its texts that may be special tokens
    # A marker that comes straight after free text. A grammar can tell the two apart only if it is a token.
    ends_text = ""

    def read(self, text: str, tools: dict[str, Function]) -> list[Function]:
        """The calls between `start` and `end`. Raises ValueError if the text is not such."""
        return [_checked(_loads(text))]

    def spell(self, tool: Function) -> tuple[Any, ...]:
        return self.start, f'\n{{"name": {json.dumps(tool["name"])}, "arguments": ', _arguments(tool), "}\n", self.end


class QwenXML(Hermes):
    """<tool_call><function=add><parameter=a>1</parameter></function></tool_call>, of Qwen3-Coder and Qwen 3.5."""

    def read(self, text: str, tools: dict[str, Function]) -> list[Function]:
        parameter = r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"
        function = re.fullmatch(r"\s*<function=([^>\n]+)>(.*)</function>\s*", text, re.DOTALL)
        if function is None or re.sub(parameter, "", function[2], flags=re.DOTALL).strip():
            raise ValueError("not a call")
        return [_typed_call(function[1], re.findall(parameter, function[2], re.DOTALL), tools)]

    def spell(self, tool: Function) -> tuple[Any, ...]:
        parameters = [
            p.written_as(f"<parameter={p.name}>\n", p.value, "\n</parameter>\n") for p in _spelled_parameters(tool)
        ]
        return self.start, f"\n<function={tool['name']}>\n", *parameters, "</function>\n", self.end


class GLM(Hermes):
    """<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>. GLM-4.5 adds line breaks."""

    markers = *Hermes.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    ends_text = "</arg_value>"

    def read(self, text: str, tools: dict[str, Function]) -> list[Function]:
        argument = r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"
        function = re.fullmatch(r"\s*([^\s<{]+)(.*)", text, re.DOTALL)
        if function is None or re.sub(argument, "", function[2], flags=re.DOTALL).strip():
            raise ValueError("not a call")
        return [_typed_call(function[1], re.findall(argument, function[2], re.DOTALL), tools)]

    def spell(self, tool: Function) -> tuple[Any, ...]:
        gap = ["\n", ""]
        arguments = [
            p.written_as("<arg_key>", p.name, "</arg_key>", gap, "<arg_value>", p.value, "</arg_value>", gap)
            for p in _spelled_parameters(tool)
        ]
        return self.start, tool["name"], gap, *arguments, self.end


class Gemma(Hermes):
    """<|tool_call>call:add{a:1,unit:<|"|>cm<|"|>}<tool_call|>, of Gemma 4. Keys are bare, and the quote is a token."""

    start, end, quote = "<|tool_call>", "<tool_call|>", '<|"|>'
    markers, ends_text = (start, end, quote), quote
    _not_json = re.compile(
        r'<\|"\|>(?P<text>.*?)<\|"\|>'
        r'|(?P<json>"(?:\\.|[^"\\])*")'  # it is matched only so that nothing inside it is
        r'|(?<=[{,])\s*(?P<key>[^\s"<:,{}\[\]][^:,{}\[\]]*):'
        r"|None",  # the first templates write null so
        re.DOTALL,
    )

    def read(self, text: str, tools: dict[str, Function]) -> list[Function]:
        def as_json(found: re.Match[str]) -> str:
            if found["key"]:
                return json.dumps(found["key"].rstrip()) + ":"
            return found["json"] or json.dumps(found["text"])

        function = re.fullmatch(r"\s*call:([^\s{]+)(\{.*)", text, re.DOTALL)
        if function is None:
            raise ValueError("not a call")
        return [{"name": function[1], "arguments": _loads(self._not_json.sub(as_json, function[2]))}]

    def spell(self, tool: Function) -> tuple[Any, ...]:
        def pair(p: _Parameter) -> tuple[Any, ...]:
            return f"{p.name}:", p.value if isinstance(p.value, Schema) else (self.quote, p.value, self.quote)

        # A comma comes before all but the first, which may be any of them up to the first that is required.
        parameters = sorted(_spelled_parameters(tool), key=lambda p: p.name.lower())  # as the template does
        choices: list[Any] = []
        for index, first in enumerate(parameters):
            choices.append((pair(first), *(p.written_as(",", pair(p)) for p in parameters[index + 1 :])))
            if first.is_required:
                break
        else:
            choices.append("")
        return self.start, f"call:{tool['name']}{{", choices, "}", self.end


class Harmony(Hermes):
    """to=functions.add<|channel|>commentary json<|message|>{"a": 1}, of gpt-oss. The channel may also come first."""

    start, end, markers = "to=functions.", "", ()

    def read(self, text: str, tools: dict[str, Function]) -> list[Function]:
        header, _, arguments = text.partition("<|message|>")
        return [_checked({"name": re.split(r"[\s<]", header)[0], "arguments": _loads(arguments)})]

    def spell(self, tool: Function) -> tuple[Any, ...]:
        header = "<|channel|>", f"commentary {self.start}{tool['name']} ", "<|constrain|>", "json", "<|message|>"
        return *header, _arguments(tool)


class Llama(Hermes):
    """{"name": "add", "parameters": {"a": 1}}, as the whole of a reply of Llama 3."""

    start, end, markers = "", "", ()

    def read(self, text: str, tools: dict[str, Function]) -> list[Function]:
        call = _checked(_loads(text))
        if call["name"] not in tools:  # nothing else tells a call from an answer that happens to be JSON
            raise ValueError("not a call")
        return [call]

    def spell(self, tool: Function) -> tuple[Any, ...]:
        return f'{{"name": {json.dumps(tool["name"])}, "parameters": ', _arguments(tool), "}"


class MistralList(Hermes):
    """[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}], of Mistral's earlier models."""

    start, end = "[TOOL_CALLS]", ""
    markers = start, "[ARGS]", "[CALL_ID]"

    def read(self, text: str, tools: dict[str, Function]) -> list[Function]:
        if not isinstance(calls := _loads(text), list) or not calls:
            raise ValueError("not a list of calls")
        return [_checked(call) for call in calls]

    def spell(self, tool: Function) -> tuple[Any, ...]:
        return self.start, [" ", ""], f'[{{"name": {json.dumps(tool["name"])}, "arguments": ', _arguments(tool), "}]"


class Mistral(MistralList):
    """[TOOL_CALLS]add[ARGS]{"a": 1}, and the same again for each further call."""

    def read(self, text: str, tools: dict[str, Function]) -> list[Function]:
        parts = [call.partition("[ARGS]") for call in text.split(self.start)]
        return [
            _checked({"name": name.split("[CALL_ID]")[0].strip(), "arguments": _loads(rest)}) for name, _, rest in parts
        ]

    def spell(self, tool: Function) -> tuple[Any, ...]:
        return self.start, tool["name"], "[ARGS]", _arguments(tool)


CallFormat = Hermes
FORMATS = Hermes(), QwenXML(), GLM(), Gemma(), Harmony(), Mistral(), MistralList(), Llama()


def as_tool_call(function: Function) -> dict[str, Any]:
    """In OpenAI's form. Mistral's templates take no id but one of nine letters and digits."""
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": call_id, "type": "function", "function": function}


def _loads(text: str) -> Any:
    try:
        value = json.loads(text, strict=False)  # models put real line breaks in strings
        json.dumps(value, allow_nan=False)  # it refuses NaN and 9e999, which no client could be sent
        return value
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def _checked(call: Any) -> Function:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
        raise ValueError("not a call")
    if call.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("it has more than a call has, and that would be lost")
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = _loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    return {"name": call["name"], "arguments": arguments}


def _arguments(tool: Function) -> Schema:
    return Schema({"type": "object"} | (tool.get("parameters") or {"properties": {}}))


def _properties(tool: Function) -> dict[str, Any]:
    properties = isinstance(parameters := tool.get("parameters"), dict) and parameters.get("properties")
    return properties if isinstance(properties, dict) else {}


class _Parameter(NamedTuple):
    """For a format that writes the arguments one by one."""

    name: str
    value: Any  # how it is spelled
    is_required: bool

    def written_as(self, *parts: Any) -> Any:
        return parts if self.is_required else [parts, ""]


def _spelled_parameters(tool: Function) -> list[_Parameter]:
    whole = _arguments(tool).schema
    required = whole.get("required", ())
    definitions = {key: whole[key] for key in ("$defs", "definitions") if key in whole}
    properties: dict[str, Any] = dict.fromkeys(required, True) | _properties(tool)
    parameters = []
    for name, schema in properties.items():
        value: Any = Schema(definitions | schema if isinstance(schema, dict) else schema)
        if _is_bare_text(schema):
            value = list(schema["enum"]) if "enum" in schema else ...
        parameters.append(_Parameter(name, value, name in required))
    return parameters


def _typed_call(name: str, texts: list[tuple[str, str]], tools: dict[str, Function]) -> Function:
    schemas = _properties(tools.get(name, {}))
    return {"name": name, "arguments": {key: _typed(text, schemas.get(key)) for key, text in texts}}


def _is_bare_text(schema: Any) -> bool:
    """A string with no rules of its own is written as it is, and not as JSON."""
    keys = {"type", "enum", "title", "description", "default", "examples"}
    return isinstance(schema, dict) and schema.get("type") == "string" and schema.keys() <= keys


def _typed(text: str, schema: Any) -> Any:
    """The XML does not say whether 1 is a number or a text, so the tool's schema has to."""
    if not _is_bare_text(schema):
        with suppress(ValueError):
            value = _loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
            choices = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
            types = {str(choice["type"]) for choice in choices if isinstance(choice, dict) and "type" in choice}
            if isinstance(value, str | None) or "string" not in types or not types <= {"string", "null"}:
                return value
    return text
