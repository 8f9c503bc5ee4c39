"""Tokenised examples, stored end to end: a million Python lists would take several times the memory."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Examples:
    """A sequence of (ids, is_target). is_target[j] says that token j is to be predicted from those before it."""

    _ids: np.ndarray  # (all tokens,)
    _is_target: np.ndarray  # (all tokens,)
    _spans: np.ndarray  # (examples, 2): start and stop
    row_indices: np.ndarray  # (examples,): the row that each came from. A row can give one example a turn
    n_cut: int  # rows of the whole file that lost their end to the length limit
    n_dropped: int  # and those that lost every target

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(*self._spans[index])
        return self._ids[span].astype(np.int64), self._is_target[span].copy()

    @property
    def n_tokens(self) -> int:
        return int(np.diff(self._spans).sum())

    def subset(self, indices: Iterable[int]) -> "Examples":
        """These examples, in this order. The tokens are shared, not copied."""
        chosen = np.fromiter(indices, dtype=np.int64)
        return replace(self, _spans=self._spans[chosen], row_indices=self.row_indices[chosen])

    def fingerprint(self) -> str:
        """A hash of the tokens, the targets and the order, the same on every machine."""
        digest = hashlib.sha256(np.diff(self._spans).astype("<i8").tobytes())
        for start, stop in self._spans:
            digest.update(self._ids[start:stop].astype("<i4").tobytes() + self._is_target[start:stop].tobytes())
        return digest.hexdigest()
