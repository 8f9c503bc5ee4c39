"""Looking inside: what every layer makes of one prompt."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from litmodel.model import GPT, Batch, attention
from litmodel.ops import use_kernels
from litmodel.ops.backends import scope_with


@dataclass(frozen=True)
class Trace:
    """What `LLM.trace` returns, for a prompt of T tokens. It has no gradients."""

    tokens: list[int]
    hidden_states: Tensor  # (n_layer + 1, T, n_embd): the residual stream before the first block, and after each
    logits: Tensor  # (T, vocab_size)
    _model: GPT
    _attended: dict[int, tuple[Any, ...]]  # by layer, what it gave to `attention`

    @cached_property
    @torch.no_grad()
    def attention(self) -> Tensor:
        """(n_layer, n_head, T, T): how much each query, down the rows, reads of each key.

        A layer that does not call `attention`, such as a recurrent one, has no such weights. Its part is NaN.
        """
        config, T = self._model.config, len(self.tokens)
        weights = [self.hidden_states.new_full((config.n_head, T, T), torch.nan)] * len(self._model.blocks)
        for layer, (q, k, _, *others) in self._attended.items():
            # If key j's value is the j-th unit vector, the weighted sum of the values is the weights themselves.
            unit_vectors = torch.eye(len(k), dtype=k.dtype, device=k.device)[:, None].expand(-1, k.size(1), -1)
            with use_kernels("torch"):
                weights[layer] = attention(q, k, unit_vectors, *others).transpose(0, 1).to(self.logits.device)
        return torch.stack(weights)

    @torch.no_grad()
    def logit_lens(self, position: int = -1) -> Tensor:
        """(n_layer + 1, vocab_size): the logits after the token at `position`, had the model ended at each layer."""
        x = self.hidden_states[:, position]
        return self._model.predict(x, Batch.gather(self._model, x.new_zeros(len(x), 1, dtype=torch.long)))


@torch.no_grad()
def trace(model: GPT, tokens: list[int]) -> Trace:
    states: list[Tensor] = []
    attended: dict[int, tuple[Any, ...]] = {}

    def after_block(block: nn.Module, inputs: Any, x: Tensor) -> None:
        states.append(x.to(model.device))

    def recording(*arguments: Any) -> Tensor:
        attended.setdefault(len(states) - 1, arguments)
        return attention.reference(*arguments)

    hooks = [model.blocks[0].register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))]
    hooks += [block.register_forward_hook(after_block) for block in model.blocks]
    try:
        with use_kernels("torch"), scope_with(overrides={attention: recording}):
            logits = model(torch.tensor([tokens], device=model.device))[0]
    finally:
        for hook in hooks:
            hook.remove()
    return Trace(tokens, torch.stack(states), logits, model, attended)
