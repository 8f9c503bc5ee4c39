"""Setting up Lightning Fabric: the devices and processes, the precision, and the loggers."""

import logging
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger, TensorBoardLogger
from lightning.fabric.strategies import DDPStrategy

from litmodel.devices import pick_device, pick_dtype
from litmodel.errors import LitModelError
from litmodel.kernels.backends import backends_for
from litmodel.train.settings import Run
from litmodel.train.sharding import fsdp_strategy

_MIXED: dict[torch.dtype, Any] = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}


def make_fabric(run: Run) -> tuple[Fabric, torch.dtype]:
    """Fabric, not yet launched, and the dtype of frozen weights. Trained ones are fp32: to Fabric, that is "mixed"."""
    device = pick_device(run.device)
    dtype = pick_dtype(run.precision and run.precision.replace("-mixed", "-true"), device)
    backends_for(run.kernels, device)  # a choice that cannot run is refused now
    if dtype == torch.float16 and (device.type == "cpu" or run.strategy == "fsdp"):
        raise LitModelError("Training in fp16 needs a GPU, and DDP. Use --precision 32-true or bf16-true.")
    if run.logger_name != "csv" and not find_spec(run.logger_name):
        raise LitModelError(f'This logger needs an extra: pip install "litmodel[{run.logger_name}]"')
    for name in ("lightning.fabric", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)  # they announce their settings

    devices, num_nodes = _layout(run, device)
    world_size = num_nodes * (devices if isinstance(devices, int) else len(devices))
    strategy: Any = "auto"
    if world_size > 1:
        strategy = fsdp_strategy(world_size, dtype) if run.strategy == "fsdp" else DDPStrategy(broadcast_buffers=False)
    try:
        options = {"devices": devices, "num_nodes": num_nodes, "strategy": strategy, "precision": _MIXED[dtype]}
        return Fabric(accelerator=device.type, **options), dtype
    except (ValueError, RuntimeError) as error:
        raise LitModelError(f"Cannot train on these devices: {error}") from error


def _layout(run: Run, device: torch.device) -> tuple[int | list[int], int]:
    """The devices of each machine, and how many machines. What is not given is what torchrun or SLURM started."""
    local = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE", "1")
    devices = (int(local) if local.isdigit() else 1) if run.devices is None else run.devices
    nodes = os.environ.get("GROUP_WORLD_SIZE") or os.environ.get("SLURM_NNODES", "1")
    num_nodes = int(nodes) if run.num_nodes is None else run.num_nodes
    if num_nodes < 1 or not devices or (isinstance(devices, int) and devices < 1):
        raise LitModelError(f"devices and num_nodes must be 1 or more, not {devices} and {num_nodes}.")
    if device.type != "cuda":
        if isinstance(devices, list):
            raise LitModelError(f"A list of devices names GPUs. On {device.type}, give a count of processes.")
        return devices, num_nodes
    numbers = devices if isinstance(devices, list) else list(range(devices)) if devices > 1 else [device.index or 0]
    if not os.environ.get("SLURM_NTASKS"):  # which may show each task only its own GPU
        for number in numbers:
            pick_device(f"cuda:{number}")
    return numbers, num_nodes


def is_first_process() -> bool:
    """Known from the environment even before the launch, so that only one process speaks."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "LOCAL_RANK", "NODE_RANK"))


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
