"""The built-in metrics. Each says whether a reply's text is right, given the gold one's."""

import json
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

_IN_A_WORD = "[0-9a-z\u00df-\u00f6\u00f8-\u052f]"  # digits, and the Latin, Greek and Cyrillic letters
_FENCED = re.compile(r"\s*```\w*\s(.*)```\s*", re.DOTALL)


def exact_match(reply: str, gold: str) -> bool:
    """The same text, but for white space at its ends."""
    return plain(reply) == plain(gold)


def contains(reply: str, gold: str) -> bool:
    """In any letter case, but not as part of a longer word or number: "invalid" lacks "valid", and "2.5" lacks "5"."""
    reply, gold = plain(reply).casefold(), plain(gold).casefold()
    before = f"(?<!{_IN_A_WORD})" if re.match(_IN_A_WORD, gold[:1]) else ""
    after = f"(?!{_IN_A_WORD})" if re.match(_IN_A_WORD, gold[-1:]) else ""
    if gold[:1].isdigit():
        before += r"(?<!\d[.,])(?<!(?<!\w)-)"
    if gold[-1:].isdigit():
        after += r"(?![.,]\d)"
    return bool(gold) and re.search(before + re.escape(gold) + after, reply) is not None


def json_match(reply: str, gold: str) -> bool:
    """The same JSON value, whatever the spacing and the order of the keys. It may be in a code fence."""
    return is_json(reply) and _value(reply) == _value(gold)


MATCHES: dict[str, Callable[[str, str], bool]] = {each.__name__: each for each in (exact_match, contains, json_match)}


def plain(text: str) -> str:
    """Unicode has two ways to write é, and files have several ways to end a line."""
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


def is_json(text: str) -> bool:
    try:
        _value(text)
    except (ValueError, ArithmeticError, RecursionError):
        return False
    return True


def _value(text: str) -> Any:
    def number(digits: str) -> tuple[Decimal]:  # in a tuple, as Python takes 1 and True for equal
        return (Decimal(digits),)

    fenced = _FENCED.fullmatch(text)
    return json.loads(plain(fenced[1] if fenced else text), parse_int=number, parse_float=number)
