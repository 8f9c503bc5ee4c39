"""What is learned from each row: its tokens in the chat template, and which of them the loss falls on."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from litmodel.data.rows import Conversation, Row, Rows
from litmodel.errors import LitModelError
from litmodel.tokenizer import Tokenizer

Example = tuple[np.ndarray, np.ndarray]  # token ids, and whether each is to be predicted from those before it
_Encoded = tuple[list[int], bytes]  # ids, and for each a byte that is 1 on a target

_BATCH_CHARACTERS = 100_000
_ROWS_WORTH_A_BAR = 5_000


@dataclass(frozen=True, eq=False)
class Examples:
    """A sequence of examples, stored end to end: a million Python lists would take several times the memory."""

    _ids: np.ndarray  # (all tokens,)
    _is_target: np.ndarray  # (all tokens,)
    _spans: np.ndarray  # (examples, 2): start and stop
    row_indices: np.ndarray  # (examples,): the row that each came from. A row can give one example a turn
    n_cut: int  # rows of the whole file that lost their end to the length limit
    n_dropped: int  # and those that lost every target

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Example:
        span = slice(*self._spans[index])
        return self._ids[span].astype(np.int64), self._is_target[span].copy()

    @property
    def n_tokens(self) -> int:
        return int(np.diff(self._spans).sum())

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


def encode_rows(rows: Rows, tokenizer: Tokenizer, max_seq_length: int) -> Examples:
    """Tokenise rows with the tokenizer's chat template, and cut them to `max_seq_length`."""
    ids, is_target = array("i"), bytearray()
    bounds = array("q", [0])  # where each example ends
    row_indices = array("q")
    n_cut = n_dropped = 0
    console = Console(stderr=True)
    quiet = len(rows) < _ROWS_WORTH_A_BAR or not console.is_terminal
    encoded = track(_encode(rows, tokenizer), "Tokenising", len(rows), console=console, transient=True, disable=quiet)
    for index, examples in enumerate(encoded):
        n_before = len(row_indices)
        for tokens, targets in examples:
            length = targets.rfind(1, 0, max_seq_length) + 1  # what follows the last target teaches nothing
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
        raise LitModelError(
            f"No row of {rows.path} has anything to learn in its first {max_seq_length} tokens: the prompts alone "
            "fill them. Raise --train.max_seq_length, or shorten the prompts."
        )
    spans = np.stack([bounds[:-1], bounds[1:]], axis=1)
    return Examples(np.asarray(ids), np.frombuffer(is_target, bool), spans, np.asarray(row_indices), n_cut, n_dropped)


def _encode(rows: Rows, tokenizer: Tokenizer) -> Iterator[list[_Encoded]]:
    """The examples of each row."""
    if tokenizer.eos_id is None:
        raise LitModelError("The tokenizer has no eos_token to end a row with. Set one in tokenizer_config.json.")
    has_chat = any(not isinstance(row, str) for row in rows)
    end_of_turn = _end_of_turn(tokenizer) if has_chat else None
    n_done = 0
    for batch in in_batches(rows, _n_characters, _BATCH_CHARACTERS):
        try:
            yield from _encode_batch(batch, tokenizer, tokenizer.eos_id, end_of_turn)
        except LitModelError:
            for index, row in enumerate(batch, start=n_done):  # find the one that the template refuses
                try:
                    _encode_batch([row], tokenizer, tokenizer.eos_id, end_of_turn)
                except LitModelError as error:
                    raise LitModelError(f"{rows.place(index)}: {error}") from error
            raise
        n_done += len(batch)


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


def _n_characters(row: Row) -> int:
    if isinstance(row, str):
        return len(row)
    return len(row) * sum(len(message["content"]) + 20 for message in row)  # each turn is encoded with all before it


def _encode_batch(batch: list[Row], tokenizer: Tokenizer, eos: int, end_of_turn: int | None) -> list[list[_Encoded]]:
    texts = iter(tokenizer.encode_batch([row for row in batch if isinstance(row, str)]))
    chats = [row for row in batch if not isinstance(row, str)]
    turns = iter(tokenizer.encode_turns([chat[: i + 1] for chat in chats for i in _replies(chat)]))
    encoded = []
    for row in batch:
        if isinstance(row, str):
            ids = next(texts)
            ids = ids if ids[-1:] == [eos] else [*ids, eos]
            encoded.append([(ids, b"\0" + b"\1" * (len(ids) - 1))])
        else:
            mine = [next(turns) for _ in _replies(row)]
            encoded.append(_join((prompt, _close(reply, eos, end_of_turn)) for prompt, reply in mine))
    return encoded


def _replies(messages: Conversation) -> list[int]:
    """An assistant's greeting that opens a conversation answers nothing, and is only context."""
    return [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]


def _end_of_turn(tokenizer: Tokenizer) -> int | None:
    """The first special token that the template writes after a reply. It need not be the tokenizer's EOS."""
    chats = ([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}] for reply in "ab")
    one, other = (tokenizer.encode_chat(chat, add_generation_prompt=False) for chat in chats)
    found = None
    for token, same in zip(reversed(one), reversed(other), strict=False):
        if token != same:
            break
        if token == tokenizer.eos_id or not tokenizer.decode([token]):
            found = token
    return found


def _close(reply: list[int], eos: int, end_of_turn: int | None) -> list[int]:
    """End a reply on the token that stops generation. What a template writes after that is never generated."""
    if end_of_turn is not None and end_of_turn in reply:
        return reply[: len(reply) - reply[::-1].index(end_of_turn)]
    return [*reply, eos if end_of_turn is None else end_of_turn]


def _join(turns: Iterable[tuple[list[int], list[int]]]) -> list[_Encoded]:
    """One example, as long as each prompt goes on from the turn before. If the past is rewritten, another starts."""
    examples: list[_Encoded] = []
    for prompt, reply in turns:
        targets = b""
        if examples and prompt[: len(examples[-1][0])] == examples[-1][0]:
            _, targets = examples.pop()
        targets = targets.ljust(len(prompt), b"\0") + b"\1" * len(reply)
        examples.append((prompt + reply, b"\0" + targets[1:]))
    return examples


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

_SYSTEM_INTO_USER = r"""
{%- if messages | length > 1 and messages[0].role == 'system' %}
    {%- set content = messages[0].content + '\n\n' + messages[1].content %}
    {%- set messages = [{'role': messages[1].role, 'content': content}] + messages[2:] | list %}
{%- endif %}
"""


def choose_template(rows: Rows, tokenizer: Tokenizer) -> str:
    """The model's own template, an instruction format if it has none, or no format at all for plain text."""
    bos = "{{ bos_token }}" if tokenizer.encode("")[:1] == [tokenizer.bos_id] else ""
    conversations = [row for row in rows if not isinstance(row, str)]
    if not conversations:
        return bos + _PLAIN_TEXT
    if not tokenizer.chat_template:
        return bos + _INSTRUCTIONS
    if any(messages[0]["role"] == "system" for messages in conversations) and not _takes_system_message(tokenizer):
        return _SYSTEM_INTO_USER + tokenizer.chat_template
    return tokenizer.chat_template


def _takes_system_message(tokenizer: Tokenizer) -> bool:
    """Some templates refuse one, and some leave it out without a word."""
    question = {"role": "user", "content": "Hello"}
    try:
        one, other = (tokenizer.encode_chat([{"role": "system", "content": text}, question]) for text in "ab")
    except LitModelError:
        return False
    return one != other
