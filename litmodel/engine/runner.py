"""From a step's plan to its logits: one ragged model call, and on CUDA a replayed graph for the lone tokens."""

from functools import partial
from itertools import accumulate
from weakref import proxy

import torch
from torch import Tensor

from litmodel.engine.job import Sequence
from litmodel.engine.pages import PAGE_SIZE, pages_for
from litmodel.engine.scheduler import Plan
from litmodel.graphs import GraphRunner
from litmodel.lora_bank import Bank
from litmodel.model import GPT, KVCache

Work = dict[Sequence, int]


class Runner:
    def __init__(self, model: GPT, bank: Bank, n_pages: int, max_batch_size: int, max_length: int) -> None:
        self.model, self.bank = model, bank
        self.cache = model.make_kv_cache(n_pages + 1, PAGE_SIZE)  # the extra page takes what padding rows write
        self.graphs = Graphs(model, bank, self.cache, max_batch_size, max_length) if _pads_cheaply(model) else None

    def run(self, plan: Plan) -> dict[Sequence, Tensor]:
        """For each sequence, the (rows, vocab) logits of those of its new tokens from `first_wanted` on."""
        if plan.copies:
            sources, targets = (list(pages) for pages in zip(*plan.copies, strict=True))
            for buffer in self.cache.k + self.cache.v:
                buffer[targets] = buffer[sources]
        replays = self.graphs is not None and self.graphs.replays(plan)
        lone = [s for s in plan.work if replays and s.n_cached == len(s.tokens) - 1]
        chunks = {sequence: n for sequence, n in plan.work.items() if sequence not in lone}
        chunks = dict(sorted(chunks.items(), key=lambda item: item[1]))  # the CPU's decode kernel takes the first ones
        logits = self._ragged(chunks) if chunks else {}
        if self.graphs and lone:
            logits |= zip(lone, self.graphs.run(lone).split(1), strict=True)
        return {sequence: self.bank.own_vocabulary(logits[sequence], sequence.job.adapter) for sequence in plan.work}

    def _ragged(self, work: Work) -> dict[Sequence, Tensor]:
        tensor = partial(torch.tensor, dtype=torch.long, device=self.model.device)
        bounds, width = [0, *accumulate(work.values())], max(len(s.pages) for s in work)
        wanted = [
            range(start + max(0, s.first_wanted - s.n_cached), end)
            for s, start, end in zip(work, bounds, bounds[1:], strict=False)
        ]
        adapter_ids = [_adapter_id(s) for s, n in work.items() for _ in range(n)]
        long_rope = {}
        if self.model.config.rope_scaling == "longrope":  # every chunk must rotate as its whole sequence does
            long_rope["rope_length"] = tensor([len(s.tokens) for s in work])
        logits = self.model(
            tensor([[token for s, n in work.items() for token in s.tokens[s.n_cached : s.n_cached + n]]]),
            tensor([position for s, n in work.items() for position in range(s.n_cached, s.n_cached + n)]),
            tensor([s.n_cached + n for s, n in work.items()]),
            kv_cache=self.cache,
            cu_seqlens=tensor(bounds),
            page_table=tensor([s.pages + [0] * (width - len(s.pages)) for s in work]),
            adapter_ids=tensor(adapter_ids) if any(adapter_ids) else None,
            logits_at=tensor([row for rows in wanted for row in rows]),
            **long_rope,
        )
        return dict(zip(work, logits[0].split([len(rows) for rows in wanted]), strict=True))


class Graphs:
    """Decode steps on fixed buffers, so that each can be a CUDA graph. A batch is padded up to one of a few sizes."""

    def __init__(self, model: GPT, bank: Bank, cache: KVCache, max_batch_size: int, max_length: int) -> None:
        self.model, self.bank, self.cache = model, bank, cache
        rows, device = _padded(max_batch_size), model.device
        self.inputs = torch.zeros(3, rows, dtype=torch.long, device=device)  # token, position and adapter id
        self.page_table = torch.zeros(rows, pages_for(max_length), dtype=torch.long, device=device)
        self._bank_version = -1

    def replays(self, plan: Plan) -> bool:
        """Whether this step's lone tokens can go through a graph."""
        if self._bank_version != self.bank.version:  # a graph holds the addresses of the adapters that it saw
            self._bank_version = self.bank.version
            step = partial(Graphs.step, proxy(self))  # in a cycle, the whole cache would wait for the garbage collector
            self._runner = GraphRunner(step, "engine/runner.Graphs.step", self.model, self.cache)
        elif any(not sequence.job.transcript.completion.tokens for sequence in plan.work):
            self._runner.look_again()  # a new request gets the model as it is now
        return self._runner.replays

    def run(self, sequences: list[Sequence]) -> Tensor:
        size, width = _padded(len(sequences)), max(len(s.pages) for s in sequences)
        padding, spare_page = size - len(sequences), len(self.cache.k[0]) - 1
        inputs = [(s.tokens[s.n_cached], s.n_cached, _adapter_id(s)) for s in sequences] + [(0, 0, 0)] * padding
        pages = [s.pages + [0] * (width - len(s.pages)) for s in sequences] + [[spare_page] * width] * padding
        self.inputs[:, :size] = torch.tensor(inputs).T
        self.page_table[:size, :width] = torch.tensor(pages)

        (logits,) = self._runner(size, any(s.job.adapter for s in sequences))
        return logits[: len(sequences)]

    def step(self, size: int, adapted: bool) -> tuple[Tensor]:
        tokens, positions, adapter_ids = self.inputs[:, :size, None]
        logits = self.model(
            tokens,
            positions,
            positions[:, 0] + 1,
            kv_cache=self.cache,
            page_table=self.page_table[:size],
            adapter_ids=adapter_ids if adapted else None,
        )
        return (logits[:, 0],)


def _pads_cheaply(model: GPT) -> bool:
    """On a CPU, the rows that pad a batch would cost more than replaying it saves."""
    return model.device.type == "cuda"


def _padded(size: int) -> int:
    """1, 2, 4, 8, and then the multiples of 16."""
    return 1 << (size - 1).bit_length() if size <= 8 else -(-size // 16) * 16


def _adapter_id(sequence: Sequence) -> int:
    return sequence.job.adapter.id if sequence.job.adapter else 0
