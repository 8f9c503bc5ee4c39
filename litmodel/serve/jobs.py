"""From an Order to the engine's jobs. This tokenises, so it runs in a worker thread."""

from dataclasses import replace

from litmodel.engine.job import Job
from litmodel.engine.server import ModelServer
from litmodel.serve.errors import ApiError
from litmodel.serve.limits import Limits
from litmodel.serve.order import Order


def make_jobs(server: ModelServer, order: Order, adapter_name: str | None, limits: Limits) -> list[Job]:
    """`n` jobs for each prompt, in the order of the reply's choices. All are checked before any is submitted."""
    llm, capacity, jobs = server.llm, server._engine.capacity, []
    seed, max_tokens = order.options.get("seed"), order.options["max_new_tokens"]
    for prompt in order.prompts:
        for sample in range(order.n):
            own = {"seed": None if seed is None else seed + sample, "max_new_tokens": max_tokens or capacity}
            job = llm._job(prompt, True, adapter_name, order.options | own)
            transcript, length = job.transcript, len(job.transcript.prompt)
            for flag, limit in (("--max_prompt_tokens", limits.max_prompt_tokens), ("--kv_cache_tokens", capacity)):
                if limit is not None and length > limit:
                    message = f"The prompt has {length} tokens, but the limit is {limit} ({flag}). Shorten it."
                    raise ApiError(400, message, code="context_length_exceeded")
            if max_tokens is None and job.max_length > capacity:  # what fits; the last token is never cached
                transcript.params = replace(transcript.params, max_new_tokens=capacity - length + 1)
            job.n_alternatives = order.top_logprobs or 0
            job.score_from = 1 if order.echo and order.top_logprobs is not None else None
            server._engine.check(job)
            jobs.append(job)
    return jobs
