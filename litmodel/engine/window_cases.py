"""The trials of windows.py: does a layer that keeps only its window give what one that keeps every token gives?"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.kernels.models import SETTINGS, tiny_model
from litmodel.model import GPT, Attention
from litmodel.ops import Trial
from litmodel.windows import FORGETTING

_CHUNKS = 20, 1, 3, 30, 1, 1


@FORGETTING.cases
def trials() -> Iterator[Trial]:
    for label, settings in SETTINGS.items():
        if "kv_latent_size" not in settings:
            gpt = tiny_model(None, **settings | {"sliding_window": 5, "block_size": 64})
            for block in gpt.blocks:
                _hide_linear_layers(block.attn)
            yield Trial(label, partial(_run, gpt, torch.randint(gpt.config.vocab_size, (2, 64))), (Attention.forward,))


def _hide_linear_layers(attention: Any) -> None:
    """They never meet the cache, so an edit to their lines is of no concern."""
    for layer in (attention.qkv, attention.proj):
        layer.forward = lambda x, batch, layer=layer: F.linear(x, layer.weight, layer.bias)


def _run(gpt: GPT, idx: Tensor, forgets: bool) -> Tensor:
    cache = gpt.make_kv_cache(len(idx), sum(_CHUNKS))
    if not forgets:
        for buffers in (cache.k, cache.v):
            buffers[:] = [x.new_empty(len(idx), x.size(1), sum(_CHUNKS), x.size(3)) for x in buffers]
    chunks = torch.arange(sum(_CHUNKS)).split(_CHUNKS)
    return torch.cat([gpt(idx[:, input_pos], input_pos, kv_cache=cache) for input_pos in chunks], dim=1)
