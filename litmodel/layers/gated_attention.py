"""Gated attention (Qiu et al., 2025): each token decides how much of each head's output it takes.

    y = proj(attention(q, k, v) * sigmoid(gate))

A softmax must put its weight somewhere. With a gate, a head that has nothing to say can simply be shut.
"""

from torch import Tensor

from litmodel.layers.elementwise import elementwise
from litmodel.model import GPT, Attention, Batch


class GatedAttention(Attention):
    def __init__(self, gpt: GPT, layer: int) -> None:
        super().__init__(gpt, layer)
        parts = {name: rows.stop - rows.start for name, rows in self.qkv.parts.items()}
        parts["query"] *= 2  # each head's query is followed by its gate
        self.qkv = gpt.make_linear(self.config.n_embd, parts, self.config.qkv_bias)

    def project(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        config = self.config
        heads = self.qkv(x, batch).view(x.size(0), -1, config.head_size)
        q_and_gate, k, v = heads.split_with_sizes([2 * config.n_head, config.n_query_groups, config.n_query_groups], 1)
        q, batch.extras.attention_gate = q_and_gate[:, 0::2], q_and_gate[:, 1::2]
        q, k = self.normalise_qk(q, k, batch)
        return q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        return super().attend(q, k, v, batch) * elementwise(Tensor.sigmoid, batch.extras.attention_gate)
