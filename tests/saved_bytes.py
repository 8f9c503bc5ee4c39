"""How much a forward pass keeps for its backward pass."""

import json
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule


@contextmanager
def saved_activations():
    """Yields a dictionary, which gets the bytes of each storage that autograd saves, other than the weights'."""
    sizes = {}

    def note(x):
        if not isinstance(x if x._base is None else x._base, nn.Parameter):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        yield sizes


def measured_loss(model, micro_batch):
    """The usual loss, for `--loss_fn`. Each call in training adds a line to a file beside this one: use a copy."""
    with saved_activations() as sizes:
        losses = -micro_batch.logprobs(model)
    strategy = "ddp" if torch.distributed.is_initialized() else "alone"
    strategy = "fsdp" if isinstance(model.blocks[0], FSDPModule) else strategy
    if model.training:
        with Path(__file__).with_suffix(f".{strategy}").open("a") as file:
            print(json.dumps([micro_batch.idx.numel(), sum(sizes.values())]), file=file)
    return losses
