"""Arguments that fit a schema, written as a real template writes them, come back as themselves."""

import json
import random
import sys
import tracemalloc
from functools import cache

import jsonschema
import pytest
from tokenizer.templates import EACH_FORMAT, QUESTION, TEMPLATES, TRL, Barred, Script

from litmodel import LitModelError
from litmodel.tokenizer.reply import ReplyParser

BARE = ["qwen3_coder", "glm4_7"]  # they write a string with no quotes
ONE_BY_ONE = [*BARE, "gemma4_v5"]


@pytest.fixture(scope="module")
def script_for(tmp_path_factory):
    return cache(lambda name: Script(TEMPLATES[name], tmp_path_factory.mktemp("tokenizer")))


def tools_with(parameters):
    return [{"type": "function", "function": {"name": "f", "description": "Use it.", "parameters": parameters}}]


def object_of(**properties):
    return {"type": "object", "properties": properties}


def calling(*all_arguments):
    calls = [{"id": "123456789", "function": {"name": "f", "arguments": each}} for each in all_arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def parts_of(request):
    """The content and each call's arguments. They are the same, whether the text comes by the token or all at once."""
    out, whole = request.completion, ReplyParser(request.reply_format).push(request.completion.text, is_last=True)
    assert (whole.get("reasoning_content", ""), whole.get("content", "")) == (out.reasoning, out.content)
    assert [call["function"] for call in whole.get("tool_calls", ())] == [call["function"] for call in out.tool_calls]
    return out.content, [call["function"]["arguments"] for call in out.tool_calls]


def same(one, other):
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)  # Python takes 1 for True


TEXTS = ["a = 1\nb = 2", "<p>Hi</p>", "1 << 4", "40213", "3.10", '"green tea"', "", " a ", "\na\n", "é😀", "C:\\n\\"]
TEXTS += ['{"a": [1]}', "x:y, {z}", "</tool_call>", "</function>", "[TOOL_CALLS]f[ARGS]{}", "<|end|>", "</think>", "<"]
WORDS = ["None", "null", "True", "false"]
KEYS = ["a", "ab", "B", "a b", "é", "name", "x[0]", "required"]


class Draw:
    """Makes a schema, and a value that fits it. In no union can one text stand for two values."""

    def __init__(self, seed):
        self.random, self.defs = random.Random(seed), {}

    def arguments(self):
        schema, value = self.object(depth=0)
        if self.random.random() < 0.2:  # as pydantic writes a model that refers to itself
            schema = {"type": "object", "properties": {}} | self.referred_to(schema)
        return schema | {"$defs": self.defs}, value

    def referred_to(self, schema):
        self.defs[name := f"d{len(self.defs)}"] = schema
        return {"$ref": f"#/$defs/{name}"}

    def any(self, depth):
        kinds = [self.string, self.string, self.scalar, self.union] + [self.array, self.object] * (depth < 3)
        schema, value = self.random.choice(kinds)(depth)
        wrap = self.random.choice([self.referred_to, lambda it: {"allOf": [self.referred_to(it)]}, dict, dict, dict])
        return wrap(schema), value

    def string(self, depth, texts=TEXTS + WORDS):
        text = self.random.choice(texts)
        rules = [{}, {"minLength": len(text)}, {"maxLength": len(text) + 1}, {"format": "colour"}, {"const": text}]
        rules += [{"enum": ["40", text, "other"]}, {"pattern": "^[^!]*$"}]
        return {"type": "string"} | self.random.choice(rules), text

    def scalar(self, depth):
        return self.random.choice(
            [
                ({"type": "integer"}, -(2**60) - 1),
                ({"type": "integer", "minimum": 1, "maximum": 7}, 7),
                ({"type": "number"}, self.random.choice([1e-07, -2.5, 3])),
                ({"type": "boolean"}, self.random.random() < 0.5),
                ({"type": "null"}, None),
                (
                    {"enum": [1, "one", None, [1, "a"], {"k": True}]},
                    self.random.choice([1, "one", [1, "a"], {"k": True}]),
                ),
            ]
        )

    def union(self, depth):
        string, text = self.string(depth, TEXTS)
        other, value = self.random.choice(
            [({"type": "null"}, None), ({"type": "boolean"}, True), ({"type": "integer", "maximum": 3}, 2)]
            + [({"type": "array", "items": {"type": "string"}}, ["1", "b"])]
        )
        unions = [{"anyOf": [string, other]}, {"oneOf": [other, string]}, other | {"type": ["string", other["type"]]}]
        return self.random.choice(unions), self.random.choice([text, value])

    def array(self, depth):
        (first, one), (rest, other) = self.any(depth + 1), self.any(depth + 1)
        if self.random.random() < 0.3:
            return {"type": "array", "prefixItems": [first], "items": rest, "minItems": 2}, [one, other]
        return {"type": "array", "items": rest, "maxItems": 2}, [other] * self.random.randrange(3)

    def object(self, depth):
        keys, style = self.random.sample(KEYS, self.random.randint(1, 3)), self.random.random()
        if style < 0.15 and depth:
            return object_of(), {key: self.any(3)[1] for key in keys}
        drawn = {key: self.any(depth + 1) for key in keys}
        given = {key: value for key, (_, value) in drawn.items() if self.random.random() < 0.8}
        schema = object_of(**{key: each for key, (each, _) in drawn.items()})
        schema["required"] = [key for key in given if self.random.random() < 0.5]
        if style > 0.8:
            schema["additionalProperties"], given["an extra"] = self.any(3)
        return schema, given


@pytest.mark.parametrize("name", TEMPLATES)
def test_generated_arguments_survive_the_round_trip(script_for, name, n_seeds=8):
    script = script_for(name)
    encode = script.tokenizer.encode
    for seed in range(n_seeds):
        parameters, arguments = Draw(f"{name} {seed}").arguments()
        jsonschema.validate(arguments, parameters)
        tools = tools_with(parameters)
        reply = script.rendering(calling(arguments), tools)
        for choice in ("auto", "required"):
            assert same(parts_of(script.write(reply, tools=tools, tool_choice=choice)), ("", [arguments]))

        if name not in ("gptoss", "llama3_1", "llama3_2"):  # their templates have one call to a message
            twice = script.rendering(calling(arguments, arguments), tools)
            assert same(parts_of(script.write(twice, tools=tools)), ("", [arguments] * 2))

        if name == "gptoss":
            before = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            around = [*encode(before), *reply, *encode("<|end|><|start|>assistant<|channel|>final<|message|>Done.")]
        else:
            closes = script.tokenizer.added_tokens.get("</think>")
            at = reply.index(closes) + 1 if closes in reply else 0
            around = [*reply[:at], *encode("Wait."), *reply[at:], *encode(" Done.")]
        content, found = parts_of(script.write(around, tools=tools))
        assert content.split() == ["Wait.", "Done."] and same(found, [arguments])


@pytest.mark.parametrize("name", ONE_BY_ONE)
@pytest.mark.parametrize(
    "schema, values",
    [
        ({"type": "string"}, ["a = 1\nb = 2", "<p>Hi</p>", "1 << 4"]),
        ({"type": ["string", "null"]}, ["40213", None]),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, ["40213", None]),
        ({"$ref": "#/$defs/version"}, ["3.10"]),
        ({"$ref": "#/properties/b"}, ["7"]),
        ({"type": "string", "minLength": 1}, ["None", '"green tea"']),
        ({"type": "string", "minLength": 1, "maxLength": 4096, "pattern": "\\w"}, ["é < 1\n"]),
        ({"anyOf": [{"enum": ["auto", "12"]}, {"type": "integer", "maximum": 9}]}, ["12", 1]),
        ({"anyOf": [{"type": "string", "minLength": 4}, {"type": ["integer", "array"]}]}, ["four", 1, [2]]),
        (object_of(), [{}, {"any": 1, "key": ["at", {"all": None}]}]),
        ({"$ref": "#/$defs/tree"}, [{"kids": [{"kids": []}, {}]}]),
        ({"type": ["string", "array"], "items": {"type": "integer"}, "minItems": 1}, ['["a"]', "[]", [1]]),
        ({"anyOf": [{"type": "string"}, {"$ref": "#/$defs/tree"}]}, ['{"kids": [{"kids": 1}]}', {"kids": [{}]}]),
        ({"type": ["string", "object"], "required": ["k"]}, ["{}", {"k": 1}]),
        ({"type": "string"}, ["<a>\n  <parameter>1</parameter>\n  <parameter>2</parameter>\n</a>", "a</parameter>"]),
    ],
)
def test_a_value_takes_its_type_from_the_whole_schema(script_for, name, schema, values):
    tree = object_of(kids={"type": "array", "items": {"$ref": "#/$defs/tree"}})
    defs = {"version": {"enum": ["3.9", "3.10"]}, "tree": tree}
    script, tools = script_for(name), tools_with(object_of(a=schema, b={"type": "string"}) | {"$defs": defs})
    for value in values:
        reply = script.rendering(calling({"a": value}), tools)
        for choice in ("auto", "required"):
            assert same(parts_of(script.write(reply, tools=tools, tool_choice=choice)), ("", [{"a": value}]))


@pytest.mark.parametrize("name", BARE)
def test_one_argument_may_decide_the_type_of_another(script_for, name):
    kinds = [object_of(kind={"const": kind}, value={"type": kind}) for kind in ("string", "integer")]
    script, tools = script_for(name), tools_with(object_of() | {"anyOf": kinds})
    for arguments in ({"kind": "string", "value": "12"}, {"kind": "integer", "value": 12}):
        reply = script.rendering(calling(arguments), tools)
        for choice in ("auto", "required"):
            assert parts_of(script.write(reply, tools=tools, tool_choice=choice)) == ("", [arguments])


@pytest.mark.parametrize("name", BARE)
def test_quotes_are_dropped_only_where_the_text_fits_no_other_way(script_for, name):
    script, tools = script_for(name), tools_with(object_of(a={"enum": ["cm", '"in"']}, b={"type": "string"}))
    reply = script.rendering(calling({"a": '"cm"', "b": '"cm"'}, {"a": '"in"'}), tools)
    assert parts_of(script.write(reply, tools=tools)) == ("", [{"a": "cm", "b": '"cm"'}, {"a": '"in"'}])


@pytest.mark.parametrize("name", EACH_FORMAT)
def test_the_grammar_bars_arguments_that_do_not_fit(script_for, name):
    sizes = {"type": "array", "items": {"type": "integer", "maximum": 5}, "minItems": 1, "maxItems": 2}
    parameters = object_of(a={"type": "string", "pattern": "^x", "maxLength": 3}, b=object_of(c=sizes))
    script, tools = script_for(name), tools_with(parameters | {"required": ["a"]})
    wrong = [{}, {"a": "y"}, {"a": "xxxx"}, {"a": "x", "z": 1}, {"a": "x", "b": {"z": 1}}]
    for arguments in wrong + [{"a": "x", "b": {"c": c}} for c in ([], [6], ["1"], [1, 2, 3])]:
        with pytest.raises(Barred):
            script.write(script.rendering(calling(arguments), tools), tools=tools, tool_choice="required")


@pytest.mark.parametrize("name", ["glm4moe", "gemma4_v5"])
def test_a_call_can_be_forced_where_its_markers_are_not_tokens(name, tmp_path):
    script, arguments = Script(TEMPLATES[name], tmp_path, with_markers=False), {"a": "1 < 2"}
    tools = tools_with(object_of(a={"type": "string"}))
    text = script.tokenizer.decode(script.rendering(calling(arguments), tools))
    call = text[text.index(script.tokenizer.chat_format.call_format.start) :].removesuffix("<|tool_response>")
    assert parts_of(script.write(call, tools=tools, tool_choice="f")) == ("", [arguments])


def test_the_first_qwen3_coder_template_writes_values_as_python_does(tmp_path):
    script, arguments = Script((TRL / "qwen3_coder_v2.jinja").read_text(), tmp_path), {"a": [{"it's": None}, "1", True]}
    tools = tools_with(object_of(a={"type": "array"}))
    assert same(parts_of(script.write(script.rendering(calling(arguments), tools), tools=tools)), ("", [arguments]))


def test_a_value_that_python_would_warn_about_is_quietly_a_string(script_for, recwarn):
    script, arguments = script_for("qwen3_coder"), {"a": "[1if a else b]", "b": "['\\d']"}
    assert parts_of(script.write(script.rendering(calling(arguments), TOOLS), tools=TOOLS)) == ("", [arguments])
    assert not recwarn.list


def test_half_a_character_before_a_call_stays_before_it(script_for):
    script = script_for("mistral_medium_3_5")
    reply = [script.tokenizer.encode("é")[0], *script.rendering(calling({}), TOOLS)]
    out = script.write(reply, tools=TOOLS).completion
    assert (out.content, out.tool_calls[0]["function"]["name"]) == ("\ufffd", "f")


def test_a_sloppy_schema_does_not_stop_a_call(script_for):
    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {}}
    sloppy = [{"type": "int"}, {"$ref": "#/nowhere"}, {"$ref": "#/properties/a"}, {"$ref": "#/$defs/d0"}, {"anyOf": 3}]
    for schema in sloppy + [{"type": "integer", "required": True, "minimum": "0"}]:
        script, arguments = script_for("glm4_7"), {"b": "1", "a": 1}
        tools = tools_with(object_of(a=schema, b={"type": "string"}) | {"$defs": doubling})
        assert parts_of(script.write(script.rendering(calling(arguments), tools), tools=tools)) == ("", [arguments])


TOOLS = tools_with(object_of(a={"type": "string"}, b={"type": "string"}))
MALFORMED = [
    ("qwen3_coder", "<tool_call><function=f><parameter=a>1\n<parameter=b>2</parameter></function></tool_call>"),
    ("qwen3_coder", "<tool_call><function=f><parameter=a>1</function></tool_call>"),
    ("qwen3_coder", "<tool_call><function=f><parameter=a>1</parameter><b>2</parameter></function></tool_call>"),
    ("qwen3_coder", f"<tool_call><function=f>{'<parameter=a>1</parameter>' * 2}</function></tool_call>"),
    ("glm4moe", "<tool_call>f<arg_key>a</arg_key><arg_value>1<arg_key>b</arg_key><arg_value>2</arg_value></tool_call>"),
    ("gemma4_v5", '<|tool_call>call:f{a:<|"|>1}<tool_call|>'),
    ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "1}}</tool_call>'),
    ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
    ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": 9e999}}</tool_call>'),
    ("mistral_medium_3_5", '[TOOL_CALLS]f[ARGS]{"a": '),
    ("llama3_1", '{"name": "f", "parameters": {"a": "'),
]


@pytest.mark.parametrize("name, text", MALFORMED)
def test_a_malformed_call_is_content_and_does_not_cost_the_next_one(script_for, name, text):
    script = script_for(name)
    assert parts_of(script.write(text, tools=TOOLS)) == (text, [])
    sound = script.tokenizer.decode(script.rendering(calling({"b": "x"}), TOOLS), skip_special_tokens=False)
    assert parts_of(script.write(text + sound.rpartition("</think>")[2], tools=TOOLS))[1] == [{"b": "x"}]


def test_a_call_that_runs_out_of_tokens_is_no_call(script_for):
    script, text = script_for("glm4moe"), "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value>"
    assert script.write(text, tools=TOOLS).completion.tool_calls
    out = script.write(text, tools=TOOLS, max_new_tokens=len(script.tokenizer.encode(text))).completion
    assert (out.content, out.tool_calls, out.finish_reason) == (text, [], "length")


@pytest.mark.parametrize("name, opens", [("qwen3", "<think>"), ("qwen3_5_think", ""), ("glm4_7", "")])
def test_a_call_in_reasoning_counts_only_if_the_reply_ends_with_it(script_for, name, opens):
    script = script_for(name)
    call = script.tokenizer.decode(script.rendering(calling({"a": "x"}), TOOLS)).partition("</think>")[2].strip()
    for text, reasoning, rest in [
        (f"Hm.\n{call}\n", "Hm.", ("", [{"a": "x"}])),
        (f"A <tool_call>? {call}{call}", "A <tool_call>?", ("", [{"a": "x"}] * 2)),
        (f"Hm. {call} No.", f"Hm. {call} No.", ("", [])),
        (f"Hm. {call}</think>No.", f"Hm. {call}", ("No.", [])),
        (f"{call.partition('x')[0]}</think>No.", call.partition("x")[0].strip(), ("No.", [])),
    ]:
        request = script.write(opens + text, tools=TOOLS)
        assert (request.completion.reasoning, parts_of(request)) == (reasoning, rest)


@pytest.mark.parametrize(
    "name, answer",
    [
        ("llama3_1", '{"age": 3}'),
        ("llama3_1", '{"name": "f"}'),
        ("llama3_1", '[{"name": "f", "parameters": {}}]'),
        ("mistral_medium_3_5", '"[TOOL_CALLS]f[ARGS]{}"'),
    ],
)
def test_an_answer_that_fits_its_schema_is_not_taken_for_a_call(script_for, name, answer):
    script = script_for(name)
    spelled_out = [token for character in answer for token in script.tokenizer.encode(character)]
    assert parts_of(script.write(spelled_out, tools=TOOLS, json_schema={})) == (answer, [])


def work_to_parse(expected, pieces):
    """The lines of Python that run, and the bytes that are allocated: copying a long text takes only one line."""
    parser, n_lines, n_bytes = ReplyParser(expected), 0, 0

    def count(frame, event, argument):
        nonlocal n_lines
        n_lines += 1
        return count

    tracemalloc.start()
    sys.settrace(count)
    try:
        for index, piece in enumerate(pieces):
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            parser.push(piece, is_last=index == len(pieces) - 1)
            n_bytes += tracemalloc.get_traced_memory()[1] - before
    finally:
        sys.settrace(None)
        tracemalloc.stop()
    return n_lines, n_bytes


@pytest.mark.parametrize(
    "name, start, unit",
    [(name, "", text) for name, text in MALFORMED]
    + [
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "', "</tool_call>" * 20),
        ("qwen3", "<think>", '<tool_call>{"name": "f"}</tool_call>'),
        ("qwen3", "Hi", " " * 200),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>", "<tool_call></function></tool_call>" * 6),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>\n", "1</parameter> " * 10),
        ("llama3_1", "", '{"a": '),
        ("gptoss", "", ' to=functions.f<|message|>{"a": "<|end|><|start|>assistant'),
    ],
)
def test_parsing_is_linear_whole_and_streamed(script_for, name, start, unit):
    expected = script_for(name).request(tools=TOOLS).reply_format
    for size in (10**6, 16):
        texts = start + unit * 2, start + unit * 7, start + unit * 21  # the first only fills the caches
        _, short, long = (work_to_parse(expected, [t[i : i + size] for i in range(0, len(t), size)]) for t in texts)
        assert long[0] < 3.6 * short[0] and long[1] < 4.5 * short[1]


def markers_in(tokenizer, messages, tools):
    added = set(tokenizer.added_tokens.values())
    return [token for token in tokenizer.encode_chat(messages, tools=tools) if token in added]


@pytest.mark.parametrize("name", TEMPLATES)
def test_text_stays_text_in_every_field(script_for, name):
    tokenizer = script_for(name).tokenizer

    def conversation(text, own):
        call = {"id": text, "function": {"name": text, "arguments": {text: text, "b": {text: [text]}}}}
        described = {"type": "string", "description": text, "enum": [text], "default": text}
        tool = {"name": text, "description": text, "parameters": object_of(**{text: described}) | {"required": [text]}}
        return [
            {"role": "system", "content": own, "name": text},
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "name": text, "tool_call_id": text},
            {"role": "assistant", "content": own},
        ], [tool]

    markers = list(tokenizer.added_tokens)
    # The system's content and the assistant's may hold the tags of reasoning, and those that are not special tokens.
    special = [m for m in markers if not tokenizer.decode([tokenizer.added_tokens[m]]) and "think" not in m.lower()]
    own = "".join(m for m in special if m in TEMPLATES[name] and m not in ("<|channel>", "<channel|>"))
    plain = markers_in(tokenizer, *conversation("x", "x"))
    for ending in ("x", "<|im_end|"):  # Qwen's XML writes > after a name
        messages, tools = conversation("".join(markers) + ending, own)
        assert markers_in(tokenizer, messages, tools) == plain
        text = tokenizer.decode(tokenizer.encode_chat(messages, tools=tools), skip_special_tokens=False)
        assert text == tokenizer.render_chat(messages, tools=tools) and messages[1]["content"] in text


def test_a_key_of_a_schema_does_not_become_a_marker_where_it_is_written_as_a_tag(script_for):
    tokenizer = script_for("qwen3_coder").tokenizer
    plain = markers_in(tokenizer, QUESTION, tools_with(object_of(a={"x": 1})))
    for key in ("|im_end|", "|im_start|>system", "tool_call", "/tool_call"):
        tools = tools_with(object_of(a={key: 1}))
        assert markers_in(tokenizer, QUESTION, tools) == plain
        assert f"<{key}>1</{key}>" in tokenizer.render_chat(QUESTION, tools=tools)


def test_a_data_set_may_write_reasoning_and_calls_into_the_content(script_for):
    tokenizer, text = script_for("chatml").tokenizer, "<think>Hm.</think><tool_call>{}</tool_call>"
    messages = [{"role": "system", "content": text}, *QUESTION, {"role": "assistant", "content": text}]
    assert tokenizer.encode_chat(messages) == tokenizer.encode(tokenizer.render_chat(messages))


def test_an_empty_string_may_have_no_line_of_its_own(script_for):
    text = "<tool_call>\n<function=f>\n<parameter=a>\n</parameter>\n</function>\n</tool_call>"
    for choice in ("auto", "required"):
        assert parts_of(script_for("qwen3_coder").write(text, tools=TOOLS, tool_choice=choice)) == ("", [{"a": ""}])


def test_a_forced_call_with_a_closing_tag_missing_is_an_error(script_for):
    text = "<tool_call>\n<function=f>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>"
    with pytest.raises(LitModelError, match="tool_choice was not met"):
        script_for("qwen3_coder").write(text, tools=TOOLS, tool_choice="required")


def test_a_forced_call_that_does_not_fit_is_an_error_and_is_never_given_out(script_for):
    tools = tools_with(object_of(a={"type": "array", "uniqueItems": True}))
    for name in ONE_BY_ONE:
        script = script_for(name)
        request = script.request(tools=tools, tool_choice="required")
        with pytest.raises(LitModelError, match=r"tools was not met by the call of f: at \$.a, .* uniqueItems"):
            for token in script.rendering(calling({"a": [1, 1]}), tools):
                request.add(token, 0.0)
        assert not any("tool_calls" in delta for delta in request.deltas) and not request.completion.finish_reason
        with pytest.raises(LitModelError, match="tool_choice was not met.* Leave out stop"):
            script.write(script.rendering(calling({"a": [1, 2]}), tools), tools=tools, tool_choice="f", stop="2")
