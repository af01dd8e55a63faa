"""Runs Metal shaders without a Mac, by compiling them as C++. docs/internals/metal-emulator.md is the manual."""

from metal_emulator.gpu import Fault, Gpu, Launch

__all__ = ["Fault", "Gpu", "Launch"]
