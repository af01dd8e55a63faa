"""Registers operators, and gives them all a way around the dispatcher, `out=`, and derivatives."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from gllm_ext._backends import BACKENDS, backend_of
from gllm_ext._backends.registry import autocast_type_of
from gllm_ext._core.torch_compat import (
    any_requires_grad,
    is_alias_of,
    is_forward_ad_active,
    is_plain_eager,
    redispatch_below_autograd,
    schema_of,
)
from gllm_ext._native import check_memory
from gllm_ext._operators.operands import check_devices, check_out

Result = TypeVar("Result", Tensor, tuple[Tensor, Tensor], None)

_library = torch.library.Library("gllm_ext", "DEF")
_are_plain = frozenset([Tensor, torch.nn.Parameter, type(None), bool, int, float, str]).issuperset


class Operator(Generic[Result]):
    """Defines `torch.ops.gllm_ext.<name>`, and is the cheap way to call it, with all arguments by position.

    `dispatch` is the registered operator itself, so a call of it always goes through torch's dispatcher.

    There is no result, one, or two of one shape. They are on the device of the first tensor among the arguments. Unless
    a subclass says otherwise, they have its type too, and are contiguous.

    - `check(*arguments)` raises for wrong ones, reading no data, and returns the shape of the results.
    - `fill(*arguments, *results)` runs the kernel.
    - `formula(*arguments)` is the operator in torch's own operations, which run in its place where a derivative is
      wanted. It gets floating-point tensors as f32. Without one, wanting a derivative is an error.
    - `in_place` has the positions of the arguments that the kernel can overwrite with a result.
    """

    has_autograd_kernel = True

    def __init__(
        self,
        schema: str,
        check: Callable[..., Sequence[int]],
        fill: Callable[..., object],
        formula: Callable[..., Result] | None = None,
        in_place: Collection[int] = (),
    ) -> None:
        self.name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
        self._check, self._fill, self._in_place = check, fill, in_place
        self._formula: Callable[..., Result] | None = formula
        self._has_shortcuts = any(self.name in backend.SHORTCUTS for backend in BACKENDS.values())
        self.dispatch = getattr(torch.ops.gllm_ext, self.name).default
        parsed = schema_of(self.dispatch)
        parameters = parsed.arguments
        self._required = {index: each.name for index, each in enumerate(parameters) if str(each.type) == "Tensor"}
        self._first = min(self._required)
        self._defaults = tuple(parameter.default_value for parameter in parameters)
        self._result_count = len(parsed.returns)
        self._unsupported = {kind for kind, backend in BACKENDS.items() if not backend.supports(self.name)}
        for device_type in BACKENDS.keys() - self._unsupported:
            _library.impl(self.name, self._device_kernel, device_type.upper())
        if self.has_autograd_kernel:
            _library.impl(self.name, self._autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(self.dispatch, self._with_defaults(self._fake), lib=_library)

    def __call__(self, *arguments: Any, out: Result | None = None) -> Result:
        first = arguments[self._first]
        # The dispatcher costs more than a small kernel, so a call that it would only pass on goes around it.
        is_plain = (
            type(first) is Tensor
            and is_plain_eager(first)
            and not first.is_meta
            and not (is_grad_enabled() and any_requires_grad(*arguments))
        )
        if (
            is_plain
            and self._has_shortcuts
            and out is None
            and (shortcut := backend_of(first).SHORTCUTS.get(self.name))
            and first.is_contiguous()
            and not first.is_neg()
        ):
            try:
                if (quick := shortcut(*arguments)) is not None:
                    return quick  # type: ignore[return-value]
            except (TypeError, ValueError):
                pass  # The checks below name the cause, in the terms of the operator.
        if (
            is_plain
            and _are_plain(map(type, arguments))
            and not (self._unsupported and first.device.type in self._unsupported)
        ):
            check_memory(*arguments)
            if out is None:
                return self._run(arguments)  # type: ignore[no-any-return]
            results = self._checked_out(out, arguments)
            check_memory(*results)
            if self._can_write(results, arguments):
                self._fill(*arguments, *results)
                torch.autograd.graph.increment_version(results)
                return out

        if out is None:
            self._check(*arguments)  # Its errors are clearer than the schema's.
            return self.dispatch(*arguments)  # type: ignore[no-any-return]
        results, values = self._checked_out(out, arguments), self.dispatch(*arguments)
        for result, value in zip(results, [values] if self._result_count == 1 else values, strict=True):
            result.copy_(value)
        return out

    def _new_result(self, arguments: Sequence[Any], shape: Sequence[int]) -> Tensor:
        first: Tensor = arguments[self._first]
        if shape == first.shape and first.is_contiguous():
            return torch.empty_like(first)  # This is the quickest way to allocate.
        return first.new_empty(*shape) if shape else first.new_empty(())  # torch parses separate sizes twice as fast.

    def _new_results(self, arguments: Sequence[Any], shape: Sequence[int]) -> tuple[Tensor, ...]:
        if self._result_count == 0:
            return ()
        return (result := self._new_result(arguments, shape)), torch.empty_like(result)

    def _suits_kernel(self, result: Tensor) -> bool:
        return result.is_contiguous()

    def _with_defaults(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The dispatcher leaves off the last arguments if they have their default values."""
        return lambda *arguments: function(*arguments, *self._defaults[len(arguments) :])

    def _run(self, arguments: Sequence[Any]) -> Any:
        shape = self._check(*arguments)
        if self._result_count == 1:
            self._fill(*arguments, result := self._new_result(arguments, shape))
            return result
        self._fill(*arguments, *(results := self._new_results(arguments, shape)))
        return results or None

    def _device_kernel(self, *arguments: Any) -> Any:
        """The dispatcher passes None for any tensor, and torch's own copies would read past a storage that shrank."""
        for index, name in self._required.items():
            if arguments[index] is None:
                raise TypeError(f"{name} must be a tensor, not None")
        check_memory(*arguments)
        return self._run(arguments + self._defaults[len(arguments) :])

    def _fake(self, *arguments: Any) -> Any:
        # One meta tensor among real ones also ends up here, and must not yield a real tensor that nothing has filled.
        check_devices(arguments)
        shape = self._check(*arguments)
        if self._result_count == 1:
            return self._new_result(arguments, shape)
        return self._new_results(arguments, shape) or None

    def _autograd_kernel(self, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        if is_differentiated(arguments):
            return self._run_differentiably(arguments)
        return redispatch_below_autograd(self.dispatch, keys, *arguments)

    def _run_differentiably(self, arguments: Sequence[Any]) -> Any:
        if self._formula is None:
            raise NotImplementedError(f"{self.name} has no derivative; detach its inputs, or use torch.no_grad()")
        check_devices(arguments)
        self._with_defaults(self._check)(*arguments)
        first = arguments[self._first]
        in_f32 = [a.float() if isinstance(a, Tensor) and a.is_floating_point() else a for a in arguments]
        with torch.autocast(autocast_type_of(first), enabled=False):
            values = self._with_defaults(self._formula)(*in_f32)
        return values.to(first.dtype) if self._result_count == 1 else tuple(value.to(first.dtype) for value in values)

    def _checked_out(self, out: Tensor | Sequence[Tensor], arguments: Sequence[Any]) -> Sequence[Tensor]:
        shape, first = self._check(*arguments), arguments[self._first]
        results: Any = [out] if self._result_count == 1 else out
        if not isinstance(results, tuple | list) or len(results) != self._result_count:
            raise TypeError(f"out must be a tuple of {self._result_count} tensors")
        for result in results:
            check_out(result, first, shape)
        if len(results) > 1 and results[0] is results[1]:
            raise ValueError("out must be different tensors")
        return results

    def _can_write(self, results: Sequence[Tensor], arguments: Sequence[Any]) -> bool:
        """Tells whether the kernel may write into `out` itself. If not, its results are copied there."""
        for result in results:
            if type(result) is not Tensor or not self._suits_kernel(result) or result.is_neg() or result.requires_grad:
                return False
            for position, argument in enumerate(arguments):
                is_overwritten = argument is result and position in self._in_place
                if not is_overwritten and isinstance(argument, Tensor) and is_alias_of(argument, result):
                    return False
        return True


def is_differentiated(arguments: Sequence[Any]) -> bool:
    if is_grad_enabled() and any_requires_grad(*arguments):
        return True
    return is_forward_ad_active() and any(
        isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None for argument in arguments
    )
