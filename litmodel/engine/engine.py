"""The engine's step: ask the scheduler who runs, run them together, and give each its next token."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from traceback import clear_frames

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.devices import explain_out_of_memory, free_memory
from litmodel.engine.beams import BeamSearch
from litmodel.engine.job import Choices, Job, Sequence
from litmodel.engine.pages import PAGE_SIZE, pages_for
from litmodel.engine.runner import Runner
from litmodel.engine.scheduler import Scheduler
from litmodel.errors import LitModelError
from litmodel.lora_bank import Bank
from litmodel.model import GPT
from litmodel.sampling import BAD_LOGITS, RowSettings, sample

_USE_LESS = "These use less: a lower max_batch_size or kv_cache_tokens, --quantize int4, --precision bf16-true."
_LOGITS_A_STEP = 2**26  # about 500 rows of a 128k vocabulary. With their log-probabilities they take at most 0.7 GB


class Engine:
    """Not thread-safe: one thread adds jobs and calls `step`.

    Args:
        max_length: The most tokens that any job will have.
        max_batch_size: The most sequences in a step.
        max_batch_tokens: The most tokens in a step; longer prompts go in chunks.
        kv_cache_tokens: The size of the cache. By default, what a full batch could use, if free memory allows.
    """

    def __init__(
        self,
        model: GPT,
        bank: Bank,
        max_length: int,
        *,
        max_batch_size: int = 64,
        max_batch_tokens: int | None = None,
        kv_cache_tokens: int | None = None,
    ) -> None:
        sizes = {"max_batch_size": max_batch_size, "max_batch_tokens": max_batch_tokens}
        for name, size in (sizes | {"kv_cache_tokens": kv_cache_tokens}).items():
            if not (isinstance(size, int) and size >= 1) and (size is not None or name == "max_batch_size"):
                raise LitModelError(f"{name} must be a whole number above 0, not {size!r}.")
        n_pages = pages_for(kv_cache_tokens or 0) or min(max_batch_size * pages_for(max_length), _pages_that_fit(model))
        self.model, self.bank = model, bank
        self.capacity = min(n_pages * PAGE_SIZE, max_length)  # the most tokens that one sequence can cache
        tokens_a_step = max_batch_tokens or max(max_batch_size, 512 if model.device.type == "cpu" else 4096)
        rows_a_step = max(max_batch_size, _LOGITS_A_STEP // model.config.vocab_size)
        self.scheduler = Scheduler(n_pages, max_batch_size, tokens_a_step, rows_a_step)
        with explain_out_of_memory(_USE_LESS):
            self.runner = Runner(model, bank, n_pages, max_batch_size, self.capacity)
        self.jobs: dict[Job, list[Sequence]] = {}  # those that are not done
        self._searches: dict[Job, BeamSearch] = {}

    def check(self, job: Job) -> None:
        """A job that fits the cache alone always finishes, since the oldest may pre-empt all the others."""
        if job.max_length > self.capacity:
            raise LitModelError(
                f"The prompt and max_new_tokens come to {job.max_length + 1} tokens, but the KV cache holds "
                f"{self.capacity}. Ask for fewer, or raise kv_cache_tokens."
            )

    def add(self, job: Job) -> None:
        self.check(job)
        transcript = job.transcript
        if transcript.params.seed is None:  # drawn once, so that it does not matter who shares the steps
            transcript.params = replace(transcript.params, seed=int(torch.randint(2**62, ())))
        sequence = Sequence(job, list(transcript.prompt))
        self._salt(sequence)
        self.jobs[job] = [sequence]
        self.scheduler.sequences.append(sequence)
        if transcript.params.num_beams > 1:
            self._searches[job] = BeamSearch(transcript, sequence)

    def cancel(self, job: Job) -> None:
        if job in self.jobs:
            job.transcript.completion.finish_reason = "cancelled"
            self._drop(job)

    def run(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Yield each job when it is done, in whatever order that happens. Only a window of them is held at once."""
        waiting = iter(jobs)
        while True:
            for job in islice(waiting, max(0, 2 * self.scheduler.max_batch_size - len(self.jobs))):
                self.add(job)
            if not self.jobs:
                return
            yield from (job for job in self.step() if job.done)

    @torch.inference_mode()
    def step(self) -> list[Job]:
        """Run one batch, and return the jobs that were in it."""
        plan = self.scheduler.plan()
        jobs = list(dict.fromkeys(sequence.job for sequence in plan.work))
        try:
            with self.bank.in_use(), explain_out_of_memory(_USE_LESS):
                logits = self.runner.run(plan)
                for sequence, n_tokens in plan.work.items():
                    sequence.n_cached += n_tokens
                self._use(logits)
        except Exception as error:  # it ends the jobs of this step, and no others
            self.scheduler.pages.forget_names()  # some were named, and then never written
            for link in (error, error.__cause__ or error):
                clear_frames(link.__traceback__)  # or it would keep the activations that may have filled the memory
            for job in jobs:
                job.error = error
        for job in jobs:
            if job.done:
                self._drop(job)
        return jobs

    def _use(self, logits: dict[Sequence, Tensor]) -> None:
        to_sample = {}
        for sequence, rows in logits.items():
            job, at_end = sequence.job, sequence.n_cached == len(sequence.tokens)
            if n_scored := len(rows) - at_end:
                _score(job, rows[:n_scored], sequence.tokens[sequence.n_cached - len(rows) + 1 :][:n_scored])
            if at_end and not job.done:
                if job.last_token is not None:
                    _score(job, rows[-1:], [job.last_token])
                    job.transcript.completion.finish_reason = "stop"
                elif job in self._searches:
                    with _failing_alone(job):
                        self._search(sequence, rows[-1])
                else:
                    to_sample[sequence] = rows[-1]
        if to_sample:
            self._sample(list(to_sample), list(to_sample.values()))

    def _sample(self, sequences: list[Sequence], rows: list[Tensor]) -> None:
        width = max(map(len, rows))  # an adapter may have more tokens than the others
        logits = torch.stack(
            [row if len(row) == width else F.pad(row, (0, width - len(row)), value=-math.inf) for row in rows]
        )
        device, params = logits.device, [sequence.job.transcript.params for sequence in sequences]
        seen = None
        for row, sequence in enumerate(sequences):
            if params[row].repetition_penalty != 1:
                seen = torch.zeros_like(logits, dtype=torch.bool) if seen is None else seen
                seen[row, sequence.tokens] = True
        positions = torch.tensor([len(sequence.tokens) for sequence in sequences], device=device)
        tokens, logprobs = sample(logits, RowSettings.of(params, device), positions, seen, kernels=self.model.kernels)

        for sequence, own, token, logprob in zip(sequences, rows, tokens.tolist(), logprobs.tolist(), strict=True):
            job = sequence.job
            if token < 0:
                job.error = LitModelError(BAD_LOGITS)
                continue
            if job.n_alternatives:
                job.alternatives += _likeliest(own[None].float().log_softmax(-1), job.n_alternatives)
            with _failing_alone(job):
                job.add(token, logprob)
            sequence.tokens.append(token)
            self._salt(sequence)

    def _search(self, sequence: Sequence, logits: Tensor) -> None:
        """Beams need not run in the same step: each waits, paused, until all have offered their next tokens."""
        job, search, logprobs = sequence.job, self._searches[sequence.job], logits.float().log_softmax(-1)
        if logprobs.isnan().any():
            job.error = LitModelError(BAD_LOGITS)
            return
        sequence.paused = True
        if not search.offer(sequence, logprobs):
            return
        if going := search.advance():
            search.live = {self.scheduler.fork(parent, beam.chosen[-1][0]): beam for parent, beam in going}
            self.scheduler.replace(self.jobs[job], list(search.live))
            self.jobs[job] = list(search.live)
            for child in search.live:
                self._salt(child)
        else:
            for token, logprob in search.best:
                if not job.done:
                    job.add(token, logprob)

    def _salt(self, sequence: Sequence) -> None:
        """Keys and values depend on the adapter and, with LongRoPE, on the length. If that changed, they are stale."""
        adapter = sequence.job.adapter
        salt = f"{adapter and adapter.id} {self.model.config.rotates_as_long(len(sequence.tokens))}".encode()
        if salt != sequence.salt:
            self.scheduler.evict(sequence)
            sequence.salt = salt

    def _drop(self, job: Job) -> None:
        self.scheduler.replace(self.jobs.pop(job), [])
        self._searches.pop(job, None)
        job.adapter = None


@contextmanager
def _failing_alone(job: Job) -> Iterator[None]:
    """For work that follows from one job's own settings and text."""
    try:
        with explain_out_of_memory(_USE_LESS):
            yield
    except Exception as error:
        job.error = error


def _score(job: Job, logits: Tensor, tokens: list[int]) -> None:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    scores = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    if any(map(math.isnan, scores)):
        job.error = LitModelError(BAD_LOGITS)
    job.scores += scores
    job.alternatives += _likeliest(logprobs, job.n_alternatives) if job.n_alternatives else []


def _likeliest(logprobs: Tensor, count: int) -> list[Choices]:
    values, tokens = logprobs.topk(min(count, logprobs.size(1)))
    return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]


def _pages_that_fit(model: GPT) -> int:
    """Leaves room for the activations and, on a CPU, for everything else that the machine is doing."""
    config, share = model.config, 0.8 if model.device.type == "cuda" else 0.25
    page_bytes = 2 * config.n_query_groups * PAGE_SIZE * config.head_size * model.dtype.itemsize  # in one layer
    n_layers = Counter(next(block.parameters()).device for block in model.blocks)
    return max(1, min(int(share * free_memory(device)) // (n * page_bytes) for device, n in n_layers.items()))
