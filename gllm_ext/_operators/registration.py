"""What all operators share: registration, the way around the dispatcher, `out=`, and derivatives."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad, _is_alias_of
from torch.autograd import forward_ad

from gllm_ext._library import is_unobserved
from gllm_ext._options import check_dtype

_library = torch.library.Library("gllm_ext", "FRAGMENT")
_are_plain = frozenset([Tensor, torch.nn.Parameter, type(None), bool, int, float, str]).issuperset


class Operator:
    """Defines `torch.ops.gllm_ext.<name>`, and is the cheap way to call it, with all arguments by position.

    The first argument is a tensor. Results are contiguous, and have its type and device.

    - `check(*arguments)` raises for wrong ones, reading no data, and returns the shape of the results.
    - `fill(*arguments, *results)` runs the kernel.
    - `formula(*arguments)` is the operator in torch's own operations, which run in its place where a derivative is
      wanted. Without one, that is an error.
    - `in_place` has the positions of the arguments that the kernel can overwrite with a result.
    """

    def __init__(
        self,
        schema: str,
        check: Callable[..., Sequence[int]],
        fill: Callable[..., None],
        formula: Callable[..., Any] | None = None,
        in_place: Collection[int] = (),
    ) -> None:
        self.name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
        self._check, self._fill, self._formula, self._in_place = check, fill, formula, in_place
        self._overload = getattr(torch.ops.gllm_ext, self.name).default
        self._result_count = len(self._overload._schema.returns)
        for device in ("CPU", "CUDA"):
            _library.impl(self.name, self._run, device)
        _library.impl(self.name, self._differentiate, "Autograd", with_keyset=True)
        torch.library.register_fake(self._overload, self._fake, lib=_library)

    def __call__(self, *arguments: Any, out: Tensor | Sequence[Tensor] | None = None) -> Any:
        first = arguments[0]
        # The dispatcher costs more than a small kernel, so a call that it would only pass on goes around it.
        if (
            type(first) is Tensor
            and is_unobserved(first)
            and _are_plain(map(type, arguments))
            and not first.is_meta
            and not (is_grad_enabled() and _any_requires_grad(*arguments))
        ):
            if out is None:
                return self._run(*arguments)
            results = self._checked_out(out, arguments)
            if self._can_write(results, arguments):
                self._fill(*arguments, *results)
                torch.autograd.graph.increment_version(results)
                return out

        if out is None:
            self._check(*arguments)  # for better errors than the schema's
            return self._overload(*arguments)
        results, values = self._checked_out(out, arguments), self._overload(*arguments)
        for result, value in zip(results, [values] if self._result_count == 1 else values, strict=True):
            result.copy_(value)
        return out

    def _new_result(self, first: Tensor, shape: Sequence[int]) -> Tensor:
        return first.new_empty(shape)

    def _suits_kernel(self, result: Tensor) -> bool:
        return result.is_contiguous()

    def _run(self, *arguments: Any) -> Any:
        first, shape = arguments[0], self._check(*arguments)
        if self._result_count == 1:
            self._fill(*arguments, result := self._new_result(first, shape))
            return result
        results = tuple(self._new_result(first, shape) for _ in range(self._result_count))
        self._fill(*arguments, *results)
        return results

    def _fake(self, *arguments: Any) -> Any:
        _check_devices(arguments)  # One meta tensor among real ones also ends up here.
        shape = self._check(*arguments)
        results = tuple(self._new_result(arguments[0], shape) for _ in range(self._result_count))
        return results[0] if self._result_count == 1 else results

    def _differentiate(self, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        if not _is_differentiated(arguments):
            with torch._C._AutoDispatchBelowAutograd():
                return self._overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
        if self._formula is None:
            raise NotImplementedError(f"{self.name} has no derivative; detach its inputs, or use torch.no_grad()")
        _check_devices(arguments)
        self._check(*arguments)
        return self._formula(*arguments)

    def _checked_out(self, out: Tensor | Sequence[Tensor], arguments: Sequence[Any]) -> Sequence[Tensor]:
        first, shape = arguments[0], tuple(self._check(*arguments))
        results: Any = [out] if self._result_count == 1 else out
        if not isinstance(results, tuple | list) or len(results) != self._result_count:
            raise TypeError(f"out must be a tuple of {self._result_count} tensors")
        for result in results:
            check_tensor(result, "out", like=first)
            if result.shape != shape:
                raise ValueError(f"out has shape {list(result.shape)}, but the result has {list(shape)}")
            if result.device != first.device:
                raise ValueError(f"tensors must be on one device, but out is on {result.device}, not on {first.device}")
        if len(results) > 1 and results[0] is results[1]:
            raise ValueError("out must be different tensors")
        return results

    def _can_write(self, results: Sequence[Tensor], arguments: Sequence[Any]) -> bool:
        """Otherwise the results take a detour through new tensors."""
        for result in results:
            if type(result) is not Tensor or not self._suits_kernel(result) or result.is_neg() or result.requires_grad:
                return False
            for position, argument in enumerate(arguments):
                is_overwritten = argument is result and position in self._in_place
                if not is_overwritten and isinstance(argument, Tensor) and _is_alias_of(argument, result):
                    return False
        return True


def check_tensor(tensor: Tensor, name: str, like: Tensor | None = None) -> None:
    """It must have a type that kernels compute in, and the same as `like`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if like is None:
        check_dtype(tensor.dtype, name)
    elif tensor.dtype is not like.dtype:
        raise TypeError(f"{name} must be {like.dtype} like the first operand, not {tensor.dtype}")


def _check_devices(arguments: Sequence[Any]) -> None:
    devices = {str(argument.device) for argument in arguments if isinstance(argument, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"tensors must be on one device, not on {' and '.join(sorted(devices))}")


def _is_differentiated(arguments: Sequence[Any]) -> bool:
    if is_grad_enabled() and _any_requires_grad(*arguments):
        return True
    return forward_ad._current_level >= 0 and any(
        isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None for argument in arguments
    )
