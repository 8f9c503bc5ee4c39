"""Attention sinks (StreamingLLM; Xiao et al., 2023): keep the first few tokens, and the most recent.

A softmax must put its weight somewhere, and many heads rest what they can spare on the first tokens. Drop those, and
the weight lands on tokens that mean something, so the model falls apart.
"""

from torch import Tensor

from litmodel.caches.policy import Held, Policy


class Sinks(Policy):
    n_first = 4

    def score(self, held: Held) -> Tensor:
        return held.positions
