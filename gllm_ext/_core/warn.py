"""Warns at the line of the user's program that caused it, however deep inside the package that is found."""

import itertools
import sys
import traceback
import warnings


def warn(message: str) -> None:
    """Blames the first caller outside the package."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda module: module.startswith("gllm_ext."), modules)
    warnings.warn(message, stacklevel=len(list(ours)) + 1)
