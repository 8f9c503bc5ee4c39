"""Finetuning, from the settings to a saved result: read the data, load the model, and hand both to the trainer."""

import hashlib
import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from litmodel.checkpoint import unmerged
from litmodel.checkpoint.adapters import open_model, use_class
from litmodel.checkpoint.elsewhere import lines_for_transformers
from litmodel.checkpoint.hub import check_not_swapped
from litmodel.data.records import json_line
from litmodel.devices import Placement, reads_narrow_weights
from litmodel.engine.frontend import Frontend
from litmodel.errors import LitModelError
from litmodel.files import load_functions, name_of
from litmodel.methods import builder
from litmodel.model import GPT
from litmodel.model_class import ModelClass
from litmodel.scoring.rewards import Rewards
from litmodel.scoring.task import find_metrics
from litmodel.tokenizer import Tokenizer, open_chat_template
from litmodel.train import inputs, preview
from litmodel.train.batches import Schedule
from litmodel.train.card import Card
from litmodel.train.distributed import launched, make_fabric, say, shard_like
from litmodel.train.dpo import DPO
from litmodel.train.grpo import GRPO
from litmodel.train.metric import Metric, check_validation
from litmodel.train.objectives import SFT, UserLoss
from litmodel.train.out_dir import OutDir, absolute, state_to_resume
from litmodel.train.rehearsal import rehearse
from litmodel.train.settings import DataArgs, ObjectiveArgs, RunArgs
from litmodel.train.stopping import settings_for_untrained
from litmodel.train.trainer import Trainer, frozen_copy, load_for_training
from litmodel.train.user_code import class_for_run, class_options, reference_to

_LEARNING_RATES = {"lora": 5e-4, "adapter": 2e-2, "adapter_v2": 1e-3, "full": 5e-5}  # dpo and grpo take a tenth


def finetune(
    source: str,
    *,
    method: str,
    settings: dict[str, Any],
    data: DataArgs,
    objective: ObjectiveArgs,
    run: RunArgs,
    quantize: str | None = None,
    revision: str | None = None,
    dry_run: bool = False,
    model_class: type[GPT] | str | None = None,
    model_config: dict[str, Any] | None = None,
) -> Path | None:
    """Train `method` ("full", or one of methods.py, with its `settings`), and return the folder of the result.

    `source` is a model, or an adapter to go on from. A dry run only shows the examples, and returns None.
    """
    # Whatever is wrong with the request or the data comes out before the weights are fetched or a file is moved.
    check_not_swapped(source, quantize)
    run = replace(run, out_dir=run.out_dir or f"out/finetune_{method}")
    if method == "full" and quantize not in (None, "none"):
        raise LitModelError("Quantised weights cannot be trained. Leave out quantize, or train an adapter.")
    metrics = find_metrics([] if run.eval.metric is None else [run.eval.metric], "eval.metric")
    if any(map(callable, metrics)):
        run = replace(run, eval=replace(run.eval, metric=reference_to(run.eval.metric)))  # for settings.yaml
    fabric, dtype = make_fabric(run)
    own = None if model_class is None else ModelClass.find(model_class)
    base, adapter = use_class(*open_model(source, revision=revision, quantize=quantize), own, model_config)
    base = replace(base, quantize_head=False)  # its rows may have to be trained
    if run.strategy == "fsdp":
        _check_can_shard(objective, base.quantize_mode, run)
    if adapter:
        unmerged.check_method(adapter, method)
    elif method != "full":
        with torch.device("meta"):  # a model with no memory, only to have the settings checked
            builder(method, settings, base.model_class)(base.config)
    resumed = state_to_resume(run)
    first_values = base.model_class.values if base.model_class else None
    base = class_for_run(base, run, resumed, is_saved=bool(base.class_record or (adapter and adapter.class_record)))

    # The reference model has a class's tensors as they were at step 0. The checkpoint's go in once it is made.
    resumed_values = None
    if resumed and base.model_class and objective.objective != "sft":
        resumed_values = base.model_class.values
        base = replace(base, model_class=replace(base.model_class, values=first_values))

    # Read the data, and plan the steps.
    template = None if data.chat_template is None else open_chat_template(data.chat_template)
    tokenizer = inputs.choose_tokenizer(adapter or base, resumed, template, data.add_tokens)
    max_length = inputs.max_length(run.train.max_seq_length, base.config.block_size, resumed)
    run = replace(run, train=replace(run.train, max_seq_length=max_length))  # so that it is saved with the run
    train, val = inputs.read_splits(data, objective.objective, tokenizer, max_length, run.seed)
    lr = _LEARNING_RATES.get(method, 1e-3) / (1 if objective.objective == "sft" else 10)
    schedule = Schedule(run, len(train.dataset), lr)
    rehearse(run, schedule, fabric.device)
    loss_fns = [objective.loss_fn] if objective.loss_fn else []
    functions = load_functions(objective.rewards or loss_fns, "reward or loss_fn")
    columns = list(dict.fromkeys([*train.rows.reward_columns, *val.rows.reward_columns]))
    rewards = Rewards(functions if objective.rewards else [], columns, schedule.steps, "reward")
    check_validation(run.eval, len(val.examples))
    metric = None
    if metrics:
        reply_length = max(run.eval.max_new_tokens, objective.max_new_tokens if objective.rewards else 1)
        metric = Metric(metrics[0], val, tokenizer, base.config.block_size, reply_length, schedule.steps)

    # `start` is what training starts from: the method's settings, the vocabulary's size, and any adapter's weights.
    if not adapter:
        n_rows = max(base.config.vocab_size, tokenizer.vocab_size if data.add_tokens else 0)  # many have spare rows
        start = unmerged.Start(settings, n_rows, trains_vocabulary=bool(data.add_tokens))
        _check_ids([train, val], tokenizer, start.vocab_size)
    if dry_run:
        preview.show(train.examples, objective.objective, tokenizer, schedule)
        return None
    if adapter:
        start = unmerged.start_from(adapter, method, settings, trains_vocabulary=bool(data.add_tokens))
        if data.add_tokens and tokenizer.vocab_size > start.vocab_size:
            raise LitModelError(f"The vocabulary of {source} cannot grow. Merge it first, or leave out --add_tokens.")
        _check_ids([train, val], tokenizer, start.vocab_size)
        if not resumed or resumed_values:
            base = replace(adapter, base=base).trained_base()
        say(f"Going on from {source}")

    # Two records are saved with the run. `options` are the flags that repeat it; `identity` is what --resume checks.
    chosen = {"model": absolute(source), **start.settings} | ({} if method == "full" else {"quantize": base.quantize})
    options = chosen | {"revision": revision} | _data_options(data) | _objective_options(objective)
    options |= class_options(model_class, base)
    if method != "full" and not start.trains_vocabulary:  # a base model may need to learn its chat markers
        may_choose = method == "lora" and settings.get("lora_tokens") is None
        if resumed and may_choose:
            start.settings["lora_tokens"] = resumed.identity.get("lora_tokens")
        elif not resumed:
            start.settings |= settings_for_untrained(train.examples, tokenizer, base, start.settings, may_choose)
    base = base.pinned()  # now, as its folder may be reused before the result is saved
    identity = {"method": method, **chosen, **start.settings, "add_tokens": data.add_tokens, "weights": base.digest()}
    identity |= {"chat_template": template and hashlib.sha256(template.encode()).hexdigest()}
    identity |= {"sys_prompt": data.sys_prompt}
    identity |= {} if method == "full" else {"quantize": base.quantize_mode}  # "none" and no flag may mean the same
    identity |= _objective_identity(objective, functions) | {"data": train.fingerprint()}
    identity |= {"mixed_by_default": resumed.identity.get("mixed_by_default", True) if resumed else True}

    def load(placement: Placement) -> GPT:
        build = None if method == "full" else builder(method, start.settings, base.model_class)
        weight_dtype = torch.float32 if method == "full" else dtype  # whatever is trained is in fp32
        needs_plain = method == "full" or run.strategy == "fsdp"  # quantised weights are neither trained nor sharded
        from_start: dict[str, Any] = {"vocab_size": start.vocab_size, "updates": start.updates}
        as_stored = not needs_plain and reads_narrow_weights(run.kernels, fabric.device)
        return base.load(placement, weight_dtype, build, dequantize=needs_plain, as_stored=as_stored, **from_start)

    def make_objective(model: GPT) -> SFT:
        if objective.objective == "sft":
            return UserLoss(*functions) if functions else SFT()
        reference = frozen_copy(model) if objective.objective == "dpo" or objective.beta else None
        if base.model_class and resumed_values:
            base.model_class.start(model, resumed_values)
        if objective.objective == "dpo":
            assert reference
            return DPO(reference, objective.beta or 0)
        frontend = Frontend(model, tokenizer)
        frontend.max_seq_length = max_length
        return GRPO(fabric, frontend, reference, rewards, objective, run.seed, base.model_class)

    # The model card, and the rows that were held out.
    shown = {"method": method} | _objective_identity(objective, functions) | start.settings
    shown |= {"quantize": base.quantize_mode, "add_tokens": data.add_tokens, "sys_prompt": data.sys_prompt}
    shown |= {"from the adapter": adapter and Path(source).name}
    splits = {"Training": train.summary()} | ({"Validation": val.summary()} if len(val.examples) else {})
    main_metric, metric_name = "reward" if objective.rewards else "loss", metric.name if metric else None
    card = Card(base, run, schedule, shown, splits, dtype, start.vocab_size, main_metric, metric_name)
    held_out = "" if data.val_data is not None else "".join(json_line(record.as_dict()) for record in val.records)
    records: dict[str, Any] = {"identity": identity, "settings": options, "card": card, "held_out": held_out}
    records["validation"] = val.fingerprint() + (f" {metric.name} {metric.length}" if metric else "")

    # Load the model, and train it.
    with OutDir(run, schedule, base, tokenizer, resumed, **records) as out:
        if out.is_finished:
            say("That run has already finished.")
            return out.final
        with launched(fabric):
            model = load_for_training(load, fabric, run, start.also_trained)
            model.round_inputs &= bool(run.precision or identity["mixed_by_default"])  # a run goes on as it began
            start.fill(model, shard_like)
            val_rows = [val.dataset[index] for index in range(len(val.dataset))]
            Trainer(fabric, model, make_objective(model), run, schedule).fit(train.dataset, val_rows, out, metric)
    if lines := lines_for_transformers(out.final, base, dtype, start.vocab_size):
        say("\n    ".join(lines))
    return out.final


def _check_can_shard(objective: ObjectiveArgs, quantize: str | None, run: RunArgs) -> None:
    if run.eval.metric:
        raise LitModelError("eval.metric needs the whole model in each process, to generate. Use --strategy ddp.")
    if quantize:
        raise LitModelError("Quantised weights cannot be sharded. Use --strategy ddp with --quantize.")
    if objective.objective != "sft":
        raise LitModelError(f"{objective.objective} needs the whole model in each process. Use --strategy ddp.")


def _data_options(data: DataArgs) -> dict[str, Any]:
    """With absolute paths, so that they hold from any folder."""
    template = data.chat_template if data.chat_template == "chatml" else absolute(data.chat_template)
    return vars(data) | {"data": absolute(data.data), "val_data": absolute(data.val_data), "chat_template": template}


def _objective_identity(objective: ObjectiveArgs, functions: list[Any]) -> dict[str, Any]:
    settings = {name: getattr(objective, name) for name in objective.in_use()}
    names = ", ".join(map(name_of, functions)) or None
    return settings | {"reward" if objective.rewards else "loss_fn": names}


def _objective_options(objective: ObjectiveArgs) -> dict[str, Any]:
    loss_fn = reference_to(objective.loss_fn) if objective.loss_fn else None
    return vars(objective) | {"loss_fn": loss_fn, "reward": [reference_to(each) for each in objective.rewards] or None}


def _check_ids(splits: list[inputs.Split], tokenizer: Tokenizer, vocab_size: int) -> None:
    if (token := max(max(split.examples.distinct_tokens()) for split in splits)) >= vocab_size:
        name = tokenizer.decode([token], skip_special_tokens=False)
        raise LitModelError(
            f"The examples hold the token {name!r}, whose id is {token}, but the model has only {vocab_size} rows. "
            f"--add_tokens {shlex.quote(json.dumps([name]))} gives it one."
        )
