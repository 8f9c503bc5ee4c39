"""Weight-only quantisation: keep W as small codes, and turn them back into numbers at the moment of use.

```
    Int8         W[n, k] = scale[n] * code[n, k]                            codes from -127 to 127
    Int4         W[n, k] = scale[n, g] * (code[n, k] - 8) + zero[n, g]      codes from 0 to 15
    ZeroPoint    W[n, k] = scale[n, g] * (code[n, k] - zero[n, g])          codes from 0 to 15, or to 255
    Float8       W[n, k] = scale[n, g] * code[n, k]                         codes are 8-bit floats
    MXFP4        W[n, k] = 2 ** exponent[n, g] * code[n, k]                 codes are 4-bit floats
```

Neighbouring inputs share a scale: g = k // group_size. The first two formats are rounded here, and the others hold
checkpoints that come quantised (checkpoint/quantized.py). Scales are kept as raw bits, so that `model.half()` cannot
change them. The weights are frozen, but gradients pass through them to x, which is all that QLoRA needs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel import model
from litmodel.errors import LitModelError
from litmodel.ops import op
from litmodel.ops.backends import current_scope, scope_with, use_kernels

MODES = ("int8", "int4")

_GROUP = 32  # of int4. calibration.py makes up for the errors of wider groups
# The int4 grids that are tried: by how many steps a group's least and greatest weights may overhang the ends.
_OVERHANGS = ((0, 0), (0.4, 0.4), (-0.4, -0.4), (0.4, -0.4), (-0.4, 0.4))


class _Format(NamedTuple):
    kind: str  # its class below, which says what the bits mean
    bits: int  # of a code
    scale_bytes: int  # of a group
    has_offsets: bool = False  # whether a group has a zero point too
    bias_gap: int = 0  # if the codes are floats: the bias of an fp32's exponent, less that of theirs


FORMATS = {
    "int8": _Format("Int8", 8, 2),
    "int4": _Format("Int4", 4, 4, has_offsets=True),
    "uint8": _Format("ZeroPoint", 8, 4, has_offsets=True),
    "uint4": _Format("ZeroPoint", 4, 4, has_offsets=True),
    "fp8": _Format("Float8", 8, 4, bias_gap=127 - 7),
    "mxfp4": _Format("MXFP4", 4, 1, bias_gap=127 - 1),
}


class Layout(NamedTuple):
    """How each row of W is stored. A Triton kernel takes this as a constant, and so every size is a field."""

    format: str
    in_features: int
    group_size: int  # a multiple of 32. The last group may be cut short
    bits: int
    has_offsets: bool
    bias_gap: int
    row_bytes: int
    n_groups: int

    @staticmethod
    def of(format: str, in_features: int, group_size: int) -> "Layout":
        if group_size % 32 and group_size < in_features:
            raise ValueError(f"The kernels need groups of a multiple of 32 inputs, not of {group_size}.")
        if group_size >= in_features:
            group_size = in_features + -in_features % 32
        _, bits, _, has_offsets, bias_gap = FORMATS[format]
        row_bytes, n_groups = (in_features * bits + 7) // 8, (in_features + group_size - 1) // group_size
        return Layout(format, in_features, group_size, bits, has_offsets, bias_gap, row_bytes, n_groups)

    def n_bytes(self, out_features: int) -> int:
        return out_features * (self.row_bytes + self.n_groups * FORMATS[self.format].scale_bytes)


def quantize_linear(linear: model.Linear, mode: str) -> None:
    """Replace `linear.weight` by `linear.quantized`, on the same device."""
    _check(mode)
    linear.quantized = (Int8 if mode == "int8" else Int4)(linear.weight.detach())
    del linear.weight


def quantized_bytes(out_features: int, in_features: int, mode: str) -> int:
    """The size of everything that `quantize_linear` keeps of a weight."""
    _check(mode)
    return Layout.of(mode, in_features, in_features if mode == "int8" else _GROUP).n_bytes(out_features)


def _check(mode: str) -> None:
    if mode not in MODES:
        raise LitModelError(f"quantize must be {' or '.join(MODES)}, not {mode!r}.")


class Quantized(nn.Module):
    """x Wᵀ + b for x of shape (rows, in_features), whatever the format of W."""

    def __init__(self, out_features: int, in_features: int) -> None:
        super().__init__()
        self.out_features, self.in_features = out_features, in_features

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """W, as (out_features, in_features)."""
        raise NotImplementedError

    def select_rows(self, rows: slice | Tensor) -> "Quantized":
        """A copy of W[rows], with nothing rounded again."""
        raise NotImplementedError

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        bias = None if bias is None else bias.to(x.dtype)
        if torch.is_grad_enabled():
            return _FrozenProduct.apply(x, bias, self)
        return quantized_linear(x, self, bias)


@op
def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight.dequantize(x.dtype), bias)


@op
def input_gradient(dy: Tensor, weight: Quantized) -> Tensor:
    return dy @ weight.dequantize(dy.dtype)


class _FrozenProduct(torch.autograd.Function):
    """Autograd would hold every layer's dequantised W until the backward pass. This makes it again there instead."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: Quantized) -> Tensor:
        scope = current_scope()
        ctx.weight, ctx.kernels, ctx.may_round = weight, scope.choice, scope.may_round
        return quantized_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        with use_kernels(ctx.kernels), scope_with(may_round=ctx.may_round):
            dx = input_gradient(dy, ctx.weight) if ctx.needs_input_grad[0] else None
        return dx, dy.sum(0) if ctx.needs_input_grad[1] else None, None


class Packed(Quantized):
    """The formats that the kernels read. Each row stands alone, so rows can be picked and joined freely.

    `codes` is (out_features, bytes). With 4 bits, a byte holds two neighbours in a row, the first in its low half.
    `scale_bits` is (out_features, groups), of integers whose meaning each subclass gives.
    """

    def __init__(self, codes: Tensor, scale_bits: Tensor, layout: Layout) -> None:
        super().__init__(len(codes), layout.in_features)
        self.codes, self.scale_bits = nn.Buffer(codes.contiguous()), nn.Buffer(scale_bits.contiguous())
        self.layout = layout

    def operands(self) -> tuple[Tensor, Tensor, Layout]:
        """W, as the kernels take it."""
        return self.codes, self.scale_bits, self.layout

    def rough_description(self) -> tuple:
        """A kernel that is right for one matrix is taken to be right for all that have this. See ops/arguments.py."""
        return self.layout, self.out_features.bit_length(), self.codes.get_device()

    @classmethod
    def of(cls, codes: Tensor, scale_bits: Tensor, layout: Layout) -> Self:
        """From codes that are already made."""
        matrix = cls.__new__(cls)
        Packed.__init__(matrix, codes, scale_bits, layout)
        return matrix

    def with_rows(self, codes: Tensor, scale_bits: Tensor) -> Self:
        """Another matrix in the same format."""
        return self.of(codes, scale_bits, self.layout)

    def select_rows(self, rows: slice | Tensor) -> Self:
        index = torch.arange(self.out_features, device=self.codes.device)[rows]
        return self.with_rows(self.codes[index], self.scale_bits[index])


class Int8(Packed):
    """`scale_bits` is int16: a bf16 for each row, which has the range of fp32."""

    def __init__(self, weight: Tensor) -> None:
        codes, scales = zip(*map(_round_to_int8, _slabs(weight)), strict=True)
        layout = Layout.of("int8", weight.size(1), group_size=weight.size(1))
        super().__init__(torch.cat(codes), torch.cat(scales).view(torch.int16)[:, None], layout)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.codes.float().mul_(self.scale_bits.view(torch.bfloat16).float()).to(dtype)


class Int4(Packed):
    """`scale_bits` is int32: a bf16 scale in the low half, and a bf16 zero point in the high."""

    def __init__(self, weight: Tensor, group_size: int = _GROUP) -> None:
        """Each weight goes to the nearest point of its group's grid."""
        scale, zero = fit_int4_grids(weight, _importance(weight), group_size)
        codes = [
            nearest_int4(
                slab, *(x[rows].repeat_interleave(group_size, dim=1)[:, : slab.size(1)] for x in (scale, zero))
            )
            for rows, slab in _numbered_slabs(weight)
        ]
        super().__init__(*pack_int4(torch.cat(codes), scale, zero, group_size))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        codes = _by_group(unpack_nibbles(self.codes), self.layout)
        scale, zero = self.scale_bits[..., None].view(torch.bfloat16).float().split(1, dim=2)
        return _by_row(codes.sub_(8).mul_(scale).add_(zero), self.layout, dtype)


class ZeroPoint(Packed):
    """AWQ's and GPTQ's weights, in the layout "uint4" or "uint8".

    `scale_bits` is int32: the scale as an fp32, with the zero point in its lowest byte. A scale that was fp16 or bf16
    has nothing there.
    """

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        codes = unpack_nibbles(self.codes) if self.layout.bits == 4 else self.codes
        bits = self.scale_bits[..., None]
        scale, zero = (bits & ~255).view(torch.float32), bits & 255
        return _by_row(_by_group(codes, self.layout).sub_(zero).mul_(scale), self.layout, dtype)


class Float8(Packed):
    """A code has a sign, 4 bits of exponent and 3 of fraction (E4M3). `scale_bits` is int32: an fp32."""

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = _small_floats(self.codes, exponent_bits=4, fraction_bits=3)
        scale = self.scale_bits[..., None].view(torch.float32)
        return _by_row(_by_group(values, self.layout).mul_(scale), self.layout, dtype)


class MXFP4(Packed):
    """A code has a sign, 2 bits of exponent and 1 of fraction (E2M1). `scale_bits` is uint8: the exponent plus 127."""

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = _small_floats(unpack_nibbles(self.codes), exponent_bits=2, fraction_bits=1)
        scale = (self.scale_bits[..., None].float() - 127).exp2()
        return _by_row(_by_group(values, self.layout).mul_(scale), self.layout, dtype)


class ActOrder(Quantized):
    """GPTQ's act-order groups inputs that are not neighbours. `sorted` is W[:, order], in which they are."""

    def __init__(self, sorted: Quantized, order: Tensor) -> None:
        super().__init__(sorted.out_features, sorted.in_features)
        self.sorted, self.order = sorted, nn.Buffer(order)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.sorted.dequantize(dtype)[:, self.order.argsort()]

    def select_rows(self, rows: slice | Tensor) -> Quantized:
        return ActOrder(self.sorted.select_rows(rows), self.order)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self.sorted(x.index_select(1, self.order), bias)


class Concatenated(Quantized):
    """Matrices that cannot be stored as one, and so take a matmul each. W is cat(parts)[rows]."""

    def __init__(self, parts: Sequence[Quantized], rows: Tensor) -> None:
        super().__init__(len(rows), parts[0].in_features)
        self.parts: Any = nn.ModuleList(parts)
        self.rows = nn.Buffer(rows)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.cat([part.dequantize(dtype) for part in self.parts])[self.rows]

    def select_rows(self, rows: slice | Tensor) -> Quantized:
        kept, new_rows = self.rows[rows].unique(return_inverse=True)
        parts, start = [], 0
        for part in self.parts:
            if len(own := kept[(start <= kept) & (kept < start + part.out_features)]):
                parts.append(part.select_rows(own - start))
            start += part.out_features
        return parts[0].select_rows(new_rows) if len(parts) == 1 else Concatenated(parts, new_rows)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = torch.cat([part(x, None) for part in self.parts], dim=1).index_select(1, self.rows)
        return y if bias is None else y + bias.to(y.dtype)


def concatenate(parts: Sequence[Quantized]) -> Quantized:
    """One matrix with the rows of all, as when q, k and v are fused. Nothing is rounded again."""
    first = parts[0]
    if len(widths := {part.in_features for part in parts}) > 1:
        raise LitModelError(f"Layers with {' and '.join(map(str, sorted(widths)))} inputs cannot be fused.")
    alike: list[Any] = [part for part in parts if type(part) is type(first)]
    if len(alike) == len(parts):
        if isinstance(first, Packed) and all(part.layout == first.layout for part in alike):
            codes, scale_bits = [part.codes for part in alike], [part.scale_bits for part in alike]
            return first.with_rows(torch.cat(codes), torch.cat(scale_bits))
        if isinstance(first, ActOrder) and all(torch.equal(part.order, first.order) for part in alike):
            return ActOrder(concatenate([part.sorted for part in alike]), first.order)
    n_rows = sum(part.out_features for part in parts)
    return Concatenated(parts, torch.arange(n_rows, device=next(first.buffers()).device))


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two 4-bit codes to a byte, along each row."""
    codes = F.pad(codes, (0, codes.size(1) % 2))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def unpack_nibbles(codes: Tensor) -> Tensor:
    return torch.stack((codes & 15, codes >> 4), dim=2).flatten(1)


def _by_group(values: Tensor, layout: Layout) -> Tensor:
    """(out_features, in_features) -> (out_features, groups, group_size), in fp32. The last group is padded."""
    padding = layout.n_groups * layout.group_size - values.size(1)
    values = F.pad(values, (0, padding)) if padding else values
    return values.float().unflatten(1, (layout.n_groups, -1))


def _by_row(groups: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    """The way back from `_by_group`."""
    return groups.flatten(1)[:, : layout.in_features].to(dtype).contiguous()


def _small_floats(codes: Tensor, exponent_bits: int, fraction_bits: int) -> Tensor:
    """The value of each code, from a table of them all. Not every device has such a type of its own."""
    magnitude = torch.arange(2 ** (exponent_bits + fraction_bits), device=codes.device)
    exponent, fraction = magnitude >> fraction_bits, magnitude % 2**fraction_bits / 2**fraction_bits
    leading_one = exponent > 0  # the smallest numbers, the subnormals, do without it
    bias = 2 ** (exponent_bits - 1) - 1
    values = (fraction + leading_one) * 2 ** exponent.clamp(min=1) / 2**bias
    return torch.cat((values, -values))[codes.int()]


def _slabs(weight: Tensor) -> tuple[Tensor, ...]:
    """A few rows at a time, so that the fp32 temporaries stay small: on a CPU, small enough for its cache."""
    return weight.split(max(1, (2**18 if weight.is_cpu else 2**24) // weight.size(1)))


def _numbered_slabs(weight: Tensor) -> list[tuple[slice, Tensor]]:
    slabs = _slabs(weight)
    size = len(slabs[0])
    return [(slice(i * size, (i + 1) * size), slab) for i, slab in enumerate(slabs)]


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


def nearest_int4(weight: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """The codes, one to a byte."""
    return (weight.float() - zero).div_(_nonzero(scale)).round_().clamp_(-8, 7).add_(8).to(torch.uint8)


def pack_int4(codes: Tensor, scale: Tensor, zero: Tensor, group_size: int) -> tuple[Tensor, Tensor, Layout]:
    """What an `Int4` is made of."""
    scale_bits = torch.stack((scale, zero), dim=2).bfloat16().view(torch.int32).squeeze(2)
    return pack_nibbles(codes), scale_bits, Layout.of("int4", codes.size(1), group_size)


def fit_int4_grids(weight: Tensor, importance: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero point: (rows, groups) each, in fp32 but with the values of bf16s."""
    scales, zeros = zip(*(_fit_grids(slab, importance, group_size) for slab in _slabs(weight)), strict=True)
    return torch.cat(scales).bfloat16().float(), torch.cat(zeros).bfloat16().float()


def _fit_grids(weight: Tensor, importance: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """A grid from a group's least weight to its greatest is exact for those two and blind to the rest.

    So round to a few grids near that one, fit a line through (code, weight) for each by weighted least squares, and
    keep the best line.
    """
    padding = 0, -weight.size(1) % group_size
    w = F.pad(weight.float(), padding, mode="replicate").unflatten(1, (-1, group_size))
    share = F.normalize(F.pad(importance, padding).view(-1, group_size), p=1)  # padding counts for nothing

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
    return scales.gather(2, best).squeeze(2), zeros.gather(2, best).squeeze(2)
