"""Joins the files of csrc/metal into shaders, and has torch compile each at its first use."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gllm_ext._core.errors import CompilerError
from gllm_ext._kernels.program import bundle


class Shader(NamedTuple):
    """torch can neither include our files nor set function constants, so a shader is all its text in one piece."""

    files: tuple[str, ...]
    constants: str = ""

    def text(self) -> str:
        first, *rest = ((bundle() / "metal" / name).read_text("ascii") for name in ("common.h", *self.files))
        return "\n".join([first, self.constants, *rest])


def constants(**values: int) -> str:
    return "".join(f"constant constexpr int k{name} = {value};\n" for name, value in values.items())


@functools.cache
def library(shader: Shader) -> Any:
    if os.environ.get("PYTORCH_MPS_FAST_MATH", "0") != "0":  # torch would compile with fast math for any other value.
        raise CompilerError("unset PYTORCH_MPS_FAST_MATH: the kernels need infinity and NaN, which fast math drops")
    try:
        return torch.mps.compile_shader(shader.text())
    except (SyntaxError, RuntimeError) as error:
        raise CompilerError(f"Metal could not compile {shader.files[-1]}: {error}") from error


@functools.cache
def kernel(shader: Shader, name: str) -> Callable[..., None]:
    """The first lookup of a kernel builds its pipeline, and each later one would make a new wrapper."""
    try:
        function: Callable[..., None] = getattr(library(shader), name)
    except RuntimeError as error:
        raise CompilerError(f"Metal could not build the kernel {name}: {error}") from error
    return function
