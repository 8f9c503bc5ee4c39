"""A function of each number, whose result does not depend on where in a tensor the number lies."""

from collections.abc import Callable

from torch import Tensor


def elementwise(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, such as a sigmoid.

    On a CPU, PyTorch finishes a tensor with other code than it begins with, and the two differ in the last bit. A
    token's result would then depend on its batch (kernels/attention/softmax.h). In fp64, that is rounded away.
    """
    return function(x.double()).to(x.dtype) if x.is_cpu and not x.requires_grad else function(x)
