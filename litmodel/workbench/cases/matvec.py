"""A linear layer for one token with its neighbours folded in, and a whole block made of four such layers."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.func import functional_call

from litmodel.config import Config
from litmodel.kernels.block import matvec, with_matvecs
from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import batch_with, linear_with, norm_with
from litmodel.model import GPT, KVCache, gated_activation
from litmodel.workbench.case import Case, Cases, Draw, Problem, Work
from litmodel.workbench.cases._blocks import SIZES, AroundAttention, random_block
from litmodel.workbench.cases._models import LLAMA_1B, LLAMA_8B


def _layer(
    draw: Draw,
    shape: tuple[int, int],
    bias: bool = False,
    norm: bool = False,
    plus_one: bool = False,
    activation: str | None = None,
    add: bool = False,
) -> Problem:
    n_outputs, in_features = shape
    weight = draw.normal(2 * n_outputs if activation else n_outputs, in_features) / in_features**0.5
    offsets = draw.normal(len(weight)) if bias else None
    before = norm_with(draw.normal(in_features), 0.1, plus_one) if norm else None  # an eps large enough to be missed

    def kernel(x: Tensor, residual: Tensor | None = None) -> Any:
        return matvec(draw.kernels, x, SimpleNamespace(weight=weight, bias=offsets), before, activation, residual)

    def reference(x: Tensor, residual: Tensor | None = None) -> Tensor:
        batch = batch_with(Kernels())
        y = linear_with(weight, offsets)(before(x, batch) if before else x, batch)
        y = gated_activation(y, activation, batch) if activation else y
        return y if residual is None else residual + y

    inputs = [draw.normal(1, in_features)] + [draw.normal(1, n_outputs)] * add
    return Problem(inputs, kernel, reference, {"fwd": Work(bytes=weight.nbytes)}, {"eager": reference})


class _Folding(AroundAttention):
    """Takes the matvec kernel's way, with no timing."""

    def block(self, block: Any, x: Tensor, batch: Any) -> Tensor | None:
        return with_matvecs(block, x, batch)


def _block(draw: Draw, **options: Any) -> Problem:
    """The token at position 3. This is what holds kernels/block.py to the lines of model.py."""
    config = Config(**SIZES | options)
    block, parameters = random_block(draw, partial(GPT, config))
    rope, local_rope = (tuple(draw.normal(2, 1, 1, config.head_size // 2) / 2) for _ in range(2))
    row, position = draw.ints([0]), draw.ints([3])
    where = {"input_pos": position, "input_pos_maxp1": position + 1, "cu_seqlens": draw.ints([0, 1])}
    where |= {"sequence_ids": row}

    def run(kernels: Kernels, x: Tensor, kv: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        cache = {"kv_cache": KVCache([kv[0]], [kv[1]]), "cache_slots": (row, position)}
        batch = batch_with(kernels, rope=rope, local_rope=local_rope, decoding=True, **where, **cache)
        return functional_call(block, dict(zip(parameters, values, strict=True)), (x, batch)), kv

    kv = draw.normal(2, 1, config.n_query_groups, 5, config.head_size)
    inputs = draw.normal(1, config.n_embd), kv, *parameters.values()
    work = Work(bytes=sum(x.nbytes for x in inputs))
    return Problem(inputs, partial(run, _Folding(draw.backend)), partial(run, Kernels()), {"fwd": work})


_BIASES = {"qkv_bias": True, "proj_bias": True, "mlp_bias": True}

CASES = Cases(
    edge=[
        Case("9 x 1100, norm", _layer, shape=(9, 1100), norm=True, bias=True),
        Case("9 x 1100, add", _layer, shape=(9, 1100), add=True, sliced=True),
        Case("70 x 50, 1 + w, gelu", _layer, shape=(70, 50), norm=True, plus_one=True, activation="gelu", bias=True),
        Case("a block", _block),
        Case("a block, qk norm, bias", _block, qk_norm="head", sliding_window=2, rope_interleaved=True, **_BIASES),
    ],
    real=[
        Case("8B norm, qkv", _layer, shape=(6144, LLAMA_8B.n_embd), norm=True),
        Case("8B down, add", _layer, shape=(LLAMA_8B.n_embd, LLAMA_8B.intermediate_size), add=True),
        Case(
            "1B norm, gate_up, silu",
            _layer,
            shape=(LLAMA_1B.intermediate_size, LLAMA_1B.n_embd),
            norm=True,
            activation="silu",
        ),
    ],
)
