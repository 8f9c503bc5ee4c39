"""From a step's plan to its logits: a ragged model call for prompts, and one for decode tokens, on CUDA a graph."""

from collections.abc import Collection
from functools import partial
from itertools import accumulate
from weakref import proxy

import torch
from torch import Tensor

from litmodel.engine.block_manager import PAGE_SIZE, pages_for
from litmodel.engine.caches import copy_rows, kv_buffers, make_paged_cache, state_buffers
from litmodel.engine.graphs import GraphRunner
from litmodel.engine.lora_manager import LoRAManager
from litmodel.engine.request import Sequence
from litmodel.engine.scheduler import Plan
from litmodel.model import GPT, KVCache

Work = dict[Sequence, int]


class ModelRunner:
    def __init__(self, model: GPT, loras: LoRAManager, n_pages: int, max_batch_size: int, max_length: int) -> None:
        self.model, self.loras = model, loras
        # The extra page and the extra state take what padding rows write.
        self.cache = make_paged_cache(model, n_pages + 1, PAGE_SIZE, max_batch_size + 1)
        self.graphs = (
            DecodeGraphs(model, loras, self.cache, max_batch_size, max_length) if _pads_cheaply(model) else None
        )

    def run(self, plan: Plan) -> dict[Sequence, Tensor]:
        """For each sequence, the (rows, vocab) logits of those of its new tokens from `first_wanted` on."""
        copy_rows(kv_buffers(self.cache), plan.copies)
        copy_rows(state_buffers(self.cache), plan.state_copies)
        decoding = [s for s in plan.work if s.n_cached == len(s.tokens) - 1 and not s.guesses]
        # On a CPU, one call that reads the weights once beats two. Its decode kernel takes the first sequences.
        if len(decoding) < len(plan.work) and self.model.device.type == "cpu" and self.graphs is None:
            decoding = []
        chunks = {sequence: n for sequence, n in plan.work.items() if sequence not in decoding}
        logits = self._ragged(dict(sorted(chunks.items(), key=lambda item: item[1]))) if chunks else {}
        replays = self.graphs is not None and self.graphs.replays(plan)
        if decoding:
            run = self.graphs.run if self.graphs and replays else self._decode
            logits |= zip(decoding, run(decoding).split(1), strict=True)
        return {
            sequence: self.loras.own_vocabulary(logits[sequence], sequence.request.adapter) for sequence in plan.work
        }

    def _decode(self, sequences: list[Sequence]) -> Tensor:
        """A token for each, as a (sequences, 1) batch, which is what the decode kernel takes."""
        tensor = partial(torch.tensor, dtype=torch.long, device=self.model.device)
        rows = tensor([(s.tokens[-1], s.n_cached, s.adapter_id) for s in sequences])
        tokens, positions, adapter_ids = rows.T[..., None]  # (sequences, 1) each
        logits = self.model(
            tokens,
            positions,
            positions[:, 0] + 1,
            kv_cache=self.cache,
            page_table=tensor(_page_table(sequences)),
            adapter_ids=adapter_ids if any(sequence.adapter_id for sequence in sequences) else None,
            **({"state_rows": tensor([s.state_row for s in sequences])} if self.cache.states else {}),
        )
        return logits[:, 0]

    def _ragged(self, work: Work) -> dict[Sequence, Tensor]:
        """One model call on all these sequences' new tokens, end to end."""
        tokens: list[int] = []
        positions: list[int] = []
        adapter_ids: list[int] = []
        wanted: list[range] = []  # for each sequence, those of the call's tokens that need logits
        for sequence, n_new in work.items():
            start, end = sequence.n_cached, sequence.n_cached + n_new
            n_skipped = max(0, sequence.first_wanted - start)
            wanted.append(range(len(tokens) + n_skipped, len(tokens) + n_new))
            tokens += sequence.tokens[start:end] + sequence.guesses
            positions += range(start, end)
            adapter_ids += [sequence.adapter_id] * n_new

        tensor = partial(torch.tensor, dtype=torch.long, device=self.model.device)
        extra = {}
        if self.model.config.rope_scaling == "longrope":  # every chunk must rotate as its whole sequence does
            extra["rope_length"] = tensor([len(s.tokens) for s in work])
        if self.cache.states:
            extra["state_rows"] = tensor([s.state_row for s in work])
        logits = self.model(
            tensor([tokens]),
            tensor(positions),
            tensor([s.n_cached + n for s, n in work.items()]),
            kv_cache=self.cache,
            cu_seqlens=tensor([0, *accumulate(work.values())]),
            page_table=tensor(_page_table(work)),
            adapter_ids=tensor(adapter_ids) if any(adapter_ids) else None,
            logits_at=tensor([row for rows in wanted for row in rows]),
            **extra,
        )
        return dict(zip(work, logits[0].split([len(rows) for rows in wanted]), strict=True))


class DecodeGraphs:
    """Decode steps on fixed buffers, so that each can be a CUDA graph. A batch is padded up to one of a few sizes."""

    def __init__(self, model: GPT, loras: LoRAManager, cache: KVCache, max_batch_size: int, max_length: int) -> None:
        self.model, self.loras, self.cache = model, loras, cache
        rows, device = _padded(max_batch_size), model.device
        self.inputs = torch.zeros(4, rows, dtype=torch.long, device=device)  # token, position, adapter, state row
        self._spare_state = max_batch_size
        self.page_table = torch.zeros(rows, pages_for(max_length), dtype=torch.long, device=device)
        self._loras_version = -1

    def replays(self, plan: Plan) -> bool:
        """Whether this step's decode tokens can go through a graph."""
        if self._loras_version != self.loras.version:  # a graph holds the addresses of the adapters that it saw
            self._loras_version = self.loras.version
            # A strong reference would make a cycle, and the whole cache would wait for the garbage collector.
            step = partial(DecodeGraphs.step, proxy(self))
            self._runner = GraphRunner(step, "engine/runner.DecodeGraphs.step", self.model, self.cache)
        elif any(not sequence.request.completion.tokens for sequence in plan.work):
            self._runner.look_again()  # a new request gets the model as it is now
        return self._runner.replays

    def run(self, sequences: list[Sequence]) -> Tensor:
        size = _padded(len(sequences))
        padding = size - len(sequences)
        inputs = [(s.tokens[s.n_cached], s.n_cached, s.adapter_id, s.state_row or 0) for s in sequences]
        inputs += [(0, 0, 0, self._spare_state)] * padding
        pages = _page_table(sequences)
        width, spare_page = len(pages[0]), len(self.cache.k[0]) - 1
        pages += [[spare_page] * width] * padding
        self.inputs[:, :size] = torch.tensor(inputs).T
        self.page_table[:size, :width] = torch.tensor(pages)

        (logits,) = self._runner(size, any(s.request.adapter for s in sequences), state_rows=self.inputs[3, :size])
        return logits[: len(sequences)]

    def step(self, size: int, adapted: bool) -> tuple[Tensor]:
        tokens, positions, adapter_ids, state_rows = self.inputs[:, :size, None]
        logits = self.model(
            tokens,
            positions,
            positions[:, 0] + 1,
            kv_cache=self.cache,
            page_table=self.page_table[:size],
            adapter_ids=adapter_ids if adapted else None,
            **({"state_rows": state_rows[:, 0]} if self.cache.states else {}),
        )
        return (logits[:, 0],)


def _page_table(sequences: Collection[Sequence]) -> list[list[int]]:
    width = max(len(sequence.pages) for sequence in sequences)
    return [sequence.pages + [0] * (width - len(sequence.pages)) for sequence in sequences]


def _pads_cheaply(model: GPT) -> bool:
    """On a CPU, the rows that pad a batch would cost more than replaying it saves."""
    return model.device.type == "cuda"


def _padded(size: int) -> int:
    """1, 2, 4, 8, and then the multiples of 16."""
    return 1 << (size - 1).bit_length() if size <= 8 else (size + 15) // 16 * 16
