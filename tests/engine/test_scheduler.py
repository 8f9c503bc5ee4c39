"""The real engine and scheduler over a model that checks, at every step, that each sequence's pages hold its tokens."""

from collections import Counter

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import tiny_config

from litmodel import GPT, LLM
from litmodel.engine.block_manager import PAGE_SIZE
from litmodel.engine.engine import Engine
from litmodel.engine.frontend import frontend_of

LLM_ = LLM(GPT(tiny_config(vocab_size=5, block_size=128, n_layer=1)))


class Ledger:
    """In place of the runner. A slot holds the whole prefix that its keys would have been computed from."""

    def __init__(self):
        self.slots = {}

    def run(self, plan):
        for source, target in plan.copies:
            self.slots |= {(target, offset): self.slots.get((source, offset)) for offset in range(PAGE_SIZE)}

        def slot(sequence, position):
            return sequence.pages[position // PAGE_SIZE], position % PAGE_SIZE

        written = [(s, position) for s, n in plan.work.items() for position in range(s.n_cached, s.n_cached + n)]
        assert len({slot(*pair) for pair in written}) == len(written)
        self.slots |= {slot(s, position): s.tokens[: position + 1] for s, position in written}
        logits = {}
        for s, n in plan.work.items():
            assert all(self.slots[slot(s, p)] == s.tokens[: p + 1] for p in range(s.n_cached + n))
            row = torch.randn(1, 5, generator=torch.Generator().manual_seed(hash(tuple(s.tokens)) % 2**32))
            logits[s] = row if s.n_cached + n == len(s.tokens) else row[:0]
        return logits


def make_engine(**limits):
    engine = Engine(LLM_.model, frontend_of(LLM_).loras, 128, **limits)
    engine.runner = Ledger()
    return engine


def make_job(shared, own, length, beams):
    return frontend_of(LLM_).make_request([0] * shared + own, {"max_new_tokens": length, "num_beams": beams})


arrivals = st.tuples(
    st.integers(0, 36), st.lists(st.integers(0, 1), min_size=1, max_size=4), st.integers(1, 24), st.integers(1, 3)
)
events = st.lists(st.tuples(arrivals, st.integers(0, 6), st.none() | st.integers(0, 9)), min_size=3, max_size=9)


def test_arrivals_cancellations_and_preemption():
    preemptions = []

    @settings(max_examples=80, derandomize=True, deadline=None, database=None)
    @given(events, st.integers(4, 7), st.integers(1, 8), st.integers(1, 48))
    def check(events, n_pages, batch_size, batch_tokens):
        engine = make_engine(
            kv_cache_tokens=n_pages * PAGE_SIZE, max_batch_size=batch_size, max_batch_tokens=batch_tokens
        )
        scheduler, jobs = engine.scheduler, {}

        def step():
            assert bool(engine.requests) == bool(engine.step())  # while anything waits, something runs
            held = Counter(page for sequence in scheduler.sequences for page in sequence.pages)
            assert held == {page: users for page, users in enumerate(scheduler.blocks.ref_count) if users}
            assert scheduler.blocks.n_free == n_pages - len(held)

        for request, n_steps, to_cancel in events:
            engine.add(job := make_job(*request))
            jobs[job] = request
            for _ in range(n_steps):
                step()
            if to_cancel is not None:
                engine.cancel(list(jobs)[to_cancel % len(jobs)])
        for _ in range(5000):
            if engine.requests:
                step()
        assert not engine.requests and scheduler.blocks.n_free == n_pages
        for job, request in jobs.items():
            assert job.error is None
            if job.completion.finish_reason != "cancelled":
                assert job.completion == next(make_engine().run([make_job(*request)])).completion
        preemptions.append(scheduler.n_preemptions)

    check()
    assert sum(map(bool, preemptions)) >= 10
