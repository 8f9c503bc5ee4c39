"""`transformers` as a peer for one prompt. Each function gives the starting time and then each token's time."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers


class Clock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:  # called with the prompt, and then with each new token
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@torch.inference_mode()
def eager(model: Any, prompt: list[int], new_tokens: int, **options: Any) -> list[float]:
    idx, clock = torch.tensor([prompt], device=model.device), Clock()
    settings = {"do_sample": False, "max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0}
    model.generate(idx, attention_mask=torch.ones_like(idx), streamer=clock, **settings, **options)
    return clock.times


def compiled(model: Any) -> Callable[[list[int], int], list[float]]:
    """With a static cache, `generate` compiles the decode step. Prefill stays eager."""
    config = transformers.CompileConfig(dynamic=False)
    config._compile_all_devices = True  # or a CPU would get the static cache and no compilation

    @cache  # a new cache has new addresses, and their CUDA graph would be recorded again in every round
    def cache_of(length: int) -> Any:
        return transformers.StaticCache(model.config, max_cache_len=length)

    @torch.inference_mode()
    def run(prompt: list[int], new_tokens: int) -> list[float]:
        (static := cache_of(len(prompt) + new_tokens)).reset()
        return eager(model, prompt, new_tokens, cache=static, compile_config=config)

    return run
