"""Arithmetic that a GPU does less exactly than the interpreter, or that loses more at real sizes than at small ones."""

from typing import Any

import triton.language as tl
from triton.runtime.interpreter import ReduceScanOpInterface, TensorHandle, _LangPatchScope

from litmodel.ops.interpreter import StrictBuilder
from litmodel.workbench.sanitizer.findings import lines_in_kernel
from litmodel.workbench.sanitizer.session import Sanitizer

LONG_SUM = 8  # roundings. Each may cost half an eps, so these can take up a limit of 2 eps twice over
_WIDEN = "Keep the sum in tl.float32, and convert it once, at the end."
_WARP = 64  # the most threads that any GPU runs in step


def is_half(dtype: Any) -> bool:
    return dtype.scalar.name in ("fp16", "bf16")


class PrecisionBuilder(StrictBuilder):
    """A value's `attr` counts how often it has been rounded to half precision as a running sum."""

    def __init__(self, sanitizer: Sanitizer) -> None:
        super().__init__()
        self.sanitizer = sanitizer
        self.program: tuple[int, ...] = ()

    def patch_language(self, scope: _LangPatchScope) -> None:
        dot, apply = tl.dot, ReduceScanOpInterface.apply

        def checked_dot(input: Any, other: Any, *args: Any, **keywords: Any) -> Any:
            choices = (*args[1:3], keywords.get("input_precision"), keywords.get("allow_tf32"))
            if input.dtype == tl.float32 and all(getattr(each, "value", each) is None for each in choices):
                what = f"Program {self.program} multiplies fp32 tiles, which a GPU first rounds to TF32's 11 bits."
                cure = 'Pass input_precision="ieee". If you do want TF32, say so with input_precision="tf32".'
                self.sanitizer.report("TF32", lines_in_kernel(), what, cure)
            return dot(input, other, *args, **keywords)

        def checked_reduction(reduction: Any, tiles: Any) -> Any:
            if isinstance(tiles, tuple):
                return apply(reduction, tiles)
            result, values = apply(reduction, tiles), tiles.handle.data
            length = values.size if reduction.axis is None else values.shape[int(reduction.axis)]
            if reduction.combine_fn is tl.standard._sum_combine and is_half(tiles.dtype) and length > LONG_SUM:
                self.report_sum(f"sums {length} values in {tiles.dtype}")
            if result.handle.data.size == 1 and length > _WARP:
                self.whole_reduction()
            return result

        scope.set_attr(tl, "dot", checked_dot)
        scope.set_attr(ReduceScanOpInterface, "apply", checked_reduction)

    def whole_reduction(self) -> None:
        """A tile of several warps has been reduced to one value."""

    def report_sum(self, deed: str) -> None:
        self.sanitizer.report("half sum", lines_in_kernel(), f"Program {self.program} {deed}.", _WIDEN)

    def create_fadd(self, x: TensorHandle, y: TensorHandle) -> TensorHandle:
        return self._count(super().create_fadd(x, y), x, y, is_sum=True)

    def create_fsub(self, x: TensorHandle, y: TensorHandle) -> TensorHandle:
        return self._count(super().create_fsub(x, y), x, y, is_sum=True)

    def create_fmul(self, x: TensorHandle, y: TensorHandle) -> TensorHandle:
        return self._count(super().create_fmul(x, y), x, y)

    def create_dot(self, x: TensorHandle, y: TensorHandle, *rest: Any) -> TensorHandle:
        acc = rest[0]
        if is_half(acc.dtype):
            self.report_sum(f"sums the products of a tl.dot in {acc.dtype.scalar}")
        return self._count(super().create_dot(x, y, *rest), acc, is_sum=True)

    def cast_impl(self, x: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        return self._count(super().cast_impl(x, dtype), x)

    def create_fp_to_fp(self, x: TensorHandle, *rest: Any) -> TensorHandle:
        return self._count(super().create_fp_to_fp(x, *rest), x)

    def _count(self, result: TensorHandle, *operands: TensorHandle, is_sum: bool = False) -> TensorHandle:
        """Adding marks a value as a sum, and the first half-precision value that follows from it is one rounding."""
        counts = [each.attr["roundings"] for each in operands if "roundings" in each.attr]
        if counts or is_sum:
            n, was_added_to = max(counts, default=(0, False))
            is_sum |= was_added_to
            if is_sum and is_half(result.dtype):
                n, is_sum = n + 1, False
                if n == LONG_SUM:
                    self.report_sum(f"has rounded a running sum to {result.dtype.scalar} {n} times")
            result.attr["roundings"] = n, is_sum
        return result
