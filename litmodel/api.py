"""LLM: a model with its tokenizer, from a name to text."""

import operator
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from litmodel.checkpoint.adapters import open_model
from litmodel.checkpoint.generation import GenerationDefaults
from litmodel.checkpoint.mixups import check_not_swapped
from litmodel.completion import Completion, Transcript
from litmodel.devices import explain_out_of_memory, pick_device, pick_dtype
from litmodel.errors import LitModelError
from litmodel.generate import generate
from litmodel.kernels import use_triton
from litmodel.model import GPT
from litmodel.tokenizer import Tokenizer

Prompt = str | Sequence[dict[str, Any]] | Sequence[int]


class LLM:
    """Make one with `LLM.load`.

    A prompt is a string, a list of chat messages or a list of token ids. A string goes through the model's chat
    template, if it has one, unless `raw=True`. Options are the fields of `SamplingParams`; those left out come from
    the model's generation_config.json.
    """

    def __init__(self, model: GPT, tokenizer: Tokenizer | None = None) -> None:
        self.model = model
        self.max_seq_length = model.config.block_size
        self._tokenizer = tokenizer
        self._defaults = GenerationDefaults({})

    @classmethod
    def load(
        cls,
        source: str | Path,
        *,
        adapter: str | Path | None = None,
        quantize: str | None = None,
        precision: str | None = None,
        device: str | torch.device | None = None,
        kernels: str = "auto",
        max_seq_length: int | None = None,
        revision: str | None = None,
    ) -> "LLM":
        """Load a Hugging Face model, or an adapter with its base.

        Args:
            source: A folder or a Hub id: a model, or an adapter, which names its base.
            adapter: A folder or a Hub id: an adapter of any kind to put on the model `source`.
            quantize: int8 or int4, for the weights of the blocks' linear layers.
            precision: 32-true, bf16-true or 16-true. By default, what is fast on the device.
            device: cpu, cuda, cuda:N or mps. By default, a GPU if there is one.
            kernels: auto (Triton on CUDA, else PyTorch), triton or torch.
            max_seq_length: The most tokens of prompt and reply together. By default, the model's context.
            revision: A branch, tag or commit of a source on the Hub.
        """
        check_not_swapped(source, quantize)
        device = pick_device(device)
        dtype = pick_dtype(precision, device)
        if use_triton(kernels, device) and device.type == "cpu":
            warnings.warn("On a CPU, Triton kernels run in an interpreter: for study, not speed.", stacklevel=2)

        checkpoint, tuned = open_model(source, adapter, revision)
        context = checkpoint.config.block_size
        if max_seq_length is not None and not (isinstance(max_seq_length, int) and 2 <= max_seq_length <= context):
            raise LitModelError(f"max_seq_length must be from 2 to the model's {context}, not {max_seq_length!r}.")
        if tuned:
            tokenizer, defaults = tuned.tokenizer(), tuned.generation_defaults()
        else:
            tokenizer = Tokenizer(checkpoint.folder) if Tokenizer.exists(checkpoint.folder) else None
            defaults = GenerationDefaults.read(checkpoint.folder, checkpoint.settings)
        with explain_out_of_memory():
            llm = cls((tuned or checkpoint).load(device, dtype, quantize=quantize).requires_grad_(False), tokenizer)
        llm.model.kernels = kernels
        llm.max_seq_length = max_seq_length or context
        llm._defaults = defaults
        return llm

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise LitModelError("This model has no tokenizer.json. Add one to its folder, or prompt with token ids.")
        return self._tokenizer

    def generate(self, prompt: Prompt, *, raw: bool = False, **options: Any) -> Completion:
        """Complete a prompt."""
        transcript = self._begin(prompt, raw, options)
        for _ in self._write(transcript):
            pass
        return transcript.completion

    def stream(self, prompt: Prompt, *, raw: bool = False, **options: Any) -> Iterator[str]:
        """Complete a prompt in pieces of text, which join to what `generate` gives."""
        return (piece for piece in self._write(self._begin(prompt, raw, options)) if piece)

    def _write(self, transcript: Transcript, **cached: Any) -> Iterator[str]:
        with explain_out_of_memory():
            yield from transcript.follow(generate(self.model, transcript.prompt, transcript.params, **cached))

    def _begin(self, prompt: Prompt, raw: bool, options: dict[str, Any]) -> Transcript:
        """Check a request, and make the empty transcript that stands for it."""
        params = self._defaults.params(options)
        if isinstance(prompt, str) and not raw and self.tokenizer.chat_template:
            prompt = [{"role": "user", "content": prompt}]
        ids = self._encode(prompt)
        if len(ids) >= self.max_seq_length:
            raise LitModelError(
                f"The prompt has {len(ids)} tokens, but the context holds {self.max_seq_length}, the reply included. "
                "Shorten it" + (", or raise max_seq_length." if len(ids) < self.model.config.block_size else ".")
            )
        params = replace(params, max_new_tokens=min(params.max_new_tokens, self.max_seq_length - len(ids)))
        eos_ids = self._defaults.eos_ids | (self._tokenizer.stop_ids if self._tokenizer else set())
        # Text that continues other text is decoded after its end, or some tokenizers would drop the leading space.
        return Transcript(ids, params, self._tokenizer, eos_ids, ids[-4:] if isinstance(prompt, str) else ())

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            bos = self.tokenizer.bos_id
            ids = self.tokenizer.encode(prompt) or ([] if bos is None else [bos])
        elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], dict):
            ids = self.tokenizer.encode_chat(prompt)
        else:
            try:
                ids = [operator.index(token) for token in prompt]
            except TypeError as error:
                raise LitModelError("A prompt is a string, a list of chat messages or a list of token ids.") from error
        if not ids:
            raise LitModelError("The prompt is empty.")
        vocab_size = self.model.config.vocab_size
        if outside := [token for token in ids if not 0 <= token < vocab_size]:
            raise LitModelError(f"The token id {outside[0]} is outside the model's vocabulary of {vocab_size}.")
        return ids
