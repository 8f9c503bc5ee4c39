"""A user's file, for `--optimizer FILE.py:NAME` and `--lr_scheduler FILE.py:NAME`."""

from collections import deque

import numpy as np
import torch


class Odd(torch.optim.Optimizer):
    """It has state in every place, of kinds that torch's `load_state_dict` would garble, and it draws noise."""

    def __init__(self, params, lr=1e-3, weight_decay=0, pull=0.5):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "pull": pull, "seen": 0})
        self.n_steps = 0

    @torch.no_grad()
    def step(self):
        self.n_steps += 1
        self.state["total"] = self.state.get("total", 0) + 0.1
        for group in self.param_groups:
            group["seen"] += 1
            for p in group["params"]:
                state = self.state[p]
                state["mood"] = "fast" if state.get("mood") == "slow" else "slow"
                state["sum"] = state.get("sum", 0) * group["pull"] + p.grad.double()
                state["sizes"] = [*state.get("sizes", []), p.grad.norm().item()]
                scale = len(state["mood"] * (state["mood"] == "fast")) + self.state["total"] + sum(state["sizes"])
                update = state["sum"].float() * scale / self.n_steps + torch.randn_like(p) / group["seen"] / 10
                p -= group["lr"] * update


class Wander(torch.optim.lr_scheduler.LRScheduler):
    """A random walk, which only its saved state can continue."""

    def __init__(self, optimizer, spread=0.1):
        self.spread, self.factor = spread, 1.0
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch:
            self.factor *= np.exp(self.spread * torch.randn(()).item())
        return [lr * self.factor for lr in self.base_lrs]


class Queue(torch.optim.SGD):
    """Its state could only be pickled."""

    def step(self):
        self.state.setdefault("recent", deque(maxlen=2)).append(1)
        super().step()


class Forgetful(torch.optim.SGD):
    """Its state is where no checkpoint can see it."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.counter = iter(range(1, 99))

    def step(self):
        self.param_groups[0]["lr"] /= next(self.counter)
        super().step()


class Careful(Forgetful):
    """The same, with the methods that save it."""

    def state_dict(self):
        count = next(self.counter)
        self.counter = iter(range(count, 99))
        return super().state_dict() | {"count": count}

    def load_state_dict(self, state):
        self.counter = iter(range(state["count"], 99))
        super().load_state_dict(state)


def halving(n_done):
    return 0.5**n_done


def negative(n_done):
    return 4 - n_done
