"""The settings of a training run. Their docstrings are the help of the commands."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from litmodel.errors import LitModelError
from litmodel.train.class_path import ClassChoice

PRETRAINING_DECAY = 0.1  # the default of train.weight_decay there


@dataclass(kw_only=True)
class TrainArgs:
    """How long and how fast to train.

    Args:
        epochs: Passes over the data. By default one, or up to ten for a file so small that one would teach nothing.
        max_steps: Stop after this many optimiser steps. Given alone, it repeats the data as often as that takes.
        global_batch_size: Rows in one optimiser step. By default 16, or 8 for under a thousand rows.
        micro_batch_size: Rows in one forward pass; lower it to save memory. By default, about 2,048 tokens' worth.
        max_seq_length: Rows are cut to this many tokens. By default the model's context; in pretraining, 2,048.
        lr: The peak learning rate. Without an lr_scheduler, it falls along a cosine to a tenth of that. By default,
            what suits the method.
        lr_warmup_steps: Steps over which the rate rises to its peak. By default a tenth of the run, up to 100.
        weight_decay: The optimiser's decay, on matrices only.
        max_norm: Gradients are clipped to this norm.
        save_interval: Steps between checkpoints. By default a fifth of the run, but at least 100.
        keep_checkpoints: Delete all but this many of the newest checkpoints. By default all are kept.
        activation_checkpointing: Recompute each block in the backward pass: a third slower, in far less memory.
    """

    epochs: int | None = None
    max_steps: int | None = None
    global_batch_size: int | None = None
    micro_batch_size: int | None = None
    max_seq_length: int | None = None
    lr: float | None = None
    lr_warmup_steps: int | None = None
    weight_decay: float = 0.0
    max_norm: float = 1.0
    save_interval: int | None = None
    keep_checkpoints: int | None = None
    activation_checkpointing: bool = False

    def __post_init__(self) -> None:
        _check_ranges(self, "train.", may_be_zero=("lr_warmup_steps", "weight_decay"))


@dataclass(kw_only=True)
class EvalArgs:
    """Validation, which also runs before the first step and after the last.

    Args:
        interval: Steps between validations. By default, a fifth of the run.
        metric: exact_match, contains, json_match, or FILE.py:NAME with a reward's signature. It scores the replies to
            the held-out rows, and best/ is the model with the highest score. By default, that has the lowest loss.
        patience: Stop early, once this many validations in a row have brought no new best.
        max_new_tokens: The length of the sample answer that is shown before and after; 0 shows none. A reply for the
            metric may have as many, or twice those of the longest gold answer if that is more.
    """

    interval: int | None = None
    metric: str | None = None
    patience: int | None = None
    max_new_tokens: int = 48

    def __post_init__(self) -> None:
        _check_ranges(self, "eval.", may_be_zero=("max_new_tokens",))


@dataclass(kw_only=True)
class RunArgs:
    """Where and how to train.

    Args:
        out_dir: Where the results go. By default out/COMMAND. An earlier run there is moved aside, not lost.
        resume: Go on from the newest checkpoint in out_dir.
        seed: Decides the initial weights, the order of the rows and the dropout.
        precision: 32-true, 32-mixed, bf16-true or 16-true, for the arithmetic. What is trained is fp32.
        device: cpu, cuda, cuda:N or mps. By default, a GPU if there is one.
        devices: How many processes on each machine, one a GPU; or a list of GPUs, such as [0,2]. By default one, or
            as many as torchrun or SLURM started.
        num_nodes: How many machines. By default one, or as many as torchrun or SLURM has.
        strategy: With several processes, ddp gives each the whole model, and fsdp gives each a slice of it.
        kernels: auto, triton (for a GPU), native (for a CPU) or torch (model.py's own lines).
        logger_name: Where the losses are logged, besides the CSV file that is always written.
        optimizer: By default, AdamW.
        lr_scheduler: By default, a warm-up and a cosine.
    """

    out_dir: str | None = None
    resume: bool = False
    seed: int = 1337
    precision: str | None = None
    device: str | None = None
    devices: int | list[int] | None = None
    num_nodes: int | None = None
    strategy: Literal["ddp", "fsdp"] = "ddp"
    kernels: str = "auto"
    logger_name: Literal["csv", "tensorboard", "wandb"] = "csv"
    train: TrainArgs = field(default_factory=TrainArgs)
    eval: EvalArgs = field(default_factory=EvalArgs)
    optimizer: ClassChoice | None = None
    lr_scheduler: ClassChoice | None = None

    def __post_init__(self) -> None:
        for name in ("optimizer", "lr_scheduler"):
            if not isinstance(given := getattr(self, name), ClassChoice | None):
                setattr(self, name, ClassChoice(name, given))

    def as_settings(self) -> dict[str, Any]:
        """For settings.yaml."""
        plain = asdict(replace(self, resume=False, optimizer=None, lr_scheduler=None))
        return plain | {each.option: each.as_setting() for each in (self.optimizer, self.lr_scheduler) if each}


@dataclass(kw_only=True)
class DataArgs:
    """What to train on.

    Args:
        data: A JSON, JSON Lines, CSV, TSV, Excel or Parquet file; a folder or a pattern of them; or a Hub data set,
            as owner/name, owner/name:SPLIT or owner/name:SUBSET:SPLIT. By default, a small example set.
        val_data: The same, to validate on.
        val_fraction: Or, the share of data to hold out for that. By default a tenth, up to 200 rows.
        columns: Your names for the columns, such as '{"prompt": "Q", "completion": "A"}'.
        add_tokens: Texts that each become one new token, such as '["<tool>", "</tool>"]'. The embedding and the
            head are then trained too, and saved whole.
        encoding: That of the files, such as cp1252 or gbk, if it is not UTF-8 or UTF-16.
        chat_template: A Jinja file, or chatml, to use in place of the model's own template. The result keeps it.
        sys_prompt: A system message for each row that has none. The result uses it whenever it is given no other.
    """

    data: str | None = None
    val_data: str | None = None
    val_fraction: float | None = None
    columns: dict[str, str] | None = None
    add_tokens: list[str] | None = None
    encoding: str | None = None
    chat_template: str | None = None
    sys_prompt: str | None = None

    def __post_init__(self) -> None:
        _check_split(self)


@dataclass(kw_only=True)
class ObjectiveArgs:
    """What to minimise.

    Args:
        objective: sft learns the replies in the rows; dpo learns to prefer a row's chosen reply to its rejected one;
            grpo samples replies to the rows' prompts, and learns from their rewards.
        loss_fn: FILE.py:NAME, a function of your own to use in place of sft's loss.
        beta: How closely to stay with the model as training found it. By default 0.1 for dpo, and 0 for grpo.
        reward: For grpo: FILE.py:NAME, a function that scores replies; or a list of them, which are summed.
        num_samples: For grpo: replies to each prompt.
        max_new_tokens: For grpo: the most tokens in a reply.
        temperature: For grpo: that of the sampling.
        num_iterations: For grpo: optimiser steps on each batch of replies. Clipping acts from the second on.
        epsilon: For grpo: how far a token's probability may move in those steps, as a share of it.
        epsilon_high: For grpo: the same upwards. By default, epsilon.
    """

    objective: Literal["sft", "dpo", "grpo"] = "sft"
    loss_fn: str | None = None
    beta: float | None = None
    reward: list[str] | str | None = None
    num_samples: int = 8
    max_new_tokens: int = 256
    temperature: float = 1.0
    num_iterations: int = 1
    epsilon: float = 0.2
    epsilon_high: float | None = None

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.name not in self.in_use() and getattr(self, each.name) != each.default:
                raise LitModelError(f"{each.name} has no effect with the objective {self.objective}. Leave it out.")
        if self.objective == "grpo" and not self.reward:
            raise LitModelError("The objective grpo needs a reward: --reward FILE.py:NAME.")
        if self.num_samples < 2:
            raise LitModelError(f"grpo compares a prompt's replies, so num_samples cannot be {self.num_samples}.")
        if self.beta is None and self.objective != "sft":
            self.beta = 0.1 if self.objective == "dpo" else 0.0
        _check_ranges(self, "", may_be_zero=("beta",) if self.objective == "grpo" else ())

    def in_use(self) -> list[str]:
        """The names of the settings that this objective reads."""
        of_grpo = [each.name for each in fields(self) if each.name != "loss_fn"]
        return {"sft": ["objective", "loss_fn"], "dpo": ["objective", "beta"], "grpo": of_grpo}[self.objective]

    @property
    def rewards(self) -> list[Any]:
        return list(self.reward) if isinstance(self.reward, list | tuple) else [self.reward] * bool(self.reward)


@dataclass(kw_only=True)
class TextArgs:
    """What to train on.

    Args:
        data: A text file; rows with a text column, in a file or a Hub data set; a folder or a pattern of files; or a
            list of any of these, such as '[a.txt, books]'. By default, the source of Python's standard library.
        val_data: The same, to validate on. At most 4 million tokens of it are used.
        val_fraction: Or, the share of data to hold out for that. By default a tenth, up to 65,536 tokens.
        cache_dir: Where the tokenised text is kept for later runs. By default ~/.cache/litmodel/tokens.
        encoding: That of the files, such as cp1252 or gbk, if it is not UTF-8 or UTF-16.
    """

    data: list[str] | str | None = None
    val_data: list[str] | str | None = None
    val_fraction: float | None = None
    cache_dir: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        _check_split(self)

    def names(self) -> dict[str, list[str] | None]:
        """`data` and `val_data`, each as a list."""
        given = {"data": self.data, "val_data": self.val_data}
        return {key: [value] if isinstance(value, str) else value for key, value in given.items()}


def n_held_out(n_rows: int, val_fraction: float | None, by_default: int) -> int:
    """How many rows to validate on. Some are held out unless the fraction is 0, and one is always left to train on."""
    if val_fraction == 0:
        return 0
    wanted = by_default if val_fraction is None else round(n_rows * val_fraction)
    return min(max(wanted, 1), n_rows - 1)


def _check_split(args: DataArgs | TextArgs) -> None:
    if args.val_fraction is not None and args.val_data is not None:
        raise LitModelError("Give val_data or val_fraction, not both.")
    if args.val_fraction is not None and not 0 <= args.val_fraction < 1:
        raise LitModelError(f"val_fraction must be at least 0 and below 1, not {args.val_fraction}.")


def _check_ranges(settings: Any, prefix: str, may_be_zero: tuple[str, ...]) -> None:
    for name, value in vars(settings).items():
        if not isinstance(value, int | float) or isinstance(value, bool):
            continue
        if 0 < value < math.inf or (value == 0 and name in may_be_zero):
            continue
        raise LitModelError(f"{prefix}{name} must be {'0 or more' if name in may_be_zero else 'above 0'}, not {value}.")


def check_types(kind: type, given: dict[str, Any], prefix: str) -> None:
    """For settings from Python. Those from the command line have been through its parser."""
    hints = get_type_hints(kind)
    for name, value in given.items():
        if not _is_a(value, hint := hints[name]):
            wanted = (
                " or ".join(map(str, get_args(hint)))
                if get_origin(hint) is Literal
                else getattr(hint, "__name__", hint)
            )
            raise LitModelError(f"{prefix}{name} must be {wanted}, not {value!r}.")


def _is_a(value: Any, hint: Any) -> bool:
    origin, inner = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_is_a(value, each) for each in inner)
    if origin is Literal:
        return value in inner
    if origin in (Sequence, tuple):
        return isinstance(value, list | tuple) and all(_is_a(item, inner[0]) for item in value)
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(_is_a(item, inner[-1]) for item in items)
    return type(value) in ((int, float) if hint is float else (hint,))  # exactly, as these are written as YAML
