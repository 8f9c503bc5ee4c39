"""A score is a mean over some rows, and other rows would give another. These are its 95% confidence intervals."""

import math
from dataclasses import dataclass

import numpy as np

_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations
_RESAMPLES = 2000

Interval = tuple[float, float]


@dataclass(frozen=True)
class Score:
    """One metric on some rows: Σ sums / Σ counts.

    As a rule each row counts once. For a loss, it counts once for each token. Where a metric gave None, it counts 0.
    """

    sums: np.ndarray
    counts: np.ndarray

    @staticmethod
    def of(values: list[float | None]) -> "Score":
        return Score(np.array([value or 0.0 for value in values]), np.array([value is not None for value in values]))

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / self.counts.sum())

    def of_row(self, index: int) -> float | None:
        return float(self.sums[index] / self.counts[index]) if self.counts[index] else None

    def interval(self) -> Interval | None:
        """None if there are too few rows to say."""
        if np.isin(self.sums, (0, 1)).all() and np.isin(self.counts, (0, 1)).all():
            return wilson(self.mean, int(self.counts.sum()))
        return _middle(self._resampled()) if np.count_nonzero(self.counts) > 1 else None

    def interval_of_gain(self, other: "Score") -> Interval | None:
        """That of self.mean - other.mean. Both meet the same resamples, so what makes a row hard for both cancels."""
        return _middle(self._resampled() - other._resampled()) if np.count_nonzero(self.counts) > 1 else None

    def _resampled(self) -> np.ndarray:
        """The bootstrap: draw as many rows again, with replacement, and take their mean. The draws are fixed."""
        random, n = np.random.default_rng(0), len(self.sums)
        draws = (random.integers(n, size=n) for _ in range(_RESAMPLES))
        with np.errstate(invalid="ignore"):  # no row of a draw may count
            return np.array([self.sums[rows].sum() / self.counts[rows].sum() for rows in draws])


def wilson(share: float, n: int) -> Interval:
    """For a share of right answers (Wilson, 1927). Unlike the bootstrap's, it is not empty when all n are right."""
    centre = share + _Z**2 / (2 * n)
    half = _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    low, high = ((centre + side * half) / (1 + _Z**2 / n) for side in (-1, 1))
    return (0.0 if share == 0 else low), (1.0 if share == 1 else high)


def _middle(means: np.ndarray) -> Interval:
    low, high = np.nanquantile(means, [0.025, 0.975])
    return float(low), float(high)


def with_interval(mean: float, interval: Interval | None, sign: str = "") -> str:
    """Such as "0.850 (0.640 to 0.948)"."""
    return f"{mean:{sign}.3f}" + (f" ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})" if interval else "")
