"""Finetuning, from the settings to a saved result: read the data, load the model, and hand both to the loop."""

import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.methods import builder
from litmodel.checkpoint.mixups import check_not_swapped
from litmodel.checkpoint.save import save_result
from litmodel.completion import Transcript
from litmodel.devices import explain_out_of_memory
from litmodel.errors import LitModelError
from litmodel.generate import generate
from litmodel.model import GPT
from litmodel.sampling import SamplingParams
from litmodel.tokenizer import Tokenizer
from litmodel.train.data import EXAMPLE_FILE, Examples, choose_template, encode_rows, read_rows
from litmodel.train.fabric import make_fabric, make_loggers
from litmodel.train.loop import Trainer
from litmodel.train.out_dir import OutDir
from litmodel.train.schedule import Schedule, shuffled
from litmodel.train.session import Session, state_to_resume
from litmodel.train.settings import DataArgs, Run

_LEARNING_RATES = {"lora": 5e-4, "adapter": 2e-2, "adapter_v2": 1e-3, "full": 5e-5}
_USE_LESS = (
    "These use less: --train.activation_checkpointing true, a lower --train.micro_batch_size or "
    "--train.max_seq_length, --precision bf16-true, --quantize int4."
)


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
    train, val = _examples(data, run, tokenizer, base.config.block_size)
    schedule = Schedule(run, len(train), _LEARNING_RATES.get(method, 1e-3))

    out = OutDir(str(run.out_dir))
    out.require_outside(base.folder)
    identity = {"model": _absolute(source), "method": method, **settings, "data": train.fingerprint(), "seed": run.seed}
    identity |= {"train.global_batch_size": schedule.batch_size, "quantize": quantize, "add_tokens": data.add_tokens}
    state = state_to_resume(out, identity, schedule.steps) if run.resume else None
    if state and len(state["losses"]) == schedule.steps and out.final.exists():
        _say("That run has already finished.")
        return out.final

    with explain_out_of_memory(_USE_LESS):
        torch.manual_seed(run.seed % 2**64)
        dtype = torch.float32 if method == "full" else dtype
        model = base.load(fabric.device, dtype, build, quantize=quantize, vocab_size=vocab_size)
        model.kernels = run.kernels
        start_training(model)
        if data.add_tokens:
            model.wte.weight.requires_grad = model.lm_head.weight.requires_grad = True
        trainer = Trainer(fabric, model, run.train)
        n_trained = sum(parameter.numel() for parameter in trainer.trained.values())
        _say(f"Training {n_trained:,} parameters: {schedule.steps} steps of {schedule.batch_size} rows")

        files = replace(data, data=_absolute(data.data), val_data=_absolute(data.val_data))
        saved = {"model": _absolute(source), "revision": revision} | asdict(files) | settings
        saved |= {} if method == "full" else {"quantize": quantize}
        out.start(saved | asdict(replace(run, resume=False)), resuming=state is not None)
        loggers, write = make_loggers(run.logger_name, out.logs), partial(save_result, model, base, tokenizer)
        val_rows = [val[i] for i in range(len(val))]
        session = Session(trainer, schedule, train.__getitem__, val_rows, out, loggers, write, identity)
        answer = partial(_answer, model, base, tokenizer, (val if len(val) else train), run.eval.max_new_tokens)
        if state:
            session.restore(state)
        else:
            answer("before")
        session.run()
        answer("after")
    return out.final


def start_training(model: GPT) -> None:
    """Give what a subclass added its starting values, and freeze all that it does not train."""
    for module in model.modules():
        if reset := getattr(module, "reset_adapter", None):
            reset()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(model.is_trainable(name))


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
        _say(f"{Path(path).name}: {len(rows):,} rows, {examples.n_tokens:,} tokens; {losses}")
        return examples

    examples = encode(EXAMPLE_FILE if data.data is None else data.data, True)
    if data.val_data is not None:
        return examples, encode(data.val_data, False)
    rows = np.unique(examples.row_indices)  # by rows, as the turns of one conversation may be several examples
    n = len(rows)
    held = min(200, round(n / 10)) if data.val_fraction is None else round(n * data.val_fraction)
    held = min(max(held, data.val_fraction != 0), n - 1)
    _say(f"Holding out {held:,} for validation" if held else "No rows are held out, so there is no validation")
    is_held = np.isin(examples.row_indices, rows[shuffled(n, run.seed, 2**32)[:held]])  # an epoch that none reaches
    return examples.subset(np.flatnonzero(~is_held)), examples.subset(np.flatnonzero(is_held))


def _answer(model: GPT, base: Checkpoint, tokenizer: Tokenizer, examples: Examples, length: int, when: str) -> None:
    """Show what the model makes of one row's prompt (or, in plain text, of its first few tokens)."""
    ids, is_target = examples[0]
    start = int(is_target.argmax())
    prompt = ids[: start if start > 1 else min(8, len(ids) - 1)].tolist()
    if length := min(length, model.config.block_size - len(prompt)):
        params = SamplingParams(max_new_tokens=length, temperature=0)
        eos_ids = base.generation_defaults().eos_ids | tokenizer.stop_ids
        text = "".join(Transcript(prompt, params, tokenizer, eos_ids).follow(generate(model.eval(), prompt, params)))
        shown = " ".join(tokenizer.decode(prompt).split())
        _say(f"\nPrompt: {shown if len(shown) < 110 else '... ' + shown[-105:]}\nAnswer {when}: {text.strip()}\n")


def _absolute(name: str | None) -> str | None:
    """A path that holds from any folder. A Hub id stays as it is."""
    return str(path.resolve()) if name and (path := Path(name).expanduser()).exists() else name


def _say(text: str) -> None:
    print(text, file=sys.stderr)
