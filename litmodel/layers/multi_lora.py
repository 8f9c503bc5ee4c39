"""Many LoRA adapters on one linear layer, each for its own tokens.

All of a layer's adapters lie side by side along the rank axis, and each token carries the id of its own:

```
              adapter 1     adapter 3                 table
    A      │ r rows     │ r' rows        │            id 0: offset 0, rank 0     the base model
    B      │ r rows     │ r' rows        │            id 1: offset 0, rank r
    owner  │ 1 1 1 1    │ 3 3 3 3 3 3    │            id 3: offset r, rank r'
```

An adapter's scale is folded into its B.
"""

import torch
from torch import Tensor, nn

from litmodel.lora import Factors
from litmodel.model import Batch
from litmodel.ops import op


@op
def add_each_lora(
    y: Tensor, x: Tensor, A: Tensor, B: Tensor, owner: Tensor, table: Tensor, adapter_ids: Tensor, max_rank: int
) -> Tensor:
    """y + x Aᵀ B, where a token uses only its own adapter's ranks. A kernel may write the sum into y's memory.

    `table` and `max_rank` say what `owner` says, in the form that a kernel needs.
    """
    low = x @ A.to(y.dtype).T  # (N, all the ranks)
    low = low.masked_fill(adapter_ids[:, None] != owner, 0)
    return torch.addmm(y, low, B.to(y.dtype))


class StackedLoRA(nn.Module):
    """Adds x Aᵀ B to a linear layer's output y, with each token's own adapter."""

    def __init__(self) -> None:
        super().__init__()
        self.ranks: dict[int, int] = {}  # by id, in the order of the rows
        self.A: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.B: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.owner: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.table: Tensor = nn.Buffer(torch.empty(0), persistent=False)

    def forward(self, y: Tensor, x: Tensor, batch: Batch) -> Tensor:
        if batch.adapter_ids is None or not self.ranks:
            return y
        rank = max(self.ranks.values())
        return add_each_lora(y, x, self.A, self.B, self.owner, self.table, batch.adapter_ids, rank)

    def unstack(self) -> dict[int, Factors]:
        """Each adapter's factors, by id."""
        factors, start = {}, 0
        for id, rank in self.ranks.items():
            factors[id] = self.A[start : start + rank], self.B[start : start + rank]
            start += rank
        return factors

    def stack(self, factors: dict[int, Factors], n_ids: int) -> None:
        """Hold these adapters, and no others."""
        ranks = {id: len(A) for id, (A, _) in factors.items()}
        A = torch.cat([A for A, _ in factors.values()] or [self.A[:0]])
        B = torch.cat([B for _, B in factors.values()] or [self.B[:0]])
        owner = [id for id, rank in ranks.items() for _ in range(rank)]
        table = [(owner.index(id), ranks[id]) if id in ranks else (0, 0) for id in range(n_ids)]
        self.owner, self.table = torch.tensor(owner, device=A.device), torch.tensor(table, device=A.device)
        self.ranks, self.A, self.B = ranks, A, B  # last, so that running out of memory changes nothing
