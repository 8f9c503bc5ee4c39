"""The JSON of a reply. A whole reply is built like a stream's chunk, with all of its tokens at once."""

import codecs
import json
import time
import uuid
from typing import Any, NamedTuple

from litmodel.engine.request import RequestState, TokenLogprobs
from litmodel.serve.protocol import GenerationRequest
from litmodel.tokenizer import Tokenizer

_LEAST = -9999.0  # JSON has no -inf, and this is what OpenAI sends for it


class Snapshot(NamedTuple):
    """How far a request had come between two steps. Its lists only grow, so that much of them is safe to read."""

    choice: int
    n_tokens: int
    finish_reason: str | None


class Writer:
    """Writes one request's reply, whole or in chunks."""

    def __init__(self, asked: GenerationRequest, model: str, states: list[RequestState]) -> None:
        self._asked, self._states = asked, states
        self._choices = [_ChoiceWriter(asked, index, state) for index, state in enumerate(states)]
        chat_kind = "chat.completion.chunk" if asked.stream else "chat.completion"
        prefix, kind = ("chatcmpl", chat_kind) if asked.is_chat else ("cmpl", "text_completion")
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

    def whole(self, ends: list[Snapshot]) -> str:
        choices = [self._choices[end.choice].up_to(end) for end in sorted(ends)]
        return self._dumps(self._head | {"choices": choices, "usage": self._usage()})

    def chunk(self, snapshot: Snapshot) -> str:
        usage = {"usage": None} if self._asked.stream_options.include_usage else {}
        return self._dumps(self._head | {"choices": [self._choices[snapshot.choice].up_to(snapshot)]} | usage)

    def usage_chunk(self) -> str:
        return json.dumps(self._head | {"choices": [], "usage": self._usage()})

    def _dumps(self, reply: dict[str, Any]) -> str:
        """`json.dumps` lets no other thread run until it is done, which for many log-probabilities is too long."""
        return (
            json.dumps(reply) if self._asked.n_top_logprobs is None else "".join(json.JSONEncoder().iterencode(reply))
        )

    def _usage(self) -> dict[str, int]:
        n_read = sum(len(state.prompt) for state in self._states[:: self._asked.n])  # each prompt counts once
        n_written = sum(len(state.pieces) for state in self._states)
        return {"prompt_tokens": n_read, "completion_tokens": n_written, "total_tokens": n_read + n_written}


class _ChoiceWriter:
    """One of a reply's choices. It remembers how much of its request it has given out."""

    def __init__(self, asked: GenerationRequest, index: int, state: RequestState) -> None:
        assert state.tokenizer, "the app is only made for a model that has one"
        self._asked, self._state, self._tokenizer = asked, state, state.tokenizer
        prompt = asked.prompts[index // asked.n] if asked.echoes else ""
        self._echo = prompt if isinstance(prompt, str) else self._tokenizer.decode(state.prompt)
        self._offsets = _Offsets(self._tokenizer, len(self._echo))
        self._n_given = self._n_calls = 0

    def up_to(self, snapshot: Snapshot) -> dict[str, Any]:
        """What is new since the last call."""
        start, end, asked = self._n_given, snapshot.n_tokens, self._asked
        self._n_given = end
        text = "".join(self._state.pieces[start:end])
        content: dict[str, Any]
        if asked.is_chat:
            content = {"delta" if asked.stream else "message": self._message(start, end)}
        else:
            content = {"text": self._echo + text if start == 0 else text}
        logprobs = None if asked.n_top_logprobs is None else self._logprobs(start, end)
        reason = "tool_calls" if snapshot.finish_reason == "stop" and self._n_calls else snapshot.finish_reason
        return {"index": snapshot.choice, **content, "logprobs": logprobs, "finish_reason": reason}

    def _message(self, start: int, end: int) -> dict[str, Any]:
        deltas = self._state.deltas[start:end]
        message: dict[str, Any] = {"role": "assistant"} if start == 0 else {}
        message["content"] = "".join(delta.get("content", "") for delta in deltas)
        if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
            message["reasoning_content"] = reasoning
        for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            index = {"index": self._n_calls} if self._asked.stream else {}
            message.setdefault("tool_calls", []).append(index | call | {"function": function})
            message["content"] = message["content"] or None
            self._n_calls += 1
        return message

    def _logprobs(self, start: int, end: int) -> dict[str, Any]:
        tokenizer, new = self._tokenizer, _new_positions(self._state, start, end)
        if self._asked.is_chat:
            return _chat_logprobs(tokenizer, new)
        echoed = _prompt_positions(self._state) if self._asked.echoes and start == 0 else []
        return _text_logprobs(tokenizer, echoed + new, _Offsets(tokenizer, 0).of(echoed) + self._offsets.of(new))


# Log-probabilities, in the shape that each endpoint has for them


class _Position(NamedTuple):
    token: int
    logprob: float | None  # nothing predicts a prompt's first token
    top_logprobs: TokenLogprobs


def _prompt_positions(state: RequestState) -> list[_Position]:
    first, *rest = state.prompt
    scored = [_Position(token, state.prompt_logprobs[i], _top_logprobs(state, i)) for i, token in enumerate(rest)]
    return [_Position(first, None, []), *scored]


def _new_positions(state: RequestState, start: int, end: int) -> list[_Position]:
    out, n_scored = state.completion, len(state.prompt) - 1 if state.score_from else 0
    return [_Position(out.tokens[i], out.logprobs[i], _top_logprobs(state, n_scored + i)) for i in range(start, end)]


def _chat_logprobs(tokenizer: Tokenizer, positions: list[_Position]) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        data = list(tokenizer.token_bytes(token)) or None
        return {"token": _name(tokenizer, token), "logprob": _finite(logprob), "bytes": data}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top_logprobs]}
        for token, logprob, top_logprobs in positions
    ]
    return {"content": content, "refusal": None}


def _text_logprobs(tokenizer: Tokenizer, positions: list[_Position], offsets: list[int]) -> dict[str, Any]:
    def top(token: int, logprob: float | None, top_logprobs: TokenLogprobs) -> dict[str, Any] | None:
        ranked = [*top_logprobs, (token, logprob)]  # the chosen token is always listed
        return None if logprob is None else {_name(tokenizer, other): _finite(value) for other, value in ranked}

    return {
        "tokens": [_name(tokenizer, position.token) for position in positions],
        "token_logprobs": [_finite(position.logprob) for position in positions],
        "top_logprobs": [top(*position) for position in positions],
        "text_offset": offsets,
    }


class _Offsets:
    """Where each token starts in a text, in characters. A token may hold only part of a character."""

    def __init__(self, tokenizer: Tokenizer, start: int) -> None:
        self._tokenizer, self._offset = tokenizer, start
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, positions: list[_Position]) -> list[int]:
        offsets = []
        for position in positions:
            offsets.append(self._offset)
            data = self._tokenizer.token_bytes(position.token, first=self._offset == 0)
            self._offset += len(self._utf8.decode(data))
        return offsets


def _top_logprobs(state: RequestState, index: int) -> TokenLogprobs:
    return state.top_logprobs[index] if state.n_top_logprobs else []


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST)


def _name(tokenizer: Tokenizer, token: int) -> str:
    """Names are keys in `top_logprobs`, so tokens that are not whole text must not all come out alike."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode() or tokenizer.decode([token], skip_special_tokens=False) or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
