"""The trials of replay: does a replayed step, in the plain loop and in the engine, give what the eager one gives?"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from litmodel.caches import H2O, CacheSettings, Sinks, SnapKV
from litmodel.engine.frontend import Frontend
from litmodel.engine.lora_manager import AdapterHandle
from litmodel.engine.runner import DecodeGraphs
from litmodel.engine.staleness import REPLAY
from litmodel.generate import decode
from litmodel.kernels.models import RECURRENT, tiny_model, tiny_models
from litmodel.ops import Trial
from litmodel.ops.backends import why_unavailable

_FILTERS: dict[str, Any] = {"top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}
_OPTIONS: list[dict[str, Any]] = [{"temperature": 0}, {"temperature": 0.8, **_FILTERS}, {"temperature": 1.0}]
_CACHES = {
    "rings, int8": CacheSettings(torch.int8),
    "sinks": CacheSettings(None, Sinks, 24),
    "H2O": CacheSettings(None, H2O, 16),
    "SnapKV": CacheSettings(None, SnapKV, 20),
}


@REPLAY.cases
def trials() -> Iterator[Trial]:
    if why_unavailable("native", "cpu"):
        return
    factors = {"rope_short_factors": [1.0] * 4, "rope_long_factors": [2.0] * 4, "rope_original_block_size": 2}
    skips = decode, DecodeGraphs.step
    for number, (label, gpt) in enumerate(
        tiny_models(RECURRENT | {"LongRoPE": {"rope_scaling": "longrope", **factors}})
    ):
        yield Trial(label, partial(_run, Frontend(gpt, None), _OPTIONS[number % len(_OPTIONS)], None), skips)

    long = list(range(21))  # more than a ring or a budget holds
    for label, cache in _CACHES.items():
        gpt = tiny_model() if cache.cache_budget else tiny_model(sliding_window=3, sliding_layers=[0, 2], n_layer=3)
        cache.apply_to(gpt)
        yield Trial(label, partial(_run, Frontend(gpt, None), _OPTIONS[0], None, before=long), skips)

    frontend = Frontend(tiny_model(), None)
    n_embd, vocab_size = frontend.model.config.n_embd, frontend.model.config.vocab_size
    A_and_B, table = (torch.randn(2, n_embd) / 4, torch.randn(2, n_embd)), (torch.randn(vocab_size, n_embd), None)
    adapter = frontend.loras.add({"blocks.0.attn.proj": A_and_B}, {"wte": table, "lm_head": table})
    frontend.loras.add({"blocks.1.attn.proj": A_and_B}, {})
    yield Trial("a named adapter", partial(_run, frontend, _OPTIONS[1], adapter), skips)


def _run(
    frontend: Frontend, options: dict[str, Any], adapter: AdapterHandle | None, replayed: bool, before: Iterable = ()
) -> Tensor:
    """The log-probabilities of one request alone, and of two together."""
    options = {"max_new_tokens": 6, "seed": 1, **options}
    alone, *together = (frontend.make_request([*before, *end], options) for end in ([3, 1, 4], [1, 5], [9, 2, 6, 5]))
    together[0].adapter = adapter
    hooks = [] if replayed else [frontend.model.register_forward_hook(lambda *_: None)]  # any hook turns replay off
    try:
        list(frontend.stream(alone))
        list(frontend.run_batch(together, max_batch_size=2))
    finally:
        for hook in hooks:
            hook.remove()
    for request in together:
        if request.error:
            raise request.error
    return torch.tensor([request.completion.logprobs for request in (alone, *together)])
