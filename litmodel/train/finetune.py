"""Finetuning, from the settings to a saved result: read the data, load the model, and hand both to the trainer."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from litmodel.checkpoint.hub import check_not_swapped
from litmodel.checkpoint.load import Checkpoint
from litmodel.data.examples import Examples, choose_template, encode_rows
from litmodel.data.rows import EXAMPLE_FILE, Rows
from litmodel.devices import Placement
from litmodel.errors import LitModelError
from litmodel.methods import builder
from litmodel.model import GPT
from litmodel.tokenizer import Tokenizer
from litmodel.train.batches import Schedule, shuffled
from litmodel.train.distributed import launched, make_fabric
from litmodel.train.logging import say
from litmodel.train.objectives import sft
from litmodel.train.settings import DataArgs, RunArgs, n_held_out
from litmodel.train.state import OutDir, absolute
from litmodel.train.trainer import Trainer, load_for_training

_LEARNING_RATES = {"lora": 5e-4, "adapter": 2e-2, "adapter_v2": 1e-3, "full": 5e-5}


def finetune(
    source: str,
    *,
    method: str,
    settings: dict[str, Any],
    data: DataArgs,
    run: RunArgs,
    quantize: str | None = None,
    revision: str | None = None,
) -> Path:
    """Train `method` ("full", or one of methods.py, with its `settings`), and return the folder of the result."""
    # Everything that can be wrong with the request comes out before the weights are fetched or a file is moved.
    check_not_swapped(source, quantize)
    run = replace(run, out_dir=run.out_dir or f"out/finetune_{method}")
    if quantize and run.strategy == "fsdp":
        raise LitModelError("Quantised weights cannot be sharded. Use --strategy ddp with --quantize.")
    fabric, dtype = make_fabric(run)
    base = Checkpoint.open(source, revision)
    build = GPT if method == "full" else builder(method, settings)
    with torch.device("meta"):  # a model with no memory, only to have the settings checked
        build(base.config)
    tokenizer = Tokenizer(base.folder)
    vocab_size = base.config.vocab_size
    if data.add_tokens:
        tokenizer.add_tokens(data.add_tokens)
        vocab_size = max(vocab_size, tokenizer.vocab_size)  # many models have spare rows
    train, val = _examples(data, run, tokenizer, base.config.block_size)
    schedule = Schedule(run, len(train), _LEARNING_RATES.get(method, 1e-3))

    files = replace(data, data=absolute(data.data), val_data=absolute(data.val_data))
    chosen = {"model": absolute(source), **settings} | ({} if method == "full" else {"quantize": quantize})
    identity = {"method": method, **chosen, "add_tokens": data.add_tokens, "data": train.fingerprint()}
    options = chosen | {"revision": revision} | asdict(files)
    out = OutDir(run, schedule, base, tokenizer, identity=identity, settings=options)
    if out.is_finished:
        return out.final

    def load(placement: Placement) -> GPT:
        weight_dtype = torch.float32 if method == "full" else dtype  # whatever is trained is in fp32
        return base.load(placement, weight_dtype, build, quantize=quantize, vocab_size=vocab_size)

    with launched(fabric):
        for_new_tokens = ("wte.weight", "lm_head.weight") if data.add_tokens else ()
        model = load_for_training(load, fabric, run, also_trained=for_new_tokens)
        Trainer(fabric, model, sft, run).fit(train, [val[i] for i in range(len(val))], schedule, out)
    return out.final


def _examples(data: DataArgs, run: RunArgs, tokenizer: Tokenizer, context: int) -> tuple[Examples, Examples]:
    """The training and validation rows as tokens. Sets the tokenizer's template to the one that they are in."""
    limit = run.train.max_seq_length or min(2048, context)
    if limit > context:
        raise LitModelError(f"train.max_seq_length is {limit}, but the model's context holds {context} tokens.")

    def encode(path: str | Path, sets_template: bool) -> Examples:
        rows = Rows(path, data.columns)
        if sets_template:
            tokenizer.chat_template = choose_template(rows, tokenizer)
        examples = encode_rows(rows, tokenizer, limit)
        losses = f"{examples.n_cut:,} cut to {limit:,} tokens, {examples.n_dropped:,} dropped with nothing to learn"
        say(f"{Path(path).name}: {len(rows):,} rows, {examples.n_tokens:,} tokens; {losses}")
        return examples

    examples = encode(EXAMPLE_FILE if data.data is None else data.data, sets_template=True)
    if data.val_data is not None:
        return examples, encode(data.val_data, sets_template=False)
    rows = np.unique(examples.row_indices)  # by rows, as the turns of one conversation may be several examples
    n = len(rows)
    held = n_held_out(n, data.val_fraction, by_default=min(200, round(n / 10)))
    say(f"Holding out {held:,} for validation" if held else "No rows are held out, so there is no validation")
    order = shuffled(n, run.seed, epoch=2**32)  # no run reaches that epoch, so this order is unrelated to training's
    is_held = np.isin(examples.row_indices, rows[order[:held]])
    return examples.subset(np.flatnonzero(~is_held)), examples.subset(np.flatnonzero(is_held))
