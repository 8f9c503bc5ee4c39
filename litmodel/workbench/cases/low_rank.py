"""LoRA in training, with the outputs of the norms and the activation made again in the backward pass."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.func import functional_call

from litmodel import lora
from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import batch_with
from litmodel.kernels.probes.block import activate_and_adapt
from litmodel.workbench.case import Case, Cases, Draw, Pass, Problem, Tolerance, Work
from litmodel.workbench.cases._blocks import SIZES, AroundAttention, random_block
from litmodel.workbench.cases._models import LLAMA_8B


def _block(draw: Draw, n: int) -> Problem:
    """The gradients are those of x and of LoRA's factors."""
    config = lora.Config(**SIZES, lora_r=16, lora_alpha=8)
    block, parameters = random_block(draw, partial(lora.GPT, config))
    factors = {name: x for name, x in parameters.items() if ".lora_" in name}
    where = {"input_pos": draw.ints(range(n)), "input_pos_maxp1": draw.ints([n]), "cu_seqlens": draw.ints([0, n])}

    def run(kernels: Kernels, x: Tensor, *values: Tensor) -> Tensor:
        given = parameters | dict(zip(factors, values, strict=True))
        return functional_call(block, given, (x, batch_with(kernels, **where)))

    inputs = draw.normal(n, config.n_embd), *factors.values()
    work: dict[Pass, Work] = {"both": Work(bytes=sum(x.nbytes for x in parameters.values()))}
    # A block rounds many times over: in half precision, the source's own lines are off by up to 4 and 9 eps here.
    tolerance = Tolerance(forward=6, backward=12)
    kernel = partial(run, AroundAttention(draw.backend))
    return Problem(inputs, kernel, partial(run, Kernels()), work, tolerance=tolerance)


def _branch(draw: Draw, n: int, size: int, n_outputs: int, rank: int) -> Problem:
    """The activation, and the branch beside the MLP's last layer."""
    y, gate_up = draw.normal(n, n_outputs), draw.normal(n, 2 * size)
    inputs = y, gate_up, draw.normal(rank, size) / size**0.5, draw.normal(n_outputs, rank) / rank**0.5
    work: dict[Pass, Work] = {
        "fwd": Work(bytes=gate_up.nbytes + 2 * y.nbytes),
        "bwd": Work(bytes=2 * gate_up.nbytes + y.nbytes),
    }
    reference = partial(activate_and_adapt, Kernels())
    return Problem(inputs, partial(activate_and_adapt, draw.kernels), reference, work, {"eager": reference})


_DOWN_8B: dict[str, Any] = {"size": LLAMA_8B.intermediate_size, "n_outputs": LLAMA_8B.n_embd, "rank": 16}

CASES = Cases(
    edge=[Case("7 x 52", _branch, n=7, size=52, n_outputs=40, rank=3, sliced=True), Case("a block", _block, n=7)],
    real=[Case("8B down, 4k tokens", _branch, n=4096, **_DOWN_8B)],
)
