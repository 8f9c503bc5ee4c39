"""LLM: a model with its tokenizer, from a name to text."""

import math
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from litmodel import lora, methods
from litmodel.caches import CacheSettings
from litmodel.checkpoint.adapters import Adapter, open_model, use_class
from litmodel.checkpoint.calibrated import with_calibration
from litmodel.checkpoint.hub import check_not_swapped, locate
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import save_model
from litmodel.checkpoint.trained_beside import is_beside_int4, shared_base, weights_of
from litmodel.checkpoint.unmerged import load_unmerged
from litmodel.devices import (
    Devices,
    Placement,
    explain_out_of_memory,
    for_inference,
    pick_dtype,
    reads_narrow_weights,
    rounds_inputs,
)
from litmodel.engine.caches import attention_totals
from litmodel.engine.frontend import Frontend
from litmodel.engine.inputs import CHAT_OPTIONS, InputProcessor, Prompt
from litmodel.engine.request import Completion, RequestState
from litmodel.engine.speculation import check_can_rewind
from litmodel.engine.tracing import Trace, trace
from litmodel.errors import LitModelError
from litmodel.logprobs import pack
from litmodel.model import GPT, KVCache
from litmodel.model_class import ModelClass
from litmodel.ops.backends import backends_for
from litmodel.tokenizer import Tokenizer, open_chat_template

if TYPE_CHECKING:
    from litmodel.workbench.profile_report import Profile

AdapterNames = str | Sequence[str | None] | None


class LLM:
    """Make one with `LLM.load`.

    A prompt is a string, a list of chat messages or a list of token ids. A string goes through the model's chat
    template, if it has one, unless `raw=True`. Options are the fields of `SamplingParams`; those left out come from
    the model's generation_config.json. `adapter_name` picks one of `adapters`, and None is the model itself.

    More options go to the chat template: `sys_prompt`; `chat_template_kwargs`, such as `{"enable_thinking": False}`;
    `continue_final_message`, to go on with a last message that is the assistant's; and `tools`, a list of JSON schemas,
    with `tool_choice` (auto, none, required or a function's name) and `parallel_tool_calls`.
    """

    def __init__(self, model: GPT, tokenizer: Tokenizer | None = None) -> None:
        self.frontend = Frontend(model, tokenizer)  # for the commands and the server; it may change in any release
        self._checkpoint: Checkpoint | None = None  # where its base came from
        self._has_adapter = any(isinstance(model, methods.module_of(each).GPT) for each in methods.SUMMARIES)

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
        chat_template: str | None = None,
        trainable: bool = False,
        draft: str | Path | None = None,
        model_class: type[GPT] | str | None = None,
        model_config: Mapping[str, Any] | None = None,
        kv_dtype: str | None = None,
        cache: type[KVCache] | str | None = None,
        cache_budget: int | None = None,
    ) -> "LLM":
        """Load a Hugging Face model, or an adapter with its base.

        Args:
            source: A folder or a Hub id: a model, or an adapter, which names its base.
            adapter: A folder or a Hub id: an adapter of any kind, used for every request.
            adapters: LoRA adapters by name, for each request to choose from.
            quantize: int8, int4 or none, for the weights of the blocks' linear layers. By default, as they were when
                the adapter was trained, and otherwise none. int4 is calibrated on first use, which int4-rtn skips.
            precision: 32-true, 32-mixed, bf16-true or 16-true. By default, what is fast on the device. On a CPU that is
                32-mixed: fp32, but a matmul with bf16 or quantised weights rounds its input. 32-true is exact.
            device: cpu, cuda, cuda:N or mps. By default, a GPU if there is one.
            devices: Spread the blocks over this many GPUs, or over a list such as [0, 2].
            kernels: auto, triton (for a GPU), native (for a CPU) or torch (model.py's own lines).
            max_seq_length: The most tokens of prompt and reply together. By default, the model's context.
            revision: A branch, tag or commit of a source on the Hub.
            weight_dtype: checkpoint keeps 16-bit weights as they are stored, and computes in 32-true all the same: the
                same results in half the memory. auto keeps them if there is a kernel that reads them, as on a CPU.
                null, or None, gives weights in `precision`.
            quantize_head: With `quantize`, keep the head in int8 too. Every decode step reads all of it.
            chat_template: A Jinja file, or chatml, to use in place of the model's own template.
            trainable: Leave an adapter unmerged, with gradients on for its parameters. For a model, on for all.
            draft: For speculative decoding, which leaves the text as it is: ngram, or a smaller model.
            model_class: Your own subclass of GPT, or FILE.py:NAME, to run in place of the stock model.
            model_config: Values for the fields that it adds to Config. By default, those that were saved.
            kv_dtype: bf16, fp16 or int8, for the KV cache. By default, the dtype of the activations.
            cache: A policy that evicts tokens: sinks, h2o or snapkv. Or a cache class of your own, or FILE.py:NAME.
            cache_budget: The most tokens that the policy keeps for each head.
        """
        check_not_swapped(source, quantize)
        placement = Placement.choose(device, devices)
        device = placement.devices[0]
        pick_dtype(precision, device)  # a wrong name is refused before anything is fetched
        cache_settings = CacheSettings.read(kv_dtype, cache, cache_budget)
        as_stored = _keeps_stored_dtype(weight_dtype, kernels, device)
        if "triton" in backends_for(kernels, device) and device.type == "cpu":
            warnings.warn("On a CPU, Triton kernels run in an interpreter: for study, not speed.", stacklevel=2)

        own = None if model_class is None else ModelClass.find(model_class)
        checkpoint, adapter_files = open_model(source, adapter, revision, quantize, quantize_head and not trainable)
        checkpoint, adapter_files = use_class(checkpoint, adapter_files, own, model_config)
        context = checkpoint.config.block_size
        if max_seq_length is not None and not (isinstance(max_seq_length, int) and 2 <= max_seq_length <= context):
            raise LitModelError(f"max_seq_length must be from 2 to the model's {context}, not {max_seq_length!r}.")
        if adapters is not None and not isinstance(adapters, Mapping):
            raise LitModelError(f"adapters must map names to folders or Hub ids, and {adapters!r} does not.")
        as_asked = checkpoint
        if adapters and not adapter_files:
            checkpoint = shared_base(checkpoint, adapters.values())
        if checkpoint.quantize != as_asked.quantize:
            warnings.warn(f"The base gets {weights_of(checkpoint)}, as its adapters were trained so.", stacklevel=2)
        keeps_results = weight_dtype == "checkpoint" and device.type == "cpu" and not checkpoint.quantize_mode
        precision = precision or checkpoint.precision or ("32-true" if keeps_results else None)
        dtype = pick_dtype(precision, device)
        opened = adapter_files or checkpoint  # an adapter loads its base, and puts itself on it
        tokenizer, defaults = opened.tokenizer(), opened.generation_defaults()
        template = None if chat_template is None else open_chat_template(chat_template)
        if tokenizer and template:
            tokenizer.chat_template = template
        if draft is not None:
            check_can_rewind(checkpoint.config, "model")
        small = None if draft is None or draft == "ngram" else _open_draft(draft, tokenizer, own)
        if trainable and not adapter_files and checkpoint.quantize_mode:
            raise LitModelError("Quantised weights cannot be trained. Leave out trainable, and call add_lora.")
        if own := checkpoint.model_class:
            print(own.summary(is_saved=bool(checkpoint.class_record or opened.class_record)), file=sys.stderr)
        if quantize == "int4" and _may_calibrate(checkpoint, adapter_files, adapters):
            with explain_out_of_memory("--quantize int4-rtn needs no memory for calibration."):
                checkpoint = with_calibration(checkpoint, placement, dtype)
            adapter_files = adapter_files and replace(adapter_files, base=checkpoint)
            opened = adapter_files or checkpoint
        with explain_out_of_memory():
            if trainable and adapter_files:
                model = load_unmerged(adapter_files, placement, dtype, as_stored=as_stored)
            elif trainable:
                model = checkpoint.load(placement, dtype, dequantize=True)
                for name, parameter in model.named_parameters():
                    parameter.requires_grad = methods.is_trained(model, name)
            else:
                model = opened.load(placement, dtype, as_stored=as_stored).requires_grad_(False)
        if cache_settings != CacheSettings():
            cache_settings.apply_to(model)
        if draft is not None and attention_totals(model.make_kv_cache(1, 1)):
            cause = f"{model.cache_class.__name__} adds up attention, and that of a wrong guess cannot be taken back"
            warnings.warn(f"The draft will not be used: {cause}.", stacklevel=2)
            draft = small = None
        llm = cls(model)
        llm._checkpoint = checkpoint.as_merged() if adapter_files else checkpoint
        llm._has_adapter = adapter_files is not None
        llm.model.kernels, llm.model.round_inputs = kernels, rounds_inputs(precision, model)
        llm.max_seq_length = max_seq_length or context
        llm.frontend.base = None if adapter_files else replace(as_asked, calibration=checkpoint.calibration)
        llm.frontend.chat_template = template
        llm.frontend.draft = "ngram" if draft == "ngram" else None
        if small:
            with explain_out_of_memory():
                llm.frontend.draft = small.load(device, dtype, as_stored=as_stored).requires_grad_(False)
            llm.frontend.draft.kernels, llm.frontend.draft.round_inputs = kernels, model.round_inputs
        llm.frontend.processors[None] = InputProcessor(tokenizer, defaults, llm.model.config.vocab_size)
        for name, folder in (adapters or {}).items():
            llm.add_adapter(name, folder)
        return llm

    @property
    def model(self) -> GPT:
        return self.frontend.model

    @model.setter
    def model(self, model: GPT) -> None:
        self.frontend.replace_model(model)

    @property
    def max_seq_length(self) -> int:
        return self.frontend.max_seq_length

    @max_seq_length.setter
    def max_seq_length(self, length: int) -> None:
        self.frontend.max_seq_length = length

    @property
    def tokenizer(self) -> Tokenizer:
        return self.frontend.processor().require_tokenizer()

    @property
    def adapter_names(self) -> list[str]:
        return self.frontend.adapter_names

    def add_adapter(self, name: str, source: str | Path) -> None:
        """Load a LoRA adapter, from a folder or a Hub id, for requests to choose by `name`. Requests may be running."""
        self.frontend.add_adapter(name, source)

    def remove_adapter(self, name: str) -> None:
        """Forget an adapter. Requests that already have it finish with it."""
        self.frontend.remove_adapter(name)

    def set_cache(
        self,
        cache: type[KVCache] | str | None = None,
        *,
        cache_budget: int | None = None,
        kv_dtype: str | None = None,
    ) -> None:
        """From now on, use the cache that `load` would give for these. With none of them, it keeps every token."""
        CacheSettings.read(kv_dtype, cache, cache_budget).apply_to(self.model)

    def generate(
        self, prompt: Prompt, *, adapter_name: str | None = None, raw: bool = False, **options: Any
    ) -> Completion:
        """Complete a prompt."""
        request = self.frontend.make_request(prompt, options, raw=raw, adapter_name=adapter_name)
        for _ in self.frontend.stream(request):
            pass
        return request.completion

    def stream(
        self, prompt: Prompt, *, adapter_name: str | None = None, raw: bool = False, **options: Any
    ) -> Iterator[str]:
        """Complete a prompt in pieces of text, which join to what `generate` gives."""
        request = self.frontend.make_request(prompt, options, raw=raw, adapter_name=adapter_name)
        return (piece for piece in self.frontend.stream(request, model_may_change=True) if piece)

    def stream_message(
        self, prompt: Prompt, *, adapter_name: str | None = None, **options: Any
    ) -> Iterator[dict[str, Any]]:
        """The reply in parts, each with some of `reasoning_content`, `content` and `tool_calls`. A call comes whole."""
        request = self.frontend.make_request(prompt, options, adapter_name=adapter_name)
        pieces = self.frontend.stream(request, model_may_change=True)
        deltas = (request.deltas[number] for number, _ in enumerate(pieces))
        return (delta for delta in deltas if delta)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        adapter_name: AdapterNames = None,
        raw: bool = False,
        max_batch_size: int = 64,
        num_samples: int = 1,
        **options: Any,
    ) -> list[Completion]:
        """Complete many prompts at once, each as `generate` would. `adapter_name` is one name, or one a prompt.

        With `num_samples`, the list has that many for each prompt in turn. Their seeds count up from `seed`.
        """
        if type(num_samples) is not int or num_samples < 1:
            raise LitModelError(f"num_samples must be a whole number above 0, not {num_samples!r}.")
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise LitModelError("generate_batch takes a list of prompts. For one prompt, use generate.")
        prompts = list(prompts)
        requests: list[RequestState] = []
        for number, (prompt, name) in enumerate(zip(prompts, _one_each(adapter_name, len(prompts)), strict=True)):
            try:
                requests += self.frontend.make_requests(prompt, options, num_samples, raw=raw, adapter_name=name)
            except LitModelError as error:
                raise LitModelError(f"prompts[{number}]: {error}") from error
        if num_samples > 1 and requests and requests[0].params.temperature == 0:
            warnings.warn("Decoding is greedy, so the samples will be alike. Set temperature above 0.", stacklevel=2)
        for request in self.frontend.run_batch(requests, max_batch_size):
            if request.error:
                raise request.error
        return [request.completion for request in requests]

    @torch.no_grad()
    def logits(
        self, rows: Iterable[Sequence[int]], *, padding_side: str = "left", adapter_name: AdapterNames = None
    ) -> Tensor:
        """The logits of ragged rows of token ids, as (B, T, vocab). Padding holds -inf, and is never computed."""
        if padding_side not in ("left", "right"):
            raise LitModelError(f"padding_side must be left or right, not {padding_side!r}.")
        rows, processors = self._check_rows(rows, adapter_name)
        lengths = [len(row) for row in rows]
        T = max(lengths)

        adapter_ids: list[int] = []
        for processor, length in zip(processors, lengths, strict=True):
            adapter_ids += [processor.adapter.id if processor.adapter else 0] * length
        device, loras = self.model.device, self.frontend.loras
        with loras.in_use(), explain_out_of_memory("Give fewer rows at a time."):
            flat = self.model(
                torch.tensor([[token for row in rows for token in row]], device=device),
                cu_seqlens=torch.tensor([0, *accumulate(lengths)], device=device),
                adapter_ids=torch.tensor(adapter_ids, device=device) if any(adapter_ids) else None,
            )[0]
            vocab_size = max(processor.vocab_size for processor in processors)
            padded = flat.new_full((len(rows), T, vocab_size), -math.inf)
        for target, row, processor in zip(padded, flat.split(lengths), processors, strict=True):
            row = loras.own_vocabulary(row, processor.adapter)
            start = T - len(row) if padding_side == "left" else 0
            target[start : start + len(row), : row.size(1)] = row
        return padded

    def logprobs(self, rows: Iterable[Sequence[int]], *, temperature: float = 1.0) -> list[Tensor]:
        """For each row of token ids, the log-probability of every token but the first, with gradients."""
        if not 0 < temperature < math.inf:
            raise LitModelError(f"temperature must be a finite number above 0, not {temperature!r}.")
        rows, _ = self._check_rows(rows, None)
        if all(len(row) == 1 for row in rows):
            return [torch.zeros(0, device=self.model.device) for _ in rows]
        packed = pack([(np.array(row), np.ones(len(row), bool)) for row in rows], self.model.device)
        # This waits for a ModelServer's step to end, as dropout is off during one.
        with self.frontend.loras.in_use(), explain_out_of_memory("Give fewer rows at a time."):
            return list(packed.logprobs(self.model, temperature=temperature).split(packed.n_targets))

    def trace(self, prompt: Prompt, *, raw: bool = False, **chat_options: Any) -> Trace:
        """Look inside: the hidden states, the attention weights and the logit lens of every layer, for one prompt."""
        if unknown := chat_options.keys() - set(CHAT_OPTIONS):
            raise LitModelError(f"trace takes only the chat template's options, and {min(unknown)} is not one.")
        tokens = self.frontend.make_request(prompt, chat_options, raw=raw).prompt
        with explain_out_of_memory("Give a shorter prompt."), for_inference(self.model):
            return trace(self.model, tokens)

    def profile(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = 8,
        train: bool = False,
        trace: str | Path | None = None,
        raw: bool = False,
        **options: Any,
    ) -> "Profile":
        """Which kernels ran, why the others did not, and where the time went. Print it, or go through its rows.

        Args:
            max_new_tokens: The first comes from prefill, and each other from a decode step. No token ends the text.
            train: Add a training step's two passes, on a copy of the model. It trains whatever needs a gradient. If
                nothing does, it trains the model's adapter, or else a new LoRA with finetuning's defaults.
            trace: A file to write a Chrome trace to.
            options: Those of the chat template, and seed, temperature, top_k, top_p, min_p and repetition_penalty.
        """
        from litmodel.workbench.profile import SAMPLING_OPTIONS, profile  # here, as most programs have no use for it

        if unknown := options.keys() - {*CHAT_OPTIONS, *SAMPLING_OPTIONS}:
            known = f"the chat template's options and {', '.join(SAMPLING_OPTIONS)}"
            raise LitModelError(f"profile takes only {known}, and {min(unknown)} is not one.")
        if not isinstance(train, bool):
            raise LitModelError(f"train must be True or False, not {train!r}.")
        if not isinstance(trace, str | Path | None):
            raise LitModelError(f"trace must be the path of a file to write, not {trace!r}.")
        if self.frontend.draft is not None:
            warnings.warn("A profile is of plain decoding, so the draft does not run.", stacklevel=2)
        request = self.frontend.make_request(prompt, options | {"max_new_tokens": max_new_tokens}, raw=raw)
        add_lora = partial(self._add_lora_to, settings={}) if train else None
        file = None if trace is None else Path(trace).expanduser()
        with self.frontend.loras.in_use(), explain_out_of_memory("Give a shorter prompt."):
            return profile(self.model, request.prompt, request.params, add_lora, file)

    def add_lora(self, **settings: Any) -> None:
        """Freeze the model, and give it a new LoRA adapter to train. The settings are the fields of `lora.Config`."""
        if self._has_adapter or self.frontend.loras.version:
            way_out = "To go on training one, load it with trainable=True. For a new one, load its base alone"
            raise LitModelError(f"This model already has an adapter. {way_out}.")
        was_trainable = any(parameter.requires_grad for parameter in self.model.parameters())
        if was_trainable and self._checkpoint and (changed := self._checkpoint.changed_parameters(self.model)):
            way_out = "Save the model, load that, and add LoRA to it"
            raise LitModelError(
                f"{changed[0]} has been changed, and an adapter would be saved without that. {way_out}."
            )
        methods.check_settings("lora", settings)
        self._add_lora_to(self.model, settings)
        methods.train_only_the_adapter(self.model)
        self._has_adapter, self.frontend.base = True, None

    def _add_lora_to(self, model: GPT, settings: dict[str, Any]) -> None:
        own = self._checkpoint and self._checkpoint.model_class
        if own and type(model) is own.kind:
            own.add_lora(model, settings)
        else:
            lora.add_lora(model, **settings)

    def adapter_disabled(self) -> AbstractContextManager[None]:
        """Within this `with` block, the model is its base: for a reference pass, or to compare."""
        added = self._checkpoint.added if self._checkpoint else ()
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and (name in added or not self.model.is_trainable(name)):
                raise LitModelError(f"{name} is trained whole, so the base's is gone. Load the base too.")
        return lora.disabled(self.model)

    def save(self, folder: str | Path) -> None:
        """Write to a new or empty folder: the adapter if there is one to train, and otherwise the whole model.

        Quantised weights are saved as they are, unless an adapter has to be merged into them.
        """
        if self._checkpoint is None:
            raise LitModelError("Only a model from LLM.load can be saved, as the files take their form from its.")
        processor = self.frontend.processor()
        save_model(self.model, self._checkpoint, processor.tokenizer, processor.defaults, Path(folder))

    def _check_rows(self, rows: Any, adapter_name: AdapterNames) -> tuple[list[list[int]], list[InputProcessor]]:
        if not isinstance(rows, Iterable) or not (rows := list(rows)):
            raise LitModelError("Give a list of at least one row of token ids.")
        if any(isinstance(row, str | int) for row in rows):
            raise LitModelError("Each row must be a list of token ids, as llm.tokenizer.encode gives.")
        processors = [self.frontend.processor(name) for name in _one_each(adapter_name, len(rows))]
        rows = [processor.check_ids(row) for processor, row in zip(processors, rows, strict=True)]
        if (longest := max(map(len, rows))) > self.max_seq_length:
            raise LitModelError(f"A row has {longest} tokens, but the context holds {self.max_seq_length}.")
        return rows, processors


def _may_calibrate(base: Checkpoint, adapter: Adapter | None, adapters: Mapping[str, str | Path] | None) -> bool:
    """Not under an adapter that was trained beside int4 weights, nor for a class, which may run its blocks any way."""
    folders = [adapter.folder] if adapter else [locate(each, weights=False) for each in (adapters or {}).values()]
    return not (base.quantization or base.model_class or any(map(is_beside_int4, folders)))


def _open_draft(source: str | Path, tokenizer: Tokenizer | None, own: ModelClass | None) -> Checkpoint | Adapter:
    """It is the stock model, unless it was made with a class."""
    checkpoint, adapter = open_model(source)
    if checkpoint.class_record or (adapter and adapter.class_record):
        checkpoint, adapter = use_class(checkpoint, adapter, own, None)
    check_can_rewind(checkpoint.config, "draft model")
    if tokenizer and (its := (adapter or checkpoint).tokenizer()):
        ids = range(min(tokenizer.vocab_size, its.vocab_size))
        if tokenizer.decode(ids) != its.decode(ids):
            raise LitModelError(f"The draft {source} has another vocabulary. Give a smaller model of the same family.")
    return adapter or checkpoint


def _keeps_stored_dtype(weight_dtype: str | None, kernels: str, device: torch.device) -> bool:
    if weight_dtype == "auto":
        return reads_narrow_weights(kernels, device)
    if weight_dtype not in (None, "checkpoint"):
        raise LitModelError(f"weight_dtype must be auto, checkpoint or null, not {weight_dtype!r}.")
    return weight_dtype == "checkpoint"


def _one_each(names: AdapterNames, count: int) -> Sequence[str | None]:
    if isinstance(names, str) or not isinstance(names, Sized):
        return [names] * count
    if len(names) != count:
        raise LitModelError(f"adapter_name has {len(names)} names for {count} rows. Give one name, or one for each.")
    return names
