"""The real engine and scheduler over a model whose logits are right only if each sequence's pages hold its tokens."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import tiny_config

from litmodel import GPT, LLM
from litmodel.engine import runner
from litmodel.engine.block_manager import PAGE_SIZE
from litmodel.engine.engine import Engine
from litmodel.engine.graphs import GraphRunner


class Ledger(GPT):
    """It sees only what the device would. A slot of its cache holds a hash of all the tokens up to its own."""

    def forward(self, idx, input_pos, maxp1, *, kv_cache, page_table, cu_seqlens=None, logits_at=None, **rest):
        tokens, positions, table = idx.flatten().tolist(), input_pos.flatten().tolist(), page_table.tolist()
        lengths = [1] * len(idx) if cu_seqlens is None else cu_seqlens.diff().tolist()
        owners = [sequence for sequence, length in enumerate(lengths) for _ in range(length)]
        pages = kv_cache.k[0][:, 0, :, 0].numpy()
        states = kv_cache.states[1][0][:, 0, 0].numpy() if kv_cache.states else None

        def slot(sequence, position):
            return table[sequence][position // PAGE_SIZE], position % PAGE_SIZE

        for position, token, owner in sorted(zip(positions, tokens, owners, strict=True)):
            before = pages[slot(owner, position - 1)] if position else 0
            pages[slot(owner, position)] = after = (31 * before + token + 1) % 10007
            if states is not None:
                row = int(rest["state_rows"][owner])
                assert position == 0 or states[row] == before
                states[row] = after
        # The logits depend on every slot of the sequence.
        ends = list(zip(owners, positions, strict=True))
        ends = ends if logits_at is None else [ends[n] for n in logits_at.tolist()]
        sums = torch.tensor([float(pages[table[owner]].ravel()[: end + 1].sum()) for owner, end in ends])
        logits = (sums.double()[:, None] * torch.arange(1, 6)).sin().float()
        return logits[:, None] if logits_at is None else logits[None]


SIZES = {"vocab_size": 5, "block_size": 128}
MODELS = {
    "attention": LLM(Ledger(tiny_config(**SIZES)).eval()),
    "recurrent": LLM(Ledger(tiny_config(**SIZES, recurrent="short_conv", recurrent_layers=[1])).eval()),
}


def make_engine(llm, **limits):
    return Engine(llm.model, llm.frontend.loras, 128, **limits)


def make_job(llm, shared, own, length, beams, ends_early):
    options = {"max_new_tokens": length, "num_beams": beams, "stop_token_ids": [3] * ends_early}
    return llm.frontend.make_request([0] * shared + own, options | {"repetition_penalty": 1 + length % 2 / 8})


arrivals = st.tuples(
    st.integers(0, 36),
    st.lists(st.integers(0, 1), min_size=1, max_size=4),
    st.integers(1, 24),
    st.sampled_from([1, 1, 1, 2, 3]),
    st.booleans(),
)
events = st.lists(st.tuples(arrivals, st.integers(0, 6), st.none() | st.integers(0, 9)), min_size=3, max_size=9)


@pytest.mark.parametrize("kind", MODELS)
def test_arrivals_cancellations_and_preemption(kind, monkeypatch):
    llm, preemptions, n_overlapped, like_a_gpu = MODELS[kind], [], [0], [False]
    monkeypatch.setattr(runner, "_pads_cheaply", lambda model: like_a_gpu[0])
    monkeypatch.setattr(GraphRunner, "replays", True)  # so batches are padded, and steps overlap
    monkeypatch.setattr(GraphRunner, "__call__", lambda self, *sizes, state_rows: self._step(*sizes))

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(events, st.integers(4, 7), st.integers(1, 8), st.integers(1, 48), st.booleans())
    def check(events, n_pages, batch_size, batch_tokens, overlaps):
        like_a_gpu[0] = overlaps
        engine = make_engine(
            llm, kv_cache_tokens=n_pages * PAGE_SIZE, max_batch_size=batch_size, max_batch_tokens=batch_tokens
        )
        scheduler, jobs, finished = engine.scheduler, {}, Counter()

        def step():
            has_work, moved = bool(engine.requests), engine.step()
            assert has_work == bool(moved or engine._in_flight) or overlaps  # while anything waits, something runs
            finished.update(job for job in moved if job.done)
            n_overlapped[0] += bool(moved and engine._in_flight)
            held = Counter(page for sequence in scheduler.sequences for page in sequence.pages.values())
            assert held == {page: users for page, users in enumerate(scheduler.blocks.ref_count) if users}
            assert scheduler.blocks.n_free == n_pages - len(held)

        for request, n_steps, to_cancel in events:
            engine.add(job := make_job(llm, *request))
            jobs[job] = request
            for _ in range(n_steps):
                step()
            if to_cancel is not None:
                engine.cancel(list(jobs)[to_cancel % len(jobs)])
        for _ in range(5000):
            if engine.requests:
                step()
        assert not engine.requests and scheduler.blocks.n_free == n_pages
        assert not scheduler.states or scheduler.states.n_free == batch_size
        like_a_gpu[0] = False
        for job, request in jobs.items():
            assert job.error is None and finished[job] == (job.completion.finish_reason != "cancelled")
            if finished[job]:
                assert job.completion == next(make_engine(llm).run([make_job(llm, *request)])).completion
        preemptions.append(scheduler.n_preemptions)

    check()
    assert sum(map(bool, preemptions)) >= 5 and n_overlapped[0] > 50
