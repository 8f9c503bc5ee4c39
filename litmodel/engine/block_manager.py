"""The pages of the KV cache (PagedAttention's "blocks"): which are free, and which sequences share.

Prefix caching: a full page is filed under a hash of every token up to its end. It stays there after its last user has
gone, until its memory is needed. So a later prompt that starts the same way finds its keys and values ready.
"""

from array import array
from collections import OrderedDict
from collections.abc import Hashable
from hashlib import blake2b

PAGE_SIZE = 16


def pages_for(n_tokens: int) -> int:
    return (n_tokens + PAGE_SIZE - 1) // PAGE_SIZE


def hash_page(previous_hash: bytes, tokens: list[int]) -> bytes:
    return blake2b(previous_hash + array("q", tokens).tobytes(), digest_size=16).digest()


class BlockManager:
    def __init__(self, n_pages: int) -> None:
        self.n_pages = n_pages
        self.ref_count = [0] * n_pages  # how many sequences use each page
        self._free = OrderedDict.fromkeys(range(n_pages))  # pages with no hash first, then the least recently used
        self.cached: dict[Hashable, int] = {}  # the page that is filed under each hash
        self._hash_of: dict[int, Hashable] = {}

    @property
    def n_free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        """A page to write to."""
        page, _ = self._free.popitem(last=False)
        if page in self._hash_of:
            del self.cached[self._hash_of.pop(page)]
        self.ref_count[page] = 1
        return page

    def share(self, page: int) -> int:
        self._free.pop(page, None)
        self.ref_count[page] += 1
        return page

    def release(self, page: int) -> None:
        self.ref_count[page] -= 1
        if self.ref_count[page] == 0:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._hash_of)

    def is_private(self, page: int) -> bool:
        """Whether its one user may write to it."""
        return self.ref_count[page] == 1 and page not in self._hash_of

    def cache(self, page: int, page_hash: Hashable) -> None:
        if page_hash not in self.cached:
            self.cached[page_hash] = page
            self._hash_of[page] = page_hash

    def reset_prefix_cache(self) -> None:
        self.cached.clear()
        self._hash_of.clear()
