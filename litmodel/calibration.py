"""Better int4 weights, from the inputs that each layer really gets (GPTQ: Frantar et al., 2022).

Rounding each weight to its nearest code keeps W close. What matters is to keep x Wᵀ close, and a layer's inputs are
correlated. So the columns are rounded one at a time, and each makes up for the errors of those before it:

    loss = Σ_rows e H eᵀ = |e L|²        e is a row's errors, H = xᵀx, and L is the Cholesky factor of H

L is lower triangular, so term j of that sum has only the errors from column j on. Going from the last column to the
first, each term then has one error that is still free, and the nearest code makes it as small as it can be.

The inputs come from text that the model writes itself, so no data is needed.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel.model import GPT, Batch, Linear, linear
from litmodel.ops import kernels_of
from litmodel.quantize import Int4, fit_int4_grids, pack_int4
from litmodel.sampling import SamplingMetadata, SamplingParams, choose

VERSION = 2  # raise it with any change of method, or the cache would go on giving the old results
TEXT_LENGTH = 256

_TEXTS_AT_ONCE = 8
_COLUMNS_AT_ONCE = 64  # the errors of earlier columns reach so many in one matmul


def group_size_of(layer: str) -> int:
    """An MLP's first layer has half of all the weights, and gains least from narrow groups. That makes 4.75 bits."""
    return 64 if layer.endswith("gate_up") else 32


def round_with_feedback(weight: Tensor, x: Tensor, group_size: int) -> Int4:
    """`weight` is (out_features, in_features), and x is (tokens, in_features). Both are fp32."""
    H = _second_moments(x)
    power = H.diagonal()
    scale, zero = fit_int4_grids(weight, power, group_size)

    # The columns with the largest inputs are rounded first, while the most others are left to make up for them.
    order = power.argsort()
    L = torch.linalg.cholesky(H[order[:, None], order])
    feedback = (L / L.diagonal()).T.contiguous()  # feedback[j, i] is how much of error i column j takes on

    # From here on, a row is one of W's columns, less its zero points.
    steps = scale.T[order // group_size]
    steps = steps.where(steps != 0, 1e-30)  # all of that group's weights are equal
    exact = weight.T[order] - zero.T[order // group_size]
    errors, codes = torch.zeros_like(exact), torch.empty_like(exact)
    for end in range(len(order), 0, -_COLUMNS_AT_ONCE):
        start = max(0, end - _COLUMNS_AT_ONCE)
        targets = torch.addmm(exact[start:end], feedback[start:end, end:], errors[end:])
        for j in reversed(range(start, end)):
            target = torch.addmv(targets[j - start], errors[j + 1 : end].T, feedback[j, j + 1 : end])
            code = torch.clamp(target.div_(steps[j]).round_(), -8, 7, out=codes[j])
            torch.addcmul(exact[j], code, steps[j], value=-1, out=errors[j])
    return Int4.of(*pack_int4(codes.add_(8).byte()[order.argsort()].T, scale, zero, group_size))


def _second_moments(x: Tensor) -> Tensor:
    """xᵀx, drawn towards its diagonal. With few tokens for its width, some of its correlations are only chance."""
    n_tokens, width = x.shape
    columns = (x / x.abs().max().clamp(min=1e-30)).T.contiguous()  # only its proportions matter, and it cannot overflow
    H = linear(columns, columns)
    power = H.diagonal().clone()
    H *= n_tokens / (n_tokens + width)
    H.diagonal().copy_(power + 0.01 * power.mean() + 1e-12)
    return H


@torch.no_grad()
def write_texts(model: GPT, first_token: int | None, on_token: Callable[[], object]) -> Tensor:
    """Rows of token ids, sampled from the model. Each begins with a random token, after any `first_token`."""
    config, device = model.config, model.device
    widest = max(layer.in_features for layer in model.modules() if isinstance(layer, Linear))
    n_texts = 32 if config.n_expert else min(max(3 * widest // TEXT_LENGTH, 8), 32)  # more would gain little
    texts = torch.randint(config.vocab_size, (n_texts, 1), generator=torch.Generator().manual_seed(0), device="cpu")
    texts = (texts if first_token is None else F.pad(texts, (1, 0), value=first_token)).to(device)
    length = min(TEXT_LENGTH, config.block_size)
    settings = SamplingMetadata.of([SamplingParams(temperature=1.0, seed=seed) for seed in range(n_texts)], device)
    cache, n_cached = model.make_kv_cache(n_texts, length), 0
    while texts.size(1) < length:
        input_pos = torch.arange(n_cached, texts.size(1), device=device)
        logits = model(texts[:, n_cached:], input_pos, kv_cache=cache, logits_at=slice(-1, None))[:, 0]
        with kernels_of(model):
            tokens = choose(logits, settings, input_pos[-1].repeat(n_texts) + 1)
        texts, n_cached = torch.cat([texts, tokens.clamp(min=0)[:, None]], dim=1), texts.size(1)
        on_token()
    return texts[:, :length]


@torch.no_grad()
def calibrate(model: GPT, texts: Tensor, read_weight: Callable[[str], Tensor]) -> Iterator[dict[str, Int4]]:
    """Round a model's int4 layers again, a block at a time, and yield each block's by name.

    `read_weight` gives a layer's original weight. So the whole model never has to fit in more than 4 bits.
    """
    streams = [_input_of_blocks(model, some) for some in texts.split(_TEXTS_AT_ONCE)]
    for number, block in enumerate(model.blocks):
        layers = {
            name: layer
            for name, layer in block.named_modules(prefix=f"blocks.{number}")
            if isinstance(layer, Linear) and isinstance(layer.quantized, Int4)
        }
        with kernels_of(model):
            inputs = _inputs_of(layers, block, streams)
            for name, layer in layers.items():
                layer.quantized = _round(read_weight(name), inputs.pop(name), group_size_of(name), layer.quantized)
            # The next block learns from what these rounded weights give it, errors and all.
            streams = [(block(x, batch), batch) for x, batch in streams]
        yield {name: layer.quantized for name, layer in layers.items() if isinstance(layer.quantized, Int4)}


def _round(weight: Tensor, inputs: list[Tensor], group_size: int, like: Any) -> Int4:
    device = like.codes.device
    worker = device if device.type == "cuda" else torch.device("cpu")  # mps is slow at many small operations
    x = torch.cat(inputs).to(worker, torch.float32) if inputs else torch.empty(0)
    if not (len(x) and x.isfinite().all()):  # such as an expert that no token chose
        return Int4(weight.to(device), group_size)
    return round_with_feedback(weight.to(worker, torch.float32), x, group_size).to(device)


def _inputs_of(
    layers: dict[str, Linear], block: nn.Module, streams: list[tuple[Tensor, Batch]]
) -> dict[str, list[Tensor]]:
    inputs: dict[str, list[Tensor]] = {name: [] for name in layers}

    def keep(name: str, layer: nn.Module, arguments: tuple) -> None:
        inputs[name].append(arguments[0].flatten(0, -2))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(keep, name)))
        for x, batch in streams:
            block(x, batch)
    return inputs


class _ReachedBlocks(Exception):
    pass


def _input_of_blocks(model: GPT, texts: Tensor) -> tuple[Tensor, Batch]:
    """The model runs only as far as its first block."""
    found = []

    def stop(block: nn.Module, arguments: tuple) -> None:
        found.append(arguments)
        raise _ReachedBlocks

    with model.blocks[0].register_forward_pre_hook(stop), suppress(_ReachedBlocks):
        model(texts)
    return found[0]
