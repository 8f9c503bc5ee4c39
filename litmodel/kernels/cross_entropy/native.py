"""The Python side of loss.c. A frozen head is read as it is stored, by matmul.c."""

import torch
from torch import Tensor

from litmodel.kernels.build import FORMATS, are_fp32, call, int64
from litmodel.kernels.cross_entropy import fallback, fused, has_plain_head, head_cross_entropy, shrink_head
from litmodel.kernels.cross_entropy.head_loss import LIFT, Head
from litmodel.kernels.matmul.native import may_round, multiply, multiply_backward
from litmodel.model import GPT, Batch


def _takes(model: GPT, x: Tensor, *_: object) -> bool:
    return are_fp32(x) and has_plain_head(model)


@head_cross_entropy.kernel("native", when=_takes, shrink=shrink_head)
def with_c(model: GPT, x: Tensor, batch: Batch, targets: Tensor, reduction: str, temperature: float) -> Tensor:
    weight = model.lm_head.weight
    is_read_in_place = weight.dtype in FORMATS and weight.is_contiguous() and x.shape[1:] == weight.shape[1:]
    make_head = StoredHead if is_read_in_place else Head
    return fused(chunk_loss, model, x, batch, targets, reduction, temperature, make_head=make_head)


def chunk_loss(logits: Tensor, targets: Tensor, losses: Tensor, softcap: float | None, gradient: bool) -> None:
    is_plain = softcap is None and are_fp32(logits) and targets.shape == losses.shape
    if is_plain and bool(((targets >= 0) & (targets < logits.size(1))).all()):  # or PyTorch names the bad target
        call("cross_entropy", logits, int64(targets), losses, LIFT * gradient, *logits.shape)
    else:
        fallback.chunk_loss(logits, targets, losses, softcap, gradient)


class StoredHead(Head):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.bias, self._rounds = weight, bias, may_round(weight, None)

    def logits(self, x: Tensor) -> Tensor:
        return multiply(x, self.weight, None, None, self.bias, self._rounds)

    def add_input_gradient(self, dx: Tensor, g: Tensor) -> None:
        dx += multiply_backward(g, self.weight, None, None, self._rounds)
