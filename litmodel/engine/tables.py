"""What the device knows of each running sequence: its page table, its sampling settings, and its last token.

A sequence has a batch slot, which is one row of every table here (not a token's slot in the KV cache). The row is
written when the sequence arrives, and after that only where it changes. So a decode step needs little more from the
host than a list of slots.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.devices import upload
from litmodel.engine.block_manager import pages_for
from litmodel.engine.paging import Paging
from litmodel.engine.request import Sequence
from litmodel.engine.scheduler import Plan
from litmodel.model import GPT
from litmodel.ops import kernels_of
from litmodel.sampling import SamplingMetadata, SamplingParams, sample


class SequenceTables:
    def __init__(self, model: GPT, paging: Paging, n_slots: int, max_length: int, spare_page: int) -> None:
        self._model, self._device = model, model.device
        self.spare = n_slots  # one more slot, for the rows that pad a batch
        self.max_vocab_size = model.config.vocab_size  # an adapter may have more tokens
        self._owners: list[Sequence | None] = [None] * n_slots

        def table(*shape: int, value: int = 0) -> Tensor:
            return torch.full((n_slots + 1, *shape), value, device=self._device)

        n_slots_each = max_length if paging.has_windows or not paging.policy else min(max_length, paging.policy.budget)
        self.page_tables = table(pages_for(n_slots_each), value=spare_page).repeat(len(paging.windows), 1, 1)
        self._has_windows = paging.has_windows
        self.adapter_id, self.last_token, self._vocab_size = table(), table(), table(value=self.max_vocab_size)
        self._settings = SamplingMetadata.of([SamplingParams(temperature=0, seed=0)] * (n_slots + 1), self._device)
        self._seen: Tensor | None = None  # the tokens that a repetition penalty falls on, once any request has one

    def update(self, plan: Plan) -> None:
        """Bring the tables up to date for this step."""
        if arrivals := [sequence for sequence in plan.work if sequence.slot is None]:
            self._assign(arrivals, plan.work)
        self._write_pages(arrivals + plan.allocated)

    def page_table(self, slots: Tensor) -> Tensor:
        """For `GPT.forward`: (S, pages) or, if some layers give their old pages back, (groups, S, pages)."""
        return self.page_tables[:, slots] if self._has_windows else self.page_tables[0][slots]

    def clear(self) -> None:
        """Let go of the sequences. Any that runs again is an arrival."""
        for owner in filter(None, self._owners):
            owner.slot = None
        self._owners = [None] * len(self._owners)

    def sample(
        self,
        logits: Tensor,
        slots: Tensor,
        positions: Tensor,
        has_adapters: bool,
        penalised: bool,
        processed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """A token for each row, by its slot's settings. It changes nothing and never syncs, so a graph can hold it."""
        logits = logits[:, : self.max_vocab_size]
        if has_adapters:  # no request may emit a token that only another's adapter has
            token_ids = torch.arange(logits.size(1), device=self._device)
            logits = logits.masked_fill(token_ids >= self._vocab_size[slots, None], -math.inf)
        settings = SamplingMetadata(**{name: column[slots] for name, column in vars(self._settings).items()})
        seen = self._seen[slots, : logits.size(1)] if penalised and self._seen is not None else None
        with kernels_of(self._model):
            return sample(logits, settings, positions, seen, processed)

    def add_tokens(self, slots: Tensor, tokens: Tensor) -> None:
        """Note what was drawn, so that the next step can start from it before the host has seen it."""
        tokens = tokens.clamp(min=0)  # -1 marks bad logits, and that request is about to fail
        self.last_token[slots] = tokens
        if self._seen is not None:
            self._seen.view(-1).scatter_(0, slots * self.max_vocab_size + tokens, True)

    def _assign(self, arrivals: list[Sequence], running: Collection[Sequence]) -> None:
        """They take the slots of sequences that are not in this step. If those come back, they are arrivals again."""
        free = [slot for slot, owner in enumerate(self._owners) if owner not in running][: len(arrivals)]
        for slot, sequence in zip(free, arrivals, strict=True):
            if owner := self._owners[slot]:
                owner.slot = None
            self._owners[slot], sequence.slot, sequence.slot_pages = sequence, slot, {}

        requests = [sequence.request for sequence in arrivals]
        vocab_sizes = [each.adapter.vocab_size if each.adapter else self._model.config.vocab_size for each in requests]
        slots, *columns = upload([free, [sequence.adapter_id for sequence in arrivals], vocab_sizes], self._device)
        self.adapter_id[slots], self._vocab_size[slots] = columns
        settings = SamplingMetadata.of([request.params for request in requests], "cpu")
        for name, column in vars(self._settings).items():
            column[slots] = upload(getattr(settings, name), self._device)

        if (n_more := max(vocab_sizes) - self.max_vocab_size) > 0:
            self._seen = None if self._seen is None else F.pad(self._seen, (0, n_more))
            self.max_vocab_size += n_more
        for slot, sequence in zip(free, arrivals, strict=True):
            if sequence.penalised:
                if self._seen is None:
                    self._seen = torch.zeros(self.spare + 1, self.max_vocab_size, dtype=torch.bool, device=self._device)
                self._seen[slot].zero_().scatter_(0, upload(sequence.tokens, self._device), True)

    def _write_pages(self, sequences: list[Sequence]) -> None:
        entries: list[tuple[Any, int, int, int]] = []  # a slot, a group, an entry of its page table, and the page
        for sequence in sequences:
            changed = sequence.pages.items() - sequence.slot_pages.items()
            entries += [(sequence.slot, *place, page) for place, page in changed]
            sequence.slot_pages = dict(sequence.pages)
        if entries:
            slots, groups, places, pages = upload(entries, self._device).T
            self.page_tables[groups, slots, places] = pages
