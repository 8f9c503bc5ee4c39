"""What a finetuning run learns from: its tokenizer, and its rows as tokens, split for validation."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from litmodel.checkpoint.adapters import Adapter
from litmodel.checkpoint.hf_config import GenerationDefaults
from litmodel.checkpoint.load import Checkpoint
from litmodel.data.examples import Examples, Pairs, Prompts, choose_template, encode_rows, note_unused_fields
from litmodel.data.records import Record
from litmodel.data.rows import EXAMPLE_FILE, EXAMPLE_PAIRS, Rows
from litmodel.errors import LitModelError
from litmodel.tokenizer import Tokenizer
from litmodel.train.batches import PACK_TOKENS, Dataset, shuffled
from litmodel.train.distributed import say
from litmodel.train.settings import DataArgs, n_held_out
from litmodel.train.state import SavedState
from litmodel.train.stopping import stop_on_end_of_turn

_UNRECORDED_LIMIT = 2048  # releases that saved no max_seq_length with a run cut its rows here


@dataclass(frozen=True)
class Split:
    """The rows to train on, or those to validate on."""

    rows: Rows  # all those of the source
    examples: Examples

    @property
    def dataset(self) -> Dataset:
        """In the form that the objective takes."""
        if self.rows.objective == "grpo":
            return Prompts(self.examples, self.rows)
        return Pairs(self.examples) if self.rows.objective == "dpo" else self.examples

    @cached_property
    def records(self) -> list[Record]:
        """Its rows as the source has them, in that order."""
        return list(self.rows.records(set(self.examples.row_indices.tolist())).values())

    def summary(self) -> dict[str, Any]:
        """For the model card. It has no path, and nothing that a row says."""
        n_rows = len(np.unique(self.examples.row_indices))
        return {"source": Path(self.rows.name).name, "rows": n_rows, "tokens": self.examples.n_tokens}

    def fingerprint(self) -> str:
        return self.examples.fingerprint() + self.rows.fingerprint_of_columns()


def choose_tokenizer(
    start: Checkpoint | Adapter, resumed: SavedState | None, template: str | None, add_tokens: list[str] | None
) -> Tokenizer:
    """A run that resumes keeps the tokenizer, the template and the date that it began with."""
    if resumed:
        stop_ids = GenerationDefaults.read(resumed.folder, {}).eos_ids | start.generation_defaults().eos_ids
        tokenizer = Tokenizer(resumed.folder, stop_ids)
    else:
        tokenizer = start.tokenizer() or Tokenizer(start.folder)  # the second says what is missing
        tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.now = resumed.started if resumed else datetime.now()
    if add_tokens:
        tokenizer.add_tokens(add_tokens)
    return tokenizer


def max_length(asked: int | None, context: int, resumed: SavedState | None) -> int:
    """By default, only the model's context cuts a row. A run that resumes keeps the limit that it began with."""
    if asked is not None and asked > context:
        raise LitModelError(f"train.max_seq_length is {asked}, but the model's context holds {context} tokens.")
    if asked is None and resumed:
        return min(resumed.settings.get("train", {}).get("max_seq_length") or _UNRECORDED_LIMIT, context)
    return asked or context


def read_splits(data: DataArgs, objective: str, tokenizer: Tokenizer, limit: int, seed: int) -> tuple[Split, Split]:
    """Training and validation. Sets the tokenizer's template and stop token to those of the rows."""

    def encode(rows: Rows) -> Split:
        note_unused_fields(rows, tokenizer.chat_format.template)
        examples = encode_rows(rows, tokenizer, limit)
        losses = f"{examples.n_cut:,} cut to {limit:,} tokens, {examples.n_dropped:,} dropped with nothing to learn"
        files = f" in {len(rows.sources):,} files" if len(rows.sources) > 1 else ""
        say(f"{Path(rows.name).name}: {len(rows):,} rows{files}, {examples.n_tokens:,} tokens; {losses}")
        return Split(rows, examples)

    default = EXAMPLE_PAIRS if objective == "dpo" else EXAMPLE_FILE
    given = Rows(default if data.data is None else data.data, data.columns, data.encoding, objective)
    if tokenizer.chat_template and not given.conversations:
        say("The rows are plain text. Give `generate` --raw true, to have the result continue a text")
    if data.sys_prompt and not given.conversations:
        raise LitModelError(f"{given.name} has only plain text, so there is no place for sys_prompt. Leave it out.")
    tokenizer.chat_template = choose_template(given, tokenizer, data.sys_prompt)
    if data.sys_prompt is not None:
        tokenizer.chat_template = tokenizer.chat_format.with_sys_prompt(data.sys_prompt)
    if given.conversations:
        stop_on_end_of_turn(tokenizer)
    whole = encode(given)
    if (longest := int(whole.examples.lengths.max())) > 2 * PACK_TOKENS:
        say(
            f"The longest row has {longest:,} tokens, and its pass takes about {longest / PACK_TOKENS:.0f} times the "
            "usual memory. --train.activation_checkpointing needs less; --train.max_seq_length cuts rows"
        )
    if data.val_data is not None:
        return whole, encode(Rows(data.val_data, data.columns, data.encoding, objective))

    row_indices = whole.examples.row_indices
    rows = np.unique(row_indices)  # by rows, as the turns of one conversation may be several examples
    held = n_held_out(len(rows), data.val_fraction, by_default=min(200, round(len(rows) / 10)))
    say(f"Holding out {held:,} for validation" if held else "No rows are held out, so there is no validation")
    order = shuffled(len(rows), seed, epoch=2**32)  # no run reaches that epoch, so it is unrelated to training's order
    is_held = np.isin(row_indices, rows[order[:held]])
    train, val = (Split(whole.rows, whole.examples.subset(np.flatnonzero(chosen))) for chosen in (~is_held, is_held))
    return train, val
