"""Decide, at every step, which sequences run and how many of their tokens.

There is no prefill phase and no decode phase. A sequence has tokens, some of them are cached, and a step caches more:
one for a sequence that is decoding, a chunk for a prompt. The oldest go first. When pages run out the youngest gives
its own up; it keeps its tokens, and is simply a long prompt when its turn comes again.

A step has two budgets: its tokens, and its rows of logits. Most sequences need one row, but a prompt that is being
scored needs one for every token, and each is as wide as the vocabulary.
"""

from dataclasses import dataclass, field

from litmodel.engine.job import Sequence
from litmodel.engine.pages import PAGE_SIZE, Pages, page_key, pages_for


@dataclass
class Plan:
    work: dict[Sequence, int] = field(default_factory=dict)  # how many tokens each runs
    copies: list[tuple[int, int]] = field(default_factory=list)  # pages to copy first: (from, to)


class Scheduler:
    def __init__(self, n_pages: int, max_batch_size: int, max_batch_tokens: int, max_logit_rows: int) -> None:
        self.pages = Pages(n_pages)
        self.max_batch_size, self.max_batch_tokens = max_batch_size, max_batch_tokens
        self.max_logit_rows = max_logit_rows
        self.sequences: list[Sequence] = []  # oldest first
        self.n_preemptions = 0

    def plan(self) -> Plan:
        plan, tokens_left, rows_left = Plan(), self.max_batch_tokens, self.max_logit_rows
        for sequence in self.sequences:
            if sequence.paused:
                continue
            if tokens_left == 0 or rows_left == 0 or len(plan.work) == self.max_batch_size:
                break
            if not sequence.pages and not self._admit(sequence, plan):
                break
            without_logits = sequence.first_wanted - sequence.n_cached  # these tokens only fill the cache
            n_tokens = min(len(sequence.tokens) - sequence.n_cached, tokens_left, without_logits + rows_left)
            if not self._make_room(sequence, n_tokens, plan):
                break
            # A chunk's pages are named before they are written, so that like prompts share even within one step: a
            # layer writes all its keys before it reads any. A lone token may run in a later call, so it names nothing.
            self._name_pages(sequence, sequence.n_cached + (n_tokens if n_tokens > 1 else 0))
            plan.work[sequence] = n_tokens
            tokens_left -= n_tokens
            rows_left -= max(0, n_tokens - without_logits)
        return plan

    def evict(self, sequence: Sequence) -> None:
        """Take a sequence's pages back; the last first, so that the start of a prompt is remembered the longest."""
        for page in reversed(sequence.pages):
            self.pages.release(page)
        sequence.pages, sequence.keys, sequence.n_cached = [], [], 0

    def fork(self, parent: Sequence, token: int) -> Sequence:
        """A sequence that continues `parent` and shares its pages."""
        pages = [self.pages.share(page) for page in parent.pages]
        return Sequence(parent.job, [*parent.tokens, token], parent.n_cached, pages, list(parent.keys), parent.salt)

    def replace(self, old: list[Sequence], new: list[Sequence]) -> None:
        """Drop a job's sequences, and give their place in the line to `new`."""
        start = self.sequences.index(old[0])
        self.sequences[start : start + len(old)] = new
        for sequence in old:
            self.evict(sequence)

    def _admit(self, sequence: Sequence, plan: Plan) -> bool:
        """Start from whatever is remembered of its tokens, if the rest will fit without pushing anyone out."""
        while sequence.n_cached + PAGE_SIZE <= sequence.first_wanted:
            key = self._next_key(sequence)
            if (page := self.pages.find(key)) is None:
                break
            sequence.pages.append(self.pages.share(page))
            sequence.keys.append(key)
            sequence.n_cached += PAGE_SIZE
        needed = pages_for(len(sequence.tokens)) - len(sequence.pages)
        if plan.work and needed + len(plan.work) > self.pages.n_free:  # those already running keep room to grow
            self.evict(sequence)
            return False
        return True

    def _make_room(self, sequence: Sequence, n_tokens: int, plan: Plan) -> bool:
        """Give a sequence pages of its own for its next tokens, pre-empting others if need be."""
        missing = pages_for(sequence.n_cached + n_tokens) - len(sequence.pages)

        def must_copy() -> bool:  # beams share their last page until one of them writes to it
            return sequence.n_cached % PAGE_SIZE != 0 and self.pages.users[sequence.pages[-1]] > 1

        victims = (other for other in reversed(self.sequences) if other.pages and other not in plan.work)
        while missing + must_copy() > self.pages.n_free:
            if (victim := next((other for other in victims if other is not sequence), None)) is None:
                return False
            self.evict(victim)
            self.n_preemptions += 1
        if must_copy():
            shared, sequence.pages[-1] = sequence.pages[-1], self.pages.take()
            plan.copies.append((shared, sequence.pages[-1]))
            self.pages.release(shared)
        sequence.pages += [self.pages.take() for _ in range(missing)]
        return True

    def _name_pages(self, sequence: Sequence, n_tokens: int) -> None:
        for page in sequence.pages[len(sequence.keys) : n_tokens // PAGE_SIZE]:
            sequence.keys.append(self._next_key(sequence))
            self.pages.name(page, sequence.keys[-1])

    @staticmethod
    def _next_key(sequence: Sequence) -> bytes:
        start = len(sequence.keys) * PAGE_SIZE
        return page_key(
            sequence.keys[-1] if sequence.keys else sequence.salt, sequence.tokens[start : start + PAGE_SIZE]
        )
