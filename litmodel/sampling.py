"""From logits to the next token: the sampler in plain PyTorch, and then its options.

    weight = exp((logit - max(logit)) / temperature)        top-k, top-p and min-p set some weights to 0
    token  = the one that lies a random fraction u of the way along the weights

The order is that of transformers: logits processors, repetition penalty, temperature, top-k, top-p, min-p.
Tokens tied with the last one that a filter keeps are kept too, and greedy decoding takes the lowest id among equals.

There is no random state. The draw is a hash of the seed and the token's position, so a request gets the same text
alone in generate.py or in a batch of the engine, and a CUDA graph needs no random number generator.

`settings` has each row's temperature, top_k and so on, as (B,) tensors. Its class is at the end.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from sys import float_info
from typing import Any, Self

import torch
from torch import Tensor

from litmodel.errors import LitModelError
from litmodel.ops import op


@op
def sample(
    logits: Tensor,
    settings: SamplingMetadata,
    positions: Tensor,
    seen: Tensor | None = None,
    processed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose a token for each row of `logits` (B, V). A row with NaN or +inf, or with only -inf, gets token -1.

    `positions` (B,) says where the new tokens will stand, and `seen` (B, V) marks the tokens to penalise.
    `processed`, if given, is what the logits processors made of the logits. The token is chosen from those.
    Returns the tokens (B,) and their log-probabilities (B,) under the model itself, before any setting applies.
    """
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32)
    logits = logits if processed is None else processed
    if seen is not None:
        penalty = settings.repetition_penalty[:, None]
        logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
    tokens = choose(logits, settings, positions)
    return tokens, logprobs.gather(-1, tokens.clamp(min=0)[:, None])[:, 0]


@op
def choose(logits: Tensor, settings: SamplingMetadata, positions: Tensor) -> Tensor:
    """The likeliest token for a greedy row, and a draw for any other."""
    best, tokens = logits.max(dim=-1)
    tokens = tokens.where(best.isfinite(), -1)
    rows = (settings.temperature > 0) & (tokens >= 0)
    if rows.any():
        filters = settings.temperature[rows], settings.top_k[rows], settings.top_p[rows], settings.min_p[rows]
        weights = filtered_weights(logits[rows].float(), *filters)
        tokens[rows] = draw(weights, uniform(settings.seed[rows], positions[rows]))
    return tokens


def filtered_weights(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Unnormalised probabilities (B, V): 1 for the likeliest token, and 0 for every token that a filter drops."""
    V = logits.size(-1)
    # Subtracting before dividing keeps a tiny temperature from overflowing.
    weights = ((logits - logits.amax(dim=-1, keepdim=True)) / temperature[:, None]).exp()

    rows = (top_k > 0) | (top_p < 1)
    if rows.any():
        # Top-k: keep what is at least as likely as the k-th likeliest token.
        k = top_k.where(top_k > 0, V).clamp(max=V).long()[rows, None]
        candidates = logits[rows]
        ranked, ids = candidates.topk(int(k.max()))  # likeliest first
        kept = weights[rows] * (candidates >= ranked.gather(-1, k - 1))

        # Top-p: of those, keep the likeliest until their weights add up to a share p of the whole.
        p = top_p[rows, None]
        cumulative = kept.gather(-1, ids).cumsum(dim=-1)
        goal = p * kept.sum(dim=-1, keepdim=True)
        last = (cumulative[:, :-1] < goal).sum(dim=-1, keepdim=True)  # the rank at which the goal is reached
        weights[rows] = kept * ((candidates >= ranked.gather(-1, last)) | (p == 1))

    return weights * (weights >= min_p[:, None])


def draw(weights: Tensor, u: Tensor) -> Tensor:
    """Inverse-CDF sampling: lay a row's weights end to end, and take the token at a fraction `u` of the way."""
    ends = weights.cumsum(dim=-1)
    # Take the last kept token whose interval starts at or before that point. Asked this way, rounding can neither
    # land on a dropped token nor run off the end.
    started = (weights > 0) & (ends - weights <= u[:, None] * ends[:, -1:])
    return (started * torch.arange(weights.size(-1), device=weights.device)).amax(dim=-1)


def uniform(seed: Tensor, positions: Tensor) -> Tensor:
    """A number in [0, 1) for each row: output number `position` of a SplitMix64 stream that the seed picks."""
    bits = _mix(_mix(seed) + (positions.long() + 1) * _int64(0x9E3779B97F4A7C15))
    return _shift_right(bits, 40).float() / 2**24  # 24 bits are what fp32 holds exactly


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift_right(x, 30)) * _int64(0xBF58476D1CE4E5B9)
    x = (x ^ _shift_right(x, 27)) * _int64(0x94D049BB133111EB)
    return x ^ _shift_right(x, 31)


def _shift_right(x: Tensor, n: int) -> Tensor:
    """`>>` without copies of the sign bit: PyTorch has no arithmetic on uint64, so int64 stands in for it."""
    return (x >> n) & (2 ** (64 - n) - 1)


def _int64(n: int) -> int:
    """The int64 with the same low 64 bits as `n`."""
    return (n + 2**63) % 2**64 - 2**63


BAD_LOGITS = (
    "The model's logits are not finite (NaN or infinity). Its weights are damaged, or its activations overflow "
    "16-true precision: try bf16-true or 32-true."
)


def to_numbers(token: Tensor, logprob: Tensor) -> tuple[int, float]:
    """What `sample` gave for one row, as Python numbers."""
    if int(token) < 0:
        raise LitModelError(BAD_LOGITS)
    return int(token), float(logprob)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose each token, and when to stop.

    `LLM` and the commands first take the model's own defaults, and most models are greedy until asked otherwise.

    Args:
        max_new_tokens: The most tokens to generate.
        temperature: Lower is more predictable and higher more varied. 0 always takes the likeliest token.
        top_k: Draw from only this many of the likeliest tokens. None or 0 turns it off.
        top_p: Draw from only the fewest tokens whose probabilities add up to this. 1 turns it off.
        min_p: Drop tokens whose probability is under this fraction of the likeliest token's. 0 turns it off.
        repetition_penalty: Above 1, tokens already in the prompt or the output become less likely. 1 turns it off.
        seed: The same seed gives the same text. None picks a new one every time.
        stop: One string or several that end the output, and are left out of it.
        ignore_eos: Go on past the model's end-of-sequence token.
        num_beams: Above 1, search this many beams for the likeliest output. Nothing is then sampled.
        length_penalty: A finished beam's log-probability is divided by its length to this power.
        presence_penalty: Subtracted from the logit of each token that is already in the output.
        frequency_penalty: The same, once for each time that it is there.
        logit_bias: Added to the logits of these token ids, such as {"13": -100}.
        stop_token_ids: Tokens that end the output, as the end-of-sequence token does.
        json_schema: The output is JSON that fits this schema.
        regex: The output matches this regular expression.
        logits_processor: `function(tokens so far, logits)` returns the logits to choose from.
    """

    max_new_tokens: int = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    num_beams: int = 1
    length_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[Any, float] | None = None
    stop_token_ids: Sequence[int] | None = None
    json_schema: Any = None
    regex: str | None = None
    logits_processor: Callable[[list[int], Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        # NaN fails every comparison, so these ranges refuse it too. An int can be finite and yet too large for a float.
        self._require("max_new_tokens", Integral, "an integer, 1 or more", lambda n: n >= 1)
        self._require("temperature", Real, "a finite number, 0 or more", lambda t: 0 <= t <= float_info.max)
        self._require("top_p", Real, "a number above 0 and at most 1", lambda p: 0 < p <= 1)
        self._require("min_p", Real, "a number from 0 to 1", lambda p: 0 <= p <= 1)
        self._require("repetition_penalty", Real, "a finite number above 0", lambda r: 0 < r <= float_info.max)
        self._require("ignore_eos", bool, "true or false")
        self._require("num_beams", Integral, "an integer from 1 to 1024", lambda n: 1 <= n <= 1024)
        self._require("length_penalty", Real, "a number from -20 to 20", lambda p: -20 <= p <= 20)
        if self.top_k is not None:
            self._require("top_k", Integral, "an integer, 0 or more", lambda k: k >= 0)
        if self.seed is not None:
            self._require("seed", Integral, "an integer")

        stop = () if self.stop is None else self.stop
        if isinstance(stop, str):
            stop = (stop,)
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise LitModelError(f"stop must be a non-empty string or a list of them, not {self.stop!r}.")
        object.__setattr__(self, "stop", tuple(stop))
        self._check_processors()

    def _check_processors(self) -> None:
        def is_id(token: Any) -> bool:
            return isinstance(token, Integral | str) and re.fullmatch("[0-9]{1,9}", str(token)) is not None

        def is_bias(value: Any) -> bool:
            is_number = isinstance(value, Real)
            return is_number and -100 <= value <= 100

        for name in ("presence_penalty", "frequency_penalty"):
            self._require(name, Real, "a number from -2 to 2", lambda penalty: -2 <= penalty <= 2)
        if self.logit_bias is not None:
            allowed = "a mapping from token ids to numbers from -100 to 100"
            self._require(
                "logit_bias", Mapping, allowed, lambda b: all(map(is_id, b)) and all(map(is_bias, b.values()))
            )
            object.__setattr__(self, "logit_bias", {int(token): bias for token, bias in self.logit_bias.items()})
        if self.stop_token_ids is not None:
            self._require("stop_token_ids", list | tuple, "a list of token ids", lambda ids: all(map(is_id, ids)))
            object.__setattr__(self, "stop_token_ids", tuple(map(int, self.stop_token_ids)))
        self._require("regex", str | None, "a string")
        self._require("logits_processor", object, "a function", lambda given: given is None or callable(given))
        if self.json_schema is not None and self.regex is not None:
            raise LitModelError("Give json_schema or regex, not both.")

    def _require(self, name: str, kind: Any, allowed: str, in_range: Callable[[Any], bool] = lambda _: True) -> None:
        value = getattr(self, name)
        is_stray_bool = isinstance(value, bool) and kind is not bool  # Python calls True an int
        if is_stray_bool or not isinstance(value, kind) or not in_range(value):
            raise LitModelError(f"{name} must be {allowed}, not {value!r:.80}.")


def with_seed(params: SamplingParams) -> SamplingParams:
    """A missing seed is drawn here, so `torch.manual_seed` governs it."""
    return params if params.seed is not None else replace(params, seed=int(torch.randint(2**63 - 1, (), device="cpu")))


@dataclass(frozen=True)
class SamplingMetadata:
    """Each row's own settings as (B,) tensors, so that one call, and one CUDA graph, serves any mix of requests."""

    temperature: Tensor  # fp32; 0 is greedy
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # fp32
    min_p: Tensor  # fp32
    repetition_penalty: Tensor  # fp32
    seed: Tensor  # int64

    @classmethod
    def of(cls, params: Sequence[SamplingParams], device: torch.device | str) -> Self:
        """One row for each of `params`."""

        def column(values: list[float], dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        def within_fp32(value: float) -> float:
            return float(min(max(value, 1e-30), 1e30))  # fp32 would round extremes to 0 or infinity

        seeds = [with_seed(p).seed or 0 for p in params]
        return cls(
            temperature=column([within_fp32(p.temperature) if p.temperature else 0 for p in params]),
            top_k=column([min(p.top_k or 0, 2**31 - 1) for p in params], torch.int32),
            top_p=column([p.top_p for p in params]),
            min_p=column([p.min_p for p in params]),
            repetition_penalty=column([within_fp32(p.repetition_penalty) for p in params]),
            seed=column([_int64(int(seed)) for seed in seeds], torch.int64),
        )
