"""A few rows on Apple's `mps`, by PyTorch's own kernels for 8-bit and 4-bit weights. They read our codes as they lie.

    8 bits    W[n, k] = scale[n] code[n, k]
    4 bits    W[n, k] = scale[g, n] (code[n, k] - 8) + offset[g, n]

They take x and the scales in one dtype. That is fp32 here, so that no scale is rounded.
"""

import torch
from torch import Tensor

from litmodel.kernels.quantized_matmul import takes
from litmodel.quantize import Packed, quantized_linear, unpack_nibbles

_FEW_ROWS = 64  # the 4-bit kernel reads all of W for each row, so a prompt does better to dequantise W once
_TILE = 32  # each of W's sizes must be a multiple of this


def fits(x: Tensor, weight: Packed, bias: Tensor | None) -> bool:
    """Whether PyTorch has a kernel for this format and these sizes."""
    if not takes(x, weight, bias) or not 0 < len(x) <= _FEW_ROWS:
        return False
    layout = weight.layout
    if weight.out_features % _TILE or weight.in_features % _TILE:
        return False
    has_known_groups = layout.group_size in (32, 64, 128, 256) and weight.in_features % layout.group_size == 0
    return layout.format == "int8" or (layout.format in ("int4", "uint4") and has_known_groups)


def _fits_on_mps(x: Tensor, weight: Packed, bias: Tensor | None) -> bool:
    return x.device.type == "mps" and fits(x, weight, bias)


def _shrink(x: Tensor, weight: Packed, bias: Tensor | None) -> tuple:
    rows = slice(2 * _TILE)
    return x, weight.select_rows(rows), None if bias is None else bias[rows]


@quantized_linear.kernel("fallback", when=_fits_on_mps, shrink=_shrink, training=False)
def from_the_codes(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    codes, scale_bits, layout = weight.operands()
    inputs = x.float().contiguous()
    if layout.format == "int8":
        y = torch._weight_int8pack_mm(inputs, codes, scale_bits.view(torch.bfloat16).float().flatten())
    else:
        y = _multiply_4_bit(inputs, codes, layout.group_size, _scales_and_offsets(scale_bits, layout.format))
    return (y if bias is None else y + bias).to(x.dtype)


def _scales_and_offsets(scale_bits: Tensor, format: str) -> Tensor:
    """(groups, out_features, 2). `Int4` and `ZeroPoint` say what the bits mean."""
    if format == "int4":
        pairs = scale_bits.view(torch.bfloat16).unflatten(1, (-1, 2))
    else:
        scale, zero = (scale_bits & ~255).view(torch.float32), scale_bits & 255
        pairs = torch.stack((scale, scale * (8 - zero)), dim=2)
    return pairs.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _multiply_4_bit(x: Tensor, codes: Tensor, group_size: int, scales: Tensor) -> Tensor:
    if x.is_cpu:  # so that the cases can be checked with no Mac. A CPU's kernel wants the codes in another order
        repacked = torch._convert_weight_to_int4pack_for_cpu(unpack_nibbles(codes).int(), 1)
        return torch._weight_int4pack_mm_for_cpu(x, repacked, group_size, scales)
    # The kernel asks for the shape of CUDA's tiles, though it reads plain rows of bytes.
    as_tiles = codes.view(torch.int32).view(len(codes) // 8, -1, 32, 1)
    return torch._weight_int4pack_mm(x, as_tiles, group_size, scales)
