"""Wraps other libraries' functions, where they offer no extension point."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

Wrapper = Callable[..., Any]
"""It takes the original function, and then that function's arguments."""


def wraps_method(owner: type, name: str) -> Callable[[Wrapper], Wrapper]:
    """A class method's wrapper gets the class as its second argument."""

    def install(wrapper: Wrapper) -> Wrapper:
        original = inspect.getattr_static(owner, name)
        is_of_class = isinstance(original, classmethod)
        wrapped = _wrapped(original.__func__ if is_of_class else original, wrapper)
        setattr(owner, name, classmethod(wrapped) if is_of_class else wrapped)
        return wrapper

    return install


def wraps_function(original: Callable[..., Any]) -> Callable[[Wrapper], Wrapper]:
    """Replaces a function in every module of its package that has imported it."""

    def install(wrapper: Wrapper) -> Wrapper:
        package, wrapped = original.__module__.partition(".")[0], _wrapped(original, wrapper)
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == package and vars(module).get(original.__name__) is original:
                setattr(module, original.__name__, wrapped)
        return wrapper

    return install


def _wrapped(original: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call
