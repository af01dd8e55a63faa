"""Runs Metal shaders without a Mac, by compiling them as C++. docs/internals/metal-emulator.md is the manual."""

from metal_emulator.gpu import Fault, Gpu, Launch
from metal_emulator.syntax import check_syntax
from metal_emulator.vocabulary import builtins_not_in_peers

__all__ = ["Fault", "Gpu", "Launch", "builtins_not_in_peers", "check_syntax"]
