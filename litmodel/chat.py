"""A conversation that keeps its KV cache, so that a turn costs its own tokens and not the whole history again."""

from collections.abc import Generator
from contextlib import closing
from itertools import takewhile
from typing import Any

from litmodel.api import LLM
from litmodel.devices import explain_out_of_memory
from litmodel.model import KVCache


class Conversation:
    def __init__(self, llm: LLM, sys_prompt: str | None = None) -> None:
        self.llm = llm
        self.messages = [] if sys_prompt is None else [{"role": "system", "content": sys_prompt}]
        self._cache: KVCache | None = None
        self._cached: list[int] = []  # the tokens whose keys and values are in the cache
        self._pieces: Generator[str, None, None] | None = None

    def say(self, text: str, **options: Any) -> Generator[str, None, None]:
        """Yield the reply to `text`. If it is cut short, the part that was written stays in the conversation."""
        if self._pieces:  # a reply that was left open would write to the same cache
            self._pieces.close()
        messages = [*self.messages, {"role": "user", "content": text}]
        # A model with no chat template gets the turns as one running text.
        prompt = messages if self.llm.tokenizer.chat_template else "".join(m["content"] for m in messages)
        job = self.llm._job(prompt, False, None, options)
        transcript = job.transcript
        ids, reply = transcript.prompt, transcript.completion

        if self.llm.model.config.rotates_as_long(len(ids)) != self.llm.model.config.rotates_as_long(len(self._cached)):
            self._cached = []
        # A template may rewrite earlier turns, so compare tokens. The last is always run again, for its logits.
        same = takewhile(lambda pair: pair[0] == pair[1], zip(self._cached, ids[:-1], strict=False))
        self._cached = [token for token, _ in same]
        self._make_room(len(ids) + transcript.params.max_new_tokens)
        self._pieces = self.llm._write(job, cache=self._cache, n_cached=len(self._cached))
        with closing(self._pieces) as pieces:
            for piece in pieces:
                if transcript.params.num_beams == 1:  # beams run in a cache of their own
                    self._cached = ids + reply.tokens[:-1]  # the newest token was chosen, but has not been run
                self.messages = [*messages, {"role": "assistant", "content": reply.text}]
                yield piece

    def _make_room(self, length: int) -> None:
        """Grow by doubling: a cache for the whole of a long context can be larger than the model."""
        old, n = self._cache, len(self._cached)
        if old and old.row_length >= length:
            return
        with explain_out_of_memory():
            self._cache = new = self.llm.model.make_kv_cache(1, min(2 * length, self.llm.max_seq_length))
        if old:
            for source, target in zip(old.k + old.v, new.k + new.v, strict=True):
                target[:, :, :n] = source[:, :, :n]
