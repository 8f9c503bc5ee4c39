"""From a step's plan to its tokens: a ragged model call for prompts, and a replayed one for decode tokens.

Nothing here waits for the device.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import proxy

import torch
from torch import Tensor

from litmodel.caches import Policy
from litmodel.devices import upload
from litmodel.engine.caches import check_has_pages, copy_rows, state_buffers
from litmodel.engine.graphs import GraphRunner, Pending
from litmodel.engine.lora_manager import LoRAManager
from litmodel.engine.paging import Paging
from litmodel.engine.request import PENDING, Sequence
from litmodel.engine.scheduler import Plan
from litmodel.engine.speculation import FEW_SEQUENCES, MOST_GUESSES
from litmodel.engine.tables import SequenceTables
from litmodel.model import GPT, KVCache
from litmodel.ops.backends import uses

_SMALL_MODEL = 20_000  # n_layer * n_embd. SmolLM2-135M has 17,280


class Draw(NamedTuple):
    """A next token for each of these sequences."""

    sequences: list[Sequence]
    tokens: Pending


@dataclass
class Output:
    """Most sequences get their token on the device. One that `needs_logits` gets them from `first_wanted` on."""

    draws: list[Draw] = field(default_factory=list)
    logits: dict[Sequence, Tensor] = field(default_factory=dict)  # (rows, vocab) each. They hold until the next step


class ModelRunner:
    def __init__(
        self, model: GPT, loras: LoRAManager, paging: Paging, n_pages: int, max_batch_size: int, max_length: int
    ) -> None:
        self.model, self.loras, self._paging = model, loras, paging
        # The extra page and the extra state take what padding rows write.
        self.cache = paging.make_cache(n_pages + 1, max_batch_size + 1)
        check_has_pages(self.cache, n_pages + 1, max_length)
        self.tables = SequenceTables(model, paging, max_batch_size, max_length, spare_page=n_pages)
        self.graphs = DecodeGraphs(model, self.cache, self.tables)

    def run(self, plan: Plan) -> Output:
        if plan.copies or plan.state_copies:
            copy_rows(self._paging.paged_buffers(self.cache), upload(plan.copies, self.model.device))
            copy_rows(state_buffers(self.cache), upload(plan.state_copies, self.model.device))
        self.tables.update(plan)
        if isinstance(self.cache, Policy):
            for sequence in plan.work:
                if self.cache.evicts_before(sequence.n_cached):
                    self.cache.evict(sequence.n_cached, sequence.slot or 0, self.tables.page_tables[0])
        decoding = [sequence for sequence in plan.work if sequence.n_cached == len(sequence.tokens) - 1]

        output = Output()
        if len(decoding) < len(plan.work):
            # With nothing to replay, one call that reads the weights once beats two. The CPU's decode kernel takes the
            # shortest sequences, which go first.
            decoding = decoding if self.graphs.is_padded else []
            chunks = dict(plan.work)
            for sequence in decoding:
                del chunks[sequence]
            self._run_ragged(dict(sorted(chunks.items(), key=lambda item: item[1])), output)
        if decoding:
            self._decode(decoding, output)
        for sequence, logits in output.logits.items():
            output.logits[sequence] = self.loras.own_vocabulary(logits, sequence.request.adapter)
        return output

    def free_cache(self) -> None:
        """Make room for another runner. This one cannot run again."""
        vars(self.cache).clear()
        self.graphs.forget()

    def draw(self, sequences: list[Sequence], logits: Tensor, processed: Tensor | None = None) -> Draw:
        """Choose each sequence's next token from its row of logits."""
        slots, positions = upload([[s.slot for s in sequences], [len(s.tokens) for s in sequences]], logits.device)
        tokens, logprobs = self.tables.sample(logits, slots, positions, *_options(sequences), processed)
        self.tables.add_tokens(slots, tokens)
        return Draw(sequences, Pending(tokens, logprobs))

    def _decode(self, sequences: list[Sequence], output: Output) -> None:
        """A (rows, 1) batch, which is what the decode kernel takes. A guess is one more row, on the same pages."""
        drawing = [s for s in sequences if not (s.needs_logits or s.guesses)]
        others = [s for s in sequences if s.needs_logits or s.guesses] if len(drawing) < len(sequences) else []
        rows = Rows(
            tokens=[s.tokens[-1] for s in drawing],
            positions=[s.n_cached for s in drawing],
            slots=[s.slot for s in drawing],
            state_rows=[s.state_row or 0 for s in drawing],
        )
        for sequence in others:
            for position, token in enumerate([sequence.tokens[-1], *sequence.guesses], start=sequence.n_cached):
                rows.append(token, position, sequence.slot, sequence.state_row or 0)

        n_drawn, n_rows = len(drawing), [1 + len(sequence.guesses) for sequence in others]
        logits, *drawn = self.graphs.run(rows, n_drawn, *_options(sequences))
        if drawing:
            tokens, logprobs = (each[:n_drawn] for each in drawn)
            self.tables.add_tokens(self.graphs.inputs.slots[:n_drawn], tokens)
            output.draws.append(Draw(drawing, Pending(tokens, logprobs)))
        if others:
            output.logits |= zip(others, logits[n_drawn : n_drawn + sum(n_rows)].split(n_rows), strict=True)

    def _run_ragged(self, work: dict[Sequence, int], output: Output) -> None:
        """One model call on all these sequences' new tokens, end to end."""
        tokens: list[int] = []
        positions: list[int] = []
        adapter_ids: list[int] = []
        drawing: dict[Sequence, int] = {}  # each with the one of the call's tokens that its draw follows
        wanted: dict[Sequence, range] = {}  # and for those that need logits, the tokens that they need them of
        for sequence, n_new in work.items():
            start, end = sequence.n_cached, sequence.n_cached + n_new
            if sequence.needs_logits or sequence.guesses:
                wanted[sequence] = range(len(tokens) + max(0, sequence.first_wanted - start), len(tokens) + n_new)
            elif end == len(sequence.tokens):
                drawing[sequence] = len(tokens) + n_new - 1
            tokens += sequence.tokens[start:end] + sequence.guesses
            positions += range(start, end)
            adapter_ids += [sequence.adapter_id] * n_new

        tensor = partial(upload, device=self.model.device)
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
            page_table=self.tables.page_table(tensor([s.slot for s in work])),
            adapter_ids=tensor(adapter_ids) if any(adapter_ids) else None,
            logits_at=tensor([*drawing.values(), *(row for rows in wanted.values() for row in rows)]),
            **extra,
        )
        to_draw_from, *others = logits[0].split([len(drawing), *map(len, wanted.values())])
        if drawing:
            output.draws.append(self.draw(list(drawing), to_draw_from))
        output.logits |= zip(wanted, others, strict=True)


class Rows(NamedTuple):
    """All that a decode step needs from the host: as lists there, and as tensors on the device."""

    tokens: Any
    positions: Any
    slots: Any
    state_rows: Any

    def append(self, *row: int | None) -> None:
        for column, value in zip(self, row, strict=True):
            column.append(value)


class DecodeGraphs:
    """Decode steps on fixed buffers, so that each can be a CUDA graph. A batch is then padded to one of a few sizes."""

    def __init__(self, model: GPT, cache: KVCache, tables: SequenceTables) -> None:
        self.model, self.cache, self.tables = model, cache, tables
        most_rows = padded(tables.spare + FEW_SEQUENCES * MOST_GUESSES)
        self._inputs = torch.zeros(len(Rows._fields), most_rows, dtype=torch.long, device=model.device)
        self.inputs = Rows(*self._inputs)
        self._runner = None
        self.is_padded = _pads_cheaply(model)
        if self.is_padded:
            # A strong reference would make a cycle, and the whole cache would wait for the garbage collector.
            step = partial(DecodeGraphs.step, proxy(self))
            self._runner = GraphRunner(step, model, cache)

    @property
    def replays(self) -> bool:
        return self._runner is not None and self._runner.replays

    def revalidate(self) -> None:
        if self._runner:
            self._runner.revalidate()

    def forget(self) -> None:
        self._runner = None

    def run(self, rows: Rows, n_drawn: int, has_adapters: bool, penalised: bool) -> tuple[Tensor, ...]:
        """The rows' logits; and tokens with their log-probabilities, for at least the first `n_drawn`."""
        runner = self._runner if self.replays else None
        size = padded(len(rows.tokens)) if runner else len(rows.tokens)
        for _ in range(size - len(rows.tokens)):
            rows.append(0, 0, self.tables.spare, self.tables.spare)
        self._inputs[:, :size] = upload(list(rows), self.model.device)
        if runner is None:
            return self.step(size, n_drawn, has_adapters, penalised, self.tables.max_vocab_size)
        return runner(
            size, size, has_adapters, penalised, self.tables.max_vocab_size, state_rows=self.inputs.state_rows[:size]
        )

    def step(self, size: int, n_drawn: int, has_adapters: bool, penalised: bool, vocab_size: int) -> tuple[Tensor, ...]:
        """Each set of arguments has its own graph. `vocab_size` is only for that: the tables move when it grows."""
        tokens, input_pos, slots, state_rows = self._inputs[:, :size]
        tokens = torch.where(tokens == PENDING, self.tables.last_token[slots], tokens)
        input_pos_maxp1 = input_pos + 1
        logits = self.model(
            tokens[:, None],
            input_pos[:, None],
            input_pos_maxp1,
            kv_cache=self.cache,
            page_table=self.tables.page_table(slots),
            adapter_ids=self.tables.adapter_id[slots, None] if has_adapters else None,
            **({"state_rows": state_rows} if self.cache.states else {}),
        )[:, 0]
        if n_drawn == 0:
            return (logits,)
        first = slice(n_drawn)
        return logits, *self.tables.sample(logits[first], slots[first], input_pos_maxp1[first], has_adapters, penalised)


def _options(sequences: list[Sequence]) -> tuple[bool, bool]:
    """Whether any has an adapter, and whether any has a repetition penalty. A step with neither does less."""
    return any(s.adapter_id for s in sequences), any(s.penalised for s in sequences)


def _pads_cheaply(model: GPT) -> bool:
    """Whether decode tokens get a padded call of their own, to be replayed.

    On a CPU that pays only for a small model, where Python takes a fifth of a step. A larger one would gain nothing,
    and a CPU's recording keeps all of its activations in memory.
    """
    if model.device.type != "cpu":
        return model.device.type == "cuda"
    has_kernels = model.dtype == torch.float32 and uses("native", model.kernels, model.device)
    return has_kernels and model.config.n_layer * model.config.n_embd <= _SMALL_MODEL


def padded(size: int) -> int:
    """The next of the sizes for which the CPU's matmul has a tile, or of the multiples of 16."""
    return next((tile for tile in (1, 2, 3, 4, 6, 8, 12) if size <= tile), (size + 15) // 16 * 16)
