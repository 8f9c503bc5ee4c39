"""The fast versions of what model.py and sampling.py write in plain PyTorch: one operation a file.

A kernel's module is imported on first use, so litmodel starts quickly and runs where Triton is not installed.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from litmodel.errors import LitModelError
from litmodel.kernels.cpu_linear import linear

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
    "linear",
    "linear_cross_entropy",
    "prefill_attention",
    "quantized_linear",
    "rms_norm",
    "rotate_and_cache",
    "sample",
    "use_triton",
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


def use_triton(choice: str, device: torch.device) -> bool:
    """Whether `choice` ("auto", "triton" or "torch") means Triton on this device."""
    if choice == "auto":
        return device.type == "cuda" and find_spec("triton") is not None
    if choice not in ("triton", "torch"):
        raise LitModelError(f"kernels must be auto, triton or torch, not {choice!r}.")
    if choice == "triton" and find_spec("triton") is None:
        raise LitModelError("Triton is not installed (it exists for Linux only). Use kernels=torch.")
    if choice == "triton" and device.type not in ("cuda", "cpu", "meta"):
        raise LitModelError(f"Triton does not run on {device.type}. Use kernels=torch.")
    return choice == "triton"
