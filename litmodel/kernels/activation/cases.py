"""The gated activation."""

from collections.abc import Iterator

from litmodel.kernels.activation import KINDS
from litmodel.kernels.models import LLAMA_1B, LLAMA_8B, QWEN_06B, SMOL_17B
from litmodel.model import gated_activation
from litmodel.ops import Case, Draw, Work
from litmodel.ops.cases import Pass


def _gate(draw: Draw, label: str, n: int, size: int, name: str = "silu", train: bool = True) -> Case:
    gate_up = draw.normal(n, 2 * size).mul_(3)  # out into both tails
    half = gate_up.nbytes // 2
    work: dict[Pass, Work] = {"fwd": Work(bytes=3 * half)}
    if train:
        work["bwd"] = Work(bytes=5 * half)
    return Case(label, (gate_up, name), work)


@gated_activation.cases
def activation(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        _gate,
        check={
            **{f"{name}, 19 x 52": {"n": 19, "size": 52, "name": name, "sliced": True} for name in KINDS},
            "silu, 2 x 1100": {"n": 2, "size": 1100},
            "no tokens": {"n": 0, "size": 52},
        },
        gpu={
            "8B, 1 token": {"n": 1, "size": LLAMA_8B.intermediate_size, "train": False},
            "8B, 8k tokens": {"n": 8192, "size": LLAMA_8B.intermediate_size},
            "1B, 8k tokens": {"n": 8192, "size": LLAMA_1B.intermediate_size},
            "0.6B, 256 tokens": {"n": 256, "size": QWEN_06B.intermediate_size, "train": False},
        },
        largest={"8B, 256k tokens": {"n": 2**18, "size": LLAMA_8B.intermediate_size}},
        cpu={
            "1.7B, 1 token": {"n": 1, "size": SMOL_17B.intermediate_size},
            "1.7B, 512 tokens": {"n": 512, "size": SMOL_17B.intermediate_size},
        },
    )
