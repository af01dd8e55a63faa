"""Builds the runtime, and compiles shaders into libraries that run on it."""

import ctypes
import fcntl
import functools
import itertools
import re
import sys
from pathlib import Path

import pytest

from emulator.toolchain import cached, run, tool
from metal_emulator import source

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "metal-emulator"

COMMON_OPTIONS = ("-shared", "-fPIC", "-fno-plt", "-pipe", "-ffp-contract=off", f"-I{source.INCLUDE}")
RUNTIME_OPTIONS = ("-std=c++20", "-O2", "-Wall", "-Wextra", "-fno-semantic-interposition", "-fcf-protection=none")
SHADER_OPTIONS = (
    *("-std=gnu++17", "-O1", "-g1", "-fwhole-program", "-fno-exceptions", "-fno-rtti", "-fmax-errors=5"),
    # These give Metal's arithmetic, and make a variable that was never set spoil the result.
    *("-fsigned-char", "-fsingle-precision-constant", "-fno-math-errno", "-ftrivial-auto-var-init=pattern"),
    # The runtime implements the sanitizers' hooks.
    *("-fsanitize=thread,alignment,bounds-strict,integer-divide-by-zero", "-fno-sanitize-recover=all"),
    *("--param=tsan-instrument-func-entry-exit=0", "-nostdlib"),
    # A barrier is known by its return address, so the compiler must not copy it into two branches.
    "-fno-thread-jumps",
    *("-Werror=return-type", "-Werror=vla", "-Werror=frame-larger-than=65536", "-Wno-attributes", "-Wno-psabi"),
)

# GCC does not instrument a structure that is passed to a call or returned from one, so every call is inlined.
ENTRY = """
extern "C" [[gnu::flatten, gnu::externally_visible]] void entry_{name}() {{
  emulator::call<{arguments}>({function});
}}
"""


@functools.cache
def _ingredients():
    """Everything besides a shader's text that its library depends on."""
    if sys.platform != "linux":
        pytest.skip("the Metal emulator needs Linux")
    files = sorted([*HERE.glob("include/*"), *HERE.glob("src/*")])
    return [run(tool("g++"), "--version"), COMMON_OPTIONS, RUNTIME_OPTIONS, *(path.read_text() for path in files)]


@functools.cache
def _runtime_path():
    def build(path):
        # One translation unit reads the standard headers only once, and lets the hooks inline the checks.
        text = "".join(f'#include "{file}"\n' for file in sorted(HERE.glob("src/*.cpp")))
        run(tool("g++"), *COMMON_OPTIONS, *RUNTIME_OPTIONS, "-xc++", "-", "-o", path, input=text)

    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Every worker wants it at the same moment.
        return cached(BUILD, "runtime.so", _ingredients(), build)


@functools.cache
def runtime():
    # PyDLL keeps the interpreter's lock, which guards the runtime's global state.
    return ctypes.PyDLL(str(_runtime_path()))


@functools.cache
def _processor_options():
    """Without F16C, every conversion of a half is a slow call."""
    return ("-mf16c",) if " f16c" in Path("/proc/cpuinfo").read_text() else ()


def _as_cpp(code, kernels):
    ids = itertools.count()

    def declare(type_, name):
        return f'auto& {name} = emulator::threadgroup_variable<{type_}>({next(ids)}, "{name}");'

    code = source.replace(source.INSTANTIATION, lambda _: "", code)
    code = source.replace_threadgroup_variables(code, declare)
    code = source.replace(r"\b(const\s+)?constant\b(\s+const\b)?", lambda _: "const", code)
    code = source.replace(r"\bconst\s+constexpr\s+const\b", lambda _: "constexpr", code)
    code = re.sub(r"\[\[kernel\]\]|\b(kernel|device|threadgroup|thread)\b", "", code)
    entries = [_entry(name, kernel) for name, kernel in kernels.items()]
    return "".join(['#include "entry.h"\n', code, '\n# 1 "entries"\n', *entries])


def _entry(name, kernel):
    sources = [
        f"emulator::FromAttribute<emulator::Attribute::{parameter.attribute}>"
        if parameter.attribute
        else f"emulator::FromBuffer<{parameter.buffer}>"
        for parameter in kernel.parameters
    ]
    return ENTRY.format(name=name, function=kernel.function, arguments=", ".join([kernel.function, *sources]))


@functools.cache
def compile_shader(text, only=None):
    """The path of a shader's library, and its kernels by name. `only` names the kernels that are wanted."""
    ingredients = _ingredients()
    code = source.preprocess(text)
    source.refuse_what_metal_lacks(code)
    kernels = {name: kernel for name, kernel in source.find_kernels(code).items() if only is None or name in only}
    cpp = _as_cpp(code, kernels)
    command = [tool("g++"), *COMMON_OPTIONS, *SHADER_OPTIONS, *_processor_options(), "-xc++", "-", "-xnone"]
    command += [_runtime_path(), "-lgcc"]

    def build(path):
        source.compiler_output(*command, "-o", path, text=cpp)

    return cached(BUILD / "shaders", "shader.so", [ingredients, command, cpp], build), kernels


def shader_lines(library, offset):
    """The lines of the shader that led to the call that returns to `offset`, from the innermost function outward."""
    places = run(tool("addr2line"), "--inlines", "--exe", library, hex(offset - 1))
    return [int(line) for line in re.findall(rf"{source.FILE_NAME}:(\d+)", places)]
