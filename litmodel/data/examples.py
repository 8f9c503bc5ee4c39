"""What is learned from each row: its tokens in the chat template, and which of them the loss falls on."""

import hashlib
import re
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track

from litmodel.data.meaning import REPLY_START, Preference, Question
from litmodel.data.records import listed
from litmodel.data.replies import ConversationEncoder, Encoded, check_prompt
from litmodel.data.rows import Rows
from litmodel.errors import LitModelError
from litmodel.logprobs import Example
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.conversation import REASONING_KEYS, Conversation

_BATCH = 100_000  # characters of plain text that are tokenised at once, on every core
_ROWS_WORTH_A_BAR = 5_000


@dataclass(frozen=True, eq=False)
class Examples:
    """A sequence of examples, stored end to end: a million Python lists would take several times the memory."""

    _ids: np.ndarray  # (all tokens,)
    _is_target: np.ndarray  # (all tokens,)
    _spans: np.ndarray  # (examples, 2): start and stop
    row_indices: np.ndarray  # (examples,): the row that each came from. A row can give several
    n_cut: int  # rows of the whole file that lost their end to the length limit
    n_dropped: int  # and those that lost every target

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Example:
        span = slice(*self._spans[index])
        return self._ids[span].astype(np.int64), self._is_target[span].copy()

    @property
    def n_tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._spans)[:, 0]

    def distinct_tokens(self, *, only_targets: bool = False) -> set[int]:
        """Those of the whole file."""
        return set(np.unique(self._ids[self._is_target] if only_targets else self._ids).tolist())

    def subset(self, indices: Iterable[int]) -> "Examples":
        """These examples, in this order. The tokens are shared, not copied."""
        chosen = np.fromiter(indices, dtype=np.int64)
        return replace(self, _spans=self._spans[chosen], row_indices=self.row_indices[chosen])

    def fingerprint(self) -> str:
        """A hash of the tokens, the targets and the order, the same on every machine."""
        digest = hashlib.sha256(np.diff(self._spans).astype("<i8").tobytes())
        for start, stop in self._spans:
            digest.update(self._ids[start:stop].astype("<i4").tobytes() + self._is_target[start:stop].tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Pairs:
    """For DPO: each row gave two examples, the chosen and then the rejected."""

    examples: Examples

    def __len__(self) -> int:
        return len(self.examples) // 2

    def __getitem__(self, index: int) -> tuple[Example, Example]:
        return self.examples[2 * index], self.examples[2 * index + 1]


class PromptRow(NamedTuple):
    number: int  # among the rows of its source
    ids: list[int]
    prompt: Any  # this and the columns are for the reward function
    columns: dict[str, Any]
    continues: bool = False  # the ids end with the start of the reply
    tools: list[Any] | None = None  # their schemas give the types of a call's arguments

    @staticmethod
    def of(number: int, ids: list[int], row: Question) -> "PromptRow":
        assert row.conversation
        return PromptRow(number, ids, row.prompt, row.columns, row.continues, row.conversation.tools)


@dataclass(frozen=True)
class Prompts:
    """For GRPO: each row gave one example, which has no targets."""

    examples: Examples
    rows: Rows

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> PromptRow:
        row_index = int(self.examples.row_indices[index])
        row: Any = self.rows[row_index]
        return PromptRow.of(row_index, self.examples[index][0].tolist(), row)


def encode_rows(rows: Rows, tokenizer: Tokenizer, max_seq_length: int) -> Examples:
    """Tokenise rows with the tokenizer's chat template, and cut them to `max_seq_length`."""
    ids, is_target = array("i"), bytearray()
    bounds = array("q", [0])  # where each example ends
    row_indices = array("q")
    n_cut = n_dropped = 0
    console = Console(stderr=True)
    quiet = len(rows) < _ROWS_WORTH_A_BAR or not console.is_terminal
    encoded = _encode(rows, tokenizer, max_seq_length)
    bar = track(encoded, "Tokenising", len(rows), console=console, transient=True, disable=quiet)
    for index, examples in enumerate(bar):
        n_before = len(row_indices)
        # What follows the last target teaches nothing.
        lengths = [targets.rfind(1, 0, max_seq_length) + 1 for _, targets in examples]
        if isinstance(rows[index], Preference) and not all(lengths):
            lengths = [0, 0]
        elif isinstance(rows[index], Question):  # it must leave room for a reply
            lengths = [len(tokens) if len(tokens) < max_seq_length else 0 for tokens, _ in examples]
        for (tokens, targets), length in zip(examples, lengths, strict=True):
            if length:
                ids.extend(tokens[:length])
                is_target += targets[:length]
                bounds.append(len(ids))
                row_indices.append(index)
        if len(row_indices) == n_before:
            n_dropped += 1
        elif any(len(tokens) > max_seq_length for tokens, _ in examples):
            n_cut += 1
    if not row_indices:
        flag = "--max_seq_length" if rows.objective == "score" else "--train.max_seq_length"
        raise LitModelError(
            f"No row of {rows.name} has anything to learn in its first {max_seq_length} tokens: the prompts alone "
            f"fill them, or every reply has the weight 0. Raise {flag}, or shorten the prompts."
        )
    spans = np.stack([bounds[:-1], bounds[1:]], axis=1)
    return Examples(np.asarray(ids), np.frombuffer(is_target, bool), spans, np.asarray(row_indices), n_cut, n_dropped)


def _encode(rows: Rows, tokenizer: Tokenizer, max_length: int) -> Iterator[list[Encoded]]:
    """The examples of each row."""
    if (eos := tokenizer.eos_id) is None:
        raise LitModelError("The tokenizer has no eos_token to end a row with. Set one in tokenizer_config.json.")
    encoder = ConversationEncoder(tokenizer.chat_format, eos, max_length) if rows.conversations else None

    def ended(ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [eos] else [*ids, eos]

    def learned_from(first: int, ids: list[int]) -> Encoded:
        return ids, bytes(first) + b"\1" * (len(ids) - first)

    def encode(row: Any) -> list[Encoded]:
        if isinstance(row, Question):
            ids = encode_prompt(row, tokenizer)
            return [learned_from(len(ids), ids)]
        if isinstance(row, Preference) and isinstance(row.chosen, str):  # the prompt is what the two texts share
            both = [ended(ids) for ids in tokenizer.encode_batch([str(text) for text in row])]
            n_shared = len(commonprefix([ids[:-1] for ids in both]))
            return [learned_from(max(1, n_shared), ids) for ids in both]
        assert encoder
        if not isinstance(row, Preference):
            return encoder.encode(row)
        sides = [encode(side) for side in row]
        if any(len(side) != 1 for side in sides):
            raise LitModelError("chosen and rejected must each be one reply, which the chat template shows whole.")
        return [example for (example,) in sides]

    for batch in in_batches(enumerate(rows), lambda pair: len(pair[1]) if isinstance(pair[1], str) else 1000, _BATCH):
        texts = iter(tokenizer.encode_batch([row for _, row in batch if isinstance(row, str)]))
        for index, row in batch:
            try:
                examples = [learned_from(1, ended(next(texts)))] if isinstance(row, str) else encode(row)
            except LitModelError as error:
                raise LitModelError(f"{rows.place(index)}: {error}") from error
            yield examples
    for what, count in encoder.left_out.items() if encoder else ():
        lost = f"The chat template leaves out {what} in {count:,} of the replies of {rows.name}, so that is not learned"
        way_out = "It may need a row's chat_template_kwargs to show it. Or name another, as in --chat_template chatml"
        warnings.warn(f"{lost}. {way_out}.", stacklevel=2)


def encode_prompt(row: Question, tokenizer: Tokenizer) -> list[int]:
    assert row.conversation
    check_prompt(tokenizer.chat_format, row.conversation, row.continues)
    return tokenizer.encode_chat(row.conversation.messages, **chat_options(row.conversation, row.continues))


def chat_options(conversation: Conversation, continues: bool) -> dict[str, Any]:
    """What `encode_chat` and a request take beside a prompt's messages."""
    options = {"tools": conversation.tools, "chat_template_kwargs": conversation.variables}
    return options | {"continue_final_message": continues}


def in_batches(items: Iterable[Any], n_characters: Callable[[Any], int], limit: int) -> Iterator[list[Any]]:
    """Batches of about `limit` characters, so that long texts need no more memory than short ones."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += n_characters(item)
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


# The chat template to train with. It is saved with the result, so that generating uses the training format

_PLAIN_TEXT = "{% for message in messages %}{{ message.content }}{% endfor %}"

_INSTRUCTIONS = r"""
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- message.content + '\n\n' }}
    {%- elif message.role == 'assistant' %}
        {{- '### Response:\n' + message.content + eos_token + '\n\n' }}
    {%- else %}
        {{- '### Instruction:\n' + message.content + '\n\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '### Response:\n' }}
{%- endif %}"""


def choose_template(rows: Rows, tokenizer: Tokenizer, sys_prompt: str | None = None) -> str:
    """The model's own template. If it has none, an instruction format, or for plain text no format at all."""
    bos = "{{ bos_token }}" if tokenizer.encode("")[:1] == [tokenizer.bos_id] else ""
    conversations = rows.conversations
    if not tokenizer.chat_template or tokenizer.chat_template == bos + _PLAIN_TEXT:  # the latter is from an earlier run
        # Lone prompts for GRPO stay as they are written, since the model must already know what to make of them.
        has_turns = sys_prompt or any(len(conversation.messages) > 1 for conversation in conversations)
        return bos + (_INSTRUCTIONS if has_turns else _PLAIN_TEXT)
    has_system = any(conversation.messages[0]["role"] == "system" for conversation in conversations)
    return tokenizer.chat_format.template_with_system if has_system else tokenizer.chat_template


def note_unused_fields(rows: Rows, template: str) -> None:
    """A message's other fields go to the template. Name those that it has no use for."""
    messages = [message for row in rows.conversations for message in row.messages]
    if any(message.get("weight") for message in messages):
        warnings.warn(f"{rows.name} marks other messages to be learned, but only replies are.", stacklevel=2)
    fields = {name for message in messages for name in message}
    fields -= {"role", "content", "weight", REPLY_START, "tool_calls", "tool_call_id", *REASONING_KEYS}
    if unused := sorted(name for name in fields if not re.search(rf"""[.'"]{re.escape(name)}\b""", template)):
        warnings.warn(f"Fields of the messages in {rows.name} that are not used: {listed(unused)}.", stacklevel=2)
