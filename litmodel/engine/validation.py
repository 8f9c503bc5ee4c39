"""Check that a constrained reply fits its schema, as the `jsonschema` library judges it.

A grammar cannot promise that. It sees digits and not the float that they round to, it cannot tell that a value fits
two branches of a `oneOf`, and a stop string ends a reply wherever it is. A reply that does not fit ends with an error.
"""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from litmodel.errors import BadOption, LitModelError
from litmodel.tokenizer.arguments import loads
from litmodel.tokenizer.tool_calls import arguments_schema

_PATTERN_SECONDS = 0.25  # a pattern can take exponential time, and the engine's other requests wait for this
# So can these, in ways that we cannot limit. llguidance does not follow them either.
_UNBOUNDED = "unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"


class ReplyValidator:
    """An answer must fit the "json_schema" or the "regex" in `answers`, and a call must fit one of `tools`."""

    def __init__(self, answers: dict[str, Any], tools: list[dict[str, Any]], must_call: bool) -> None:
        self._answer = _Validator("json_schema", answers["json_schema"]) if "json_schema" in answers else None
        self._regex = answers.get("regex")
        functions = [tool["function"] for tool in tools]
        self._tools = {each["name"]: _Validator("tools", arguments_schema(each)) for each in functions}
        self._must_call = must_call

    def check_call(self, call: dict[str, Any]) -> None:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in self._tools:
            raise BadOption("tools", f"has no function {name!r:.80}, which the reply calls")
        self._tools[name].check(arguments, f"the call of {name}")

    def check_answer(self, content: str, was_stopped: bool) -> None:
        """For a reply that has ended with no call. `was_stopped` if one of the user's own stops ended it."""
        way_out = ". Leave out stop and stop_token_ids, which cut it short" if was_stopped else ""
        if self._must_call:
            raise BadOption("tool_choice", f"was not met, as the reply {content!r:.200} is no whole call{way_out}")
        # A regex is a grammar by itself, so only a stop can keep a reply from matching it.
        if self._regex is not None and was_stopped and not _matches_whole(self._regex, content):
            raise BadOption("regex", f"was not met by the reply {content!r:.200}{way_out}")
        if self._answer:
            try:
                value = loads(content)
            except ValueError as error:
                cause = f"was not met, as the reply {content!r:.200} cannot be read ({error})"
                raise BadOption("json_schema", cause + way_out) from error
            self._answer.check(value, "the reply")


class _Validator:
    """jsonschema's, kept from fetching anything and from taking exponential time."""

    def __init__(self, option: str, schema: dict[str, Any]) -> None:
        try:
            import jsonschema
            import referencing
        except ImportError as error:
            raise LitModelError('Constrained output needs jsonschema: pip install "litmodel[structured]"') from error

        if unbounded := [word for word in _UNBOUNDED if f'"{word}":' in json.dumps(schema, default=str)]:
            raise BadOption(option, f"cannot be compiled: {unbounded[0]} is not supported. Leave it out")
        self._option, self._first_errors = option, dict[tuple[int, int], list[Any]]()
        try:
            draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
            draft.check_schema(schema, format_checker=None)
        except jsonschema.SchemaError as error:
            raise BadOption(option, f"cannot be compiled: at {error.json_path}, {error.message:.200}") from error
        except (AttributeError, TypeError, ValueError, RecursionError) as error:  # such as a $schema that is no URL
            raise BadOption(option, f"cannot be compiled: {error}") from error
        self._follow = draft.VALIDATORS["$ref"]
        self._check_others = draft.VALIDATORS["additionalProperties"]
        keywords = {"$ref": self._ref, "pattern": _pattern, "patternProperties": _pattern_properties}
        ours = jsonschema.validators.extend(draft, keywords | {"additionalProperties": self._additional_properties})
        # With its $schema, a reference to the root would go back to the library's own class.
        root = {key: value for key, value in schema.items() if key != "$schema"}
        self._validator = ours(root, registry=referencing.Registry())

    def check(self, value: Any, what: str) -> None:
        try:
            error = next(self._validator.iter_errors(value), None)
        except Exception as failure:  # a schema is a program, and can fail in any way
            raise BadOption(self._option, f"cannot be checked against {what}: {failure!r:.200}") from failure
        finally:
            self._first_errors.clear()
        if error:
            cause = f"at {error.json_path}, {error.message:.300}"
            raise BadOption(self._option, f"was not met by {what}: {cause}. A grammar cannot enforce {error.validator}")

    def _ref(self, validator: Any, ref: str, value: Any, schema: Any) -> Iterator[Any]:
        """Each branch of a recursive union would check all that lies below it again, so results are kept."""
        if (key := (id(schema), id(value))) not in self._first_errors:
            self._first_errors[key] = list(islice(self._follow(validator, ref, value, schema), 1))
        for error in self._first_errors[key]:
            yield type(error).create_from(error)  # a copy, as its path is added to on the way up

    def _additional_properties(self, validator: Any, allowed: Any, value: Any, schema: Any) -> Iterator[Any]:
        """The library's check, once we have matched the patterns for it."""
        if isinstance(value, dict):
            matched = [name for name in value for each in schema.get("patternProperties", ()) if _search(each, name)]
            listed = {"properties": [*schema.get("properties", ()), *matched]}
            yield from self._check_others(validator, allowed, value, listed)


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
    import jsonschema

    if isinstance(value, str) and not _search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: Any, schema: Any) -> Iterator[Any]:
    for name in value if isinstance(value, dict) else ():
        for pattern, inner in patterns.items():
            if _search(pattern, name):
                yield from validator.descend(value[name], inner, path=name)


def _search(pattern: str, text: str) -> bool:
    import regex  # unlike `re`, it can give up

    return regex.search(pattern, text, timeout=_PATTERN_SECONDS) is not None


def _matches_whole(pattern: str, text: str) -> bool:
    import regex

    try:
        return regex.fullmatch(pattern, text, timeout=_PATTERN_SECONDS) is not None
    except (regex.error, TimeoutError) as error:
        raise BadOption("regex", f"cannot be checked against a reply that a stop has ended: {error}") from error
