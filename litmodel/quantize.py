"""Weight-only quantisation: keep W as small integers, and turn them back into numbers at the moment of use.

```
    int8    W[n, k] = scale[n] * code[n, k]                                   codes from -127 to 127
    int4    W[n, k] = scale[n, g] * (code[n, k] - 8) + zero[n, g]             codes from 0 to 15, g = k // 32
```

Scales and zero points are bf16, which has the range of fp32. They are kept as raw bits, so that `model.half()` cannot
change them. The weights are frozen, but gradients pass through them to x, which is all that QLoRA needs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel import lora, model
from litmodel.errors import LitModelError
from litmodel.kernels import quantized
from litmodel.kernels.dispatch import Kernels

MODES = ("int8", "int4")

_GROUP = 32
# The int4 grids that are tried: by how many steps a group's least and greatest weights may overhang the ends.
_OVERHANGS = ((0, 0), (0.4, 0.4), (-0.4, -0.4), (0.4, -0.4), (-0.4, 0.4))


def quantize_linear(linear: model.Linear, mode: str) -> None:
    """Replace `linear.weight` by `linear.quantized`, on the same device."""
    _check(mode)
    linear.quantized = (Int8 if mode == "int8" else Int4)(linear.weight.detach())
    del linear.weight


def quantized_bytes(out_features: int, in_features: int, mode: str) -> int:
    """The size of everything that `quantize_linear` keeps of a weight."""
    _check(mode)
    if mode == "int8":
        return out_features * (in_features + 2)
    return out_features * ((in_features + 1) // 2 + 4 * ((in_features + _GROUP - 1) // _GROUP))


def _check(mode: str) -> None:
    if mode not in MODES:
        raise LitModelError(f"quantize must be {' or '.join(MODES)}, not {mode!r}.")


class LinearWithLoRA(lora.Linear):
    """A quantised layer with a trained adapter beside it. Merged and then rounded, the small change would be lost."""

    def __init__(self, layer: model.Linear, A: Tensor, B: Tensor) -> None:
        vars(self).update(vars(layer))  # it takes the layer's place, with its weights under the same names
        self.A, self.B = nn.Buffer(A), nn.Buffer(B)
        self.scale, self.dropout, self.merged = 1.0, 0.0, False  # the adapter's scale is already in B

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.A, self.B


class Quantized(nn.Module):
    """x Wᵀ + b for x of shape (rows, in_features), whatever the format of W."""

    codes: Tensor
    scale_bits: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """W, as (out_features, in_features)."""
        raise NotImplementedError

    def operands(self) -> tuple[Tensor, Tensor]:
        """The codes and the scales, as the kernels take them."""
        raise NotImplementedError

    def forward(self, x: Tensor, bias: Tensor | None, kernels: Kernels) -> Tensor:
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        bias = None if bias is None else bias.to(x.dtype)
        if torch.is_grad_enabled():
            return _FrozenProduct.apply(x, bias, self, kernels)
        return self.matmul(x, bias, kernels)

    def matmul(self, x: Tensor, bias: Tensor | None, kernels: Kernels) -> Tensor:
        if (fast := quantized.matmul(kernels, x, self, bias)) is not None:
            return fast
        return F.linear(x, self.dequantize(x.dtype), bias)


class _FrozenProduct(torch.autograd.Function):
    """Autograd would hold every layer's dequantised W until the backward pass. This makes it again there instead."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: Quantized, kernels: Kernels) -> Tensor:
        ctx.weight = weight
        return weight.matmul(x, bias, kernels)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        dx = dy @ ctx.weight.dequantize(dy.dtype) if ctx.needs_input_grad[0] else None
        return dx, dy.sum(0) if ctx.needs_input_grad[1] else None, None, None


class Int8(Quantized):
    """`codes` is int8 (out_features, in_features), and `scale_bits` the bits of each channel's scale."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        codes, scales = zip(*map(_round_to_int8, _slabs(weight)), strict=True)
        self.register_buffer("codes", torch.cat(codes).contiguous())
        self.register_buffer("scale_bits", torch.cat(scales).view(torch.int16))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        codes, scale = self.operands()
        return codes.float().mul_(scale.float()[:, None]).to(dtype)

    def operands(self) -> tuple[Tensor, Tensor]:
        return self.codes, self.scale_bits.view(torch.bfloat16)


class Int4(Quantized):
    """`codes` holds two to a byte, and `scale_bits` (out_features, groups) a scale and a zero point in each int32.

    A byte holds neighbours in a row, the first in its low half.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        importance = _importance(weight)
        codes, scales = zip(*(_round_to_int4(slab, importance) for slab in _slabs(weight)), strict=True)
        self.register_buffer("codes", _pair_up(torch.cat(codes)))
        self.register_buffer("scale_bits", torch.cat(scales).view(torch.int32).squeeze(2))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        codes = torch.stack((self.codes & 15, self.codes >> 4), dim=2).flatten(1)
        codes = F.pad(codes, (0, -codes.size(1) % _GROUP)).unflatten(1, (-1, _GROUP))
        scale, zero = self.scale_bits[..., None].view(torch.bfloat16).float().split(1, dim=2)
        return codes.float().sub_(8).mul_(scale).add_(zero).flatten(1)[:, : self.in_features].to(dtype).contiguous()

    def operands(self) -> tuple[Tensor, Tensor]:
        return self.codes, self.scale_bits


def _pair_up(codes: Tensor) -> Tensor:
    codes = F.pad(codes, (0, codes.size(1) % 2))
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous()


def _slabs(weight: Tensor) -> tuple[Tensor, ...]:
    """A few rows at a time, so that the fp32 temporaries stay small: on a CPU, small enough for its cache."""
    return weight.split(max(1, (2**18 if weight.is_cpu else 2**24) // weight.size(1)))


def _nonzero(divisor: Tensor) -> Tensor:
    """For a division whose numerator is 0 wherever the divisor is, as when all of a group's weights are equal."""
    return torch.where(divisor == 0, 1, divisor)


def _round_to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    weight = weight.float()
    scale = (weight.abs().amax(1) / 127).bfloat16()
    return (weight / _nonzero(scale.float())[:, None]).round_().clamp_(-127, 127).to(torch.int8), scale


def _importance(weight: Tensor) -> Tensor:
    """How much an error in each column costs, guessed with no data: training gives large inputs small weights."""
    power = torch.stack([slab.float().square().sum(0) for slab in _slabs(weight)]).sum(0)
    return (power / _nonzero(power.mean()) + 0.01) ** -2  # without a floor, an unused column would be infinite


def _round_to_int4(weight: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, one to a byte, and each group's scale and zero point, as (rows, groups, 2).

    A grid from a group's least weight to its greatest is exact for those two and blind to the rest. So round to a few
    grids near that one, fit a line through (code, weight) for each by weighted least squares, and keep the best line.
    """
    in_features, padding = weight.size(1), (0, -weight.size(1) % _GROUP)
    w = F.pad(weight.float(), padding, mode="replicate").unflatten(1, (-1, _GROUP))
    share = F.normalize(F.pad(importance, padding).view(-1, _GROUP), p=1)  # padding counts for nothing

    least = w.amin(2, keepdim=True)
    fraction = (w - least).div_(_nonzero(w.amax(2, keepdim=True) - least))
    mean = (share * w).sum(2, keepdim=True)
    centred, fits = w - mean, []
    for below, above in _OVERHANGS:
        q = (fraction * (15 + below + above)).sub_(8 + below).round_()
        q_mean = (share * q).sum(2, keepdim=True)
        weighted = share * q.sub_(q_mean)
        covariance, variance = (weighted * centred).sum(2, keepdim=True), (weighted * q).sum(2, keepdim=True)
        scale = covariance / variance.clamp(min=1e-6)  # in a constant group, both are only rounding error
        fits.append((scale * covariance, scale, mean - scale * q_mean))
    explained, scales, zeros = (torch.cat(column, dim=2) for column in zip(*fits, strict=True))
    best = explained.argmax(2, keepdim=True)  # the more variance a line explains, the less error it leaves

    scale, zero = scales.gather(2, best).bfloat16(), zeros.gather(2, best).bfloat16()
    codes = (w - zero.float()).div_(_nonzero(scale.float())).round_().clamp_(-8, 7).add_(8).to(torch.uint8)
    return codes.flatten(1)[:, :in_features], torch.cat((scale, zero), dim=2)
