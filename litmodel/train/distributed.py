"""Devices and processes, on Lightning Fabric.

With DDP each process has the whole model. With FSDP each keeps a slice of every weight, and gathers a block only while
it runs. Either way, each process takes its own share of every batch.
"""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import zip_longest
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from litmodel.devices import Placement, explain_out_of_memory, pick_device, pick_dtype
from litmodel.errors import LitModelError
from litmodel.model import GPT
from litmodel.ops.backends import backends_for
from litmodel.train.batches import micro_batches
from litmodel.train.settings import RunArgs

_MIXED: dict[torch.dtype, Any] = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
_USE_LESS = (
    "These use less: --train.activation_checkpointing true, a lower --train.micro_batch_size or "
    "--train.max_seq_length, --precision bf16-true, --quantize int4, --strategy fsdp."
)


def make_fabric(run: RunArgs) -> tuple[Fabric, torch.dtype]:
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
        strategy = _FSDP(world_size, dtype) if run.strategy == "fsdp" else DDPStrategy(broadcast_buffers=False)
    elif run.strategy == "fsdp":
        warnings.warn("strategy fsdp has no effect with one process. Give --devices.", stacklevel=2)
    try:
        options = {"devices": devices, "num_nodes": num_nodes, "strategy": strategy, "precision": _MIXED[dtype]}
        return Fabric(accelerator=device.type, **options), dtype
    except (ValueError, RuntimeError) as error:
        raise LitModelError(f"Cannot train on these devices: {error}") from error


def arithmetic_dtype(fabric: Fabric) -> torch.dtype:
    """That of the matmuls. Under autocast, it is narrower than the trained weights."""
    return next(dtype for dtype, name in _MIXED.items() if name == fabric.strategy.precision.precision)


def _layout(run: RunArgs, device: torch.device) -> tuple[int | list[int], int]:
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
    if isinstance(devices, list):
        numbers = devices
    elif devices > 1:
        numbers = list(range(devices))
    else:
        numbers = [device.index or 0]
    if ":" in (run.device or "") and numbers[0] != device.index:
        raise LitModelError(f"device is {run.device}, but devices means the GPUs {numbers}. Give only --devices.")
    if not os.environ.get("SLURM_NTASKS"):  # which may show each task only its own GPU
        for number in numbers:
            pick_device(f"cuda:{number}")
    return numbers, num_nodes


def is_first_process() -> bool:
    """Known from the environment even before the launch, so that only one process speaks."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "LOCAL_RANK", "NODE_RANK"))


def say(text: str) -> None:
    if is_first_process():
        print(text, file=sys.stderr)


@contextmanager
def launched(fabric: Fabric) -> Iterator[None]:
    """Start the other processes, unless torchrun or SLURM has. If one of them dies, end with an error."""
    try:
        fabric.launch()
    except ValueError as error:
        raise LitModelError(
            f"--devices and --num_nodes do not match the processes that were started: {error}"
        ) from error
    try:
        with explain_out_of_memory(_USE_LESS):
            yield
        fabric.barrier()
    except RuntimeError as error:
        lost = isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower()
        if not (lost and fabric.world_size > 1):
            raise
        raise LitModelError("Another process of this run has stopped. To go on, add --resume true.") from error


def my_micro_batches(
    fabric: Fabric, batch: list[Any], size: int | None, n_tokens_in: Callable[[Any], int]
) -> list[tuple[list[Any], bool]]:
    """This process's micro-batches, and whether each is real. All must run equally many, so some add a filler."""
    n = fabric.world_size
    shares = [micro_batches(batch[rank::n], size, n_tokens_in) for rank in range(n)]
    mine = [groups[fabric.global_rank] for groups in zip_longest(*shares)]
    return [(group or batch[:1], bool(group)) for group in mine]


def share_out(fabric: Fabric, items: list[Any], work: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """`work(items)`, with each process doing its share. All get all of the results, or the error that one met."""
    if (n := fabric.world_size) == 1:
        return work(items)
    share = items[fabric.global_rank :: n]
    try:
        mine: Any = work(share) if share else []
    except LitModelError as error:
        mine = error
    shares: list[Any] = [None] * n
    torch.distributed.all_gather_object(shares, mine)
    if errors := [each for each in shares if isinstance(each, LitModelError)]:
        raise errors[0]
    return [shares[index % n][index // n] for index in range(len(items))]


def share_random_numbers(fabric: Fabric) -> None:
    """Each process has its own seed for dropout. An optimiser that draws noise must draw the same in all of them."""
    if fabric.world_size > 1:
        torch.manual_seed(fabric.broadcast(int(torch.randint(2**62, ()))))


def syncing_gradients(fabric: Fabric, module: Any, now: bool) -> AbstractContextManager:
    """DDP need exchange gradients only after the last micro-batch. FSDP, if it waited, would hold them unsharded."""
    return fabric.no_backward_sync(module, enabled=not (now or is_sharded(fabric)))


def totals(fabric: Fabric, values: dict[str, Tensor]) -> dict[str, float]:
    """The sum of each over all the processes."""
    summed: Any = fabric.all_reduce(torch.stack(list(values.values())), reduce_op="sum")
    return dict(zip(values, summed.tolist(), strict=True))


def total(fabric: Fabric, value: Tensor | float) -> float:
    """The sum over all the processes."""
    summed: Any = fabric.all_reduce(torch.as_tensor(value, dtype=torch.float32), reduce_op="sum")
    return float(summed)


class _FSDP(ModelParallelStrategy):
    """Fabric's own "fsdp" refuses a CPU. This takes any device."""

    def __init__(self, world_size: int, dtype: torch.dtype) -> None:
        # The blocks are sharded as they load. Fabric calls this for the rest: the embedding, last norm and head.
        super().__init__(lambda rest, _: self.shard(rest), data_parallel_size=world_size, tensor_parallel_size=1)
        self._policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def shard(self, module: nn.Module) -> nn.Module:
        fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=self._policy)
        return module


def is_sharded(fabric: Fabric) -> bool:
    return isinstance(fabric.strategy, _FSDP)


@dataclass(frozen=True)
class Sharded(Placement):
    """Shards each block as soon as it has been loaded, so that no device ever holds the whole model."""

    fabric: Any
    prepare: Callable[[GPT, str], None]  # a block must have its starting values and its frozen weights first

    def require_fit(self, n_bytes: dict[str, int], n_layer: int) -> None:
        super().require_fit({name: size // self.fabric.world_size for name, size in n_bytes.items()}, n_layer)

    def block_loaded(self, model: GPT, name: str) -> None:
        self.prepare(model, name)
        self.fabric.strategy.shard(model.get_submodule(name))


def unshard(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every process must ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """This process's part of a whole tensor, on its device."""
    tensor = tensor.to(parameter.device, copy=True)
    if isinstance(parameter, DTensor) and tensor.shape == parameter.shape:
        return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return tensor
