"""Every private name of torch that the package uses, so that a new release of torch is checked against one file.

The exception is the state of a `torch.nn.Module`: `_parameters`, `_modules`, its tables of hooks, and the
`_load_from_state_dict` that a subclass overrides. The layers above read those where they need them.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _has_torch_function_unary,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

any_requires_grad = torch._C._any_requires_grad
are_functorch_transforms_active = _are_functorch_transforms_active
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
make_wrapper_subclass = Tensor._make_wrapper_subclass
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass

aten_to_copy = torch.ops.aten._to_copy
aten_has_compatible_shallow_copy_type = torch.ops.aten._has_compatible_shallow_copy_type

# torch changes these dictionaries in place.
global_forward_hooks = torch.nn.modules.module._global_forward_hooks
global_forward_pre_hooks = torch.nn.modules.module._global_forward_pre_hooks

_HAS_MPS = torch.backends.mps.is_built()


def is_plain_eager(x: Tensor) -> bool:
    """Tells whether nothing traces, transforms or profiles operators, so the dispatcher would only pass a call on."""
    return not (
        is_dynamo_compiling()
        or _has_torch_function_unary(x)
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _is_any_autocast_enabled()
        or (_HAS_MPS and torch.is_autocast_enabled("mps"))  # The call above leaves that device out.
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def schema_of(overload: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = overload._schema
    return schema


def redispatch_below_autograd(overload: Any, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    """Passes a call on from an operator's Autograd kernel, without recording it."""
    with torch._C._AutoDispatchBelowAutograd():
        return overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def version_of(tensor: Tensor) -> int:
    """Counts the writes to a tensor. One that inference mode made has no counter, and always gives 0."""
    return 0 if tensor.is_inference() else tensor._version
