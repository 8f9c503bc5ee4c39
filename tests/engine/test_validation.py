"""Output that ends with `stop` fits its schema, as `jsonschema` judges it. Anything else is refused or is an error."""

import json
import re
from contextlib import nullcontext

import jsonschema
import pytest
from serve.conftest import serving
from tiny import TEMPLATE, load
from tokenizer.templates import Barred, Script

from litmodel import LitModelError


def object_of(**properties):
    return {"type": "object", "properties": properties}


NULL = {"type": "null"}
# The grammar writes no property that a branch does not list, and so cannot see that {"a": null} fits both.
OVERLAPPING = {"oneOf": [object_of(a=NULL) | {"required": ["a"]}, object_of(b=NULL)]}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Script(TEMPLATE, tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize(
    "schema, text, keyword",
    [
        (OVERLAPPING, '{"a": null}', "oneOf"),
        ({"type": "number", "exclusiveMinimum": 0}, f"0.{'0' * 400}1", "exclusiveMinimum"),
        ({"type": "number", "exclusiveMaximum": 1}, f"0.{'9' * 20}", "exclusiveMaximum"),
        ({"type": "number", "multipleOf": 0.1}, "0.3", "multipleOf"),
        ({"const": [2**60 + 1]}, f"[{2**60}]", "const"),
        ({"type": "object", "minProperties": 2}, '{"a": 1, "a": 2}', "minProperties"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "[1, 1]", "uniqueItems"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_the_grammar_lets_through_ends_with_an_error(script, schema, text, keyword):
    assert not jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    with pytest.raises(LitModelError, match=f"json_schema was not met by the reply.* {keyword}"):
        script.write(text, json_schema=schema)


@pytest.mark.parametrize(
    "schema, text",
    [
        (OVERLAPPING, '{"b": null}'),
        ({"type": "string", "format": "colour"}, '"red"'),
        (object_of(format={"const": {"format": "colour"}}), '{"format": {"format": "colour"}}'),
        (object_of(), '{"any": 1}'),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(2**60 + 1)),
        ({"type": "number", "maximum": 1.7e308}, "2.5"),
        ({"const": 2**60}, str(2**60)),
        ({"$ref": "#/$defs/a", "$defs": {"a": object_of(a=NULL)}} | object_of(b=NULL), '{"a": null, "b": null}'),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 0, "exclusiveMinimum": True}, "1"),
    ],
)
def test_what_fits_ends_with_stop(script, schema, text):
    jsonschema.validate(json.loads(text), schema)
    out = script.write(text, json_schema=schema).completion
    assert (out.content, out.finish_reason) == (text, "stop")


def test_a_format_that_is_known_is_kept_to(script):
    with pytest.raises(Barred):
        script.write('"red"', json_schema={"type": "string", "format": "date"})


@pytest.mark.parametrize(
    "schema, words",
    [
        ({"const": 2**60 + 1}, f"const or an enum has {2**60 + 1}"),
        (object_of(a={"enum": [1, 10**400]}), "const or an enum has 1000"),
        (object_of(a={"required": True}), r"at \$.properties.a.required"),
        ({"unevaluatedProperties": False, "x-guidance": {"lenient": True}}, "unevaluatedProperties is not supported"),
        ({"$schema": 3}, "cannot be compiled"),
        ({"const": "\ud800"}, "lone surrogate"),
    ],
)
def test_a_schema_that_cannot_be_kept_to_is_refused_by_name(script, schema, words):
    with pytest.raises(LitModelError, match=f"json_schema .*{words}"):
        script.request(json_schema=schema)


def test_a_reply_that_a_stop_cuts_short_or_that_overflows_is_an_error(script):
    for stop in ({"stop": ","}, {"stop_token_ids": script.tokenizer.encode(",")}):
        with pytest.raises(LitModelError, match="json_schema was not met.* Leave out stop"):
            script.write("[1, 2]", json_schema={"type": "array"}, **stop)
    with pytest.raises(LitModelError, match="'9e999' cannot be read"):
        script.write("9e999", json_schema={"type": "number"})
    assert script.write("[1, 2]", json_schema={"type": "array"}, max_new_tokens=3).completion.finish_reason == "length"


def test_a_stop_may_end_a_reply_only_where_it_matches_its_regex(script):
    assert script.write("12,34", regex="[0-9,]+", stop=",").completion.text == "12"
    with pytest.raises(LitModelError, match="regex was not met by the reply '12'. Leave out stop"):
        script.write("12,34", regex="[0-9]+,[0-9]+", stop=",")


def test_patterns_of_properties_are_judged_as_the_library_judges_them(script):
    schema = {"patternProperties": {"^x": {"uniqueItems": True}}, "additionalProperties": {"not": {"const": [2]}}}
    schema["x-guidance"] = {"lenient": True}  # so the grammar lets anything through
    for text, fits in [('{"x1": [2], "y": [1, 1]}', True), ('{"x1": [1, 1]}', False), ('{"y": [2]}', False)]:
        assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)) == fits
        with nullcontext() if fits else pytest.raises(LitModelError, match="was not met"):
            script.write(text, json_schema=schema)


def test_no_schema_makes_the_check_take_exponential_time(script):
    kinds = [object_of(of={"$ref": "#"}, kind={"const": kind}) | {"required": ["of", "kind"]} for kind in (1, 2)]
    deep = '{"of": ' * 40 + "null" + ', "kind": 2}' * 40  # the library by itself would make 2**40 checks
    assert script.write(deep, json_schema={"anyOf": [*kinds, NULL]}).completion.finish_reason == "stop"
    slow, text = "^((a|aa)+b|a*c)$", f'"{"a" * 60}c"'
    in_keys = {"additionalProperties": False, "patternProperties": {slow: NULL}}
    for schema, reply in [({"pattern": slow}, text), (in_keys, f"{{{text}: null}}")]:
        with pytest.raises(LitModelError, match="cannot be checked.*timed out"):
            script.write(reply, json_schema=schema)


def test_the_library_the_command_and_the_server_all_say_so(llama, cli, tmp_path):
    llm, words = load(llama), "json_schema was not met by the reply.*oneOf"
    options = {"json_schema": OVERLAPPING, "logit_bias": dict.fromkeys(llm.tokenizer.encode('"a'), 100)}
    for run in (llm.generate, lambda *a, **k: list(llm.stream(*a, **k)), lambda p, **k: llm.generate_batch([p], **k)):
        with pytest.raises(LitModelError, match=words):
            run("Hi", **options)
    with pytest.raises(LitModelError, match=words):
        llm.generate("Hi", num_beams=2, **options)

    flags = [part for name, value in options.items() for part in (f"--{name}", json.dumps(value))]
    status, _, error = cli("generate", llama, "--prompt", "Hi", *flags)
    assert status == 1 and re.search(words, error)

    with serving(llm) as site:
        whole, streamed = (site.post(prompt="Hi", stream=stream, **options) for stream in (False, True))
        assert (whole.status_code, whole.json()["error"]["param"]) == (400, "json_schema")
        assert re.search(words, streamed.text) and '"stop"' not in streamed.text
        assert site.post(prompt="Hi", json_schema=NULL).json()["choices"][0]["text"] == "null"
