"""`@op`: a function in plain PyTorch, for which a kernel may stand in.

    @op                                 the body is the reference, and runs wherever no kernel does
    def shifted_norm(x, weight): ...

    @shifted_norm.kernel("triton")      the same arguments and the same result, sooner
    def with_triton(x, weight): ...

    @shifted_norm.cases                 arguments for `litmodel kernels check | compile | bench`
    def cases(draw): ...

A kernel stands in only while

    the modules that it skips have no hooks and are not overridden (stock.py);
    the lines that it skips are those that it was checked against (fingerprints.py);
    it agreed with the reference on the first call of this kind (first_use.py).

If one of the last two fails there is a note, or an error if those kernels were asked for by name. Whatever
turns a kernel down also tells the profile why, if one is being made (observing.py).
"""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import update_wrapper
from importlib import import_module
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch._C._autograd import _profiler_enabled
from torch._C._profiler import _RecordFunctionFast

from litmodel.errors import LitModelError
from litmodel.ops import backends, first_use
from litmodel.ops.arguments import device_of, needs_grad, signature, tensors_in
from litmodel.ops.backends import TITLES, Scope, current_scope, is_autocast, is_being_transformed, note_once
from litmodel.ops.cases import Draw, Work
from litmodel.ops.fingerprints import Fingerprint, Watch
from litmodel.ops.first_use import NO_BACKWARD, Verdict
from litmodel.ops.forward_only import with_reference_gradient
from litmodel.ops.observing import Call, current_observer
from litmodel.ops.replay import is_recording
from litmodel.ops.stock import Modification, modification_of, noting_modifications, override_of

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable)

OPS: dict[str, "Op"] = {}  # every operation that has been defined, by its full name


class Op(Generic[Parameters, Result]):
    """A reference, with the kernels and the cases that have registered on it."""

    def __init__(self, reference: Callable[Parameters, Result] | None = None) -> None:
        if reference is None or not hasattr(reference, "__qualname__"):
            raise LitModelError("Write @op, with no brackets, above a function.")
        update_wrapper(self, reference)
        self.reference: Callable[..., Result] = reference
        self.name = reference.__qualname__
        self.kernels: list[Kernel] = []  # in the order in which those of one back end are tried
        self.case_makers: list[Callable[[Draw], Iterable]] = []
        self.calls = Counter[str]()  # how many each back end has answered. The reference is "torch"
        self.count_work: Callable[..., Work | tuple[Work, Work]] | None = None

        self._signature = inspect.signature(reference)
        kinds = {name: parameter.kind for name, parameter in self._signature.parameters.items()}
        if inspect.Parameter.VAR_KEYWORD in kinds.values():
            raise LitModelError(f"An operation names each of its arguments, so {self.name} cannot take **keywords.")
        self._keywords = [name for name, kind in kinds.items() if kind is inspect.Parameter.KEYWORD_ONLY]
        self._n_positional = -1 if self._keywords else len(kinds)
        self.plain = self.by_position(reference)
        OPS[f"{reference.__module__}.{self.name}"] = self

    def kernel(
        self,
        backend: str,
        *,
        when: Callable[..., object] | None = None,
        shrink: Callable[..., tuple] | None = None,
        training: bool = True,
        overwrites: str | None = None,
    ) -> Callable[[Function], Function]:
        """Register a function that takes the reference's arguments. It may return None, to leave a call to others.

        Args:
            backend: "triton", "native" for a CPU, or "fallback" for plain PyTorch on any device.
            when: Given the arguments, whether it may run. By default, whether the modules among them are stock.
            shrink: Given the arguments, smaller ones for the check on first use. By default, their first rows.
            training: Whether it runs where gradients are needed. If it has none, it gets the reference's.
            overwrites: The name of an argument whose memory it may use for its result.
        """
        if not isinstance(backend, str) or backend not in TITLES:
            raise LitModelError(f'Write @{self.name}.kernel("triton"), "native" or "fallback", not {backend!r}.')
        if backend == "triton" and "triton" in sys.modules:
            import_module("litmodel.ops.launch")  # from now on, `kernel[grid](...)` takes tensors on a CPU too

        def register(function: Function) -> Function:
            kernel = Kernel(self, backend, function, when, shrink, training, overwrites)
            others = [each for each in self.kernels if each.identity != kernel.identity]  # a cell may be run again
            self.kernels = sorted([kernel, *others], key=lambda each: each.fingerprint.is_ours)
            for each in self.kernels:
                each.take_defaults()
            return function

        return register

    def cases(self, function: Function) -> Function:
        """Register a generator of arguments. It is given a `Draw`, and yields tuples or `Case`s."""
        self.case_makers.append(function)
        return function

    def work(self, function: Function) -> Function:
        """Register a function from a call's arguments to its `Work`, or to that of its forward and backward passes.

        The profile sets that against the device's peaks. By default, it counts each tensor's bytes once.
        """
        self.count_work = self.by_position(function)
        return function

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_being_transformed():
            return self.reference(*args, **kwargs)
        arguments = self.bind(*args, **kwargs) if kwargs or len(args) != self._n_positional else args
        scope = current_scope()
        if scope.overrides and self in scope.overrides:
            return scope.overrides[self](*arguments)
        if scope.model is None and arguments and isinstance(getattr(arguments[0], "kernels", None), str):
            with backends.kernels_of(arguments[0]):  # an operation on a whole model takes that model's choice
                return self(*args, **kwargs)

        observer = current_observer()
        if scope.is_check or not (observer or _profiler_enabled()):
            return self._dispatch(arguments, scope, None)
        # This is what `torch.profiler` shows. A step that is being recorded would take `record_function` for its own.
        with _RecordFunctionFast(self.name):
            if observer is None:
                return self._dispatch(arguments, scope, None)
            call = Call(self, arguments, scope)
            return observer(call, lambda: self._dispatch(arguments, scope, call))

    def _dispatch(self, arguments: tuple, scope: Scope, call: Call | None) -> Result:
        """Run the first kernel that takes the call, or else the reference. `call`, if given, learns which and why."""
        device = device_of(arguments)
        for kernel, edit in scope.once((self, device), self._kernels_for, scope.choice, device):
            if edit:
                kernel.report_edit(edit, arguments, scope, call)
                continue
            takes = kernel.when(*arguments) if call is None else kernel.when_observed(arguments, call)
            if takes and (result := kernel.run(arguments, scope, device, call)) is not None:
                self.calls[kernel.backend] += 1
                return result
        if not scope.is_check:
            self.calls["torch"] += 1
        return self.plain(*arguments)

    def _kernels_for(self, choice: str, device: torch.device) -> list[tuple["Kernel", str | None]]:
        """Those to try, each with any edit that stands in its way."""
        found = []
        for backend in backends.backends_for(choice, device):
            if reason := backends.why_unavailable(backend, device.type):
                note_once(f"The {TITLES[backend]} kernels cannot run: {reason}. PyTorch runs instead.")
            usable = (kernel for kernel in self.kernels if not (reason and kernel.fingerprint.is_ours))
            found += [(kernel, kernel.edit()) for kernel in usable if kernel.backend == backend]
        return found

    def bind(self, *args: Any, **kwargs: Any) -> tuple:
        """Every argument in its place, with the defaults filled in."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return *bound.args, *bound.kwargs.values()

    def by_position(self, function: Callable) -> Callable:
        """A function with the reference's parameters, made to take what `bind` returns."""
        if not (n := len(self._keywords)):
            return function
        return lambda *arguments: function(*arguments[:-n], **dict(zip(self._keywords, arguments[-n:], strict=True)))

    def position_of(self, parameter: str) -> int:
        if parameter not in self._signature.parameters:
            raise LitModelError(f"{self.name} has no parameter named {parameter!r}.")
        return list(self._signature.parameters).index(parameter)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        """So that it can be a method."""
        return self if owner is None else MethodType(self, owner)

    def __reduce__(self) -> str:
        """It is copied and pickled by name, as a function is."""
        return self.name


op = Op


class Kernel:
    """One function that may stand in for a reference, and what is known about it. `Op.kernel` explains its fields."""

    def __init__(
        self, op: Op, backend: str, function: Callable, when: Any, shrink: Any, training: bool, overwrites: str | None
    ) -> None:
        self.op, self.backend, self.training = op, backend, training
        self.title = "fused PyTorch" if backend == "fallback" else TITLES[backend]
        self.function = op.by_position(function)
        self._when, self._shrink = (each and op.by_position(each) for each in (when, shrink))
        self.overwritten = None if overwrites is None else op.position_of(overwrites)
        self.identity = backend, function.__module__, function.__qualname__
        home = sys.modules.get(function.__module__) or sys.modules["__main__"]
        self.fingerprint = Fingerprint(f"{backend} {op.name} {function.__name__}", home)
        self.verdicts: dict[Hashable, Verdict] = {}  # by signature
        self._watch: Watch | None = None

    def take_defaults(self) -> None:
        """A user's kernel for one of our operations needs the same guards as ours, and can shrink as they do."""
        ours = [each for each in self.op.kernels if each.fingerprint.is_ours and not self.fingerprint.is_ours]
        inherited = next((each._when for each in ours if each.backend == self.backend), None)
        self.when: Callable[..., object] = self._when or inherited or _are_stock
        self.shrink = self._shrink or next((each._shrink for each in ours if each._shrink), None)

    def edit(self) -> str | None:
        """What has changed since it was checked, if anything has."""
        if self.fingerprint.record:
            return next(map(self.fingerprint.explain, self.fingerprint.changes()), None)
        if self.fingerprint.is_ours:
            return "`litmodel kernels check --renew` has not passed it"
        # A user's kernel needs no record. Its checks on first use then count for as long as nothing is swapped.
        if self._watch is None or self._watch.has_moved():
            self._watch, self.verdicts = Watch.over(self.op.reference), {}
        return None

    def report_edit(self, edit: str, arguments: tuple, scope: Scope, call: Call | None) -> None:
        if not self._lacks_backward(arguments):  # or it would not have run anyway
            self._report(f"The {self.op.name} kernel falls back: {edit}.", scope)
        if call:
            call.causes[self] = next(map(self.fingerprint.locate, self.fingerprint.changes()), edit)

    def when_observed(self, arguments: tuple, call: Call) -> bool:
        """Its `when`. If that says no, `call` learns why."""
        with noting_modifications() as found:
            if self.when(*arguments):
                return True
        # A `when` may remember an earlier answer, and so not ask again. Then the modules themselves show the cause.
        parts = [each for each in arguments if each is not call.scope.model]
        call.causes[self] = found[-1] if found else _modification_among(parts)
        if self._lacks_backward(arguments):  # so it would not have run anyway
            call.causes[self] = f"the {self.title} kernel {NO_BACKWARD}"
        return False

    def _lacks_backward(self, arguments: tuple) -> bool:
        return not self.training and needs_grad(arguments)

    def run(self, arguments: tuple, scope: Scope, device: torch.device, call: Call | None) -> Any:
        """Its result, or None if it must leave this call to others."""
        memo = {} if scope.memo is None else scope.memo
        key = signature(arguments, memo), device, torch.is_grad_enabled(), torch._C._is_any_autocast_enabled()
        if (verdict := self.verdicts.get(key)) is None:
            if (verdict := self._check(arguments, device)) is None:
                return None
            if not verdict.may_pass:
                self.verdicts[key] = verdict
        result = None
        try:
            if verdict.runs and verdict.is_forward_only:
                result = with_reference_gradient(self.op.plain, self.function, arguments)
            elif verdict.runs:
                result = self.function(*arguments)
        except Exception as error:
            if not type(error).__module__.startswith("triton.") or device.type != "cuda":
                raise
            # The whole shapes may need another compilation than those of the check, and that one may fail.
            verdict = self.verdicts[key] = Verdict(fault=f"it cannot be built ({backends.describe_error(error)})")
        if verdict.fault:
            self._report(f"The {self.title} {self.op.name} kernel falls back: {verdict.fault}.", scope)
        if call and result is not None:
            call.kernel, call.is_forward_only = self, verdict.is_forward_only
        elif call:
            cause = f"failed its check on first use: {verdict.fault}" if verdict.fault else verdict.excuse
            call.causes[self] = cause and f"the {self.title} kernel {cause}"
        return result

    def _check(self, arguments: tuple, device: torch.device) -> Verdict | None:
        if not _are_plain(arguments, device):
            return Verdict(excuse="takes only plain tensors, all on one device")
        if self._lacks_backward(arguments):
            return Verdict(excuse=NO_BACKWARD)
        if self.backend == "native" and is_autocast(device):
            return Verdict(excuse="would ignore autocast")
        if device.type == "meta":  # there are no values to compare
            return Verdict(runs=True)
        if is_recording(device):  # a check cannot be made now, so this call is the reference's
            return None
        return first_use.check(self.op.plain, self.function, self.when, self.shrink, self.overwritten, arguments)

    def _report(self, fault: str, scope: Scope) -> None:
        if self.backend == scope.choice:
            raise LitModelError(f"{fault} With kernels=auto, PyTorch takes its place.")
        note_once(f"{fault} PyTorch runs instead.")


def _are_stock(*arguments: Any) -> bool:
    return _modification_among(arguments) is None


def _modification_among(arguments: Iterable[Any]) -> Modification | None:
    for argument in arguments:
        if isinstance(argument, nn.Module):
            if modification := modification_of(argument):
                return modification
            if _overrides_ours(type(argument)):
                return override_of(argument, "forward")
    return None


def _overrides_ours(kind: type) -> bool:
    """Whether a user's class has a `forward` in place of one of litmodel's, and that is not itself an operation."""
    forwards = [vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base)]
    is_ours = [each.__module__.startswith("litmodel.") for each in forwards]
    return any(is_ours) and not is_ours[0] and not isinstance(forwards[0], Op)


def _are_plain(arguments: tuple, device: torch.device) -> bool:
    """A kernel takes addresses on one device. So a tensor subclass, such as a sharded weight, is left to PyTorch."""
    own = [[*each.parameters(False), *each.buffers(False)] for each in arguments if isinstance(each, nn.Module)]
    tensors = tensors_in([*own, *(each for each in arguments if isinstance(each, Tensor | tuple))])
    return all(type(x) in (Tensor, nn.Parameter) and (x.device == device or x.ndim == 0) for x in tensors)
