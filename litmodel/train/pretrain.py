"""Pretraining, from the settings to a saved result: make or open the model, read the text, and hand both over."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import torch
from torch import nn

from litmodel.checkpoint.adapters import use_class
from litmodel.checkpoint.families import OWN, own_settings
from litmodel.checkpoint.hf_config import Settings
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import to_hf_configs
from litmodel.checkpoint.with_class import own_settings_in
from litmodel.config import Config, stock_fields
from litmodel.data.corpus import Corpus, Windows, find_files
from litmodel.devices import Placement
from litmodel.errors import LitModelError
from litmodel.files import write_json
from litmodel.logprobs import Example
from litmodel.model import GPT
from litmodel.model_class import ModelClass
from litmodel.tokenizer import Tokenizer
from litmodel.train.batches import Schedule
from litmodel.train.card import Card
from litmodel.train.distributed import launched, make_fabric, say
from litmodel.train.metric import check_validation
from litmodel.train.objectives import SFT
from litmodel.train.out_dir import OutDir, absolute, state_to_resume
from litmodel.train.rehearsal import rehearse
from litmodel.train.settings import RunArgs, TextArgs, n_held_out
from litmodel.train.trainer import Trainer, load_for_training
from litmodel.train.user_code import class_for_run, class_options

_USUAL_VAL_TOKENS, _MOST_VAL_TOKENS = 2**16, 2**22


def pretrain(
    source: str | None,
    *,
    shape: dict[str, Any],
    tokenizer: str | None,
    data: TextArgs,
    run: RunArgs,
    revision: str | None = None,
    model_class: type[GPT] | str | None = None,
    model_config: dict[str, Any] | None = None,
) -> Path:
    """Continue the model `source`, or start one of this `shape` (Config's fields). Returns the result's folder."""
    if source is not None and shape:
        raise LitModelError(f"{source} has its shape already. Give a MODEL to continue or a shape to start, not both.")
    if source is None and (revision is not None or tokenizer is None):
        raise LitModelError("Without a MODEL to continue, give a tokenizer and no revision.")
    run = replace(run, out_dir=run.out_dir or "out/pretrain")
    fabric, _ = make_fabric(run)
    own = None if model_class is None else ModelClass.find(model_class)
    if run.eval.metric is not None:
        raise LitModelError("Plain text has no gold answers for eval.metric. Leave it out: best/ has the lowest loss.")
    with TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        given = None if source is None else use_class(Checkpoint.open(source, revision), None, own, model_config)[0]
        if resumed := state_to_resume(run):  # it keeps the tokenizer that it began with
            chosen = Tokenizer(resumed.folder)
        elif given and tokenizer is None:
            chosen = Tokenizer(given.folder)
        else:
            chosen = _open_tokenizer(str(tokenizer), scratch)
        chosen.chat_template = None  # plain text teaches none
        base = given or _new_model(shape, chosen, scratch, own, model_config)
        base = class_for_run(base, run, resumed, is_saved=base.class_record is not None)
        if tokenizer is not None and not _keeps_its_ids(chosen, base.settings):
            raise LitModelError(f"{source} works only with a tokenizer of its own family. Leave out --tokenizer.")
        length = run.train.max_seq_length or min(2048, base.config.block_size)
        if length > base.config.block_size:
            raise LitModelError(f"train.max_seq_length is {length}, but block_size is {base.config.block_size}.")
        train, val, digest = _rows(data, chosen, length)
        lr = min(3e-3, 0.6 / base.config.n_embd)  # wider models need smaller steps
        schedule = Schedule(run, len(train), lr / 10 if given else lr)
        rehearse(run, schedule, fabric.device)
        check_validation(run.eval, len(val))

        named = tokenizer if tokenizer == "bytes" else absolute(tokenizer)
        identity: dict[str, Any] = {"method": "pretrain", "model": absolute(source), "tokenizer": named}
        shape_by_flag = {f"shape.{name}": value for name, value in stock_fields(base.config).items()}
        identity |= {"weights": base.digest()} if given else shape_by_flag
        identity |= {"data": digest, "train.max_seq_length": length, "rows": len(train)}
        options: dict[str, Any] = {"model": absolute(source)} if given else {"shape": shape}
        options |= {"tokenizer": named, "revision": revision} | class_options(model_class, base)
        options |= asdict(replace(data, cache_dir=absolute(data.cache_dir)))
        options |= {key: [absolute(name) for name in listed] for key, listed in data.names().items() if listed}

        def load(placement: Placement) -> GPT:
            if given is None:
                return _random_model(base, run.seed, placement)
            vocab_size = max(base.config.vocab_size, chosen.vocab_size)
            return base.load(placement, torch.float32, dequantize=True, vocab_size=vocab_size)

        sizes = {"Training": len(train), "Validation": len(val)}
        summaries = {name: {"rows": n_rows, "tokens": n_rows * length} for name, n_rows in sizes.items() if n_rows}
        shown = {"method": "pretrain"} | {f"shape.{name}": value for name, value in shape.items()}
        card = Card(given, run, schedule, shown, summaries, torch.float32, base.config.vocab_size)
        records: dict[str, Any] = {"identity": identity, "settings": options, "card": card}
        records["validation"] = str(options["val_data"])

        with OutDir(run, schedule, base, chosen, resumed, **records) as out:
            if out.is_finished:
                say("That run has already finished.")
                return out.final
            with launched(fabric):
                model = load_for_training(load, fabric, run)
                Trainer(fabric, model, SFT(), run, schedule).fit(train, val, out)
        return out.final


def _open_tokenizer(name: str, scratch: Path) -> Tokenizer:
    if name != "bytes":
        folder = Path(name).expanduser()
        return Tokenizer(folder if name and folder.is_dir() else locate(name, weights=False))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save(str(scratch / "tokenizer.json"))
    write_json(scratch / "tokenizer_config.json", {"eos_token": "<|endoftext|>"})
    return Tokenizer(scratch)


def _new_model(
    shape: dict[str, Any], tokenizer: Tokenizer, scratch: Path, own: ModelClass | None, model_config: Any
) -> Checkpoint:
    """A checkpoint without weights, so that the result is saved just as a finetuned one is."""
    if shape.get("vocab_size", tokenizer.vocab_size) < tokenizer.vocab_size:
        say(f"vocab_size grows from {shape['vocab_size']:,} to the tokenizer's {tokenizer.vocab_size:,}")
    shape = shape | {"vocab_size": max(shape.get("vocab_size", 0), tokenizer.vocab_size)}
    if own:  # no family is sought for it, and its Config may have other defaults
        config = own.make_config(shape, own_settings_in(None, model_config))
        write_json(scratch / "config.json", own_settings(config) | {"eos_token_id": tokenizer.eos_id})
        return Checkpoint.open(scratch).with_class(own, own.own_settings(config))
    config = Config(**shape)
    settings = next(each for each in to_hf_configs(config) if _keeps_its_ids(tokenizer, each))
    write_json(scratch / "config.json", settings | {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id})
    base, _ = use_class(Checkpoint.open(scratch), None, None, model_config)  # this refuses any model_config
    if base.family is OWN:
        say("No family in transformers has this shape and tokenizer, so the result will load in litmodel only")
    return base


def _keeps_its_ids(tokenizer: Tokenizer, settings: Settings) -> bool:
    """Beside a config.json of the type qwen2, `transformers` imposes the rules of Qwen's tokenizer on any other."""
    return settings.get("model_type") != "qwen2" or tokenizer.has_qwen_rules


def _random_model(base: Checkpoint, seed: int, placement: Placement) -> GPT:
    """Drawn on the CPU, so that every process, on any device, starts from the same weights."""
    config, own = base.config, base.model_class
    with torch.device("meta"):
        shapes = own.build(config) if own else GPT(config)
    n_bytes = {name: parameter.nbytes for name, parameter in shapes.named_parameters()}
    placement.require_fit(n_bytes, config.n_layer)
    torch.manual_seed(seed % 2**64)
    model, device = base.kind(config), placement.devices[0]
    if own:
        own.start(model, own.values)
        for name in ("", *(f"blocks.{layer}" for layer in range(len(model.blocks)))):
            own.place(model, name, device, torch.float32)  # `to` would not move a plain attribute
    blocks, model.blocks = model.blocks, nn.ModuleList()
    model.to(device)  # all but the blocks, which FSDP must be able to shard one by one
    model.blocks = blocks
    for layer, block in enumerate(blocks):
        block.to(device)
        placement.block_loaded(model, f"blocks.{layer}")
    placement.model_loaded(model)
    return model


def _rows(data: TextArgs, tokenizer: Tokenizer, length: int) -> tuple[Windows, list[Example], str]:
    """The training rows, the validation rows, and the digest of the training text."""

    def read(key: str) -> tuple[Corpus, Windows]:
        corpus = Corpus.open(find_files(data.names()[key]), tokenizer, data.cache_dir, say, data.encoding)
        _check_tokens(corpus)
        windows, count = Windows(corpus.tokens, length), len(corpus.tokens)
        if not windows:
            way_out = "Give more text, or a lower --train.max_seq_length"
            raise LitModelError(f"{key} has {count:,} tokens, and one row takes {length + 1:,}. {way_out}.")
        say(f"{key}: {count:,} tokens, in {len(windows):,} rows of {length:,}")
        return corpus, windows

    if data.data is None:
        say("There is no --data, so the text is the source of Python's standard library")
    corpus, windows = read("data")
    if data.val_data is not None:
        pool = read("val_data")[1]
        wanted = len(pool)
    else:
        pool = windows
        wanted = n_held_out(len(pool), data.val_fraction, by_default=min(len(pool) // 10, _USUAL_VAL_TOKENS // length))
    held = min(wanted, max(1, _MOST_VAL_TOKENS // length))
    chosen = [(2 * i + 1) * len(pool) // (2 * held) for i in range(held)]  # evenly spread, so all the text has a say
    limited = f", the most that is used, of {wanted:,}" if held < wanted else ""
    say(f"Validating on {held:,} rows{limited}" if held else "No rows are held out, so there is no validation")
    return Windows(corpus.tokens, length, chosen if pool is windows else ()), [pool[i] for i in chosen], corpus.digest


def _check_tokens(corpus: Corpus) -> None:
    """Any bytes pass for tokens, so a damaged entry of the cache would be trained on without a sign."""
    tokens: Any = corpus.tokens
    if hashlib.sha256(tokens).hexdigest() != corpus.digest:
        entry = Path(tokens.filename).parent
        raise LitModelError(f"{entry} is damaged. Delete it, and the text will be tokenised again.")
