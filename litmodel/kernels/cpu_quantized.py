"""y = x Wᵀ straight from int8 or int4 codes, by torch's packed CPU operations.

They are fast only in bf16, so x and y are rounded to it, whatever the model's precision; the sums are in fp32. With
many rows it is better to dequantise W once for them all, and each product here returns None to say so.
"""

from functools import cache

import torch
from torch import Tensor

_FEW_ROWS = 32
_GROUP = 32


def int8_product(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor | None:
    if not _suits(x) or x.size(1) % 16:  # it reads whole vectors, and would run past the end of a row
        return None
    return torch._weight_int8pack_mm(_aligned_bf16(x), codes, scale).to(x.dtype)


def int4_product(x: Tensor, tiles: Tensor, scale_bits: Tensor) -> Tensor | None:
    if not _suits(x):
        return None
    codes, scale_and_zero = tiles.view(-1, x.size(1) // 2), scale_bits[..., None].view(torch.bfloat16)
    return torch._weight_int4pack_mm_for_cpu(_aligned_bf16(x), codes, _GROUP, scale_and_zero).to(x.dtype)


def can_tile(codes: Tensor) -> bool:
    """Whether `int4_product` can take these (out_features, in_features) codes."""
    return codes.is_cpu and _tile_rows() > 0 and codes.size(0) % _tile_rows() == 0 and codes.size(1) % _GROUP == 0


def tile(codes: Tensor, rows: int | None = None) -> Tensor:
    """Pack codes as (tiles, in_features, rows / 2): a byte pairs a row of a tile's first half with one of its last."""
    low, high = codes.unflatten(0, (-1, rows or _tile_rows())).chunk(2, dim=1)
    return (low | high << 4).mT.contiguous()


def untile(tiles: Tensor) -> Tensor:
    pairs = tiles.mT.contiguous()
    return torch.cat((pairs & 15, pairs >> 4), dim=1).flatten(0, 1)


@cache
def _tile_rows() -> int:
    """A tile's height follows the processor's vector width, so compare with torch's own packing. 0 if none matches."""
    codes = torch.randint(16, (128, _GROUP), generator=torch.Generator().manual_seed(0), device="cpu")
    theirs = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1).flatten()
    return next((rows for rows in (32, 64) if torch.equal(tile(codes.byte(), rows).flatten(), theirs)), 0)


def _suits(x: Tensor) -> bool:
    return x.is_cpu and 0 < x.size(0) <= _FEW_ROWS


def _aligned_bf16(x: Tensor) -> Tensor:
    """Always a copy: the operations use aligned loads, which crash on a view that starts at an odd address."""
    return x.to(torch.bfloat16, memory_format=torch.contiguous_format, copy=True)
