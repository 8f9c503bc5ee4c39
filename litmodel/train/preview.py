"""--dry_run: a few examples as the model will see them."""

from itertools import groupby

import numpy as np
from rich.console import Console
from rich.text import Text

from litmodel.data.examples import Examples
from litmodel.logprobs import Example
from litmodel.tokenizer import Tokenizer
from litmodel.train.batches import Schedule

_N_SHOWN = 3
_MOST_CHARACTERS = 1500  # of one stretch of text; the middle of a longer one is left out


def show(train: Examples, objective: str, tokenizer: Tokenizer, schedule: Schedule) -> None:
    """The first examples and the longest, and then the lengths of all."""
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    if objective == "grpo":
        console.print("The model will sample replies to prompts such as these.")
    else:
        console.print(Text.assemble("The loss falls on what is ", _learned("marked like this"), "."))
    lengths = train.lengths
    for index in dict.fromkeys([*range(min(_N_SHOWN - 1, len(train))), int(lengths.argmax())]):
        ids, is_target = example = train[index]
        side = (", chosen", ", rejected")[index % 2] if objective == "dpo" else ""
        learned = "" if objective == "grpo" else f", {is_target.sum():,} learned"
        console.print(f"\nRow {train.row_indices[index] + 1:,}{side}: {len(ids):,} tokens{learned}", style="bold")
        console.print(_highlighted(example, tokenizer))

    n_targets = sum(int(train[index][1].sum()) for index in range(len(train)))
    shortest, median, high, longest = np.percentile(lengths, [0, 50, 95, 100], method="nearest")
    console.print(f"\nExamples to train on: {len(train):,}, with {train.n_tokens:,} tokens, {n_targets:,} learned")
    console.print(f"Lengths: shortest {shortest:,}, median {median:,}, 95% up to {high:,}, longest {longest:,}")
    console.print(f"The run would take {schedule.steps:,} steps of {schedule.batch_size} rows")


def _highlighted(example: Example, tokenizer: Tokenizer) -> Text:
    ids, is_target = example
    text, start = Text(), 0
    for learned, run in groupby(is_target):
        end = start + len(list(run))
        # It is decoded after the token before it, or some tokenizers would drop its leading space.
        before, both = (tokenizer.decode(ids[max(0, start - 1) : to], skip_special_tokens=False) for to in (start, end))
        piece = both.removeprefix(before)
        if (n_hidden := len(piece) - _MOST_CHARACTERS) > 100:
            half = _MOST_CHARACTERS // 2
            piece = f"{piece[:half]} [... {n_hidden:,} more characters ...] {piece[-half:]}"
        text.append(_learned(piece) if learned else piece)
        start = end
    return text


def _learned(text: str) -> Text:
    """In colour, and between marks that show in a file too."""
    return Text(f"«{text}»", style="bold green")
