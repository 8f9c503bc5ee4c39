"""FSDP: each process keeps a slice of every weight, and gathers a block only while it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from litmodel.model import GPT
from litmodel.placement import Placement


def fsdp_strategy(world_size: int, dtype: torch.dtype) -> ModelParallelStrategy:
    """Fabric's own "fsdp" refuses a CPU. This one takes any device, and leaves the wrapping to us."""

    def shard_the_rest(loss: nn.Module, mesh: Any) -> nn.Module:
        _shard(loss, mesh, dtype)  # the embedding, the last norm and the head
        return loss

    return ModelParallelStrategy(shard_the_rest, data_parallel_size=world_size, tensor_parallel_size=1)


def is_sharded(fabric: Fabric) -> bool:
    return isinstance(fabric.strategy, ModelParallelStrategy)


@dataclass(frozen=True)
class Sharded(Placement):
    """Shards each block as soon as it has been loaded, so that no device ever holds the whole model."""

    fabric: Any
    dtype: torch.dtype
    prepare: Callable[[GPT, str], None]  # a block must have its starting values and its frozen weights first

    def require_room(self, n_bytes: dict[str, int], n_layer: int) -> None:
        super().require_room({name: size // self.fabric.world_size for name, size in n_bytes.items()}, n_layer)

    def block_loaded(self, model: GPT, name: str) -> None:
        self.prepare(model, name)
        _shard(model.get_submodule(name), self.fabric.strategy.device_mesh, self.dtype)


def _shard(module: nn.Module, mesh: Any, dtype: torch.dtype) -> None:
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    fully_shard(module, mesh=mesh["data_parallel"], mp_policy=policy)


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every process must ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def laid_out_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """This process's part of a whole tensor, on its device."""
    tensor = tensor.to(parameter.device, copy=True)
    if isinstance(parameter, DTensor) and tensor.shape == parameter.shape:
        return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return tensor
