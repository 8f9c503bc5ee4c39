"""What a JSON schema says about a value, with its references and unions worked out.

A schema can say one thing in many ways: `["string", "null"]`, an `anyOf` of the two, a `$ref` to that. Here they all
become a list of branches. A branch is a plain schema of one `type`, and a value must fit one of the branches.

Tools' schemas are often sloppy, and a model can call those tools all the same. So what makes no sense is ignored.
"""

import operator
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any
from urllib.parse import unquote

Branch = dict[str, Any]

BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_TYPES = {"null": type(None), "boolean": bool, "integer": int, "number": float}
_TYPES |= {"string": str, "array": list, "object": dict}
# The keywords that a branch keeps as they are, and the type of each one's value.
_KEPT: dict[str, Any] = {
    **dict.fromkeys((*BOUNDS, "multipleOf"), int | float),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), int),
    **dict.fromkeys(("pattern", "format"), str),
    **dict.fromkeys(("enum", "required", "prefixItems"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("items", "additionalProperties"), dict | bool),
}
_MAX_STEPS = 50_000  # unions of unions multiply, so a short schema can have billions of branches


class Schema:
    """A whole schema, in which references are looked up. Raises ValueError for one that cannot be worked out."""

    def __init__(self, root: Any) -> None:
        self.root, self._n_steps = root, 0

    def branches(self, part: Any) -> list[Branch]:
        """Those of the root, or of any schema within it."""
        found = []
        for flat in self._flatten(part, ()):
            for name in [name for name in _TYPES if name in flat["type"]]:
                if name == "integer" and "number" in flat["type"]:
                    continue
                branch = flat | {"type": name}
                if "enum" in flat:
                    branch["enum"] = [value for value in flat["enum"] if _has_type(value, name)]
                if branch.get("enum") != []:
                    found.append(branch)
        return found

    def fits(self, branches: list[Branch], value: Any) -> bool:
        """Whether a value, with all that it holds, fits one of these. What cannot be worked out is taken to fit."""
        return any(admits(branch, value) and self._holds_what_fits(branch, value) for branch in branches)

    def _holds_what_fits(self, branch: Branch, value: Any) -> bool:
        if isinstance(value, dict):
            if any(name not in value for name in branch.get("required", ())):
                return False
            parts = [(schema_of_property(branch, name), each) for name, each in value.items()]
        elif isinstance(value, list):
            schemas = chain(branch.get("prefixItems", ()), repeat(branch.get("items", True)))
            parts = list(zip(schemas, value, strict=False))
        else:
            return True
        try:
            return all(self.fits(self.branches(part), each) for part, each in parts)
        except ValueError:
            return True

    def _flatten(self, part: Any, followed: tuple[str, ...]) -> list[Branch]:
        """The same, but each has a set of types."""
        if not isinstance(part, dict):
            return [] if part is False else [{"type": set(_TYPES)}]
        own = {key: value for key, value in part.items() if key in _KEPT and isinstance(value, _KEPT[key])}
        own["type"] = _named_types(part.get("type"))
        if "required" in own:
            own["required"] = [name for name in own["required"] if isinstance(name, str)]
        if "const" in part:
            own["enum"] = [part["const"]]

        # A value must fit one branch out of each of these.
        demands = [self._flatten(each, followed) for each in _listed(part, "allOf")]
        for key in ("anyOf", "oneOf"):
            if choices := _listed(part, key):
                demands.append([flat for each in choices for flat in self._flatten(each, followed)])
        if isinstance(ref := part.get("$ref"), str):
            demands.append([] if ref in followed else self._flatten(self._look_up(ref), (*followed, ref)))

        flats = [own]
        self._spend(1)
        for demand in demands:
            self._spend(len(demand) * sum(map(_size, flats)) + len(flats) * sum(map(_size, demand)))
            flats = [_both(one, other) for one in flats for other in demand if one["type"] & other["type"]]
        return flats

    def _look_up(self, ref: str) -> Any:
        start, *path = unquote(ref).split("/")
        found = self.root if start == "#" else None
        for step in path:
            children = {str(n): each for n, each in enumerate(found)} if isinstance(found, list) else found
            found = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
        if found is None:
            raise ValueError(f"the $ref {ref!r:.80} is no path within the schema")
        return found

    def _spend(self, n_steps: int) -> None:
        self._n_steps += n_steps
        if self._n_steps > _MAX_STEPS:
            raise ValueError("the schema has too many branches")


def schema_of_property(branch: Branch, name: str) -> Any:
    if name in branch.get("properties", {}):
        return branch["properties"][name]
    if patterns := branch.get("patternProperties"):  # they are not matched, as a stranger's could take for ever
        return {"anyOf": [*patterns.values(), branch.get("additionalProperties", False)]}
    return branch.get("additionalProperties", True)


def admits(branch: Branch, value: Any) -> bool:
    """Whether a value has a branch's type, is in its enum and is within its bounds. What it holds is not looked at."""
    if not _has_type(value, branch["type"]) or value not in branch.get("enum", [value]):
        return False
    if isinstance(value, str | list):
        least, most = ("minLength", "maxLength") if isinstance(value, str) else ("minItems", "maxItems")
        return branch.get(least, 0) <= len(value) <= branch.get(most, len(value))
    is_number = branch["type"] in ("integer", "number")
    return not is_number or all(holds(value, branch[key]) for key, holds in BOUNDS.items() if key in branch)


def lists_its_properties(schema: dict[str, Any]) -> bool:
    """JSON Schema lets an object have others, but a model would go on inventing them. So a grammar keeps to these."""
    listed = schema.get("properties")
    if not listed or schema.keys() & {"additionalProperties", "patternProperties"}:
        return False
    return set(schema.get("required", ())) <= listed.keys() and schema.get("minProperties", 0) <= len(listed)


def rewrite(schema: Any, change: Callable[[Any], Any], leave: Callable[[Any], bool] = lambda _: False) -> Any:
    """A copy, in which `change` has been applied to the schema and to each one within it, but for those to `leave`."""
    if isinstance(schema, list):
        return [rewrite(each, change, leave) for each in schema]
    if not isinstance(schema, dict) or leave(schema):
        return schema
    schema = dict(schema)
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}:
        schema[key] = rewrite(schema[key], change, leave)
    for key in schema.keys() & {"properties", "patternProperties", "$defs", "definitions"}:
        if isinstance(schema[key], dict):
            schema[key] = {name: rewrite(each, change, leave) for name, each in schema[key].items()}
    return change(schema)


def _both(one: Branch, other: Branch) -> Branch:
    """What fits both. Where that cannot be said, as for two patterns, it is what fits the second."""
    both = one | other | {"type": one["type"] & other["type"]}
    for key in one.keys() & other.keys():
        if key == "enum":
            shared = set(map(repr, other[key]))
            both[key] = [value for value in one[key] if repr(value) in shared]
        elif key == "required":
            both[key] = one[key] + other[key]
        elif key in ("items", "additionalProperties"):
            both[key] = _all_of(one[key], other[key])
        elif key.startswith(("min", "exclusiveMin")):
            both[key] = max(one[key], other[key])
        elif key.startswith(("max", "exclusiveMax")):
            both[key] = min(one[key], other[key])
    if names := one.get("properties", {}) | other.get("properties", {}):
        both["properties"] = {n: _all_of(schema_of_property(one, n), schema_of_property(other, n)) for n in names}
    return both


def _size(branch: Branch) -> int:
    """About how much work it is to combine a branch with another."""
    return 1 + sum(len(branch.get(key, ())) for key in ("enum", "required", "properties")) // 4


def _all_of(one: Any, other: Any) -> Any:
    if one is False or other is False:
        return False
    return other if one is True else one if other is True else {"allOf": [one, other]}


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    return schema[key] if isinstance(schema.get(key), list) else []


def _named_types(named: Any) -> set[str]:
    types = {name for name in _TYPES if name in (named if isinstance(named, list) else [named])}
    return types | {"integer"} if "number" in types else types or set(_TYPES)


def _has_type(value: Any, name: str) -> bool:
    if name == "integer" and isinstance(value, float):
        return value.is_integer()
    return type(value) is _TYPES[name] or (name == "number" and type(value) is int)
