"""The JSON of a reply. A whole reply is built like a stream's chunk, with all of its tokens at once."""

import json
import time
import uuid
from typing import Any

from litmodel.engine.job import Job
from litmodel.serve.logprobs import Offsets, chat_logprobs, new_positions, prompt_positions, text_logprobs
from litmodel.serve.order import Order
from litmodel.serve.progress import Update


class Writer:
    """Writes one request's reply, whole or in chunks."""

    def __init__(self, order: Order, model: str, jobs: list[Job]) -> None:
        self._order, self._jobs = order, jobs
        self._choices = [_Choice(order, index, job) for index, job in enumerate(jobs)]
        chat_kind = "chat.completion.chunk" if order.stream else "chat.completion"
        prefix, kind = ("chatcmpl", chat_kind) if order.chat else ("cmpl", "text_completion")
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

    def whole(self, ends: list[Update]) -> str:
        choices = [self._choices[end.choice].up_to(end) for end in sorted(ends)]
        return json.dumps(self._head | {"choices": choices, "usage": self._usage()})

    def chunk(self, update: Update) -> str:
        usage = {"usage": None} if self._order.include_usage else {}
        return json.dumps(self._head | {"choices": [self._choices[update.choice].up_to(update)]} | usage)

    def usage_chunk(self) -> str:
        return json.dumps(self._head | {"choices": [], "usage": self._usage()})

    def _usage(self) -> dict[str, int]:
        n_read = sum(len(job.transcript.prompt) for job in self._jobs[:: self._order.n])  # each prompt counts once
        n_written = sum(len(job.pieces) for job in self._jobs)
        return {"prompt_tokens": n_read, "completion_tokens": n_written, "total_tokens": n_read + n_written}


class _Choice:
    """One of a reply's choices. It remembers how much of its job it has given out."""

    def __init__(self, order: Order, index: int, job: Job) -> None:
        assert job.transcript.tokenizer, "the app is only made for a model that has one"
        self._order, self._job, self._tokenizer = order, job, job.transcript.tokenizer
        prompt = order.prompts[index // order.n] if order.echo else ""
        self._echo = prompt if isinstance(prompt, str) else self._tokenizer.decode(job.transcript.prompt)
        self._offsets = Offsets(self._tokenizer, len(self._echo))
        self._n_given = 0

    def up_to(self, update: Update) -> dict[str, Any]:
        """What is new since the last call."""
        start, end, order = self._n_given, update.n_tokens, self._order
        self._n_given = end
        text = "".join(self._job.pieces[start:end])
        content: dict[str, Any]
        if order.chat:
            role = {"role": "assistant"} if start == 0 else {}
            content = {"delta" if order.stream else "message": role | {"content": text}}
        else:
            content = {"text": self._echo + text if start == 0 else text}
        logprobs = None if order.top_logprobs is None else self._logprobs(start, end)
        return {"index": update.choice, **content, "logprobs": logprobs, "finish_reason": update.finish_reason}

    def _logprobs(self, start: int, end: int) -> dict[str, Any]:
        tokenizer, new = self._tokenizer, new_positions(self._job, start, end)
        if self._order.chat:
            return chat_logprobs(tokenizer, new)
        echoed = prompt_positions(self._job) if self._order.echo and start == 0 else []
        return text_logprobs(tokenizer, echoed + new, Offsets(tokenizer, 0).of(echoed) + self._offsets.of(new))
