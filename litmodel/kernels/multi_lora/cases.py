"""Many LoRA adapters in one batch."""

from collections.abc import Iterator
from typing import Any

from litmodel.kernels.models import LLAMA_8B, QWEN_06B, SMOL_135M
from litmodel.layers.multi_lora import StackedLoRA, add_each_lora
from litmodel.ops import Case, Draw, Tolerance, Work


def _lora(
    draw: Draw,
    label: str,
    ranks: dict[int, int],
    ids: list[int],
    in_features: int,
    out_features: int = 130,
    by_columns: bool = False,
) -> Case:
    factors = {
        id: (draw.normal(rank, in_features) / in_features**0.5, draw.normal(rank, out_features) / rank**0.5)
        for id, rank in ranks.items()
    }
    stack, adapter_ids = StackedLoRA(), draw.ints(ids)
    stack.stack(factors, n_ids=max(ranks) + 1)
    y, x = draw.normal(len(ids), out_features), draw.normal(len(ids), in_features)
    y = y.T.contiguous().T if by_columns else y

    weights = sum(ranks.get(id, 0) for id in set(ids)) * (in_features + out_features)
    tokens = sum(id in ranks for id in ids) * (in_features + 2 * out_features)
    work = Work(bytes=(weights + tokens) * x.element_size())
    tolerance = Tolerance(scale=lambda exact: exact.new_ones(()))  # y and its change are each of this size
    arguments = y, x, stack.A, stack.B, stack.owner, stack.table, adapter_ids, max(ranks.values())
    return Case(label, arguments, {"fwd": work}, tolerance=tolerance)


_MIXED = {1: 2, 2: 19, 4: 57, 5: 384}  # id 3 leaves this layer alone, and id 9 is unknown to it
_TWO = {1: 2, 2: 19}
_EIGHT = dict.fromkeys(range(1, 9), 16)


def _real(ids: list[int], n_embd: int, out_features: int) -> dict[str, Any]:
    return {"ranks": _EIGHT, "ids": ids, "in_features": n_embd, "out_features": out_features}


@add_each_lora.cases
def multi_lora(draw: Draw) -> Iterator[Case]:
    million = _real([*_EIGHT] * 2**17, LLAMA_8B.n_embd, 6144)
    return draw.cases(
        _lora,
        check={
            "ranks 2 to 384": {"ranks": _MIXED, "ids": [5, 0, 2, 3, 1, 4, 2, 9], "in_features": 40, "sliced": True},
            "split along k": {"ranks": _TWO, "ids": [2] * 15 + [1, 1, 0, 2], "in_features": 600, "sliced": True},
            "1 token": {"ranks": {4: 57}, "ids": [4], "in_features": 40},
            "long runs": {"ranks": _TWO, "ids": [1] * 200 + [0] * 10 + [2] * 60, "in_features": 70, "sliced": True},
            "no tokens": {"ranks": _TWO, "ids": [], "in_features": 40},
        },
        gpu={
            "8B qkv, 64 tokens": _real([*_EIGHT] * 8, LLAMA_8B.n_embd, 6144),
            "8B qkv, 8 x 512": _real(sorted([*_EIGHT] * 512), LLAMA_8B.n_embd, 6144),
            "0.6B qkv, 256 tokens": _real([*_EIGHT] * 32, QWEN_06B.n_embd, 4096),
        },
        largest={"8B, 1M tokens": million, "8B, 1M, y by columns": million | {"by_columns": True}},
        cpu={"135M qkv, 32 tokens": _real([*_EIGHT] * 4, SMOL_135M.n_embd, 960)},
    )
