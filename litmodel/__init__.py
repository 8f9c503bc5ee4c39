"""litmodel: an LLM framework with one readable model file and Triton kernels."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from litmodel.config import Config
from litmodel.errors import LitModelError

if TYPE_CHECKING:
    from litmodel.api import LLM
    from litmodel.engine.request import Completion
    from litmodel.engine.server import ModelServer, Request
    from litmodel.engine.tracing import Trace
    from litmodel.logprobs import MicroBatch
    from litmodel.model import GPT, KVCache
    from litmodel.mods import TokenValues
    from litmodel.ops import op, use_kernels
    from litmodel.sampling import SamplingParams
    from litmodel.train.api import finetune, pretrain

__all__ = [
    "GPT",
    "LLM",
    "Completion",
    "Config",
    "KVCache",
    "LitModelError",
    "MicroBatch",
    "ModelServer",
    "Request",
    "SamplingParams",
    "TokenValues",
    "Trace",
    "finetune",
    "op",
    "pretrain",
    "use_kernels",
]

# These need torch, which takes a second to import, so `litmodel --help` must not touch them.
_HOMES = {
    "GPT": "model",
    "KVCache": "model",
    "TokenValues": "mods",
    "LLM": "api",
    "Completion": "engine.request",
    "SamplingParams": "sampling",
    "ModelServer": "engine.server",
    "Request": "engine.server",
    "MicroBatch": "logprobs",
    "Trace": "engine.tracing",
    "finetune": "train.api",
    "pretrain": "train.api",
    "op": "ops",
    "use_kernels": "ops",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        if not name.startswith("_") and find_spec(f"litmodel.{name}"):  # as in `litmodel.model.Attention`
            return import_module(f"litmodel.{name}")
        raise AttributeError(f"module 'litmodel' has no attribute {name!r}")
    return getattr(import_module(f"litmodel.{_HOMES[name]}"), name)
