"""From what a user asks to what a model runs: checked token ids and options. Each adapter may have its own way."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from litmodel.checkpoint.generation import GenerationDefaults
from litmodel.completion import Transcript
from litmodel.errors import LitModelError
from litmodel.tokenizer import Tokenizer

Prompt = str | Sequence[dict[str, Any]] | Sequence[int]


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    vocab_size: int

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise LitModelError("This model has no tokenizer.json. Add one to its folder, or prompt with token ids.")
        return self.tokenizer

    def begin(self, prompt: Prompt, raw: bool, options: dict[str, Any], max_seq_length: int) -> Transcript:
        """The empty transcript of a request."""
        params = self.defaults.params(options)
        if isinstance(prompt, str) and not raw and self.require_tokenizer().chat_template:
            prompt = [{"role": "user", "content": prompt}]
        ids = self.check_ids(self._encode(prompt))
        if len(ids) >= max_seq_length:
            sizes = f"The prompt has {len(ids)} tokens, but the context holds {max_seq_length}"
            raise LitModelError(f"{sizes} (max_seq_length), the reply included. Shorten it.")
        params = replace(params, max_new_tokens=min(params.max_new_tokens, max_seq_length - len(ids)))
        eos_ids = self.defaults.eos_ids | (self.tokenizer.stop_ids if self.tokenizer else set())
        # Text that continues other text is decoded after its end, or some tokenizers would drop the leading space.
        return Transcript(ids, params, self.tokenizer, eos_ids, ids[-4:] if isinstance(prompt, str) else ())

    def check_ids(self, tokens: Any) -> list[int]:
        if isinstance(tokens, bytes | bytearray):  # they would pass for token ids
            raise LitModelError("The prompt is bytes. Decode it to a string.")
        try:
            ids = [operator.index(token) for token in tokens]
        except TypeError as error:
            raise LitModelError("A prompt is a string, a list of chat messages or a list of token ids.") from error
        if not ids:
            raise LitModelError("The prompt is empty.")
        if outside := [token for token in ids if not 0 <= token < self.vocab_size]:
            raise LitModelError(f"The token id {outside[0]} is outside the model's vocabulary of {self.vocab_size}.")
        return ids

    def _encode(self, prompt: Any) -> Any:
        if isinstance(prompt, str):
            tokenizer = self.require_tokenizer()
            return tokenizer.encode(prompt) or ([] if tokenizer.bos_id is None else [tokenizer.bos_id])
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], dict):
            return self.require_tokenizer().encode_chat(prompt)
        return prompt
