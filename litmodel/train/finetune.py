"""Finetuning, from the settings to a saved result: read the data, load the model, and hand both to the trainer."""

import hashlib
import json
import shlex
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

from litmodel.checkpoint.adapters import Adapter, open_model
from litmodel.checkpoint.hf_config import GenerationDefaults
from litmodel.checkpoint.hub import check_not_swapped
from litmodel.checkpoint.load import Checkpoint
from litmodel.data.examples import Examples, choose_template, encode_rows, note_unused_fields
from litmodel.data.rows import EXAMPLE_FILE, Rows
from litmodel.devices import Placement
from litmodel.errors import LitModelError
from litmodel.methods import builder
from litmodel.model import GPT
from litmodel.tokenizer import Tokenizer, open_chat_template
from litmodel.train import from_adapter, preview
from litmodel.train.batches import Schedule, shuffled
from litmodel.train.distributed import launched, make_fabric
from litmodel.train.from_adapter import Start
from litmodel.train.logging import say
from litmodel.train.objectives import sft
from litmodel.train.out_dir import OutDir, absolute, state_to_resume
from litmodel.train.settings import DataArgs, RunArgs, n_held_out
from litmodel.train.state import SavedState
from litmodel.train.stopping import settings_for_untrained, stop_on_end_of_turn
from litmodel.train.trainer import Trainer, load_for_training

_VOCABULARY = ("wte.weight", "lm_head.weight", "lm_head.bias")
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
    dry_run: bool = False,
) -> Path | None:
    """Train `method` ("full", or one of methods.py, with its `settings`), and return the folder of the result.

    `source` is a model, or an adapter to go on from. A dry run only shows the examples, and returns None.
    """
    # Whatever is wrong with the request or the data comes out before the weights are fetched or a file is moved.
    check_not_swapped(source, quantize)
    run = replace(run, out_dir=run.out_dir or f"out/finetune_{method}")
    if quantize and run.strategy == "fsdp":
        raise LitModelError("Quantised weights cannot be sharded. Use --strategy ddp with --quantize.")
    fabric, dtype = make_fabric(run)
    base, adapter = open_model(source, revision=revision)
    if adapter:
        from_adapter.check_method(adapter, method)
    elif method != "full":
        with torch.device("meta"):  # a model with no memory, only to have the settings checked
            builder(method, settings)(base.config)
    resumed = state_to_resume(run)
    template = None if data.chat_template is None else open_chat_template(data.chat_template)
    tokenizer = _tokenizer(adapter or base, resumed, template, data.add_tokens)
    train, val = _examples(data, run, tokenizer, base.config.block_size)
    schedule = Schedule(run, len(train), _LEARNING_RATES.get(method, 1e-3))
    if not adapter:
        n_rows = max(base.config.vocab_size, tokenizer.vocab_size if data.add_tokens else 0)  # many have spare rows
        start = Start(settings, n_rows, trains_vocabulary=bool(data.add_tokens))
        _check_ids([train, val], tokenizer, start.vocab_size)
    if dry_run:
        preview.show(train, tokenizer, schedule)
        return None

    if adapter:
        start = from_adapter.start_from(adapter, method, settings, trains_vocabulary=bool(data.add_tokens))
        if data.add_tokens and tokenizer.vocab_size > start.vocab_size:
            raise LitModelError(f"The vocabulary of {source} cannot grow. Merge it first, or leave out --add_tokens.")
        _check_ids([train, val], tokenizer, start.vocab_size)
        say(f"Going on from {source}")
    chosen = {"model": absolute(source), **start.settings} | ({} if method == "full" else {"quantize": quantize})
    files = replace(data, data=absolute(data.data), val_data=absolute(data.val_data))
    files.chat_template = data.chat_template if data.chat_template == "chatml" else absolute(data.chat_template)
    options = chosen | {"revision": revision} | asdict(files)
    if method != "full" and not start.trains_vocabulary:
        may_choose = method == "lora" and settings.get("lora_tokens") is None
        if resumed and may_choose:
            start.settings["lora_tokens"] = resumed.content["identity"].get("lora_tokens")
        elif not resumed:
            start.settings |= settings_for_untrained(train, tokenizer, base, start.settings, may_choose)
    identity = {"method": method, **chosen, **start.settings, "add_tokens": data.add_tokens, "weights": base.digest()}
    identity |= {"chat_template": template and hashlib.sha256(template.encode()).hexdigest()}
    identity |= {"data": train.fingerprint()}

    def load(placement: Placement) -> GPT:
        build = GPT if method == "full" else builder(method, start.settings)
        weight_dtype = torch.float32 if method == "full" else dtype  # whatever is trained is in fp32
        return base.load(
            placement, weight_dtype, build, quantize=quantize, vocab_size=start.vocab_size, updates=start.updates
        )

    with OutDir(run, schedule, base, tokenizer, resumed, identity=identity, settings=options) as out:
        if out.is_finished:
            say("That run has already finished.")
            return out.final
        with launched(fabric):
            model = load_for_training(load, fabric, run, also_trained=_VOCABULARY if start.trains_vocabulary else ())
            start.fill(model)
            Trainer(fabric, model, sft, run).fit(train, [val[i] for i in range(len(val))], schedule, out)
    return out.final


def _tokenizer(
    start: Checkpoint | Adapter, resumed: SavedState | None, template: str | None, add_tokens: list[str] | None
) -> Tokenizer:
    """A run that resumes keeps the tokenizer, the template and the date that it began with."""
    if resumed:
        stop_ids = GenerationDefaults.read(resumed.folder, {}).eos_ids | start.generation_defaults().eos_ids
        tokenizer = Tokenizer(resumed.folder, stop_ids)
    else:
        tokenizer = start.tokenizer() or Tokenizer(start.folder)  # the second says what is missing
        tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.now = (resumed and resumed.started) or datetime.now()
    if add_tokens:
        tokenizer.add_tokens(add_tokens)
    return tokenizer


def _check_ids(examples: list[Examples], tokenizer: Tokenizer, vocab_size: int) -> None:
    if (token := max(max(each.distinct_tokens()) for each in examples)) >= vocab_size:
        name = tokenizer.decode([token], skip_special_tokens=False)
        raise LitModelError(
            f"The examples hold the token {name!r}, whose id is {token}, but the model has only {vocab_size} rows. "
            f"--add_tokens {shlex.quote(json.dumps([name]))} gives it one."
        )


def _examples(data: DataArgs, run: RunArgs, tokenizer: Tokenizer, context: int) -> tuple[Examples, Examples]:
    """The training and validation rows as tokens. Sets the tokenizer's template and stop token to those of the rows."""
    limit = run.train.max_seq_length or min(2048, context)
    if limit > context:
        raise LitModelError(f"train.max_seq_length is {limit}, but the model's context holds {context} tokens.")

    def encode(name: str | Path, sets_template: bool) -> Examples:
        rows = Rows(name, data.columns, data.encoding)
        if sets_template:
            is_chat = not all(isinstance(row, str) for row in rows)
            if tokenizer.chat_template and not is_chat:
                say("The rows are plain text. Give `generate` --raw true, to have the result continue a text")
            tokenizer.chat_template = choose_template(rows, tokenizer)
            if is_chat:
                stop_on_end_of_turn(tokenizer)
        note_unused_fields(rows, tokenizer.chat_format.template)
        examples = encode_rows(rows, tokenizer, limit)
        losses = f"{examples.n_cut:,} cut to {limit:,} tokens, {examples.n_dropped:,} dropped with nothing to learn"
        files = f" in {len(rows.sources):,} files" if len(rows.sources) > 1 else ""
        say(f"{Path(name).name}: {len(rows):,} rows{files}, {examples.n_tokens:,} tokens; {losses}")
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
