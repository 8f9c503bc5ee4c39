"""Check that a constrained reply fits its schema, as the `jsonschema` library judges it.

A grammar cannot promise that. It sees digits and not the float that they round to, it cannot tell that a value fits
two branches of a `oneOf`, and a stop string ends a reply wherever it is. A reply that does not fit ends with an error.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from litmodel.errors import BadOption, LitModelError
from litmodel.tokenizer.arguments import loads

_PATTERN_SECONDS = 0.25  # a pattern can take exponential time, and the engine's other requests wait for this


class ReplyValidator:
    """The answer must fit `json_schema`, if there is one, and a call must fit one of `tools`."""

    def __init__(self, json_schema: Any, tools: list[dict[str, Any]], must_call: bool) -> None:
        self._answer = None if json_schema is None else _Validator("json_schema", json_schema)
        functions = [tool["function"] for tool in tools]
        self._tools = {each["name"]: _Validator("tools", each.get("parameters") or {}) for each in functions}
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

        self._option, self._first_errors = option, dict[tuple[int, int], list[Any]]()
        try:
            draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
            draft.check_schema(schema, format_checker=None)
        except jsonschema.SchemaError as error:
            raise BadOption(option, f"cannot be compiled: at {error.json_path}, {error.message:.200}") from error
        except (AttributeError, TypeError, ValueError, RecursionError) as error:  # such as a $schema that is no URL
            raise BadOption(option, f"cannot be compiled: {error}") from error
        self._follow = draft.VALIDATORS["$ref"]
        ours = jsonschema.validators.extend(draft, {"$ref": self._ref, "pattern": _pattern})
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


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
    import jsonschema
    import regex

    if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")
