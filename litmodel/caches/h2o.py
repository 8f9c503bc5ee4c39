"""Heavy hitters (H2O; Zhang et al., 2023): keep the tokens that have had the most attention, and the most recent.

A few tokens draw most of the attention, and go on doing so. A new token has had no time to show that, so half of what
is kept goes to the recent ones.
"""

import math

from torch import Tensor

from litmodel.caches.policy import Held, Policy


class H2O(Policy):
    n_observed = math.inf

    @property
    def n_recent(self) -> int:
        return (self.budget - self.stride) // 2

    def score(self, held: Held) -> Tensor:
        return held.attention
