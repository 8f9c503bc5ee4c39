"""Read a text that arrives in pieces, with code that looks as if all of it were there.

A function that reads is a generator, and is called with `yield from`. It yields when it needs more text, and goes on
from there when the next piece has come. So nothing is read twice, however small the pieces are.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACES = re.compile(r"\s*")


class Cursor:
    """A place in a text. A method that does not find what it must raises ValueError."""

    def __init__(self) -> None:
        self.is_last = False  # no more text will come
        self.was_cut = False  # and that is because the tokens ran out
        self._text, self._at = "", 0
        self._recorded: list[str] | None = None

    def push(self, piece: str) -> None:
        self._text, self._at = self._text[self._at :] + piece, 0

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.is_last:
            yield
        return self._at == len(self._text)

    def sees(self, wanted: str) -> Reading[bool]:
        """Whether this text comes next."""
        while (ahead := self._text[self._at : self._at + len(wanted)]) != wanted:
            if self.is_last or not wanted.startswith(ahead):
                return False
            yield
        return True

    def accept(self, wanted: str) -> Reading[bool]:
        """The same, and move past it if it does."""
        if found := (yield from self.sees(wanted)):
            self._move_to(self._at + len(wanted))
        return found

    def expect(self, wanted: str) -> Reading[None]:
        if not (yield from self.accept(wanted)):
            raise ValueError(f"{wanted} is missing")

    def spaces(self) -> Reading[str]:
        """Move past any white space, and return it."""
        parts = []
        while not (yield from self.at_end()) and self._text[self._at].isspace():
            found = _SPACES.match(self._text, self._at)
            assert found
            parts.append(self._move_to(found.end()))
        return "".join(parts)

    def until(self, *stops: str) -> Reading[str]:
        """The text up to the first of `stops`, or up to the end."""
        parts: list[str] = []
        yield from self.pass_on(parts.append, *stops)
        return "".join(parts)

    def pass_on(self, give: Callable[[str], None], *stops: str) -> Reading[None]:
        """Give out that text as it comes. An ending that may yet grow into a stop is held back."""
        while True:
            found = _search_for(stops, self.is_last).search(self._text, self._at)
            give(self._move_to(found.start() if found else len(self._text)))
            if self.is_last or (found and found[0] in stops):
                return
            yield

    def record(self) -> None:
        """Start to keep what is read."""
        self._recorded = []

    def recording(self) -> str:
        """Stop that, and return it."""
        text, self._recorded = "".join(self._recorded or ()), None
        return text

    def unread(self, text: str) -> None:
        """Go back over `text`, which is the last that was read."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def _move_to(self, end: int) -> str:
        passed, self._at = self._text[self._at : end], end
        if self._recorded is not None:
            self._recorded.append(passed)
        return passed


@lru_cache(maxsize=256)
def _search_for(stops: tuple[str, ...], is_last: bool) -> re.Pattern[str]:
    """Matches a stop or, if more text will come, the start of one at the very end."""
    starts = [] if is_last else [rf"{re.escape(stop[:n])}\Z" for stop in stops for n in range(1, len(stop))]
    return re.compile("|".join([*map(re.escape, stops), *starts]) or "(?!)")
