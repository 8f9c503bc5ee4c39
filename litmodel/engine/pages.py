"""Which of the KV cache's pages are free, which are in use and by how many, and what the full ones hold.

A full page is named by a hash of every token up to its end. It keeps that name after its last user has gone, until
the page is needed for something else, so a later prompt that starts the same way finds its keys and values ready.
"""

from array import array
from collections import OrderedDict
from hashlib import blake2b

PAGE_SIZE = 16


def pages_for(n_tokens: int) -> int:
    return -(-n_tokens // PAGE_SIZE)


def page_key(previous: bytes, tokens: list[int]) -> bytes:
    return blake2b(previous + array("q", tokens).tobytes(), digest_size=16).digest()


class Pages:
    def __init__(self, count: int) -> None:
        self.count = count
        self.users = [0] * count
        self._free = OrderedDict.fromkeys(range(count))  # nameless pages first, then the longest unused
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def n_free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        """A page to write to."""
        page, _ = self._free.popitem(last=False)
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
        self.users[page] = 1
        return page

    def share(self, page: int) -> int:
        self._free.pop(page, None)
        self.users[page] += 1
        return page

    def release(self, page: int) -> None:
        self.users[page] -= 1
        if self.users[page] == 0:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._key_of)

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def name(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def forget_names(self) -> None:
        self._page_of.clear()
        self._key_of.clear()
