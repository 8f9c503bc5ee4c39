"""The functions of PyTorch's that a mod may use, each made of the simple operations in symbols.py.

To add one, write it with those that are here and give it a row at the end. Its gradient follows by itself.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from litmodel.kernels.attention.expressions.symbols import (
    FUNCTIONS,
    Symbol,
    Untraceable,
    binary,
    cast,
    checked,
    common_kind,
    compare,
    literal,
    of_floats,
    symbol,
    where,
)

minimum, maximum = partial(binary, "min"), partial(binary, "max")
exp, log, sigmoid = (partial(of_floats, op) for op in ("exp", "log", "sigmoid"))


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """A float that lies on a bound keeps its whole gradient, which `minimum` would halve."""
    if min is not None:
        x = where(x < min, min, x) if common_kind(x, min) == "float" else maximum(x, min)
    if max is not None:
        x = where(x > max, max, x) if common_kind(x, max) == "float" else minimum(x, max)
    return x


def _abs(x: Any) -> Any:
    if common_kind(x) == "float":
        return x * _sign(x)
    return maximum(maximum(x, 0 - x), 0)


def _sign(x: Any) -> Any:
    return cast(where(x < 0, -1, x > 0), common_kind(x, 0))


def _floor(x: Any) -> Any:
    return of_floats("floor", x) if common_kind(x) == "float" else x


def _trunc(x: Any) -> Any:
    return where(x < 0, -_floor(-x), _floor(x))


def _round(x: Any) -> Any:
    """Halves go to the even side."""
    if common_kind(x) != "float":
        return x
    down = _floor(x)
    return down + ((x - down > 0.5) | ((x - down == 0.5) & (_floor(down / 2) * 2 != down)))


def _divide(x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return of_floats("div", x, y)
    if common_kind(x, y) == "float":
        # PyTorch finds the exact remainder first. To round the quotient instead would make 1 // 0.1 into 10, not 9.
        if not isinstance(y, int | float) or y * 1024 % 1:
            raise Untraceable("the kernels take `//` and `%` of floats only by a number such as 8 or 0.25")
        return (_floor if rounding_mode == "floor" else _trunc)(of_floats("div", x, y))
    x, y = _safe_to_divide(x, y)
    quotient = binary("quotient", x, y)  # C and Triton round towards zero
    return quotient if rounding_mode == "trunc" else quotient - _rounds_up(x, y)


def _remainder(x: Any, y: Any) -> Any:
    if common_kind(x, y) == "float":
        return x - _divide(x, y, rounding_mode="floor") * y
    x, y = _safe_to_divide(x, y)
    return binary("rest", x, y) + y * _rounds_up(x, y)


def _safe_to_divide(x: Any, y: Any) -> tuple[Any, Any]:
    """To divide by zero would crash the process. So would -2**63 / -1, and NaN.long() is -2**63 on x86."""
    x, y = symbol(x), literal(y) if isinstance(y, int) else y  # to divide by a literal is a quick multiplication
    if x.node.low == -(2**63) and y.node.low < 0:
        x = maximum(x, literal(1 - 2**63))
    return x, y if y.node.low > 0 or y.node.high < 0 else checked(where(y == 0, 1, y), y != 0)


def _rounds_up(x: Any, y: Any) -> Any:
    if min(x.node.low, y.node.low) >= 0:
        return 0
    return (binary("rest", x, y) != 0) & ((x < 0) ^ (y < 0))


def _pow(x: Any, exponent: Any) -> Any:
    kind = common_kind(x, exponent)
    if isinstance(exponent, int | float) and exponent % 1 == 0 and abs(exponent) <= 16:
        product = reduce(lambda a, b: a * b, [cast(x, kind)] * abs(int(exponent)), cast(1, kind))
        return product if exponent >= 0 else 1 / product
    if kind != "float":
        if isinstance(x, int) and x == 2:
            return _shift_left(1, exponent)
        raise Untraceable("the kernels have no powers of whole numbers but small ones, and those of 2. Use a float")
    if isinstance(exponent, float) and exponent == 0.5:
        return of_floats("sqrt", x)
    if isinstance(x, int | float) and x > 0:
        return exp(exponent * math.log(x))
    x, exponent = cast(x, "float"), cast(exponent, "float")
    size = exp(exponent * log(where(x == 0, 1, _abs(x))))
    sign = where(x >= 0, 1, where(exponent % 2 == 0, 1, where(exponent % 2 == 1, -1, math.nan)))
    at_zero = where(exponent == 0, 1, where(exponent < 0, math.inf, 0))
    return where(x == 0, at_zero, sign * size)


def _shift_left(x: Any, bits: Any) -> Any:
    if symbol(bits).node.low < 0 or symbol(bits).node.high > 62 or common_kind(x, bits) == "float":
        raise Untraceable("a power of two may not fit 64 bits. Use a float, such as 2.0")
    return binary("shift", x, bits)


def _softplus(x: Any) -> Any:
    return maximum(x, 0.0) + log(1 + exp(-_abs(x)))


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * (1 + of_floats("erf", x * math.sqrt(0.5))) / 2


def _to(x: Any, dtype: Any) -> Any:
    if isinstance(dtype, Symbol):
        dtype = dtype.dtype
    if dtype in (torch.int32, torch.int64):
        return x if common_kind(x).startswith("int") else cast(x, "int32" if common_kind(x) == "bool" else "int64")
    if dtype not in (torch.float32, torch.float64, torch.bool):
        raise Untraceable(f"the kernels do not convert to {dtype}")
    return cast(x, "bool" if dtype == torch.bool else "float")


def _full(like: Any, value: Any, dtype: Any = None, device: Any = None) -> Any:
    return _to(symbol(value), dtype or like.dtype)


def _new_full(like: Any, size: Any, value: Any, **options: Any) -> Any:
    if size not in ((), (1,), 1):
        raise TypeError
    return _full(like, value, **options)


def _not_an_axis(other: Any) -> Any:
    if not isinstance(other, Symbol):
        raise TypeError
    return other


def _logical(op: str, x: Any, y: Any) -> Any:
    return binary(op, cast(x, "bool"), cast(y, "bool"))


_BY_NAMES: dict[str, Callable] = {
    "add": partial(binary, "add"),
    "sub subtract": partial(binary, "sub"),
    "mul multiply": partial(binary, "mul"),
    "truediv div divide true_divide": _divide,
    "floordiv floor_divide": partial(_divide, rounding_mode="floor"),
    "mod remainder": _remainder,
    "fmod": lambda x, y: x - _divide(x, y, rounding_mode="trunc") * y,
    "pow": _pow,
    "neg negative": lambda x: 0 - x,
    "pos positive clone contiguous squeeze": lambda x: x,
    "detach": lambda x: of_floats("detach", x) if common_kind(x) == "float" else x,
    "abs absolute": _abs,
    "sign": _sign,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "minimum": minimum,
    "maximum": maximum,
    "min": lambda x, other: minimum(x, _not_an_axis(other)),
    "max": lambda x, other: maximum(x, _not_an_axis(other)),
    "clamp clip": clamp,
    "clamp_min": lambda x, min: clamp(x, min=min),
    "clamp_max": lambda x, max: clamp(x, max=max),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": _trunc,
    "round": _round,
    "lt less": partial(compare, "lt"),
    "le less_equal": partial(compare, "le"),
    "gt greater": lambda x, y: compare("lt", y, x),
    "ge greater_equal": lambda x, y: compare("le", y, x),
    "eq": partial(compare, "eq"),
    "ne not_equal": partial(compare, "ne"),
    "and bitwise_and": partial(binary, "and"),
    "or bitwise_or": partial(binary, "or"),
    "xor bitwise_xor": partial(binary, "xor"),
    "invert bitwise_not": lambda x: x ^ True if common_kind(x) == "bool" else -1 - x,
    "lshift": _shift_left,
    "rshift": lambda x, bits: x // (2**bits),
    "logical_and": partial(_logical, "and"),
    "logical_or": partial(_logical, "or"),
    "logical_xor": partial(_logical, "xor"),
    "logical_not": lambda x: x == 0,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, _to(symbol(value), x.dtype), x),
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": lambda x: exp(x) - 1,
    "log": log,
    "log2": partial(of_floats, "log2"),
    "log10": lambda x: log(x) / math.log(10),
    "log1p": lambda x: log(1 + x),
    "sqrt": partial(of_floats, "sqrt"),
    "rsqrt": lambda x: 1 / of_floats("sqrt", x),
    "sin": partial(of_floats, "sin"),
    "cos": partial(of_floats, "cos"),
    "erf": partial(of_floats, "erf"),
    "sigmoid": sigmoid,
    "tanh": lambda x: 2 * sigmoid(2 * x) - 1,
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "relu": lambda x, inplace=False: where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1.0, inplace=False: where(x > 0, x, alpha * (exp(clamp(x, max=0)) - 1)),
    "silu": lambda x, inplace=False: x * sigmoid(x),
    "gelu": _gelu,
    "to type type_as": _to,
    "float double": partial(_to, dtype=torch.float32),
    "long int": partial(_to, dtype=torch.int64),
    "bool": partial(_to, dtype=torch.bool),
    "full_like": _full,
    "zeros_like": partial(_full, value=0),
    "ones_like": partial(_full, value=1),
    "new_full": _new_full,
    "new_zeros": partial(_new_full, value=0),
    "new_ones": partial(_new_full, value=1),
}
FUNCTIONS.update({name: function for names, function in _BY_NAMES.items() for name in names.split()})
