"""The fast operations: which lines of the source each stands in for, and what runs it on each back end.

triton      kernels for a GPU. On a CPU they run in an interpreter, for study
native      kernels for a CPU, in C
fallback    PyTorch's own fused operations. They come second, on any device
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from litmodel.errors import LitModelError
from litmodel.kernels.cpu import build
from litmodel.methods import SUMMARIES

TITLES = {"triton": "Triton", "native": "CPU", "fallback": "fallback"}


class Operation(NamedTuple):
    reference: tuple[str, ...]  # the functions, within litmodel, whose lines it takes the place of
    functions: dict[str, str]  # by back end: its function, within litmodel.kernels
    probe: str | None = None  # what makes its inputs for the check on first use, if it has its own file in probes/
    optional: bool = False  # it only joins operations that have kernels of their own, so its loss is never an error

    def function(self, backend: str) -> Callable[..., Any]:
        return look_up(self.functions[backend])


_ATTENTION = Operation(
    ("model.attention", "model.soft_cap", "model.KVCache.key_positions"),
    {"triton": "attention.with_triton", "native": "attention.with_native", "fallback": "attention.with_sdpa"},
)
_LAYERS = "experts", "gated_attention", "latent_attention", "delta_net", "short_conv", "gemma4"
_SAMPLER_LINES = "sampling.choose", "sampling.filtered_weights", "sampling.draw", "sampling.uniform", "sampling._mix"

OPERATIONS = {
    "matmul": Operation(("model.Linear.forward",), {"native": "cpu.launchers.linear", "fallback": "fallback.linear"}),
    "quantized_matmul": Operation(
        (
            "quantize.Quantized.matmul",
            "quantize.Quantized.input_gradient",
            *(f"quantize.{kind}.dequantize" for kind in ("Int8", "Int4", "ZeroPoint", "Float8", "MXFP4")),
            *(f"quantize.{helper}" for helper in ("unpack_nibbles", "_by_group", "_by_row", "_small_floats")),
        ),
        {"triton": "quantized_matmul.quantized_linear", "native": "cpu.launchers.linear_any_format"},
        probe="probes.quantized.probe",
    ),
    "norm": Operation(("model.Norm.forward",), {"triton": "norm.rms_norm", "native": "cpu.launchers.rms_norm"}),
    "add_norm": Operation(
        ("model.add_and_norm", "model.Norm.forward"),
        {"triton": "norm.add_rms_norm", "native": "cpu.launchers.add_rms_norm"},
    ),
    "rope": Operation(
        ("model.rotate_and_cache", "model.apply_rope", "model.KVCache.write"),
        {"triton": "rope.rotate_and_cache", "native": "cpu.launchers.rotate_and_cache"},
    ),
    "prefill": _ATTENTION,
    "decode": _ATTENTION,
    "causal_conv": Operation(
        ("layers/short_conv.causal_conv", "layers/short_conv.read_state", "layers/short_conv.write_state"),
        {"triton": "conv.causal_conv", "native": "cpu.recurrent.causal_conv"},
        probe="probes.recurrent.causal_conv",
    ),
    "delta_rule": Operation(
        (
            "layers/delta_net.delta_rule",
            "layers/delta_net.unit_length",
            "layers/short_conv.read_state",
            "layers/short_conv.write_state",
        ),
        {
            "triton": "recurrent.with_triton",
            "native": "cpu.recurrent.delta_rule",
            "fallback": "recurrent.with_pytorch",
        },
        probe="probes.recurrent.delta_rule",
    ),
    "activation": Operation(
        ("model.gated_activation", "model.ACTIVATIONS"),
        {"triton": "activation.gated_activation", "native": "cpu.launchers.gated_activation"},
    ),
    "cross_entropy": Operation(
        ("model.GPT.predict", "model.Linear.forward", "model.soft_cap", "model.scaled"),
        {"triton": "cross_entropy.linear_cross_entropy", "fallback": "fallback.linear_cross_entropy"},
    ),
    "experts": Operation(
        (
            "layers/experts.run_experts",
            "layers/experts.ClampedMLP.forward",
            "model.MLP.forward",
            "model.gated_activation",
            "model.ACTIVATIONS",
            "model.Linear.forward",
            "lora.Linear.forward",
            *(f"quantize.{method}" for method in ("Quantized.forward", "Quantized.matmul", "ActOrder.forward")),
            *(f"quantize.{kind}.dequantize" for kind in ("Int8", "Int4", "ZeroPoint", "Float8", "MXFP4")),
            *(f"quantize.{helper}" for helper in ("unpack_nibbles", "_by_group", "_by_row", "_small_floats")),
        ),
        {"triton": "experts.with_triton", "native": "experts.with_native"},
        probe="probes.experts.probe",
    ),
    "multi_lora": Operation(
        ("engine/lora_manager.StackedLoRA.forward", "lora.add_low_rank"),
        {"triton": "multi_lora.add_lora", "native": "cpu.launchers.add_lora"},
    ),
    "sampler": Operation(_SAMPLER_LINES, {"triton": "sampler.sample", "native": "cpu.launchers.sample"}),
    "fused_sampler": Operation(
        ("sampling.sample", *_SAMPLER_LINES), {"triton": "sampler.sample_with_logprobs"}, optional=True
    ),
    "rope_tables": Operation(("model.rope_tables",), {"triton": "rope_tables.rope_table"}),
    # These two reach across the parts of a block, so they have whole files.
    "matvec": Operation(("model",), {"triton": "matvec.matvec"}, probe="probes.block.matvec", optional=True),
    "low_rank": Operation(
        ("model", "lora", "quantize", *(f"layers/{kind}" for kind in _LAYERS)),
        {"triton": "low_rank.add_low_rank"},
        probe="probes.block.low_rank",
        optional=True,
    ),
}

# These skip Python too, though they are no kernels. A replayed step skips all of its own, so it has whole files.
SHORTCUTS = {
    "chunked loss": ("model.GPT.forward", "logprobs.cross_entropy", "logprobs.MicroBatch.logits"),
    "shared prefixes": (
        "model",
        "quantize",
        *(f"layers/{kind}" for kind in ("experts", "gated_attention", "latent_attention", "gemma4")),
        *SUMMARIES,
    ),
    "replay": (
        "model",
        "sampling",
        "quantize",
        "engine/lora_manager",
        *(f"layers/{kind}" for kind in _LAYERS),
        *SUMMARIES,
        "generate.decode",
        "engine/runner.DecodeGraphs.step",
    ),
}


def backends_for(choice: str, device: torch.device) -> tuple[str, ...]:
    """The back ends that `--kernels choice` means on this device, in the order in which they are tried."""
    if choice == "auto":
        return {"cuda": ("triton", "fallback"), "cpu": ("native", "fallback")}.get(device.type, ("fallback",))
    if choice == "torch":
        return ()
    if choice not in ("triton", "native"):
        raise LitModelError(f"kernels must be auto, triton, native or torch, not {choice!r}.")
    if device.type not in (("cuda", "cpu", "meta") if choice == "triton" else ("cpu",)):
        raise LitModelError(f"The {TITLES[choice]} kernels do not run on {device.type}. Use kernels=auto.")
    if reason := why_unavailable(choice, device.type):
        raise LitModelError(f"The {TITLES[choice]} kernels cannot run: {reason}. Or use kernels=auto.")
    return choice, "fallback"


@cache
def why_unavailable(backend: str, device_type: str) -> str | None:
    """What keeps all of a back end's kernels from being built, if anything does."""
    if backend == "triton" and find_spec("triton") is None:
        return "Triton is not installed (it exists for Linux only)"
    try:
        if backend == "native":
            build.library()
        elif backend == "triton" and device_type == "cuda":
            import_module("triton").runtime.driver.active.get_current_target()  # its driver is C, compiled on first use
    except Exception as error:
        return " ".join(str(error).split()).rstrip(".")
    return None


def look_up(path: str) -> Callable[..., Any]:
    """The function with this dotted path, within litmodel.kernels."""
    module, _, name = path.rpartition(".")
    return getattr(_module(module), name)


@cache
def _module(name: str) -> Any:
    return import_module(f"litmodel.kernels.{name}")
