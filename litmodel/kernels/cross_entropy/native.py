"""The Python side of loss.c. A frozen head is read as it is stored, by matmul.c."""

import torch
from torch import Tensor

from litmodel.kernels.build import FORMATS, are_fp32, call, int64
from litmodel.kernels.cross_entropy import fallback, fused, has_plain_head, head_cross_entropy, shrink_head
from litmodel.kernels.cross_entropy.head_loss import LIFT, Head
from litmodel.kernels.matmul.native import fits, may_round, multiply, multiply_backward
from litmodel.model import GPT, Batch, linear


def _takes(model: GPT, x: Tensor, *_: object) -> bool:
    if not has_plain_head(model):
        return False
    head = model.lm_head
    return are_fp32(x) and head.weight.dtype in FORMATS and fits(x, head.weight.size(1), head.bias, len(head.weight))


@head_cross_entropy.kernel("native", when=_takes, shrink=shrink_head)
def with_c(model: GPT, x: Tensor, batch: Batch, targets: Tensor, reduction: str, temperature: float) -> Tensor:
    return fused(chunk_loss, model, x, batch, targets, reduction, temperature, make_head=StoredHead)


def chunk_loss(logits: Tensor, targets: Tensor, losses: Tensor, softcap: float | None, gradient: bool) -> None:
    is_plain = softcap is None and are_fp32(logits) and targets.shape == losses.shape
    if is_plain and bool(((targets >= 0) & (targets < logits.size(1))).all()):  # or PyTorch names the bad target
        call("cross_entropy", logits, int64(targets), losses, LIFT * gradient, *logits.shape)
    else:
        fallback.chunk_loss(logits, targets, losses, softcap, gradient)


class StoredHead(Head):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.bias, self._rounds = weight.contiguous(), bias, may_round(weight, None)

    def logits(self, x: Tensor) -> Tensor:
        if not fits(x, self.weight.size(1)):  # the last norm may be the user's own
            return linear(x, self.weight, self.bias)
        return multiply(x, self.weight, None, None, self.bias, self._rounds)

    def add_input_gradient(self, dx: Tensor, g: Tensor) -> None:
        dx += multiply_backward(g, self.weight, None, None, self._rounds)
