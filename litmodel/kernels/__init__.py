"""The fast versions of what model.py and sampling.py write in plain PyTorch.

    dispatch.py    for each call, a fast operation if one may stand in for the source; start here
    backends.py    the table of fast operations, and which kinds run on which device
    source.py      has the source been hooked, overridden or edited?
    probes/        does an operation give the source's values, on this device?
    cpu/           the kernels for a CPU, in C
    fallback.py    PyTorch's own fused operations, for where there is no kernel
    stacking.py    lay a layer's experts end to end, for experts.py and its kernels
    head_loss.py   the matmuls and gradients around the cross-entropy, for every back end
    block.py       one token through a block in few launches, where a timing shows that to be faster
    low_rank.py    in training, LoRA's branch without keeping its input
    shared_prefixes.py   in training, compute the start that rows have in common only once

The Triton kernels are here, one operation a file. Each is imported on first use, so litmodel starts quickly and runs
where Triton is not installed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from litmodel.kernels.activation import gated_activation
    from litmodel.kernels.cross_entropy import linear_cross_entropy
    from litmodel.kernels.decode import decode_attention
    from litmodel.kernels.multi_lora import add_lora
    from litmodel.kernels.norm import add_rms_norm, rms_norm
    from litmodel.kernels.prefill import prefill_attention
    from litmodel.kernels.quantized_matmul import quantized_linear
    from litmodel.kernels.rope import rotate_and_cache
    from litmodel.kernels.sampler import sample

__all__ = [
    "add_lora",
    "add_rms_norm",
    "decode_attention",
    "gated_activation",
    "linear_cross_entropy",
    "prefill_attention",
    "quantized_linear",
    "rms_norm",
    "rotate_and_cache",
    "sample",
]

_HOMES = {
    "add_lora": "multi_lora",
    "add_rms_norm": "norm",
    "decode_attention": "decode",
    "gated_activation": "activation",
    "linear_cross_entropy": "cross_entropy",
    "prefill_attention": "prefill",
    "quantized_linear": "quantized_matmul",
    "rms_norm": "norm",
    "rotate_and_cache": "rope",
    "sample": "sampler",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'litmodel.kernels' has no attribute {name!r}")
    return getattr(import_module(f"litmodel.kernels.{_HOMES[name]}"), name)
