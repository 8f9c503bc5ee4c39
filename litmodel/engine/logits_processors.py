"""Logits processors: what a request does to its logits before a token is chosen.

They are biases, penalties, a function of the user's, and a grammar, in that order. They run in Python, outside any
replayed step, and only for the requests that ask for them.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from litmodel.errors import LitModelError
from litmodel.sampling import SamplingParams

Allowed = Callable[[list[int]], Tensor]  # the output so far -> a mask of the tokens that may come next


class LogitsProcessors:
    """All of one request's. They work from the tokens alone, so beams and pre-empted requests need nothing more."""

    def __init__(self, params: SamplingParams, n_prompt: int, grammar: Allowed | None) -> None:
        self._params, self._n_prompt, self._grammar = params, n_prompt, grammar
        self._biased = torch.tensor(list(params.logit_bias or ()), dtype=torch.long)
        self._biases = torch.tensor(list((params.logit_bias or {}).values()), dtype=torch.float32)

    @staticmethod
    def of(params: SamplingParams, n_prompt: int, grammar: Allowed | None = None) -> "LogitsProcessors | None":
        """None if the request asks for nothing."""
        if grammar is None and (params.json_schema is not None or params.regex is not None):
            raise LitModelError("json_schema and regex need a tokenizer, so the request must go through LLM.")
        has_penalty = params.presence_penalty or params.frequency_penalty
        wanted = grammar or has_penalty or params.logit_bias or params.logits_processor
        return LogitsProcessors(params, n_prompt, grammar) if wanted else None

    def __call__(self, tokens: list[int], logits: Tensor) -> Tensor:
        """`tokens` are the prompt and the output so far, and `logits` is (vocab_size,). It is left as it is."""
        params, output = self._params, tokens[self._n_prompt :]
        logits = logits.to(torch.float32, copy=True)
        if params.logit_bias:
            logits[self._biased.to(logits.device)] += self._biases.to(logits.device)

        if output and (params.presence_penalty or params.frequency_penalty):
            used, counts = torch.tensor(output).unique(return_counts=True)
            penalties = params.presence_penalty + params.frequency_penalty * counts
            logits[used.to(logits.device)] -= penalties.to(logits)

        if params.logits_processor:
            result = params.logits_processor(list(tokens), logits)
            if not isinstance(result, Tensor) or result.shape != logits.shape:
                raise LitModelError(f"logits_processor must return a tensor of the shape {tuple(logits.shape)}.")
            logits = result.to(logits)

        if self._grammar:
            logits = logits.where(self._grammar(output).to(logits.device), -math.inf)
        if params.logits_processor and not logits.max().isfinite():
            raise LitModelError("logits_processor left no token that may be chosen, or gave NaN or +inf.")
        return logits
