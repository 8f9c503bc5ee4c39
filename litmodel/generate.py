"""The plain loop for one prompt: run the prompt into a KV cache (prefill), then add a token at a time (decode)."""

from collections.abc import Iterator
from itertools import chain, pairwise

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
    choices = _decode(model, cache, prompt, params, n_cached)
    yield next(choices).read()
    if model.device.type == "cuda":  # launch each step before waiting for the last, so that the GPU never stands idle
        choices = one_ahead(choices)
    yield from map(Choice.read, choices)


def _decode(model: GPT, cache: KVCache, prompt: list[int], params: SamplingParams, n_cached: int) -> Iterator["Choice"]:
    decoder, chosen = Decoder(model, cache, prompt, params), list[Choice]()
    step = Replayed(decoder.step, model.device) if can_replay(model) else decoder.step
    for length in range(len(prompt), len(prompt) + params.max_new_tokens):
        if not chosen:
            decoder.choose(prefill(model, cache, prompt, n_cached))
        elif model.config.rotates_as_long(length) == model.config.rotates_as_long(length - 1):
            step()
        else:  # LongRoPE has just changed its angles, so every cached key is stale
            decoder.choose(prefill(model, cache, prompt + [choice.read()[0] for choice in chosen]))
        chosen.append(Choice(decoder.token, decoder.logprob))
        yield chosen[-1]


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
        idx = self.token[None].clamp(min=0)  # -1 marks bad logits, which the host may not have seen yet
        logits = self.model(idx, self.input_pos, self.input_pos + 1, kv_cache=self.cache)
        self.choose(logits[:, 0])

    def choose(self, logits: Tensor) -> None:
        self.input_pos += 1
        token, logprob = sample(logits, self.settings, self.input_pos, self.seen, triton=self.triton)
        self.token.copy_(token)
        self.logprob.copy_(logprob)
        if self.seen is not None:
            self.seen.scatter_(1, token.clamp(min=0)[None], True)


class Choice:
    """A token and its log-probability on their way to the host. Only `read` waits for them."""

    def __init__(self, token: Tensor, logprob: Tensor) -> None:
        self._token, self._logprob = (t.to("cpu", non_blocking=t.is_cuda, copy=True) for t in (token, logprob))
        self._arrival = torch.cuda.current_stream(token.device).record_event() if token.is_cuda else None

    def read(self) -> tuple[int, float]:
        if self._arrival:
            self._arrival.synchronize()
        if (token := int(self._token)) < 0:
            raise LitModelError(BAD_LOGITS)
        return token, float(self._logprob)


def one_ahead(choices: Iterator[Choice]) -> Iterator[Choice]:
    """The same choices, each handed over only once the next has been set going."""
    return (choice for choice, _ in pairwise(chain(choices, [None])) if choice)
