"""The plain loop for one prompt: fill a KV cache (prefill), then add a token at a time (decode).

`LLM.generate` runs this loop, so an edit here takes effect there. It adds the rest from outside, in
engine/fast_generate.py: replayed steps, logits processors, speculative decoding, and the second
prefill that a model with LongRoPE needs.
"""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from litmodel.model import GPT, KVCache
from litmodel.ops import kernels_of
from litmodel.sampling import SamplingMetadata, SamplingParams, sample, to_numbers

PREFILL_CHUNK = 2048  # A prompt runs this many tokens at a time, which bounds its memory.
CPU_PREFILL_CHUNK = 256  # A CPU is no faster with more.


def chunk_size(model: GPT) -> int:
    return min(PREFILL_CHUNK, CPU_PREFILL_CHUNK) if model.device.type == "cpu" else PREFILL_CHUNK


def prefill(model: GPT, cache: KVCache, prompt: list[int], n_cached: int = 0) -> Tensor:
    """Put the prompt's keys and values in the cache. Returns the next logits, (1, vocab_size)."""
    idx = torch.tensor([prompt], device=model.device)
    length = torch.tensor(len(prompt), device=model.device)  # RoPE may scale by the whole length.

    # A window or a policy may have dropped keys that are needed again. Then all of the prompt runs.
    start = n_cached if cache.history.can_resume_at(n_cached) else 0
    while start < len(prompt):
        n_free = cache.make_room(start)  # This is where a cache with a budget evicts.
        end = start + int(min(chunk_size(model), n_free, len(prompt) - start))
        input_pos = torch.arange(start, end, device=model.device)
        input_pos_maxp1 = input_pos[-1] + 1
        # Only the prompt's last token needs logits.
        wanted = slice(-1, None) if end == len(prompt) else slice(0, 0)
        chunk = idx[:, start:end]
        logits = model(chunk, input_pos, input_pos_maxp1, kv_cache=cache, logits_at=wanted, rope_length=length)
        start = end
    return logits[:, 0]


def decode(
    model: GPT, cache: KVCache, settings: SamplingMetadata, seen: Tensor | None, token: Tensor, input_pos: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the newest token, a (1,) tensor. Returns the next, its log-probability, and the logits.

    `seen` marks the tokens that the repetition penalty falls on. Everything stays in tensors, so
    that a CUDA graph can replay the step. A replay runs no Python: to stop at a breakpoint in
    every step, use `--kernels torch`.
    """
    input_pos_maxp1 = input_pos + 1
    logits = model(token[None], input_pos, input_pos_maxp1, kv_cache=cache)[:, 0]
    if seen is not None:
        seen.scatter_(1, token[None], True)
    with kernels_of(model):
        token, logprob = sample(logits, settings, input_pos_maxp1, seen)
    return token, logprob, logits


class Decoder:
    """From the tokens so far to the next one and its log-probability, as Python numbers."""

    def __init__(self, model: GPT, cache: KVCache, params: SamplingParams) -> None:
        self.model, self.cache = model, cache
        self.settings = SamplingMetadata.of([params], model.device)
        self.seen: Tensor | None = None
        if params.repetition_penalty != 1:
            self.seen = torch.zeros(1, model.config.vocab_size, dtype=torch.bool, device=model.device)

    def choose(self, tokens: list[int], logits: Tensor, processed: Tensor | None = None) -> tuple[int, float]:
        """Sample from the model's logits, or from what logits processors have made of them."""
        if self.seen is not None:
            self.seen[0, tokens] = True
        position = torch.tensor([len(tokens)], device=self.model.device)
        with kernels_of(self.model):
            return to_numbers(*sample(logits, self.settings, position, self.seen, processed))

    def step(self, tokens: list[int]) -> tuple[int, float]:
        """Call `decode`. Edit that function, not this one: `LLM.generate` calls it another way."""
        token, input_pos = torch.tensor([[tokens[-1]], [len(tokens) - 1]], device=self.model.device)
        token, logprob, _ = decode(self.model, self.cache, self.settings, self.seen, token, input_pos)
        return to_numbers(token, logprob)


@torch.inference_mode()
def generate(
    model: GPT,
    prompt: list[int],
    params: SamplingParams,
    *,
    eos_ids: Collection[int] = (),
    cache: KVCache | None = None,
    n_cached: int = 0,
    make_cache: Callable[[GPT, int], KVCache] = lambda model, length: model.make_kv_cache(1, length),
    make_decoder: Callable[[GPT, KVCache, SamplingParams], Decoder] = Decoder,
) -> Iterator[tuple[int, float]]:
    """Yield each new token with its log-probability, until one of `eos_ids` or `max_new_tokens`.

    Of the other `params`, it reads the seed, temperature, top-k, top-p, min-p and repetition
    penalty. To go on from an earlier call, as a chat does, give its `cache`, and as `n_cached`
    how many of the prompt's tokens that holds. The engine brings its own two `make_` functions.
    """
    max_length = len(prompt) + params.max_new_tokens
    cache = cache or make_cache(model, max_length)
    decoder = make_decoder(model, cache, params)

    tokens = list(prompt)
    logits = prefill(model, cache, tokens, n_cached)
    token, logprob = decoder.choose(tokens, logits)
    while True:
        yield token, logprob
        tokens.append(token)
        if token in eos_ids or len(tokens) == max_length:
            return
        cache.make_room(len(tokens) - 1)  # Only a cache with a budget has anything to do here.
        token, logprob = decoder.step(tokens)
