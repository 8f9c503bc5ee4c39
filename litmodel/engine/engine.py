"""The engine's step: ask the scheduler who runs, run them together, and give each its next token.

Where steps are replayed, each is launched before the tokens of the one before it are read (overlap scheduling), so
the host works while a GPU does. Until a token is read, its sequence holds PENDING in its place. If it turns out to end
the request, the step that was already launched from it is simply not used.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from traceback import clear_frames

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.devices import explain_out_of_memory, for_inference, free_memory
from litmodel.engine.beams import BeamSearch
from litmodel.engine.block_manager import PAGE_SIZE, pages_for
from litmodel.engine.caches import bytes_by_device, kv_buffers, state_buffers
from litmodel.engine.lora_manager import LoRAManager
from litmodel.engine.paging import Paging
from litmodel.engine.request import PENDING, RequestState, Sequence, TokenLogprobs
from litmodel.engine.runner import Draw, ModelRunner, Output
from litmodel.engine.scheduler import Plan, Scheduler
from litmodel.engine.speculation import FEW_SEQUENCES, Draft
from litmodel.engine.staleness import ChangeDetector
from litmodel.errors import ContextTooLong, LitModelError
from litmodel.model import GPT
from litmodel.sampling import BAD_LOGITS, with_seed

_USE_LESS = "These use less: a lower max_batch_size or kv_cache_tokens, --quantize int4, --precision bf16-true."
_LOGITS_A_STEP = 2**26  # about 500 rows of a 128k vocabulary. With their log-probabilities they take at most 0.7 GB


class Engine:
    """Not thread-safe: one thread adds requests and calls `step`.

    Args:
        max_length: The most tokens that any request will have.
        max_batch_size: The most sequences in a step.
        max_batch_tokens: The most tokens in a step; longer prompts go in chunks.
        kv_cache_tokens: The cache has the memory of this many tokens in every layer. By default, what a full batch
            could use, if free memory allows.
        model_may_change: False, from a caller that runs no code of the user's between steps, saves a check at each.
    """

    def __init__(
        self,
        model: GPT,
        loras: LoRAManager,
        max_length: int,
        *,
        max_batch_size: int = 64,
        max_batch_tokens: int | None = None,
        kv_cache_tokens: int | None = None,
        model_may_change: bool = True,
    ) -> None:
        _require_positive("max_batch_size", max_batch_size)
        if max_batch_tokens is not None:
            _require_positive("max_batch_tokens", max_batch_tokens)
        with explain_out_of_memory(_USE_LESS):
            # This also stacks the experts, while there is still the memory to do so.
            self.changes = ChangeDetector(model, may_change=model_may_change)
        if kv_cache_tokens is not None:
            _require_positive("kv_cache_tokens", kv_cache_tokens)
        self.model, self.loras = model, loras
        self._max_length, self._kv_cache_tokens = max_length, kv_cache_tokens
        max_batch_size = _sequences_that_fit(model, max_batch_size)
        tokens_a_step = max_batch_tokens or max(max_batch_size, 512 if model.device.type == "cpu" else 4096)
        rows_a_step = max(max_batch_size, _LOGITS_A_STEP // model.config.vocab_size)
        self.scheduler = Scheduler(max_batch_size, tokens_a_step, rows_a_step, model.config.is_recurrent)
        with explain_out_of_memory(_USE_LESS):
            self._make_cache()
        self._made_for: Hashable = buffers_of(model)
        self.requests: dict[RequestState, list[Sequence]] = {}  # those that are not done
        self._searches: dict[RequestState, BeamSearch] = {}
        self._in_flight: list[Draw] = []  # of a step that the device may still be running

    def _make_cache(self) -> None:
        paging, scheduler = Paging(self.model), self.scheduler
        n_groups, n_sequences = len(paging.windows), scheduler.max_batch_size
        if self._kv_cache_tokens is None:
            for_a_chunk = sum(map(bool, paging.windows)) * pages_for(scheduler.max_batch_tokens)
            wanted = n_sequences * paging.pages_to_run(self._max_length) + for_a_chunk
            if_all_were_kept = n_sequences * n_groups * pages_for(self._max_length)
            n_pages = _pages_that_fit(paging, n_sequences, min(wanted, if_all_were_kept))
        else:
            n_pages = n_groups * pages_for(self._kv_cache_tokens)
        self.capacity = paging.longest_in(n_pages, self._max_length)  # the most tokens that one sequence can run
        scheduler.give_pages(paging, n_pages)
        self.runner = ModelRunner(self.model, self.loras, paging, n_pages, n_sequences, self.capacity)

    def check(self, request: RequestState) -> None:
        """A request that fits the cache alone always finishes, since the oldest may pre-empt all the others."""
        if request.max_length > self.capacity:
            raise ContextTooLong(
                f"The prompt and max_new_tokens come to {request.max_length + 1} tokens, but the KV cache holds "
                f"{self.capacity}. Ask for fewer, or raise kv_cache_tokens."
            )

    def add(self, request: RequestState) -> None:
        self.check(request)
        request.params = with_seed(request.params)  # drawn once, so that it does not matter who shares the steps
        sequence = Sequence(request, list(request.prompt))
        self._update_salt(sequence)
        self.requests[request] = [sequence]
        self.scheduler.add(sequence)
        if request.params.num_beams > 1:
            self._searches[request] = BeamSearch(request, sequence)

    def cancel(self, request: RequestState) -> None:
        if request in self.requests:
            request.completion.finish_reason = "cancelled"
            self._drop(request)

    def run(self, requests: Iterable[RequestState]) -> Iterator[RequestState]:
        """Yield each request when it is done, in whatever order that happens. Only a window of them is held at once."""
        waiting = iter(requests)
        while True:
            for request in islice(waiting, max(0, 2 * self.scheduler.max_batch_size - len(self.requests))):
                self.add(request)
            if not self.requests:
                return
            yield from (request for request in self.step() if request.done)

    @torch.inference_mode()
    def step(self) -> list[RequestState]:
        """Launch one batch, and return the requests that have advanced: its own, or those of the batch before it."""
        sequences = self.scheduler.sequences
        try:
            with explain_out_of_memory(_USE_LESS):
                if has_changed := self.changes.has_changed() or self._made_for is None:
                    self._start_again()
        except Exception as error:
            self._fail(sequences, error)
            return self._drop_done(sequences)

        batch_size = min(len(sequences), self.scheduler.max_batch_size)
        is_guessing = batch_size <= FEW_SEQUENCES and any(each.request.draft for each in sequences)
        failed = self._guess() if is_guessing else []
        plan = self.scheduler.plan()
        draws, self._in_flight = self._in_flight, []
        advanced = [sequence for draw in draws for sequence in draw.sequences]
        try:
            with self.loras.in_use(), for_inference(self.model), explain_out_of_memory(_USE_LESS):
                output = self._launch(plan)
                self.changes.accept_own_changes()
                # Tokens can be read a step late, unless the next step needs the host to have seen them. Nor can they
                # just after a change: if the model changed before every step, none would ever be read.
                if self.runner.graphs.replays and not (output.logits or is_guessing or has_changed):
                    self._in_flight = output.draws
                else:
                    draws += output.draws
                    advanced += plan.work
                for draw in draws:
                    self._collect_tokens(draw)
                self._process_logits(output.logits)
        except Exception as error:
            advanced += plan.work
            self._fail(advanced, error)
        return failed + self._drop_done(advanced)

    def _start_again(self) -> None:
        """The model has changed. Nothing that it made before may be used, but for the tokens that have been given."""
        for draw in self._in_flight:
            for sequence in draw.sequences:
                sequence.tokens.pop()
                self.scheduler.evict(sequence)
        self._in_flight = []
        self.runner.tables.clear()
        self.scheduler.forget_keys()
        made_for, self._made_for = self._made_for, None  # if what follows fails, the next step tries again
        if (needed := buffers_of(self.model)) == made_for:
            self.runner.graphs.revalidate()
        else:
            for sequence in self.scheduler.sequences:
                self.scheduler.evict(sequence)
            self.runner.free_cache()
            self._make_cache()
        self._made_for = needed
        for request in self.requests:  # the new cache may hold less
            self.check(request)

    def _drop_done(self, sequences: list[Sequence]) -> list[RequestState]:
        """Returns the requests of all these sequences, each once."""
        requests = list({each.request: None for each in sequences if each.request in self.requests})
        for request in requests:
            if request.done:
                self._drop(request)
        return requests

    def _launch(self, plan: Plan) -> Output:
        output = self.runner.run(plan)
        for sequence, n_tokens in plan.work.items():
            sequence.n_cached += n_tokens - len(sequence.guesses)
            if n_tokens > 1 + len(sequence.guesses):
                self.scheduler.tidy(sequence)
        for draw in output.draws:
            self._append_pending(draw)
        return output

    def _append_pending(self, draw: Draw) -> None:
        """Give each sequence a place for its token, so that its next step can be planned."""
        rotates_by_length = self.model.config.rope_scaling == "longrope"
        for sequence in draw.sequences:
            sequence.tokens.append(PENDING)
            if len(sequence.tokens) > sequence.max_length:  # that is its last, which is never run
                self.scheduler.evict(sequence)
            elif rotates_by_length or sequence.is_stale:
                self._update_salt(sequence)

    def _collect_tokens(self, draw: Draw) -> None:
        """Wait for the tokens, and give each to its request."""
        tokens, logprobs = draw.tokens.read()
        for sequence, token, logprob in zip(draw.sequences, tokens.tolist(), logprobs.tolist(), strict=True):
            request = sequence.request
            if request.done:  # it ended, or was cancelled, after this step was launched
                continue
            sequence.tokens[len(request.prompt) + len(request.completion.tokens)] = token
            try:
                if token < 0:
                    raise LitModelError(BAD_LOGITS)
                request.add(token, logprob)
            except Exception as error:
                request.error = error

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        """An error ends the requests of the steps that were under way, and no others."""
        self.scheduler.forget_keys()  # some pages were hashed, and then never written
        # A traceback would keep the step's activations alive, and they may be what filled the memory.
        for each in (error, error.__cause__ or error):
            clear_frames(each.__traceback__)
        for sequence in sequences:
            if not sequence.request.done:
                sequence.request.error = error

    def _guess(self) -> list[RequestState]:
        """Have each draft guess. Returns the requests whose drafts raised an error."""
        failed = []
        for sequence in list(self.scheduler.sequences):
            request, tokens = sequence.request, sequence.tokens
            is_decoding = request.completion.tokens and sequence.n_cached == len(tokens) - 1
            if request.draft and is_decoding and tokens[-1] != PENDING:
                with _failing_alone(request):
                    limit = request.max_length - len(tokens)
                    sequence.guesses = request.draft.guess(self.model, tokens, limit, request.params)
                if request.error:
                    self._drop(request)
                    failed.append(request)
        return failed

    def _sample_after_guesses(self, sequence: Sequence, draft: Draft, logits: Tensor) -> None:
        """Each guess that the draft verifies is already in the cache, and its logits give one more token."""
        draft.start_verifying(sequence.guesses, logits)
        sequence.guesses = []
        while not sequence.request.done and (row := draft.verify(sequence.tokens[-1])) is not None:
            sequence.n_cached += 1
            self._sample([sequence], [row])

    def _process_logits(self, logits: dict[Sequence, Tensor]) -> None:
        """Score the prompt tokens that need it, and give a next token to each sequence that is all in the cache."""
        to_sample = {}
        for sequence, rows in logits.items():
            request, rows = sequence.request, rows[: len(rows) - len(sequence.guesses)]
            at_end = sequence.n_cached == len(sequence.tokens)
            n_scored = len(rows) - 1 if at_end else len(rows)  # at the end, the last row predicts an unknown token
            if n_scored:
                first = sequence.n_cached - len(rows) + 1
                _score(request, rows[:n_scored], sequence.tokens[first : first + n_scored])
            if at_end and not request.done:
                if request.last_token is not None:
                    _score(request, rows[-1:], [request.last_token])
                    request.completion.finish_reason = "stop"
                elif request.only_scores:
                    request.completion.finish_reason = "length"
                elif request in self._searches:
                    with _failing_alone(request):
                        self._search(sequence, rows[-1])
                else:
                    to_sample[sequence] = rows[-1]
        if to_sample:
            self._sample(list(to_sample), list(to_sample.values()))
        for sequence, rows in logits.items():
            if sequence.guesses and (draft := sequence.request.draft):
                self._sample_after_guesses(sequence, draft, rows[1:])

    def _sample(self, sequences: list[Sequence], rows: list[Tensor]) -> None:
        width = max(map(len, rows))  # an adapter may have more tokens than the others
        logits = torch.stack(
            [row if len(row) == width else F.pad(row, (0, width - len(row)), value=-math.inf) for row in rows]
        )
        processed = None
        for row, (sequence, own) in enumerate(zip(sequences, rows, strict=True)):
            request = sequence.request
            if request.logits_processors:
                processed = logits.to(torch.float32, copy=True) if processed is None else processed
                with _failing_alone(request):
                    processed[row, : len(own)] = request.logits_processors(sequence.tokens, own)
            if request.n_top_logprobs:
                request.top_logprobs += _top_logprobs(own[None].float().log_softmax(-1), request.n_top_logprobs)
        draw = self.runner.draw(sequences, logits, processed)
        self._append_pending(draw)
        self._collect_tokens(draw)

    def _search(self, sequence: Sequence, logits: Tensor) -> None:
        """Beams need not run in the same step: each waits, paused, until all have offered their next tokens."""
        request = sequence.request
        search = self._searches[request]
        logprobs = logits.float().log_softmax(-1)
        if logprobs.isnan().any():
            request.error = LitModelError(BAD_LOGITS)
            return
        sequence.paused = True
        if not search.offer(sequence, logprobs):
            return
        if going := search.advance():
            search.live = {self.scheduler.fork(parent, beam.chosen[-1][0]): beam for parent, beam in going}
            self.scheduler.replace(self.requests[request], list(search.live))
            self.requests[request] = list(search.live)
            for child in search.live:
                self._update_salt(child)
        else:
            for token, logprob in search.best:
                if not request.done:
                    request.add(token, logprob)

    def _update_salt(self, sequence: Sequence) -> None:
        """Keys and values depend on the adapter and, with LongRoPE, on the length. If that changed, they are stale."""
        is_long = self.model.config.rotates_as_long(len(sequence.tokens))
        salt = f"{sequence.adapter_id} {is_long}".encode()
        if salt != sequence.salt or sequence.is_stale:
            self.scheduler.evict(sequence)
            sequence.salt = salt

    def _drop(self, request: RequestState) -> None:
        self.scheduler.replace(self.requests.pop(request), [])
        self._searches.pop(request, None)
        request.adapter = None
        if request.draft:
            request.draft.close()
        if not self.requests:
            self._in_flight = []
            self.runner.tables.clear()


def buffers_of(model: GPT) -> Hashable:
    """What an engine's cache and tables are made for."""
    return Paging(model).key, model.config.vocab_size


def _require_positive(name: str, size: object) -> None:
    if not isinstance(size, int) or size < 1:
        raise LitModelError(f"{name} must be a whole number above 0, not {size!r}.")


@contextmanager
def _failing_alone(request: RequestState) -> Iterator[None]:
    """An error that follows from one request's own settings or text ends that request, and no other."""
    try:
        with explain_out_of_memory(_USE_LESS):
            yield
    except Exception as error:
        request.error = error


def _score(request: RequestState, logits: Tensor, tokens: list[int]) -> None:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    scores = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    if any(map(math.isnan, scores)):
        request.error = LitModelError(BAD_LOGITS)
    request.prompt_logprobs += scores
    if request.n_top_logprobs:
        request.top_logprobs += _top_logprobs(logprobs, request.n_top_logprobs)


def _top_logprobs(logprobs: Tensor, count: int) -> list[TokenLogprobs]:
    values, tokens = logprobs.topk(min(count, logprobs.size(1)))
    return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]


def _memory_for_the_cache(device: torch.device) -> int:
    """It leaves room for the activations and, on a CPU, for everything else that the machine is doing."""
    return int((0.8 if device.type == "cuda" else 0.25) * free_memory(device))


def _sequences_that_fit(model: GPT, wanted: int) -> int:
    """The states of recurrent layers, one a sequence, may take up to half of that memory."""
    sizes = bytes_by_device(state_buffers(model.make_kv_cache(1, PAGE_SIZE, 1)))
    return max(1, min([wanted, *(_memory_for_the_cache(device) // 2 // size for device, size in sizes.items())]))


def _pages_that_fit(paging: Paging, n_sequences: int, wanted: int) -> int:
    one = paging.make_cache(1, 1)
    for device, size in bytes_by_device(kv_buffers(one)).items():
        for_states = n_sequences * bytes_by_device(state_buffers(one))[device]
        wanted = min(wanted, (_memory_for_the_cache(device) - for_states) // size)
    return max(len(paging.windows), wanted)
