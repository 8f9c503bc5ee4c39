"""The way into a loaded model: from a prompt to a checked request, and from a request to its text.

`LLM`, the commands, the server and lm-eval all go through a `Frontend`. It is apart from `LLM` so that it can change:
every other name on `LLM` is a promise to users.
"""

import warnings
from collections.abc import Generator, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch

from litmodel.checkpoint.adapters import Adapter
from litmodel.checkpoint.hf_config import GenerationDefaults
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.trained_beside import same_calibration
from litmodel.devices import explain_out_of_memory, for_inference
from litmodel.engine.block_manager import PAGE_SIZE
from litmodel.engine.caches import is_small
from litmodel.engine.engine import Engine, buffers_of
from litmodel.engine.fast_generate import fast_generate
from litmodel.engine.inputs import InputProcessor, Prompt
from litmodel.engine.lora_manager import LoRAManager
from litmodel.engine.request import RequestState
from litmodel.engine.runner import padded
from litmodel.engine.speculation import ModelDraft, NgramDraft
from litmodel.errors import LitModelError
from litmodel.model import GPT, KVCache, Linear
from litmodel.quantize import Int4
from litmodel.tokenizer import Tokenizer

_LENGTH_STEP = 256  # an engine's longest sequence is a multiple of this


class Frontend:
    """A model, its adapters by name, and the two ways to run a request: `stream` and `run_batch`."""

    def __init__(self, model: GPT, tokenizer: Tokenizer | None) -> None:
        self.model = model
        self.max_seq_length = model.config.block_size
        self.base: Checkpoint | None = None  # what named adapters are checked against, if the model can take them
        self.chat_template: str | None = None  # the user's, for a named adapter that has none
        self.draft: GPT | str | None = None  # for speculative decoding: a smaller model, or "ngram"
        self.loras = LoRAManager(model)
        # By adapter name, with None for the model itself.
        self.processors: dict[str | None, InputProcessor] = {}
        self.processors[None] = InputProcessor(tokenizer, GenerationDefaults({}), model.config.vocab_size)
        self._idle: dict[Hashable, Engine] = {}  # the last call's engine, by all that the next call's must match

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no engine, as the graphs have this model's addresses in them."""
        return vars(self) | {"_idle": {}}

    def replace_model(self, model: GPT) -> None:
        if not self.loras.move_to(model) and (names := self.adapter_names):
            warnings.warn(f"The new model lacks the adapters {', '.join(names)}. Add them again.", stacklevel=3)
            for name in names:
                self.remove_adapter(name)
        self.model, self._idle = model, {}
        self.max_seq_length = min(self.max_seq_length, model.config.block_size)
        self.processors[None] = replace(self.processors[None], vocab_size=model.config.vocab_size)

    def make_request(
        self, prompt: Prompt, options: dict[str, Any], *, raw: bool = False, adapter_name: str | None = None
    ) -> RequestState:
        """Check a prompt and its options, and tokenise it. Nothing runs yet."""
        return self.make_requests(prompt, options, 1, raw=raw, adapter_name=adapter_name)[0]

    def make_requests(
        self, prompt: Prompt, options: dict[str, Any], count: int, *, raw: bool = False, adapter_name: str | None = None
    ) -> list[RequestState]:
        """The same for several samples, whose seeds count up."""
        requests = self.processor(adapter_name).make_requests(prompt, options, raw, self.max_seq_length, count)
        for request in requests:
            if self.draft is not None and request.params.num_beams == 1:
                request.draft = NgramDraft() if isinstance(self.draft, str) else ModelDraft(self.draft)
        return requests

    def stream(
        self, request: RequestState, *, cache: KVCache | None = None, n_cached: int = 0, model_may_change: bool = False
    ) -> Generator[str, None, None]:
        """Run one request, and yield a piece of text for each token. `fast_generate` explains the options.

        A caller that hands the pieces on to the user's code must say that the model may change.
        """
        prompt, params = request.prompt, request.params
        if request.adapter is None and params.num_beams == 1:
            tokens = fast_generate(
                self.model,
                prompt,
                params,
                eos_ids=request.eos_ids,
                cache=cache,
                n_cached=n_cached,
                processors=request.logits_processors,
                draft=request.draft,
                model_may_change=model_may_change,
            )
            while not request.done:
                with explain_out_of_memory(), for_inference(self.model):  # not around the yield, where the caller runs
                    request.add(*next(tokens))
                yield request.pieces[-1]
            return

        # The plain loop has no beams and no named adapters, so these take the engine.
        with self._engine_for([request], params.num_beams, model_may_change) as engine:
            engine.add(request)
            while not request.done:
                n_given = len(request.pieces)
                engine.step()
                yield from request.pieces[n_given:]
        if request.error:
            raise request.error

    def run_batch(self, requests: list[RequestState], max_batch_size: int) -> Iterator[RequestState]:
        """Run many requests together, and yield each when it is done. One that failed has its `error` set."""
        if requests:
            with self._engine_for(requests, max_batch_size, model_may_change=False) as engine:
                yield from engine.run(requests)

    def processor(self, adapter_name: str | None = None) -> InputProcessor:
        found = self.processors.get(adapter_name) if isinstance(adapter_name, str | None) else None
        if found is None:
            raise self._no_such_adapter(adapter_name)
        return found

    @property
    def adapter_names(self) -> list[str]:
        return [name for name in list(self.processors) if name is not None]

    def add_adapter(self, name: str, source: str | Path) -> None:
        if not isinstance(name, str) or not name:
            raise LitModelError(f"An adapter's name must be some text, not {name!r}.")
        if self.base is None:
            raise LitModelError("Named adapters go on a base model as it was loaded. Load the base, with no `adapter`.")
        taken = LitModelError(f"There already is an adapter named {name!r}. Remove it first, or choose another name.")
        if name in self.processors:
            raise taken
        adapter = Adapter.open(source, base=self.base)
        tokenizer, defaults = adapter.tokenizer(), adapter.generation_defaults()
        if tokenizer and not tokenizer.chat_template:
            tokenizer.chat_template = self.chat_template
        with explain_out_of_memory():
            parts = adapter.for_a_shared_batch(self.model)
            if not same_calibration(adapter.base, self.base):
                self._take_int4_weights(adapter)
            handle = self.loras.add(*parts)
        processor = InputProcessor(tokenizer, defaults, handle.vocab_size, handle)
        if self.processors.setdefault(name, processor) is not processor:  # another thread was quicker
            raise taken

    def _take_int4_weights(self, adapter: Adapter) -> None:
        """An adapter has learned to make up for the errors of the very weights that it was trained beside."""
        cause = f"{adapter.source} was trained beside other int4 weights than the model has"
        if self.adapter_names or not self.base:
            raise LitModelError(
                f"{cause}. Add it before the other adapters, or load the base with --quantize int4-rtn."
            )
        warnings.warn(f"{cause}, so the model now gets those.", stacklevel=4)
        theirs = dict(adapter.base.load(torch.device("cpu"), self.model.dtype, as_stored=True).named_modules())
        with self.loras.in_use():
            for name, layer in self.model.named_modules():
                if isinstance(layer, Linear) and isinstance(layer.quantized, Int4):
                    layer.quantized = theirs[f"{name}.quantized"].to(layer.quantized.codes.device)
        self.base = replace(self.base, calibration=adapter.base.calibration)

    def remove_adapter(self, name: str) -> None:
        if not isinstance(name, str) or self.processors.pop(name, None) is None:
            raise self._no_such_adapter(name)
        with self.loras.in_use():  # entering frees the adapter's memory, unless a request still holds it
            pass

    @contextmanager
    def _engine_for(
        self, requests: list[RequestState], max_batch_size: int, model_may_change: bool
    ) -> Iterator[Engine]:
        """An engine with little more cache than these requests can use. Sizes are rounded up, so that calls agree.

        One that has graphs is kept for the next call, if its cache is small and this call ran to its end.
        """
        model, longest = self.model, max(request.max_length for request in requests) + PAGE_SIZE
        longest += -longest % _LENGTH_STEP
        if isinstance(max_batch_size, int):  # Engine refuses anything else
            max_batch_size = min(max_batch_size, padded(sum(request.params.num_beams for request in requests)))
        key = model, buffers_of(model), longest, repr(max_batch_size)
        engine = self._idle.pop(key, None)
        self._idle.clear()
        if engine:
            engine.changes.look_closely(at_values=False)
            engine.scheduler.forget_keys()  # that costs less than to make sure that no weight was written to
            engine.runner.graphs.revalidate()
        else:
            engine = Engine(model, self.loras, longest, max_batch_size=max_batch_size)
        engine.changes.may_change = model_may_change or any(each.params.logits_processor for each in requests)
        yield engine
        if engine.runner.graphs.replays and is_small(engine.runner.cache):
            self._idle = {key: engine}

    def _no_such_adapter(self, name: object) -> LitModelError:
        return LitModelError(f"There is no adapter named {name!r}. Loaded: {', '.join(self.adapter_names) or 'none'}.")


class HasFrontend(Protocol):
    """An `LLM`, as far as the engine needs to know it."""

    frontend: Frontend


def frontend_of(llm: HasFrontend) -> Frontend:
    """`llm.frontend`, for an argument that a user gave, and that may be something else."""
    if not isinstance(getattr(llm, "frontend", None), Frontend):
        raise LitModelError(f"An LLM is needed here, as `LLM.load` gives, and not a {type(llm).__name__}.")
    return llm.frontend
