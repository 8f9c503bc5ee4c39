"""The plain loop for one prompt: run the prompt into a KV cache (prefill), then add a token at a time (decode)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from litmodel import kernels
from litmodel.cuda_graph import Replayed, can_replay
from litmodel.errors import LitModelError
from litmodel.model import GPT, KVCache
from litmodel.sampling import RowSettings, SamplingParams, sample

PREFILL_CHUNK = 2048  # tokens a call: bounds the memory that a long prompt's activations take
BAD_LOGITS = (
    "The model's logits are not finite (NaN or infinity). Its weights are damaged, or its activations overflow "
    "16-true precision: try bf16-true or 32-true."
)


@torch.inference_mode()
def generate(
    model: GPT, prompt: list[int], params: SamplingParams, *, cache: KVCache | None = None, n_cached: int = 0
) -> Iterator[tuple[int, float]]:
    """Yield up to `max_new_tokens` tokens, each with its log-probability. The caller stops when it has enough.

    A `cache` from an earlier call may already hold the first `n_cached` tokens of the prompt.
    """
    cache = cache or model.make_kv_cache(1, len(prompt) + params.max_new_tokens)
    decoder = Decoder(model, cache, prompt, params)
    decoder.choose(prefill(model, cache, prompt, n_cached))
    step = Replayed(decoder.step, model.device) if can_replay(model) else decoder.step
    tokens = list(prompt)
    while True:
        token, logprob = decoder.read()
        yield token, logprob
        tokens.append(token)
        if len(tokens) == len(prompt) + params.max_new_tokens:
            return
        if model.config.rotates_as_long(len(tokens)) == model.config.rotates_as_long(len(tokens) - 1):
            step()
        else:  # LongRoPE has just changed its angles, so every cached key is stale
            decoder.choose(prefill(model, cache, tokens))


def prefill(model: GPT, cache: KVCache, prompt: list[int], n_cached: int = 0) -> Tensor:
    """Put the prompt's keys and values in the cache, and return the (1, vocab_size) logits of what comes next."""
    idx = torch.tensor([prompt], device=model.device)
    input_pos_maxp1 = torch.tensor(len(prompt), device=model.device)
    for start in range(n_cached, len(prompt), PREFILL_CHUNK):
        end = min(start + PREFILL_CHUNK, len(prompt))
        input_pos = torch.arange(start, end, device=model.device)
        wanted = slice(-1, None) if end == len(prompt) else slice(0, 0)  # only the last token's logits are of use
        logits = model(idx[:, start:end], input_pos, input_pos_maxp1, kv_cache=cache, logits_at=wanted)
    return logits[:, 0]


class Decoder:
    """The decode step. All that changes between steps is in tensors, updated in place, so one CUDA graph serves all."""

    def __init__(self, model: GPT, cache: KVCache, prompt: list[int], params: SamplingParams) -> None:
        device = model.device
        self.model, self.cache = model, cache
        self.triton = kernels.use_triton(model.kernels, device)
        self.settings = RowSettings.of([params], device)
        self.token = torch.tensor([prompt[-1]], device=device)  # the newest token
        self.input_pos = torch.tensor([len(prompt) - 1], device=device)  # and its position
        self.logprob = torch.zeros(1, device=device)
        self.seen = None  # which tokens the repetition penalty falls on
        if params.repetition_penalty != 1:
            self.seen = torch.zeros(1, model.config.vocab_size, dtype=torch.bool, device=device)
            self.seen[0, prompt] = True

    def step(self) -> None:
        """Run the newest token through the model, and choose the next."""
        logits = self.model(self.token[None], self.input_pos, self.input_pos + 1, kv_cache=self.cache)
        self.choose(logits[:, 0])

    def choose(self, logits: Tensor) -> None:
        self.input_pos += 1
        token, logprob = sample(logits, self.settings, self.input_pos, self.seen, triton=self.triton)
        self.token.copy_(token)
        self.logprob.copy_(logprob)
        if self.seen is not None:
            self.seen.scatter_(1, token.clamp(min=0)[None], True)

    def read(self) -> tuple[int, float]:
        """Bring the newest token and its log-probability to the host."""
        if (token := int(self.token)) < 0:
            raise LitModelError(BAD_LOGITS)
        return token, float(self.logprob)
