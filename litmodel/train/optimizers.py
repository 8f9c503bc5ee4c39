"""Making the optimiser that a run asks for, and saving and restoring all that it remembers."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer

from litmodel.errors import LitModelError
from litmodel.model import Embedding, Linear
from litmodel.train.class_path import ClassChoice
from litmodel.train.distributed import shard_like
from litmodel.train.settings import RunArgs


def make_optimizer(model: nn.Module, run: RunArgs, lr: float) -> Optimizer:
    """For the parameters that have `requires_grad`. Its own `lr` and `weight_decay`, if given, replace the run's."""
    choice = run.optimizer or ClassChoice("optimizer", None)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    of_run = {"lr": lr, "weight_decay": run.train.weight_decay}
    arguments = {name: value for name, value in of_run.items() if name in choice.parameters} | _arguments(choice)
    own = {name: arguments.get(name, value) for name, value in of_run.items()}
    with blaming(choice):
        if not issubclass(choice.cls, Muon):
            return choice.cls(_groups(trained, **own), **arguments)
        parts = _matrices_for_muon(model)
        muon = choice.cls(_groups(list(parts), **own), **arguments)
        rest = _groups([parameter for parameter in trained if parameter not in parts], **of_run)
        return MuonWithAdamW(muon, AdamW(rest, fused=True) if rest else None, parts)


def _groups(parameters: list[Any], lr: float, weight_decay: float) -> list[dict[str, Any]]:
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters if parameter.ndim <= 1]  # norms and biases, which do not decay
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0}]
    return [group | {"lr": lr} for group in groups if group["params"]]


def _arguments(choice: ClassChoice) -> dict[str, Any]:
    """The user's, over our defaults."""
    if choice.cls is AdamW and not choice.arguments.get("foreach"):
        return {"fused": True} | choice.arguments
    if issubclass(choice.cls, Muon) and "adjust_lr_fn" in choice.parameters and "lr" not in choice.arguments:
        # This makes Muon's updates as large as AdamW's, so that one learning rate suits both.
        return {"adjust_lr_fn": "match_rms_adamw"} | choice.arguments
    return choice.arguments


def identity(run: RunArgs) -> dict[str, str | None]:
    """What may not change when a run resumes."""
    optimizer, scheduler = run.optimizer or ClassChoice("optimizer", None), run.lr_scheduler
    may_change = ("lr", "weight_decay", "fused")
    fixed = {name: value for name, value in _arguments(optimizer).items() if name not in may_change}
    return {
        "optimizer": optimizer.describe(fixed),
        "lr_scheduler": scheduler.describe(scheduler.arguments) if scheduler else None,
    }


@contextmanager
def blaming(choice: ClassChoice) -> Iterator[None]:
    """Whatever the chosen class raises becomes one line that names it."""
    try:
        yield
    except LitModelError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
        raise LitModelError(f"The {choice.option} {choice.name} raised {cause}. Check its arguments.") from error


class MuonWithAdamW(Optimizer):
    """Muon for the blocks' matrices, and AdamW for the rest. The first group is Muon's.

    Muon orthogonalises a matrix's update as a whole, so in a fused layer the part with the largest gradient would
    crowd out the others. It is therefore given each part as a matrix of its own, just as if the layer were not fused.
    """

    def __init__(self, muon: Optimizer, adamw: Optimizer | None, parts: dict[Tensor, dict[str, slice]]) -> None:
        # The groups are the two optimisers' own, so a learning rate that is set here reaches them.
        super().__init__(muon.param_groups + (adamw.param_groups if adamw else []), {})
        self.muon, self.adamw, self.parts, self.defaults = muon, adamw, parts, muon.defaults
        if adamw:
            adamw.state = self.state

    def step(self) -> None:  # type: ignore[override]
        group, views = self.param_groups[0], []
        for matrix, parts in self.parts.items():
            if matrix.grad is None:
                continue
            for name, rows in parts.items():
                view = matrix.detach()[rows]  # it shares the matrix's memory
                view.grad = matrix.grad[rows]
                self.muon.state[view] = self.state[matrix].setdefault(name, {})
                views.append(view)
        group["params"] = views
        self.muon.step()
        group["params"] = list(self.parts)
        for view in views:
            del self.muon.state[view]
        if self.adamw:
            self.adamw.step()


def _matrices_for_muon(model: Any) -> dict[Tensor, dict[str, slice]]:
    """Each with the rows of its parts. A table of vectors, such as an adapter's prompt, is no linear map."""
    found: dict[Tensor, dict[str, slice]] = {}
    for module in model.blocks.modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_table = isinstance(module, Embedding | nn.Embedding) or name == "adapter_prompt"
            if parameter.requires_grad and parameter.ndim == 2 and min(parameter.shape) > 1 and not is_table:
                is_fused = isinstance(module, Linear) and name == "weight"
                found[parameter] = module.parts if is_fused else {"whole": slice(None)}
    if not found:
        raise LitModelError("Muon is for the blocks' matrices, and this run trains none. Leave out --optimizer.")
    return found


# torch's own `load_state_dict` would not resume exactly. It casts each tensor to its parameter's dtype, garbles text,
# and knows nothing of an attribute such as `self.n_steps`. So it is used only by a class that has written its own.


def optimizer_state(
    optimizer: Optimizer, trained: dict[str, nn.Parameter], move: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """All that it remembers, by parameter name. Each tensor goes through `move`."""
    chosen = _chosen(optimizer)
    if type(optimizer).state_dict is not Optimizer.state_dict:
        return {"state_dict": storable(optimizer.state_dict(), chosen, move)}
    attributes = {}
    for name in sorted(vars(chosen).keys() - _torchs_attributes()):
        with suppress(LitModelError):  # such as a function, which the constructor will make again
            attributes[name] = storable(getattr(chosen, name), chosen, move)
    state = {
        "by_parameter": {name: optimizer.state.get(parameter, {}) for name, parameter in trained.items()},
        "shared": {key: value for key, value in chosen.state.items() if not isinstance(key, Tensor)},
        "groups": [{key: group[key] for key in group if key != "params"} for group in optimizer.param_groups],
    }
    return storable(state, chosen, move) | {"attributes": attributes}


def load_optimizer_state(optimizer: Optimizer, trained: dict[str, nn.Parameter], state: dict[str, Any]) -> None:
    if "state_dict" in state:
        optimizer.load_state_dict(storable(state["state_dict"], optimizer, Tensor.clone))
        return
    chosen, device = _chosen(optimizer), next(iter(trained.values())).device
    on_device = partial(storable, owner=chosen, move=lambda tensor: tensor.to(device, copy=True))
    chosen.state.update(on_device(state["shared"]))
    vars(chosen).update(on_device(state["attributes"]))
    for group, saved in zip(optimizer.param_groups, on_device(state["groups"]), strict=False):
        group.update(saved)
    group_of = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in trained.items():
        if own := storable(state["by_parameter"][name], chosen, partial(shard_like, parameter)):
            optimizer.state[parameter] = own
        is_on_cpu = not any(group_of.get(parameter, {}).get(key) for key in ("fused", "capturable"))
        if is_on_cpu and isinstance(own, dict) and isinstance(own.get("step"), Tensor):
            own["step"] = own["step"].cpu()  # where torch keeps it, so that reading it does not wait for the GPU


def _chosen(optimizer: Optimizer) -> Optimizer:
    return optimizer.muon if isinstance(optimizer, MuonWithAdamW) else optimizer


def _torchs_attributes() -> set[str]:
    return set(vars(Optimizer([torch.zeros(1)], {})))


def storable(value: Any, owner: object, move: Callable[[Tensor], Tensor]) -> Any:
    """A copy that `torch.load(weights_only=True)` can read. Anything else could only be unpickled, which is unsafe."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return move(value.detach())
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (bool, int, float, str, type(None), torch.dtype, torch.Size):
        return value
    if type(value) in (list, tuple, set):
        return type(value)(storable(item, owner, move) for item in value)
    if type(value) in (dict, OrderedDict, Counter):
        return type(value)({storable(key, owner, move): storable(item, owner, move) for key, item in value.items()})
    raise LitModelError(
        f"{type(owner).__name__} has a {type(value).__name__} in its state, which a checkpoint cannot hold safely. "
        "Keep the state in tensors, numbers, text, lists and dicts."
    )
