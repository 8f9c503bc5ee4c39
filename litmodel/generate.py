"""The plain loop for one prompt: run the prompt into a KV cache (prefill), then add a token at a time (decode).

    token = sample(prefill(prompt))
    until it is the end:  token = decode(token)

That is the first and the last branch of the loop in `generate`. The two between are for drafts and logits processors.
"""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from litmodel.engine.fast_decode import FastDecode, make_cache
from litmodel.model import GPT, KVCache
from litmodel.sampling import SamplingMetadata, SamplingParams, sample, to_numbers, with_seed
from litmodel.steering import Steering

if TYPE_CHECKING:
    from litmodel.engine.speculation import Draft

PREFILL_CHUNK = 2048  # tokens per model call, which bounds the memory that a long prompt's activations take


@torch.inference_mode()
def generate(
    model: GPT,
    prompt: list[int],
    params: SamplingParams,
    *,
    eos_ids: Collection[int] = (),
    cache: KVCache | None = None,
    n_cached: int = 0,
    steer: Steering | None = None,
    draft: "Draft | None" = None,
) -> Iterator[tuple[int, float]]:
    """Yield each new token with its log-probability, until one of `eos_ids` or `max_new_tokens`.

    This loop only chooses tokens. Its caller, engine/frontend.py, turns them into text, and sees to `stop`,
    `stop_token_ids`, `ignore_eos`, `num_beams`, `json_schema` and `regex`: none of those is read from `params` here.

    Args:
        cache: One from an earlier call, such as the last turn of a chat. Default: a new one.
        n_cached: How many of the prompt's first tokens `cache` holds; the last is always run. A recurrent state cannot
            be rewound, so with one this is either 0 or all that the cache has seen.
        steer: Logits processors (steering.py): penalties, biases, a grammar, or a function of the user's.
        draft: Speculative decoding (engine/speculation.py). It changes the speed, and never the tokens.
    """
    max_length = len(prompt) + params.max_new_tokens
    cache = cache or make_cache(model, max_length)  # `model.make_kv_cache`, in memory that an earlier call has left
    params = with_seed(params)
    settings = SamplingMetadata.of([params], model.device)
    steer = steer or Steering.of(params, len(prompt))  # None, unless the request changes its logits in Python
    seen = None  # which tokens the repetition penalty falls on
    if params.repetition_penalty != 1:
        seen = torch.zeros(1, model.config.vocab_size, dtype=torch.bool, device=model.device)

    # `fast_decode(token, position)` computes `decode`, below. After a few steps it replays a recording of it (a CUDA
    # graph, on a GPU), which runs no Python. To stop at a breakpoint in every step, use `--kernels torch`.
    fast_decode = FastDecode(decode, model, cache, settings, seen, end=max_length - 1)

    def sample_from(logits: Tensor, tokens: list[int]) -> tuple[int, float]:
        if seen is not None:
            seen[0, tokens] = True
        steered = steer(tokens, logits[0])[None] if steer else None
        positions = torch.tensor([len(tokens)], device=model.device)
        return to_numbers(*sample(logits, settings, positions, seen, steered=steered, kernels=model.kernels))

    tokens = list(prompt)
    for position in range(len(prompt), max_length):
        is_first = position == len(prompt)
        # LongRoPE changes its angles at one length, and every key in the cache is then stale.
        is_stale = model.config.rotates_as_long(position) != model.config.rotates_as_long(position - 1)
        if is_first or is_stale:
            token, logprob = sample_from(prefill(model, cache, tokens, n_cached if is_first else 0), tokens)
        elif draft and (logits := draft.next_logits(model, fast_decode, tokens, max_length, params)) is not None:
            token, logprob = sample_from(logits, tokens)
        elif steer:
            token, logprob = sample_from(fast_decode.logits(tokens[-1], position - 1), tokens)
        else:
            token, logprob = fast_decode(tokens[-1], position - 1)

        yield token, logprob
        if token in eos_ids:
            break
        tokens.append(token)


def prefill(model: GPT, cache: KVCache, prompt: list[int], n_cached: int = 0) -> Tensor:
    """Put the prompt's keys and values in the cache, and return the (1, vocab_size) logits of what comes next."""
    idx = torch.tensor([prompt], device=model.device)
    long_rope = {}
    if model.config.rope_scaling == "longrope":  # every chunk must rotate as the whole prompt does
        long_rope["rope_length"] = torch.tensor(len(prompt), device=model.device)

    start = n_cached
    while start < len(prompt):
        room = max(1, cache.row_length - start)  # in a full cache that evicts, tokens go in one by one
        end = min(start + PREFILL_CHUNK, start + room, len(prompt))
        input_pos = torch.arange(start, end, device=model.device)
        input_pos_maxp1 = input_pos[-1] + 1
        wanted = slice(-1, None) if end == len(prompt) else slice(0, 0)  # only the last token's logits are of use
        logits = model(idx[:, start:end], input_pos, input_pos_maxp1, kv_cache=cache, logits_at=wanted, **long_rope)
        start = end
    return logits[:, 0]


def decode(
    model: GPT, cache: KVCache, settings: SamplingMetadata, seen: Tensor | None, token: Tensor, input_pos: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the newest token, a (1,) tensor, and sample the next. Returns that, its log-probability, and the logits."""
    input_pos_maxp1 = input_pos + 1
    logits = model(token[None], input_pos, input_pos_maxp1, kv_cache=cache)[:, 0]
    if seen is not None:
        seen.scatter_(1, token[None], True)
    return *sample(logits, settings, input_pos_maxp1, seen, kernels=model.kernels), logits
