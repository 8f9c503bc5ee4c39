"""Rows -> tokens, and which of them the loss falls on."""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np
from rich.console import Console
from rich.progress import track

from litmodel.errors import LitModelError
from litmodel.tokenizer import Tokenizer
from litmodel.train.data.examples import Examples
from litmodel.train.data.records import place
from litmodel.train.data.rows import Messages, Row, Rows

_Example = tuple[list[int], bytes]  # ids, and for each a byte that is 1 on a target

_BATCH_CHARACTERS = 100_000
_ROWS_WORTH_A_BAR = 5_000


def encode_rows(rows: Rows, tokenizer: Tokenizer, max_seq_length: int) -> Examples:
    """Tokenise rows with the tokenizer's chat template, and cut them to `max_seq_length`."""
    ids, is_target, bounds, row_indices = array("i"), bytearray(), array("q", [0]), array("q")
    n_cut = n_dropped = 0
    console = Console(stderr=True)
    quiet = len(rows) < _ROWS_WORTH_A_BAR or not console.is_terminal
    encoded = track(_encode(rows, tokenizer), "Tokenising", len(rows), console=console, transient=True, disable=quiet)
    for index, examples in enumerate(encoded):
        n_before = len(row_indices)
        for tokens, targets in examples:
            if length := targets.rfind(1, 0, max_seq_length) + 1:  # what follows the last target teaches nothing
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


def _encode(rows: Rows, tokenizer: Tokenizer) -> Iterator[list[_Example]]:
    """The examples of each row."""
    if tokenizer.eos_id is None:
        raise LitModelError("The tokenizer has no eos_token to end a row with. Set one in tokenizer_config.json.")
    has_chat = any(not isinstance(row.content, str) for row in rows)
    end_of_turn = _end_of_turn(tokenizer) if has_chat else None
    for batch in _batches(rows):
        try:
            yield from _encode_batch(batch, tokenizer, tokenizer.eos_id, end_of_turn)
        except LitModelError:
            for row in batch:  # find the one that the template refuses
                try:
                    _encode_batch([row], tokenizer, tokenizer.eos_id, end_of_turn)
                except LitModelError as error:
                    raise LitModelError(f"{place(rows.path, row.line)}: {error}") from error
            raise


def _batches(rows: Rows) -> Iterator[list[Row]]:
    """Batches of about equal work, so that long rows need no more memory than short ones."""
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        if isinstance(row.content, str):
            size += len(row.content)
        else:  # every turn is encoded with all that came before it
            size += len(row.content) * sum(len(message["content"]) + 20 for message in row.content)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _encode_batch(batch: list[Row], tokenizer: Tokenizer, eos: int, end_of_turn: int | None) -> list[list[_Example]]:
    texts = iter(tokenizer.encode_batch([row.content for row in batch if isinstance(row.content, str)]))
    chats = [row.content for row in batch if not isinstance(row.content, str)]
    turns = iter(tokenizer.encode_turns([chat[: i + 1] for chat in chats for i in _replies(chat)]))
    encoded = []
    for row in batch:
        if isinstance(row.content, str):
            ids = next(texts)
            ids = ids if ids[-1:] == [eos] else [*ids, eos]
            encoded.append([(ids, b"\0" + b"\1" * (len(ids) - 1))])
        else:
            mine = [next(turns) for _ in _replies(row.content)]
            encoded.append(_join((prompt, _close(reply, eos, end_of_turn)) for prompt, reply in mine))
    return encoded


def _replies(messages: Messages) -> list[int]:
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


def _join(turns: Iterable[tuple[list[int], list[int]]]) -> list[_Example]:
    """One example, as long as each prompt goes on from the turn before. If the past is rewritten, another starts."""
    examples: list[_Example] = []
    for prompt, reply in turns:
        targets = b""
        if examples and prompt[: len(examples[-1][0])] == examples[-1][0]:
            _, targets = examples.pop()
        targets = targets.ljust(len(prompt), b"\0") + b"\1" * len(reply)
        examples.append((prompt + reply, b"\0" + targets[1:]))
    return examples
