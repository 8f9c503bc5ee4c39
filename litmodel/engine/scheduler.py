"""Decide, at every step, which sequences run and how many of their tokens.

There is no prefill phase and no decode phase. A sequence has tokens, some of them are cached, and a step caches more:
one for a sequence that is decoding, a chunk for a prompt. The oldest go first. When pages run out, the youngest is
pre-empted: it loses its pages but keeps its tokens, and is simply a long prompt when its turn comes again.

Two rules keep one client from holding up the others. If it sends 100 prompts at once, they do not all stand ahead of
the next client: the n-th is put n places back. And a prompt that is too long for one step takes only half of the step.

A step has two budgets: its tokens, and its rows of logits. Most sequences need one row, but a prompt that is being
scored needs one for every token, and each is as wide as the vocabulary.

In a model with recurrent layers, a sequence also has a row of their states, which it gains and loses with its pages.
A state exists only for the newest token, so no other prompt could start from a page, and there is no prefix caching.
"""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter

from litmodel.engine.block_manager import PAGE_SIZE, BlockManager, hash_page, pages_for
from litmodel.engine.request import PENDING, Sequence


@dataclass
class Plan:
    work: dict[Sequence, int] = field(default_factory=dict)  # how many tokens each runs
    allocated: list[Sequence] = field(default_factory=list)  # those whose pages may have changed
    copies: list[tuple[int, int]] = field(default_factory=list)  # pages to copy first: (from, to)
    state_copies: list[tuple[int, int]] = field(default_factory=list)  # and rows of states


class Scheduler:
    def __init__(
        self, n_pages: int, max_batch_size: int, max_batch_tokens: int, max_logit_rows: int, is_recurrent: bool
    ) -> None:
        self.blocks = BlockManager(n_pages)
        self.states = BlockManager(max_batch_size) if is_recurrent else None
        self.max_batch_size, self.max_batch_tokens = max_batch_size, max_batch_tokens
        self.max_logit_rows = max_logit_rows
        self.sequences: list[Sequence] = []  # in line
        self.n_preemptions = self._n_arrivals = 0

    def add(self, sequence: Sequence) -> None:
        if sequence.request.sibling_number == 0:  # those sent together count as one arrival
            self._n_arrivals += 1
        sequence.priority = self._n_arrivals + sequence.request.sibling_number
        insort(self.sequences, sequence, key=attrgetter("priority"))

    def plan(self) -> Plan:
        plan = Plan()
        tokens_left, rows_left = self.max_batch_tokens, self.max_logit_rows
        unfinished: list[list[int]] = []  # the starts of prompts that this step leaves part of
        for sequence in self.sequences:
            if sequence.paused:
                continue
            if not sequence.pages and self._should_wait(sequence, unfinished):
                continue
            if tokens_left == 0 or rows_left == 0 or len(plan.work) == self.max_batch_size:
                break
            if self._has_room_to_decode(sequence):  # most sequences, in most steps
                plan.work[sequence] = 1
                tokens_left, rows_left = tokens_left - 1, rows_left - 1
                continue
            if not sequence.pages and not self._admit(sequence, plan):
                break

            without_logits = sequence.first_wanted - sequence.n_cached  # these tokens only fill the cache
            n_left = len(sequence.tokens) - sequence.n_cached
            n_tokens = min(n_left, tokens_left, without_logits + rows_left)
            if n_tokens < n_left and sequence is not self.sequences[-1]:
                n_tokens = max(1, n_tokens // 2)
                unfinished.append(sequence.tokens[: sequence.n_cached + n_tokens + PAGE_SIZE])
            self._trim_guesses(sequence, budget=min(tokens_left, rows_left) - 1)
            if not self._allocate(sequence, n_tokens + len(sequence.guesses), plan):
                break

            # A prompt's pages are hashed before they are written, so that like prompts share them even within one
            # step. That is safe, as a layer writes all its keys before it reads any. Decode tokens may run in a
            # separate call, so their page is hashed only after it has been written.
            n_written = sequence.n_cached + (n_tokens if n_tokens > 1 else 0)
            self._cache_full_pages(sequence, n_written)

            n_tokens += len(sequence.guesses)
            plan.work[sequence] = n_tokens
            tokens_left -= n_tokens
            rows_left -= max(0, n_tokens - without_logits)
        return plan

    def evict(self, sequence: Sequence) -> None:
        """Take a sequence's pages back; the last first, so that the start of a prompt is remembered the longest."""
        for page in reversed(sequence.pages):
            self.blocks.release(page)
        if self.states and sequence.state_row is not None:
            self.states.release(sequence.state_row)
        sequence.pages, sequence.hashes, sequence.n_cached, sequence.state_row = [], [], 0, None
        sequence.is_stale = False

    def forget_keys(self) -> None:
        """Forget every cached page, and have the running sequences start again from their tokens.

        One that is part of the way through its prompt first goes on to its next token. If the model changed more often
        than a long prompt takes to run, it would otherwise never get there.
        """
        self.blocks.reset_prefix_cache()
        for sequence in self.sequences:
            if 0 < sequence.n_cached < len(sequence.tokens) - 1 or sequence.is_stale:
                sequence.is_stale = True
            else:
                self.evict(sequence)

    def fork(self, parent: Sequence, token: int) -> Sequence:
        """A sequence that continues `parent` and shares its pages and its state."""
        child = Sequence(parent.request, [*parent.tokens, token], parent.n_cached, salt=parent.salt)
        child.pages, child.hashes = [self.blocks.share(page) for page in parent.pages], list(parent.hashes)
        child.is_stale = parent.is_stale
        if self.states and parent.state_row is not None:
            child.state_row = self.states.share(parent.state_row)
        return child

    def replace(self, old: list[Sequence], new: list[Sequence]) -> None:
        """Drop a request's sequences, and give their place in the line to `new`."""
        for number, sequence in enumerate(new):
            sequence.priority = old[0].priority + number
            insort(self.sequences, sequence, key=attrgetter("priority"))
        for sequence in old:
            self.sequences.remove(sequence)
            self.evict(sequence)

    def _should_wait(self, sequence: Sequence, unfinished: list[list[int]]) -> bool:
        """Whether its last token is not known yet, or it would find more of its pages cached a step later."""
        if sequence.tokens[-1] == PENDING:
            return True
        return not self.states and any(sequence.tokens[: len(start)] == start for start in unfinished)

    def _has_room_to_decode(self, sequence: Sequence) -> bool:
        """Whether it has just one token to run, and a place for it on a page that is already its own."""
        if sequence.n_cached != len(sequence.tokens) - 1 or sequence.guesses:
            return False
        return sequence.n_cached % PAGE_SIZE != 0 and self.blocks.ref_count[sequence.pages[-1]] == 1

    def _trim_guesses(self, sequence: Sequence, budget: int) -> None:
        """A draft's guesses get only what is spare. They never pre-empt, and their pages are never hashed."""
        is_decoding = sequence.n_cached == len(sequence.tokens) - 1
        n_spare = (len(sequence.pages) + self.blocks.n_free) * PAGE_SIZE - len(sequence.tokens)
        n_kept = max(0, min(budget, n_spare)) if is_decoding else 0
        del sequence.guesses[n_kept:]

    def _admit(self, sequence: Sequence, plan: Plan) -> bool:
        """Start a sequence from its longest cached prefix, if the rest will fit without pre-empting anyone."""
        while sequence.n_cached + PAGE_SIZE <= sequence.first_wanted:
            page_hash = self._next_hash(sequence)
            if (page := self.blocks.find_cached(page_hash)) is None:
                break
            sequence.pages.append(self.blocks.share(page))
            sequence.hashes.append(page_hash)
            sequence.n_cached += PAGE_SIZE
        needed = pages_for(len(sequence.tokens)) - len(sequence.pages)
        if plan.work and needed + len(plan.work) > self.blocks.n_free:  # those already running keep room to grow
            self.evict(sequence)
            return False
        return True

    def _allocate(self, sequence: Sequence, n_tokens: int, plan: Plan) -> bool:
        """Give a sequence pages of its own for its next tokens, pre-empting others if need be."""
        missing = max(0, pages_for(sequence.n_cached + n_tokens) - len(sequence.pages))

        def must_copy() -> bool:  # copy-on-write: beams share their last page until one of them writes to it
            return sequence.n_cached % PAGE_SIZE != 0 and self.blocks.ref_count[sequence.pages[-1]] > 1

        def lacks_state() -> bool:  # they share their state in the same way
            row = sequence.state_row
            return self.states is not None and (row is None or self.states.ref_count[row] > 1)

        victims = (other for other in reversed(self.sequences) if other.pages and other not in plan.work)
        while missing + must_copy() > self.blocks.n_free or (self.states and lacks_state() > self.states.n_free):
            if (victim := next((other for other in victims if other is not sequence), None)) is None:
                return False
            self.evict(victim)
            self.n_preemptions += 1
        if must_copy():
            shared, sequence.pages[-1] = sequence.pages[-1], self.blocks.allocate()
            plan.copies.append((shared, sequence.pages[-1]))
            self.blocks.release(shared)
        sequence.pages += [self.blocks.allocate() for _ in range(missing)]
        if self.states and lacks_state():
            shared_row, sequence.state_row = sequence.state_row, self.states.allocate()
            if shared_row is not None:
                plan.state_copies.append((shared_row, sequence.state_row))
                self.states.release(shared_row)
        plan.allocated.append(sequence)
        return True

    def _cache_full_pages(self, sequence: Sequence, n_tokens: int) -> None:
        if self.states or sequence.is_stale:  # no other prompt could start from these pages
            return
        for page in sequence.pages[len(sequence.hashes) : n_tokens // PAGE_SIZE]:
            sequence.hashes.append(self._next_hash(sequence))
            self.blocks.cache(page, sequence.hashes[-1])

    @staticmethod
    def _next_hash(sequence: Sequence) -> bytes:
        start = len(sequence.hashes) * PAGE_SIZE
        previous = sequence.hashes[-1] if sequence.hashes else sequence.salt
        return hash_page(previous, sequence.tokens[start : start + PAGE_SIZE])
