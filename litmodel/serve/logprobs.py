"""Log-probabilities, in the shape that each endpoint has for them."""

import codecs
from typing import Any, NamedTuple

from litmodel.engine.job import Choices, Job
from litmodel.tokenizer import Tokenizer

_LEAST = -9999.0  # JSON has no -inf, and this is what OpenAI sends for it


class Position(NamedTuple):
    token: int
    logprob: float | None  # nothing predicts a prompt's first token
    alternatives: Choices


def prompt_positions(job: Job) -> list[Position]:
    first, *rest = job.transcript.prompt
    scored = [Position(token, job.scores[i], _alternatives(job, i)) for i, token in enumerate(rest)]
    return [Position(first, None, []), *scored]


def new_positions(job: Job, start: int, end: int) -> list[Position]:
    out, n_scored = job.transcript.completion, len(job.transcript.prompt) - 1 if job.score_from else 0
    return [Position(out.tokens[i], out.logprobs[i], _alternatives(job, n_scored + i)) for i in range(start, end)]


def chat_logprobs(tokenizer: Tokenizer, positions: list[Position]) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        data = list(tokenizer.token_bytes(token)) or None
        return {"token": _name(tokenizer, token), "logprob": _finite(logprob), "bytes": data}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in alternatives]}
        for token, logprob, alternatives in positions
    ]
    return {"content": content, "refusal": None}


def text_logprobs(tokenizer: Tokenizer, positions: list[Position], offsets: list[int]) -> dict[str, Any]:
    def top(token: int, logprob: float | None, alternatives: Choices) -> dict[str, Any] | None:
        ranked = [*alternatives, (token, logprob)]  # the chosen token is always listed
        return None if logprob is None else {_name(tokenizer, other): _finite(value) for other, value in ranked}

    return {
        "tokens": [_name(tokenizer, position.token) for position in positions],
        "token_logprobs": [_finite(position.logprob) for position in positions],
        "top_logprobs": [top(*position) for position in positions],
        "text_offset": offsets,
    }


class Offsets:
    """Where each token starts in a text, in characters. A token may hold only part of a character."""

    def __init__(self, tokenizer: Tokenizer, start: int) -> None:
        self._tokenizer, self._offset = tokenizer, start
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, positions: list[Position]) -> list[int]:
        offsets = []
        for position in positions:
            offsets.append(self._offset)
            data = self._tokenizer.token_bytes(position.token, first=self._offset == 0)
            self._offset += len(self._utf8.decode(data))
        return offsets


def _alternatives(job: Job, index: int) -> Choices:
    return job.alternatives[index] if job.n_alternatives else []


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST)


def _name(tokenizer: Tokenizer, token: int) -> str:
    """Names are keys in `top_logprobs`, so tokens that are not whole text must not all come out alike."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode() or tokenizer.decode([token], skip_special_tokens=False) or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
