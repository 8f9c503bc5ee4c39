"""Looking inside: what every layer makes of one prompt."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from litmodel.kernels.dispatch import Kernels
from litmodel.model import GPT, Batch, attention


@dataclass(frozen=True)
class Trace:
    """What `LLM.trace` returns, for a prompt of T tokens. It has no gradients."""

    tokens: list[int]
    hidden_states: Tensor  # (n_layer + 1, T, n_embd): the residual stream before the first block, and after each
    logits: Tensor  # (T, vocab_size)
    _model: GPT
    _attended: list[tuple[Any, ...]]  # what each layer gave to `attention`

    @cached_property
    @torch.no_grad()
    def attention(self) -> Tensor:
        """(n_layer, n_head, T, T): how much each query, down the rows, reads of each key.

        A recurrent layer has no such weights, so its part is NaN.
        """
        weights = []
        for q, k, batch, *rule in self._attended:
            # If key j's value is the j-th unit vector, the weighted sum of the values is the weights themselves.
            unit_vectors = torch.eye(len(k), dtype=k.dtype, device=k.device)[:, None].expand(-1, k.size(1), -1)
            y = attention(q, k, unit_vectors, replace(batch, kernels=Kernels()), *rule)
            weights.append(y.transpose(0, 1).to(self.logits.device))
        config, T = self._model.config, len(self.tokens)
        none = self.hidden_states.new_full((config.n_head, T, T), torch.nan)
        for layer in filter(config.recurs, range(config.n_layer)):
            weights.insert(layer, none)
        return torch.stack(weights)

    @torch.no_grad()
    def logit_lens(self, position: int = -1) -> Tensor:
        """(n_layer + 1, vocab_size): the logits after the token at `position`, had the model ended at each layer."""
        x = self.hidden_states[:, position]
        return self._model.predict(x, Batch.gather(self._model, x.new_zeros(len(x), 1, dtype=torch.long)))


class _Recorder(Kernels):
    """It is offered every attention, notes the arguments, and leaves the work to the source."""

    def __init__(self) -> None:
        super().__init__()
        self.attended: list[tuple[Any, ...]] = []

    def attention(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, *rule: Any) -> None:
        self.attended.append((q, k, batch, *rule))


@torch.no_grad()
def trace(model: GPT, tokens: list[int]) -> Trace:
    recorder, states = _Recorder(), []

    def before(block: nn.Module, inputs: tuple[Tensor, Batch]) -> tuple[Tensor, Batch]:
        x, batch = inputs
        if block is model.blocks[0]:
            states.append(x)
        return x, replace(batch, kernels=recorder)

    def after(block: nn.Module, inputs: Any, x: Tensor) -> None:
        states.append(x.to(model.device))

    hooks = [block.register_forward_pre_hook(before) for block in model.blocks]
    hooks += [block.register_forward_hook(after) for block in model.blocks]
    try:
        logits = model(torch.tensor([tokens], device=model.device))[0]
    finally:
        for hook in hooks:
            hook.remove()
    return Trace(tokens, torch.stack(states), logits, model, recorder.attended)
