"""SnapKV (Li et al., 2024): the last few queries vote for the keys that they read.

The votes are averaged over neighbours, so that a phrase is kept whole, and not only its first token. The paper votes
once, when the whole prompt is in the cache. Here there is a vote at every eviction, so the prompt need never fit.
"""

import torch.nn.functional as F
from torch import Tensor

from litmodel.caches.policy import Held, Policy


class SnapKV(Policy):
    n_neighbours = 5  # the width of the average

    @property
    def n_observed(self) -> int:
        return max(1, min(32, self.budget // 4))

    @property
    def n_recent(self) -> int:
        """The voters themselves stay."""
        return self.n_observed

    def score(self, held: Held) -> Tensor:
        votes = held.attention[:, : -self.n_observed]
        averaged = F.avg_pool1d(votes, self.n_neighbours, stride=1, padding=self.n_neighbours // 2)
        return F.pad(averaged, (0, self.n_observed))
