"""The Forgetting Transformer, with a mask as well, as a user would write it."""

import torch.nn.functional as F
from torch import nn

from litmodel import GPT, TokenValues
from litmodel.model import Attention


class Forgetting(Attention):
    def __init__(self, gpt, layer):
        super().__init__(gpt, layer)
        self.gate = nn.Linear(gpt.config.n_embd, gpt.config.n_head)
        self.decay = TokenValues(layer, gpt.config.n_head, running_sum=True)

    def forward(self, x, batch):
        return super().forward(x, self.decay(F.logsigmoid(self.gate(x) + 2), batch))

    def score_mod(self, score, b, h, q_idx, kv_idx):
        return score + self.decay[b, h, q_idx] - self.decay[b, h, kv_idx]

    def mask_mod(self, b, h, q_idx, kv_idx):
        return (q_idx - kv_idx) % 5 != 3


class Mine(GPT):
    def make_attention(self, layer):
        return Forgetting(self, layer)
