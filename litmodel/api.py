"""LLM: a model with its tokenizer, from a name to text."""

import math
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from litmodel.checkpoint.adapters import Adapter, open_model
from litmodel.checkpoint.generation import GenerationDefaults
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.mixups import check_not_swapped
from litmodel.completion import Completion
from litmodel.devices import explain_out_of_memory, pick_dtype
from litmodel.engine.engine import Engine
from litmodel.engine.job import Job
from litmodel.engine.pages import PAGE_SIZE
from litmodel.errors import LitModelError
from litmodel.generate import generate
from litmodel.kernels.backends import backends_for
from litmodel.kernels.dispatch import Kernels
from litmodel.lora_bank import Bank, Resident
from litmodel.model import GPT
from litmodel.placement import Devices, Placement
from litmodel.prompter import Prompt, Prompter
from litmodel.quantize import quantize_linear
from litmodel.tokenizer import Tokenizer

AdapterNames = str | Sequence[str | None] | None


class _Choice(NamedTuple):
    """What an `adapter_name` stands for."""

    prompter: Prompter
    adapter: Resident | None


class LLM:
    """Make one with `LLM.load`.

    A prompt is a string, a list of chat messages or a list of token ids. A string goes through the model's chat
    template, if it has one, unless `raw=True`. Options are the fields of `SamplingParams`; those left out come from
    the model's generation_config.json. `adapter_name` picks one of `adapters`, and None is the model itself.
    """

    def __init__(self, model: GPT, tokenizer: Tokenizer | None = None) -> None:
        self.model = model
        self.max_seq_length = model.config.block_size
        self._checkpoint: Checkpoint | None = None
        self._bank = Bank(model)
        prompter = Prompter(tokenizer, GenerationDefaults({}), model.config.vocab_size)
        self._choices: dict[str | None, _Choice] = {None: _Choice(prompter, None)}

    @classmethod
    def load(
        cls,
        source: str | Path,
        *,
        adapter: str | Path | None = None,
        adapters: Mapping[str, str | Path] | None = None,
        quantize: str | None = None,
        precision: str | None = None,
        device: str | torch.device | None = None,
        devices: Devices | None = None,
        kernels: str = "auto",
        max_seq_length: int | None = None,
        revision: str | None = None,
        weight_dtype: str | None = None,
        quantize_head: bool = False,
    ) -> "LLM":
        """Load a Hugging Face model, or an adapter with its base.

        Args:
            source: A folder or a Hub id: a model, or an adapter, which names its base.
            adapter: A folder or a Hub id: an adapter of any kind, used for every request.
            adapters: LoRA adapters by name, for each request to choose from.
            quantize: int8 or int4, for the weights of the blocks' linear layers.
            precision: 32-true, bf16-true or 16-true. By default, what is fast on the device.
            device: cpu, cuda, cuda:N or mps. By default, a GPU if there is one.
            devices: Spread the blocks over this many GPUs, or over a list such as [0, 2].
            kernels: auto, triton (for a GPU), native (for a CPU) or torch (model.py's own lines).
            max_seq_length: The most tokens of prompt and reply together. By default, the model's context.
            revision: A branch, tag or commit of a source on the Hub.
            weight_dtype: checkpoint keeps 16-bit weights as they are stored, and computes in 32-true all the same: the
                same results in half the memory. auto does so if there is a kernel that reads them, as on a CPU.
                null, or None, gives weights in `precision`.
            quantize_head: With `quantize`, keep the head in int8 too. Every decode step reads all of it.
        """
        check_not_swapped(source, quantize)
        placement = Placement.choose(device, devices)
        device = placement.devices[0]
        dtype = pick_dtype(precision, device)
        as_stored = _keeps_stored_dtype(weight_dtype, kernels, device)
        if "triton" in backends_for(kernels, device) and device.type == "cpu":
            warnings.warn("On a CPU, Triton kernels run in an interpreter: for study, not speed.", stacklevel=2)

        checkpoint, tuned = open_model(source, adapter, revision)
        context = checkpoint.config.block_size
        if max_seq_length is not None and not (isinstance(max_seq_length, int) and 2 <= max_seq_length <= context):
            raise LitModelError(f"max_seq_length must be from 2 to the model's {context}, not {max_seq_length!r}.")
        if adapters is not None and not isinstance(adapters, Mapping):
            raise LitModelError(f"adapters must map names to folders or Hub ids, and {adapters!r} does not.")
        tokenizer, defaults = (tuned or checkpoint).tokenizer(), (tuned or checkpoint).generation_defaults()
        with explain_out_of_memory():
            model = (tuned or checkpoint).load(placement, dtype, quantize=quantize, as_stored=as_stored)
            if quantize and quantize_head:  # always int8, as an error here goes straight into the logits
                quantize_linear(model.lm_head, "int8")
        llm = cls(model.requires_grad_(False))
        llm.model.kernels = kernels
        llm.max_seq_length = max_seq_length or context
        llm._checkpoint = None if tuned else checkpoint
        llm._choices[None] = _Choice(Prompter(tokenizer, defaults, llm.model.config.vocab_size), None)
        for name, folder in (adapters or {}).items():
            llm.add_adapter(name, folder)
        return llm

    @property
    def tokenizer(self) -> Tokenizer:
        return self._choices[None].prompter.require_tokenizer()

    @property
    def adapter_names(self) -> list[str]:
        return [name for name in list(self._choices) if name is not None]

    def add_adapter(self, name: str, source: str | Path) -> None:
        """Load a LoRA adapter, from a folder or a Hub id, for requests to choose by `name`. Requests may be running."""
        if not isinstance(name, str) or not name:
            raise LitModelError(f"An adapter's name must be some text, not {name!r}.")
        if self._checkpoint is None:
            raise LitModelError("Named adapters go on a base model as it was loaded. Load the base, with no `adapter`.")
        taken = LitModelError(f"There already is an adapter named {name!r}. Remove it first, or choose another name.")
        if name in self._choices:
            raise taken
        adapter = Adapter.open(source, base=self._checkpoint)
        tokenizer, defaults = adapter.tokenizer(), adapter.generation_defaults()
        with explain_out_of_memory():
            resident = self._bank.add(*adapter.for_a_shared_batch(self.model))
        choice = _Choice(Prompter(tokenizer, defaults, resident.vocab_size), resident)
        if self._choices.setdefault(name, choice) is not choice:  # another thread was quicker
            raise taken

    def remove_adapter(self, name: str) -> None:
        """Forget an adapter. Requests that already have it finish with it."""
        if not isinstance(name, str) or self._choices.pop(name, None) is None:
            raise self._unknown(name)
        with self._bank.in_use():  # frees its memory, if it is idle
            pass

    def generate(
        self, prompt: Prompt, *, adapter_name: str | None = None, raw: bool = False, **options: Any
    ) -> Completion:
        """Complete a prompt."""
        job = self._job(prompt, raw, adapter_name, options)
        for _ in self._write(job):
            pass
        return job.transcript.completion

    def stream(
        self, prompt: Prompt, *, adapter_name: str | None = None, raw: bool = False, **options: Any
    ) -> Iterator[str]:
        """Complete a prompt in pieces of text, which join to what `generate` gives."""
        return (piece for piece in self._write(self._job(prompt, raw, adapter_name, options)) if piece)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        adapter_name: AdapterNames = None,
        raw: bool = False,
        max_batch_size: int = 64,
        **options: Any,
    ) -> list[Completion]:
        """Complete many prompts at once, each as `generate` would. `adapter_name` is one name, or one a prompt."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise LitModelError("generate_batch takes a list of prompts. For one prompt, use generate.")
        prompts, jobs = list(prompts), []
        for number, (prompt, name) in enumerate(zip(prompts, _one_each(adapter_name, len(prompts)), strict=True)):
            try:
                jobs.append(self._job(prompt, raw, name, options))
            except LitModelError as error:
                raise LitModelError(f"prompts[{number}]: {error}") from error
        for job in self._engine(jobs, max_batch_size).run(jobs) if jobs else ():
            if job.error:
                raise job.error
        return [job.transcript.completion for job in jobs]

    @torch.no_grad()
    def logits(
        self, rows: Iterable[Sequence[int]], *, padding_side: str = "left", adapter_name: AdapterNames = None
    ) -> Tensor:
        """The logits of ragged rows of token ids, as (B, T, vocab). Padding holds -inf, and is never computed."""
        if padding_side not in ("left", "right"):
            raise LitModelError(f"padding_side must be left or right, not {padding_side!r}.")
        if not isinstance(rows, Iterable) or not (rows := list(rows)):
            raise LitModelError("logits needs a list of at least one row.")
        choices = [self._choice(name) for name in _one_each(adapter_name, len(rows))]
        rows = [choice.prompter.check_ids(row) for choice, row in zip(choices, rows, strict=True)]
        lengths, device = [len(row) for row in rows], self.model.device
        if (T := max(lengths)) > self.max_seq_length:
            raise LitModelError(f"A row has {T} tokens, but the context holds {self.max_seq_length}.")

        ids = [
            c.adapter.id if c.adapter else 0 for c, length in zip(choices, lengths, strict=True) for _ in range(length)
        ]
        with self._bank.in_use(), explain_out_of_memory("Give fewer rows at a time."):
            flat = self.model(
                torch.tensor([[token for row in rows for token in row]], device=device),
                cu_seqlens=torch.tensor([0, *accumulate(lengths)], device=device),
                adapter_ids=torch.tensor(ids, device=device) if any(ids) else None,
            )[0]
            padded = flat.new_full((len(rows), T, max(choice.prompter.vocab_size for choice in choices)), -math.inf)
        for target, row, choice in zip(padded, flat.split(lengths), choices, strict=True):
            row, start = self._bank.own_vocabulary(row, choice.adapter), T - len(row) if padding_side == "left" else 0
            target[start : start + len(row), : row.size(1)] = row
        return padded

    def _job(self, prompt: Prompt, raw: bool, adapter_name: str | None, options: dict[str, Any]) -> Job:
        """Check a request, and make the job that stands for it."""
        prompter, adapter = self._choice(adapter_name)
        return Job(prompter.begin(prompt, raw, options, self.max_seq_length), adapter)

    def _write(self, job: Job, **cached: Any) -> Generator[str, None, None]:
        """Run one job, and yield the text that each token lets through. The plain loop does all that it can."""
        transcript = job.transcript
        if job.adapter is None and transcript.params.num_beams == 1:
            with explain_out_of_memory():
                tokens = generate(
                    self.model, transcript.prompt, transcript.params, eos_ids=transcript.eos_ids, **cached
                )
                yield from transcript.follow(tokens)
            return
        engine = self._engine([job], transcript.params.num_beams)
        engine.add(job)
        while not job.done:
            n_given = len(job.pieces)
            engine.step()
            yield from job.pieces[n_given:]
        if job.error:
            raise job.error

    def _engine(self, jobs: list[Job], max_batch_size: int) -> Engine:
        """An engine with no more cache than these jobs can use."""
        longest = max(job.max_length for job in jobs) + PAGE_SIZE
        width = sum(job.transcript.params.num_beams for job in jobs)
        size = min(max_batch_size, width) if isinstance(max_batch_size, int) else max_batch_size  # Engine refuses it
        return Engine(self.model, self._bank, longest, max_batch_size=size)

    def _choice(self, name: str | None) -> _Choice:
        if not isinstance(name, str | None) or (choice := self._choices.get(name)) is None:
            raise self._unknown(name)
        return choice

    def _unknown(self, name: object) -> LitModelError:
        return LitModelError(f"There is no adapter named {name!r}. Loaded: {', '.join(self.adapter_names) or 'none'}.")


def _keeps_stored_dtype(weight_dtype: str | None, kernels: str, device: torch.device) -> bool:
    if weight_dtype == "auto":  # with no kernel for it, PyTorch would widen every weight at every step
        x = torch.ones(1, 64, device=device)
        return Kernels.choose(kernels, device).matmul(x, x.bfloat16(), None) is not None
    if weight_dtype not in (None, "checkpoint"):
        raise LitModelError(f"weight_dtype must be auto, checkpoint or null, not {weight_dtype!r}.")
    return weight_dtype == "checkpoint"


def _one_each(names: AdapterNames, count: int) -> Sequence[str | None]:
    if isinstance(names, str) or not isinstance(names, Sized):
        return [names] * count
    if len(names) != count:
        raise LitModelError(f"adapter_name has {len(names)} names for {count} rows. Give one name, or one for each.")
    return names
