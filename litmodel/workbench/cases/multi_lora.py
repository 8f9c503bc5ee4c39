"""Many LoRA adapters in one batch."""

from functools import partial

from torch import Tensor

from litmodel.engine.lora_manager import StackedLoRA
from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import batch_with
from litmodel.workbench.case import Case, Cases, Draw, Problem, Tolerance, Work
from litmodel.workbench.cases._models import LLAMA_8B, QWEN_06B, SMOL_135M


def _lora(draw: Draw, ranks: dict[int, int], ids: list[int], in_features: int, out_features: int = 130) -> Problem:
    factors = {
        id: (draw.normal(rank, in_features) / in_features**0.5, draw.normal(rank, out_features) / rank**0.5)
        for id, rank in ranks.items()
    }
    stack, adapter_ids = StackedLoRA(), draw.ints(ids)
    stack.stack(factors, n_ids=max(ranks) + 1)
    y, x = draw.normal(len(ids), out_features), draw.normal(len(ids), in_features)

    def run(kernels: Kernels, y: Tensor, x: Tensor, A: Tensor, B: Tensor) -> Tensor:
        stack.A, stack.B = A, B
        return stack.forward(y, x, batch_with(kernels, adapter_ids=adapter_ids))

    weights = sum(ranks.get(id, 0) for id in set(ids)) * (in_features + out_features)
    tokens = sum(id in ranks for id in ids) * (in_features + 2 * out_features)
    work, reference = Work(bytes=(weights + tokens) * x.element_size()), partial(run, Kernels())
    tolerance = Tolerance(scale=lambda exact: exact.new_ones(()))  # y and its change are each of this size
    inputs = y, x, stack.A, stack.B
    return Problem(inputs, partial(run, draw.kernels), reference, {"fwd": work}, {"eager": reference}, tolerance)


_MIXED = {1: 2, 2: 19, 4: 57, 5: 384}  # id 3 leaves this layer alone, and id 9 is unknown to it
_TWO = {1: 2, 2: 19}
_EIGHT = dict.fromkeys(range(1, 9), 16)


def _real(label: str, ids: list[int], n_embd: int, out_features: int) -> Case:
    return Case(label, _lora, ranks=_EIGHT, ids=ids, in_features=n_embd, out_features=out_features)


CASES = Cases(
    edge=[
        Case("ranks 2 to 384", _lora, ranks=_MIXED, ids=[5, 0, 2, 3, 1, 4, 2, 9], in_features=40, sliced=True),
        Case("split along k", _lora, ranks=_TWO, ids=[2] * 15 + [1, 1, 0, 2], in_features=600, sliced=True),
        Case("1 token", _lora, ranks={4: 57}, ids=[4], in_features=40),
        Case("long runs", _lora, ranks=_TWO, ids=[1] * 200 + [0] * 10 + [2] * 60, in_features=70, sliced=True),
        Case("no tokens", _lora, ranks=_TWO, ids=[], in_features=40),
    ],
    real=[
        _real("8B qkv, 64 tokens", [*_EIGHT] * 8, LLAMA_8B.n_embd, 6144),
        _real("8B qkv, 8 x 512", sorted([*_EIGHT] * 512), LLAMA_8B.n_embd, 6144),
        _real("0.6B qkv, 256 tokens", [*_EIGHT] * 32, QWEN_06B.n_embd, 4096),
    ],
    laptop=[_real("135M qkv, 32 tokens", [*_EIGHT] * 4, SMOL_135M.n_embd, 960)],
)
