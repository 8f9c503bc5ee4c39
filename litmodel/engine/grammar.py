"""Constrained decoding: which tokens keep a reply within a JSON schema, a regular expression or a tool call.

llguidance compiles the grammar and follows it. Here we say what the grammar is, and let the model think first.
"""

import copy
import json
import threading
from itertools import takewhile
from os.path import commonprefix
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from litmodel.errors import BadOption, LitModelError
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.lark import Lark, either
from litmodel.tokenizer.reply import ReplyFormat
from litmodel.tokenizer.schema import BOUNDS, lists_its_properties, rewrite

# With any amount of white space allowed, a small model can write nothing else until its tokens run out.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")  # llguidance's
_LARGEST = 2**63 - 1024  # llguidance reads a number as a float, and needs a bound to fit in an int64

_vocabularies: WeakKeyDictionary[Tokenizer, dict[tuple[int, int], Any]] = WeakKeyDictionary()
_building = threading.Lock()


def vocabulary_for(tokenizer: Tokenizer, vocab_size: int) -> Any:
    """llguidance's view of a tokenizer. Making it takes most of a second, so it is kept."""
    try:
        import llguidance
    except ImportError as error:
        raise LitModelError('Constrained output needs llguidance: pip install "litmodel[structured]"') from error
    with _building:
        known, key = _vocabularies.setdefault(tokenizer, {}), (tokenizer.vocab_size, vocab_size)
        if key not in known:
            try:
                known[key] = llguidance.LLTokenizer(_with_markers_renamed(tokenizer), max(key), tokenizer.eos_id)
            except ValueError as error:
                raise LitModelError(f"Constrained output does not work with this tokenizer: {error}") from error
        return known[key]


def _with_markers_renamed(tokenizer: Tokenizer) -> str:
    """Or llguidance would turn a grammar's literal text, such as "<think>", into the token, and then refuse that."""
    described = json.loads(tokenizer.to_json())
    vocabulary = described["model"].get("vocab")
    for token in described["added_tokens"]:
        name = token["content"]
        if token["special"] or (name.startswith("<") and name.endswith(">")):
            token["content"] = f"<|marker{token['id']}|>"
            if isinstance(vocabulary, dict) and name in vocabulary:
                vocabulary[token["content"]] = vocabulary.pop(name)
    return json.dumps(described)


class Grammar:
    """`grammar(output)` is a (vocab_size,) mask of the tokens that may come next.

    Args:
        answers: By option ("json_schema" or "regex"), what an answer must fit.
        tools: The functions of which the reply may call one instead. With no `answers`, it must.
        reply: How the model writes its reasoning and its calls.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_ids: set[int],
        answers: dict[str, Any],
        tools: list[dict[str, Any]],
        reply: ReplyFormat,
    ) -> None:
        self._option = next(iter(answers), "tools")
        self._vocab_size, self._eos_ids = vocab_size, [token for token in eos_ids if token < vocab_size]
        if not self._eos_ids:
            raise BadOption(self._option, "needs a token that ends a reply, so it cannot go with ignore_eos")
        self._vocabulary = vocabulary_for(tokenizer, vocab_size)
        self._markers = tokenizer.added_tokens
        # The tokens around reasoning. We can tell where it starts and ends only if each begins with an added token.
        think = [tokenizer.encode(marker, add_special_tokens=False) for marker in reply.think or ()]
        has_tokens = bool(think) and all(tokens[0] in self._markers.values() for tokens in think)
        self._opens, self._closes = think if has_tokens else ([], [])
        self._opens = tokenizer.encode(reply.before_reasoning, add_special_tokens=False) + self._opens
        breaks = (tokenizer.encode(text, add_special_tokens=False)[-1:] for text in ("\n", "\n\n"))
        self._line_breaks = [token for tokens in breaks for token in tokens]
        self._starts_thinking, self._may_think = reply.starts_thinking, reply.may_think and has_tokens
        if self._starts_thinking and not has_tokens:
            raise BadOption(self._option, "cannot follow the reasoning of a model that has no token to end it")

        from llguidance import LLMatcher

        try:
            self._matcher = LLMatcher(self._vocabulary, self._source(answers, tools, reply), log_level=0)
        except (ValueError, TypeError, RecursionError) as error:
            raise BadOption(self._option, f"cannot be compiled: {error}") from error
        self._consumed: list[int] = []
        self._mask_after([])  # a grammar that nothing can satisfy shows only now
        self._n_shared = self._matcher.validate_tokens(self._opens)  # harmony's answer starts as its reasoning does

    def fork(self) -> "Grammar":
        """For another request, with no second compilation."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def __call__(self, output: list[int]) -> Tensor:
        opens = self._opens
        if self._starts_thinking or (self._may_think and output[: len(opens)] == opens):
            return self._mask_with_reasoning(output)
        if self._may_think and output == opens[: len(output)]:  # it may go on to open its reasoning
            mask = self._mask_after(output) if len(output) <= self._n_shared else self._no_token()
            mask[opens[len(output)]] = True
            return mask
        return self._mask_after(output)

    def _mask_with_reasoning(self, output: list[int]) -> Tensor:
        closes = self._closes
        if closes[0] not in output:  # reasoning is free, but the reply cannot end there
            mask = ~self._no_token()
            mask[self._eos_ids] = False
            return mask
        closing = output[output.index(closes[0]) :]
        if len(closing) < len(closes):
            mask = self._no_token()
            mask[closes[len(closing)]] = True
            return mask
        after = closing[len(closes) :]  # up to two line breaks may come before the answer
        n_breaks = len(list(takewhile(self._line_breaks.__contains__, after[:2])))
        mask = self._mask_after(after[n_breaks:])
        if n_breaks == len(after) < 2:
            mask[self._line_breaks] = True
        return mask

    def _no_token(self) -> Tensor:
        return torch.zeros(self._vocab_size, dtype=torch.bool)

    def _mask_after(self, answer: list[int]) -> Tensor:
        matcher, n_same = self._matcher, len(self._consumed)
        if answer[:n_same] != self._consumed:  # another beam
            n_same = len(commonprefix([answer, self._consumed]))
            matcher.rollback(len(self._consumed) - n_same)
        matcher.consume_tokens(answer[n_same:])
        self._consumed = answer

        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            lines = matcher.get_error().splitlines()
            cause = next((line for line in lines if line.strip()), "")
            detail = [line.removeprefix("error:").strip() for line in lines if line.startswith("error:")]
            raise BadOption(self._option, f"cannot be {'followed' if answer else 'compiled'}: {(detail or [cause])[0]}")
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)
        if self._vocabulary.eos_token < self._vocab_size:
            mask[self._vocabulary.eos_token] = False  # it knows of only one, which need not be this request's
        if matcher.is_accepting():
            mask[self._eos_ids] = True
        if not mask.any():
            raise BadOption(self._option, "cannot be satisfied: no token can come next")
        return torch.from_numpy(mask)

    def _source(self, answers: dict[str, Any], tools: list[dict[str, Any]], reply: ReplyFormat) -> str:
        """A grammar in Lark's syntax, which refers by name to one for each schema."""
        from llguidance import LLMatcher

        is_special = self._vocabulary.is_special_token
        lark = Lark({name: token for name, token in self._markers.items() if is_special(token)})
        choices = [reply.calls.grammar(lark, tool["function"]) for tool in tools if reply.calls]
        header, parts = " ".join(map(lark.marker, reply.before_answer)), {}
        if "json_schema" in answers:
            choices.append(f"{header} {lark.json(answers['json_schema'])}")
        if "regex" in answers:
            choices.append(f"{header} @regex")
            parts["regex"] = LLMatcher.grammar_from_regex(answers["regex"])
        for name, schema in lark.schemas.items():
            parts[name] = LLMatcher.grammar_from_json_schema(json.dumps(_for_llguidance(schema)), defaults=_JSON_STYLE)
        named = [json.loads(part)["grammars"][0] | {"name": name} for name, part in parts.items()]
        return json.dumps({"grammars": [{"lark_grammar": lark.source(either(choices))}, *named]})


def _for_llguidance(schema: Any) -> Any:
    """The schema as llguidance can follow it, with its objects closed to properties that they do not list."""
    combined = []

    def adapt(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("format") not in _FORMATS:  # the standard makes a format a remark, which need not be understood
            part.pop("format", None)
        for key in part.keys() & BOUNDS.keys():
            if not isinstance(part[key], bool):
                part[key] = max(part[key], -_LARGEST) if "inimum" in key else min(part[key], _LARGEST)
        for value in (part.get("const"), *part.get("enum", ())):
            if isinstance(value, int) and (abs(value) > _LARGEST or float(value) != value):
                raise ValueError(f"a const or an enum has {value}, which a grammar would round. Make it a string")
        if _is_combined(part):
            combined.append(part)
        return part

    def close(part: dict[str, Any]) -> dict[str, Any]:
        return part | {"additionalProperties": False} if lists_its_properties(part) else part

    schema = rewrite(schema, adapt)
    # Each part of a combination lists only some of the properties, and any definition may be such a part.
    kept = ("$defs", "definitions") if combined else ()
    return rewrite(schema, close, leave=_is_combined) | {key: schema[key] for key in kept if key in schema}


def _is_combined(schema: dict[str, Any]) -> bool:
    """Whether a value must fit several schemas at once."""
    has_choice, has_own = schema.keys() & {"anyOf", "oneOf", "$ref"}, schema.keys() & {"properties", "required"}
    return bool(has_choice and has_own) or "allOf" in schema
