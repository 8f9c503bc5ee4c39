"""From what to train to a saved result: start the processes, load the model, and hand it to the loop."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import save_result
from litmodel.completion import Transcript
from litmodel.devices import explain_out_of_memory
from litmodel.errors import LitModelError
from litmodel.generate import generate
from litmodel.model import GPT
from litmodel.placement import Placement
from litmodel.sampling import SamplingParams
from litmodel.tokenizer import Tokenizer
from litmodel.train.display import say
from litmodel.train.fabric import make_loggers
from litmodel.train.loop import Trainer, parts, start_training
from litmodel.train.loss import Row
from litmodel.train.out_dir import OutDir
from litmodel.train.schedule import Schedule
from litmodel.train.session import Session, state_to_resume
from litmodel.train.settings import Run
from litmodel.train.sharding import Sharded, is_sharded

_USE_LESS = (
    "These use less: --train.activation_checkpointing true, a lower --train.micro_batch_size or "
    "--train.max_seq_length, --precision bf16-true, --quantize int4, --strategy fsdp."
)


class Rows(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Row: ...


@dataclass(kw_only=True)
class Task:
    """All that differs between finetuning and pretraining, and between methods."""

    base: Checkpoint
    tokenizer: Tokenizer
    load: Callable[[Placement], GPT]
    train: Rows
    val: Rows
    default_lr: float
    identity: dict[str, Any]  # what must be the same to resume
    settings: dict[str, Any]  # the command's options besides those of `Run`, for settings.yaml
    also_trained: Collection[str] = ()  # parameters that the method would freeze


def train(task: Task, run: Run, fabric: Fabric, dtype: torch.dtype) -> Path:
    """Return the folder of the result. `fabric` and `dtype` are from `make_fabric(run)`."""
    schedule = Schedule(run, len(task.train), task.default_lr)
    out = OutDir(str(run.out_dir))
    out.require_outside(task.base.folder)
    identity = task.identity | {"seed": run.seed, "train.global_batch_size": schedule.batch_size}
    state = state_to_resume(out, identity, schedule.steps) if run.resume else None
    n_done = len(state["losses"]) if state else 0
    if n_done == schedule.steps and out.final.exists():
        say("That run has already finished.")
        return out.final

    with _launched(fabric), explain_out_of_memory(_USE_LESS):
        model = _load(task, run, fabric, dtype)
        trainer = Trainer(fabric, model, run.train)
        if trainer.sum(n_done != fabric.broadcast(n_done)):  # also makes everyone wait before anything is moved
            raise LitModelError(f"The machines see different checkpoints in {out.path}. They must share that folder.")
        n_trained = sum(parameter.numel() for parameter in trainer.trained.values())
        say(f"Training {n_trained:,} parameters: {schedule.steps} steps of {schedule.batch_size} rows")

        loggers = []
        if fabric.is_global_zero:
            out.start(task.settings | asdict(replace(run, resume=False)), resuming=state is not None)
            loggers = make_loggers(run.logger_name, out.logs)
        val_rows, write = [task.val[i] for i in range(len(task.val))], partial(_write_result, task, model)
        session = Session(trainer, schedule, task.train.__getitem__, val_rows, out, loggers, write, identity)
        length = run.eval.max_new_tokens if fabric.is_global_zero and not is_sharded(fabric) else 0
        if state:
            session.restore(state)
        else:
            _show_answer(task, model, length, "before")
        session.run()
        _show_answer(task, model, length, "after")
    return out.final


@contextmanager
def _launched(fabric: Fabric) -> Iterator[None]:
    """Start the other processes, unless torchrun or SLURM has. If one of them dies, end with an error."""
    try:
        fabric.launch()
    except ValueError as error:
        raise LitModelError(
            f"--devices and --num_nodes do not match the processes that were started: {error}"
        ) from error
    try:
        yield
        fabric.barrier()
    except RuntimeError as error:
        lost = isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower()
        if not (lost and fabric.world_size > 1):
            raise
        raise LitModelError("Another process of this run has stopped. To go on, add --resume true.") from error


def _load(task: Task, run: Run, fabric: Fabric, dtype: torch.dtype) -> GPT:
    prepare = partial(start_training, seed=run.seed, also=task.also_trained)
    sharded = is_sharded(fabric)
    model = task.load(Sharded((fabric.device,), fabric, dtype, prepare) if sharded else Placement((fabric.device,)))
    for part in parts(model):
        if not (sharded and part.startswith("blocks.")):  # those were prepared as they came in
            prepare(model, part)
    model.kernels = run.kernels
    return model


def _write_result(task: Task, model: GPT, weights: dict[str, Tensor], folder: Path) -> None:
    """Save through a bare copy that holds only what was trained, as the real model may be wrapped or sharded."""
    with torch.device("meta"):
        bare = type(model)(copy.copy(model.config)).requires_grad_(False)
    for name, weight in weights.items():
        path, _, kind = name.rpartition(".")
        setattr(bare.get_submodule(path), kind, nn.Parameter(weight))
    if model.config.tie_embeddings:
        bare.lm_head.weight = bare.wte.weight
    save_result(bare, task.base, task.tokenizer, folder)


def _show_answer(task: Task, model: GPT, length: int, when: str) -> None:
    """Show what the model makes of one row's prompt (or, in plain text, of its first few tokens)."""
    ids, is_target = (task.val if len(task.val) else task.train)[0]
    start, tokenizer = int(is_target.argmax()), task.tokenizer
    prompt = ids[: start if start > 1 else min(8, len(ids) - 1)].tolist()
    if length := min(length, model.config.block_size - len(prompt)):
        params = SamplingParams(max_new_tokens=length, temperature=0)
        transcript = Transcript(prompt, params, tokenizer, task.base.generation_defaults().eos_ids | tokenizer.stop_ids)
        text = "".join(transcript.follow(generate(model.eval(), prompt, params)))
        shown = " ".join(tokenizer.decode(prompt).split())
        say(f"\nPrompt: {shown if len(shown) < 110 else '... ' + shown[-105:]}\nAnswer {when}: {text.strip()}\n")


def absolute(name: str | None) -> str | None:
    """A path that holds from any folder. A Hub id stays as it is."""
    return str(path.resolve()) if name and (path := Path(name).expanduser()).exists() else name
