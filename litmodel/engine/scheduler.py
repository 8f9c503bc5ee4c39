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

Which pages a sequence needs, with a window or a budget, is for paging.py to say.
"""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

from litmodel.engine.block_manager import PAGE_SIZE, BlockManager, hash_page
from litmodel.engine.paging import Paging
from litmodel.engine.request import PENDING, Sequence


@dataclass
class Plan:
    work: dict[Sequence, int] = field(default_factory=dict)  # how many tokens each runs
    allocated: list[Sequence] = field(default_factory=list)  # those whose pages may have changed
    copies: list[tuple[int, int]] = field(default_factory=list)  # pages to copy first: (from, to)
    state_copies: list[tuple[int, int]] = field(default_factory=list)  # and rows of states


class Scheduler:
    def __init__(self, max_batch_size: int, max_batch_tokens: int, max_logit_rows: int, is_recurrent: bool) -> None:
        self.states = BlockManager(max_batch_size) if is_recurrent else None
        self.max_batch_size, self.max_batch_tokens = max_batch_size, max_batch_tokens
        self.max_logit_rows = max_logit_rows
        self.sequences: list[Sequence] = []  # in line
        self.n_preemptions = self._n_arrivals = 0

    def give_pages(self, paging: Paging, n_pages: int) -> None:
        """Call it before the first plan, and for any new cache, once every sequence has been evicted."""
        self.paging, self.blocks = paging, BlockManager(n_pages)

    def add(self, sequence: Sequence) -> None:
        if sequence.request.sibling_number == 0:  # those sent together count as one arrival
            self._n_arrivals += 1
        sequence.priority = self._n_arrivals + sequence.request.sibling_number
        insort(self.sequences, sequence, key=attrgetter("priority"))

    def plan(self) -> Plan:
        plan = Plan()
        tokens_left, rows_left = self.max_batch_tokens, self.max_logit_rows
        unfinished: list[list[int]] = []  # the starts of prompts that have more pages to share after this step
        for sequence in self.sequences:
            if sequence.paused:
                continue
            if not sequence.is_running and self._should_wait(sequence, unfinished):
                continue
            if tokens_left == 0 or rows_left == 0 or len(plan.work) == self.max_batch_size:
                break
            is_decoding = sequence.n_cached == len(sequence.tokens) - 1
            if is_decoding and sequence.n_cached < sequence.room_until and not sequence.guesses:  # the usual case
                plan.work[sequence] = 1
                tokens_left, rows_left = tokens_left - 1, rows_left - 1
                continue
            if not sequence.is_running and not self._admit(sequence, plan):
                break

            self.tidy(sequence)
            without_logits = sequence.first_wanted - sequence.n_cached  # these tokens only fill the cache
            n_left = len(sequence.tokens) - sequence.n_cached
            n_tokens = min(n_left, tokens_left, without_logits + rows_left)
            if n_tokens < n_left and sequence is not self.sequences[-1]:
                n_tokens = max(1, n_tokens // 2)
            n_tokens = self._shorten_to_fit(sequence, n_tokens)
            self._trim_guesses(sequence, budget=min(tokens_left, rows_left) - 1)
            if not self._allocate(sequence, n_tokens, plan):
                break

            # A prompt's pages are hashed before they are written, so that like prompts share them even within one
            # step. That is safe, as a layer writes all its keys before it reads any. Decode tokens may run in a
            # separate call, and a policy may copy pages before the step, so there the hash waits for the write.
            n_hashed = sequence.n_cached + (n_tokens if n_tokens > 1 and not self.paging.policy else 0)
            self._cache_full_pages(sequence, n_hashed)
            if n_left > 1 and n_hashed + PAGE_SIZE <= min(len(sequence.tokens), self.paging.n_shareable):
                unfinished.append(sequence.tokens[: n_hashed + PAGE_SIZE])

            n_tokens += len(sequence.guesses)
            plan.work[sequence] = n_tokens
            tokens_left -= n_tokens
            rows_left -= max(0, n_tokens - without_logits)
        return plan

    def tidy(self, sequence: Sequence) -> None:
        """Offer the pages that have been filled to other prompts, and give back those that have left a window."""
        self._cache_full_pages(sequence, sequence.n_cached)
        for group, window in enumerate(self.paging.windows):
            entry = self.paging.first_needed(group, sequence.n_cached) - 1
            while window and (group, entry) in sequence.pages:
                self.blocks.release(sequence.pages.pop((group, entry)))
                entry -= 1

    def evict(self, sequence: Sequence) -> None:
        """Take a sequence's pages back; the last first, so that the start of a prompt is remembered the longest."""
        for place in sorted(sequence.pages, key=itemgetter(1), reverse=True):
            self.blocks.release(sequence.pages[place])
        if self.states and sequence.state_row is not None:
            self.states.release(sequence.state_row)
        sequence.pages, sequence.hashes, sequence.n_cached, sequence.state_row = {}, [], 0, None
        sequence.is_stale, sequence.room_until = False, 0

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
        child.pages = {place: self.blocks.share(page) for place, page in parent.pages.items()}
        child.hashes, child.is_stale, parent.room_until = list(parent.hashes), parent.is_stale, 0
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

    def _n_wanted(self, sequence: Sequence, n_tokens: int) -> int:
        """How many free pages its next tokens would take: for those that it lacks, and those that it shares."""
        places = self.paging.written(sequence.n_cached, sequence.n_cached + n_tokens)
        return sum(each not in sequence.pages or self.blocks.ref_count[sequence.pages[each]] > 1 for each in places)

    def _shorten_to_fit(self, sequence: Sequence, n_tokens: int) -> int:
        """A layer with a window needs pages for a whole chunk, but only during the step. A shorter one needs fewer."""
        n_tokens = int(min(n_tokens, self.paging.longest_chunk(sequence.n_cached)))
        while (
            self.paging.has_windows and n_tokens > PAGE_SIZE and self._n_wanted(sequence, n_tokens) > self.blocks.n_free
        ):
            n_tokens = max(PAGE_SIZE, n_tokens // 2)
        return n_tokens

    def _trim_guesses(self, sequence: Sequence, budget: int) -> None:
        """A draft's guesses get only what is spare. They never pre-empt, and their pages are never hashed."""
        is_decoding = sequence.n_cached == len(sequence.tokens) - 1
        n_kept = max(0, min(budget, self.paging.most_guesses(sequence.n_cached))) if is_decoding else 0
        del sequence.guesses[int(n_kept) :]
        while sequence.guesses and self._n_wanted(sequence, 1 + len(sequence.guesses)) > self.blocks.n_free:
            sequence.guesses.pop()

    def _admit(self, sequence: Sequence, plan: Plan) -> bool:
        """Start a sequence from its longest cached prefix, if the rest will fit without pre-empting anyone."""
        self._find_prefix(sequence)
        for group in range(len(self.paging.windows)):
            for entry in range(self.paging.first_needed(group, sequence.n_cached), len(sequence.hashes)):
                sequence.pages[group, entry] = self.blocks.share(self.blocks.cached[sequence.hashes[entry], group])
        needed = self.paging.pages_to_run(len(sequence.tokens)) - len(sequence.pages)
        to_grow = len(plan.work) * len(self.paging.windows)  # those already running keep room for that
        if plan.work and needed + to_grow > self.blocks.n_free:
            self.evict(sequence)
            return False
        return True

    def _find_prefix(self, sequence: Sequence) -> None:
        """Set its `hashes` and `n_cached`. A group with a window needs only the last pages of a prefix."""
        windows, n_found = self.paging.windows, 0
        last_missing: dict[int, int] = {}  # by group
        longest = 0 if self.states else int(min(sequence.first_wanted, self.paging.n_shareable))
        for entry in range(longest // PAGE_SIZE):
            sequence.hashes.append(page_hash := self._next_hash(sequence))
            last_missing |= {each: entry for each in range(len(windows)) if (page_hash, each) not in self.blocks.cached}
            if 0 in last_missing and windows[0] is None:
                break
            end = (entry + 1) * PAGE_SIZE
            if all(missing < self.paging.first_needed(group, end) for group, missing in last_missing.items()):
                n_found = entry + 1
        del sequence.hashes[n_found:]
        sequence.n_cached = n_found * PAGE_SIZE

    def _allocate(self, sequence: Sequence, n_tokens: int, plan: Plan) -> bool:
        """Give a sequence pages of its own for its next tokens and its guesses, pre-empting others if need be."""
        n_run = n_tokens + len(sequence.guesses)

        def lacks_state() -> bool:  # beams share their state until one of them writes to it
            row = sequence.state_row
            return self.states is not None and (row is None or self.states.ref_count[row] > 1)

        victims = (other for other in reversed(self.sequences) if other.is_running and other not in plan.work)
        while self._n_wanted(sequence, n_run) > self.blocks.n_free or (
            self.states and lacks_state() > self.states.n_free
        ):
            if (victim := next((other for other in victims if other is not sequence), None)) is None:
                return False
            self.evict(victim)
            self.n_preemptions += 1

        for place in self.paging.written(sequence.n_cached, sequence.n_cached + n_run):
            if (page := sequence.pages.get(place)) is None:
                sequence.pages[place] = self.blocks.allocate()
            elif not self.blocks.is_private(page):  # copy-on-write: other beams or prompts must find it as it is
                self.blocks.release(page)
                sequence.pages[place] = self.blocks.allocate()
                plan.copies.append((page, sequence.pages[place]))
        sequence.room_until = self.paging.same_pages_until(sequence.n_cached + n_tokens - 1)
        if self.states and lacks_state():
            shared_row, sequence.state_row = sequence.state_row, self.states.allocate()
            if shared_row is not None:
                plan.state_copies.append((shared_row, sequence.state_row))
                self.states.release(shared_row)
        plan.allocated.append(sequence)
        return True

    def _cache_full_pages(self, sequence: Sequence, n_tokens: int) -> None:
        if self.states or sequence.is_stale or n_tokens > self.paging.n_shareable:  # no prompt could start from these
            return
        for entry in range(len(sequence.hashes), n_tokens // PAGE_SIZE):
            sequence.hashes.append(self._next_hash(sequence))
            for group in range(len(self.paging.windows)):
                self.blocks.cache(sequence.pages[group, entry], (sequence.hashes[-1], group))

    @staticmethod
    def _next_hash(sequence: Sequence) -> bytes:
        start = len(sequence.hashes) * PAGE_SIZE
        previous = sequence.hashes[-1] if sequence.hashes else sequence.salt
        return hash_page(previous, sequence.tokens[start : start + PAGE_SIZE])
