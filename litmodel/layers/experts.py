"""Mixture of experts: many MLPs, of which a router picks a few for each token.

    y = sum over the chosen experts e of  weight_e * MLP_e(x)   +   shared MLP(x), if there is one

A model then has many weights, and a token reads few of them.
"""

import math

import torch
from torch import Tensor, nn

from litmodel.errors import LitModelError
from litmodel.layers.elementwise import elementwise
from litmodel.model import GPT, MLP, Batch, scaled
from litmodel.ops import op


class MixtureOfExperts(nn.Module):
    def __init__(self, gpt: GPT) -> None:
        super().__init__()
        self.config = config = gpt.config
        self.router = gpt.make_linear(config.n_embd, {"router": config.n_expert}, config.router_bias)
        if config.router == "sigmoid":  # pretraining set this to keep the experts equally busy. It has no gradient
            self.router.register_buffer("e_score_correction_bias", torch.zeros(config.n_expert))
        if config.swiglu_limit is not None and not config.gated_mlp:
            raise LitModelError("swiglu_limit clamps a gated MLP, so it needs gated_mlp.")
        expert = MLP if config.swiglu_limit is None else ClampedMLP
        self.experts = nn.ModuleList(expert(gpt, config.expert_size) for _ in range(config.n_expert))
        if config.shared_expert_size:
            self.shared = MLP(gpt, config.shared_expert_size)
        if config.shared_expert_gate:
            if not config.shared_expert_size:
                raise LitModelError("shared_expert_gate needs a shared expert to gate. Set shared_expert_size.")
            self.shared_gate = gpt.make_linear(config.n_embd, {"router": 1}, False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        weights, chosen = self.route(x, batch)
        y = run_experts(self.experts, x, weights, chosen, batch)
        if self.config.shared_expert_gate:
            return y + elementwise(torch.sigmoid, self.shared_gate(x, batch)) * self.shared(x, batch)
        if self.config.shared_expert_size:
            return y + self.shared(x, batch)
        return y

    def route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The weight and the number of each token's experts: (N, n_expert_per_token) each."""
        config = self.config
        logits = self.router(x.float() if config.router_fp32 else x, batch).float()
        if config.router == "sigmoid":
            scores = elementwise(torch.sigmoid, logits)
            ranking = scores + self.router.get_buffer("e_score_correction_bias")  # it sways the choice, not the weights
        else:
            scores = ranking = logits.softmax(dim=-1)
        if config.n_expert_groups_per_token < config.n_expert_groups:
            ranking = self.keep_best_groups(ranking)

        chosen = ranking.topk(config.n_expert_per_token).indices
        weights = scores.gather(1, chosen)
        if config.renormalize_experts:
            weights = weights / weights.sum(dim=-1, keepdim=True).clamp(min=1e-20)
        return scaled(weights, config.expert_scale), chosen

    def keep_best_groups(self, ranking: Tensor) -> Tensor:
        """In pretraining each group of experts was on a machine of its own, and a token could visit only a few."""
        by_group = ranking.unflatten(1, (self.config.n_expert_groups, -1))
        n_counted = 2 if self.config.router == "sigmoid" else 1  # a group is as good as its best one or two experts
        group_scores = by_group.topk(min(n_counted, by_group.size(2))).values.sum(dim=-1)
        best = group_scores.topk(self.config.n_expert_groups_per_token).indices
        is_best = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, best, True)
        return by_group.masked_fill(~is_best[..., None], -math.inf).flatten(1)


@op
def run_experts(experts: nn.ModuleList, x: Tensor, weights: Tensor, chosen: Tensor, batch: Batch) -> Tensor:
    """Each token's weighted sum of its chosen experts' outputs."""
    # In training idle experts run too, so that every process has a gradient for every weight.
    # Otherwise the host looks at which are busy, so a step that comes here cannot be replayed.
    runs_all = experts.training or torch.compiler.is_compiling()
    busy = range(len(experts)) if runs_all else chosen.unique().tolist()
    y = torch.zeros_like(x)
    for expert in busy:
        tokens, slot = torch.where(chosen == expert)
        output = experts[expert](x[tokens], batch.select(tokens))
        y.index_add_(0, tokens, (output * weights[tokens, slot, None]).to(y.dtype))
    return y


class ClampedMLP(MLP):
    """gpt-oss's expert: a SwiGLU whose two halves are clamped, and whose linear half is centred on one."""

    def activate(self, x: Tensor) -> Tensor:
        limit, alpha = self.config.swiglu_limit or math.inf, self.config.swiglu_alpha
        gate, up = x.chunk(2, dim=-1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate * torch.sigmoid(alpha * gate) * (up + 1)
