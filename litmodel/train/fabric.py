"""Setting up Lightning Fabric: the device, the precision and the loggers."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger, TensorBoardLogger

from litmodel.devices import pick_device, pick_dtype
from litmodel.errors import LitModelError
from litmodel.kernels import use_triton
from litmodel.train.settings import Run

_MIXED: dict[torch.dtype, Any] = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}


def make_fabric(run: Run) -> tuple[Fabric, torch.dtype]:
    """Fabric, and the dtype of the frozen weights. Trained weights are fp32, so to Fabric half precision is "mixed"."""
    device = pick_device(run.device)
    dtype = pick_dtype(run.precision and run.precision.replace("-mixed", "-true"), device)
    use_triton(run.kernels, device)
    if dtype == torch.float16 and device.type == "cpu":
        raise LitModelError("Training in fp16 needs a GPU. On a CPU, use --precision 32-true or bf16-true.")
    if run.logger_name != "csv" and not find_spec(run.logger_name):
        raise LitModelError(f'This logger needs an extra: pip install "litmodel[{run.logger_name}]"')

    for name in ("lightning.fabric", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)  # they announce their settings
    devices = [device.index or 0] if device.type == "cuda" else 1
    return Fabric(accelerator=device.type, devices=devices, precision=_MIXED[dtype]), dtype


def make_loggers(name: str, folder: Path) -> list[Any]:
    loggers: list[Any] = [CSVLogger(folder, name="csv", flush_logs_every_n_steps=10)]
    if name == "tensorboard":
        loggers.append(TensorBoardLogger(folder, name="tensorboard", version=""))
    if name == "wandb":
        import wandb
        from lightning.pytorch.loggers import WandbLogger

        folder.mkdir(exist_ok=True)
        loggers.append(WandbLogger(project="litmodel", name=folder.parent.name, save_dir=folder))
        try:
            loggers[-1].experiment  # noqa: B018 (connects now, not after the first step)
        except wandb.Error as error:
            raise LitModelError(f"W&B did not start: {error}. Run `wandb login`, or set WANDB_MODE=offline.") from error
    return loggers
