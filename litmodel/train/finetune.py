"""Finetuning, from the settings to a saved result: read the data, load the model, and hand both to the loop."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.methods import builder
from litmodel.checkpoint.mixups import check_not_swapped
from litmodel.errors import LitModelError
from litmodel.model import GPT
from litmodel.tokenizer import Tokenizer
from litmodel.train.data import EXAMPLE_FILE, Examples, choose_template, encode_rows, read_rows
from litmodel.train.display import say
from litmodel.train.fabric import make_fabric
from litmodel.train.schedule import shuffled
from litmodel.train.settings import DataArgs, Run
from litmodel.train.task import Task, absolute, train

_LEARNING_RATES = {"lora": 5e-4, "adapter": 2e-2, "adapter_v2": 1e-3, "full": 5e-5}


def finetune(
    source: str,
    *,
    method: str,
    settings: dict[str, Any],
    data: DataArgs,
    run: Run,
    quantize: str | None = None,
    revision: str | None = None,
) -> Path:
    """Train `method` ("full", or a key of `METHODS`, with its `settings`), and return the folder of the result."""
    # Everything that can be wrong with the request comes out before the weights are fetched or a file is moved.
    check_not_swapped(source, quantize)
    run = replace(run, out_dir=run.out_dir or f"out/finetune_{method}")
    if quantize and run.strategy == "fsdp":
        raise LitModelError("Quantised weights cannot be sharded. Use --strategy ddp with --quantize.")
    fabric, dtype = make_fabric(run)
    base = Checkpoint.open(source, revision)
    build = GPT if method == "full" else builder(method, settings)
    with torch.device("meta"):
        build(base.config)
    tokenizer = Tokenizer(base.folder)
    vocab_size = base.config.vocab_size
    if data.add_tokens:
        tokenizer.add_tokens(data.add_tokens)
        vocab_size = max(vocab_size, tokenizer.vocab_size)  # many models have spare rows
    examples, held_out = _examples(data, run, tokenizer, base.config.block_size)

    files = replace(data, data=absolute(data.data), val_data=absolute(data.val_data))
    model = {"model": absolute(source), **settings} | ({} if method == "full" else {"quantize": quantize})
    stored_as = torch.float32 if method == "full" else dtype
    task = Task(
        base=base,
        tokenizer=tokenizer,
        load=lambda placement: base.load(placement, stored_as, build, quantize=quantize, vocab_size=vocab_size),
        train=examples,
        val=held_out,
        default_lr=_LEARNING_RATES.get(method, 1e-3),
        identity={"method": method, **model, "add_tokens": data.add_tokens, "data": examples.fingerprint()},
        settings=model | {"revision": revision} | asdict(files),
        also_trained=("wte.weight", "lm_head.weight") if data.add_tokens else (),
    )
    return train(task, run, fabric, dtype)


def _examples(data: DataArgs, run: Run, tokenizer: Tokenizer, context: int) -> tuple[Examples, Examples]:
    """The training and validation rows as tokens. Sets the tokenizer's template to the one that they are in."""
    limit = run.train.max_seq_length or min(2048, context)
    if limit > context:
        raise LitModelError(f"train.max_seq_length is {limit}, but the model's context holds {context} tokens.")

    def encode(path: str | Path, sets_template: bool) -> Examples:
        rows = read_rows(path, data.columns)
        if sets_template:
            tokenizer.chat_template = choose_template(rows, tokenizer)
        examples = encode_rows(rows, tokenizer, limit)
        losses = f"{examples.n_cut:,} cut to {limit:,} tokens, {examples.n_dropped:,} dropped with nothing to learn"
        say(f"{Path(path).name}: {len(rows):,} rows, {examples.n_tokens:,} tokens; {losses}")
        return examples

    examples = encode(EXAMPLE_FILE if data.data is None else data.data, True)
    if data.val_data is not None:
        return examples, encode(data.val_data, False)
    rows = np.unique(examples.row_indices)  # by rows, as the turns of one conversation may be several examples
    n = len(rows)
    held = min(200, round(n / 10)) if data.val_fraction is None else round(n * data.val_fraction)
    held = min(max(held, data.val_fraction != 0), n - 1)
    say(f"Holding out {held:,} for validation" if held else "No rows are held out, so there is no validation")
    is_held = np.isin(examples.row_indices, rows[shuffled(n, run.seed, 2**32)[:held]])  # an epoch that none reaches
    return examples.subset(np.flatnonzero(~is_held)), examples.subset(np.flatnonzero(is_held))
