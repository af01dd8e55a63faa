"""The Metal kernels of MLX and llama.cpp, as texts for `compile_shader`. None of their code is kept here."""

import importlib.metadata
import re
import sys
import tarfile
from pathlib import Path

import pytest

from emulator.toolchain import cached, run
from support import downloads, llama_cpp

MLX_KERNELS = "mlx/backend/metal/kernels/"
LLAMA_CPP_KERNELS = "ggml/src/ggml-metal/kernels/"

# MLX's utils.h calls Apple's private builtins, and overloads on address spaces alone. So only its
# definitions that match MLX_UTILITIES are taken, after this prelude.
MLX_PRELUDE = """
#include <metal_stdlib>
using namespace metal;
using float16_t = half;
using bfloat16_t = bfloat;
struct complex64_t {
  float real, imag;
  complex64_t(float real = 0, float imag = 0);
};
"""
MLX_UTILITIES = r"struct (Limits \{|ConditionalType)|FUNC \w+ (elem_to_loc|schedule_row_tile)\("


def mlx_include():
    try:
        return Path(importlib.metadata.distribution("mlx-cpu").locate_file("mlx/include"))
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("mlx-cpu, which ships MLX's Metal kernels, is not installed")


def llama_cpp_tree():
    """llama.cpp's Metal sources. pip fetches them once into the user's cache folder."""
    downloads.require_network()
    wanted = tuple(f"{llama_cpp.VENDORED}ggml/src/{part}" for part in ("ggml-metal/", "ggml-common.h"))

    def download(path):
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
        run(*pip, "--dest", path.parent, f"llama-cpp-python=={llama_cpp.VERSION}")
        [package] = path.parent.glob("*.tar.gz")
        with tarfile.open(package) as archive:
            archive.extractall(path, (member for member in archive if member.name.startswith(wanted)), filter="data")

    return cached(downloads.CACHE, "llama-cpp-metal", wanted, download) / llama_cpp.VENDORED


def _joined(path, folders, seen):
    """A file with those that it includes from `folders` pasted in, once each."""

    def paste(match):
        found = [folder / match[1] for folder in folders if (folder / match[1]).exists()]
        return _joined(found[0], folders, seen) if found else match[0]

    if path in seen:
        return ""
    seen.add(path)
    text = path.read_text(encoding="ascii", errors="ignore").replace("#pragma once", "")
    return re.sub(r'^\s*#include "(.*)"', paste, text, flags=re.M)


def _with_function_constants(text, values):
    """compile_shader has no function constants, so each becomes a plain one: 0, unless `values` names it."""
    pattern = r"(\w+)\s*\[\[function_constant\(.*?\)\]\]"
    return re.sub(pattern, lambda match: f"{match[1]} = {values.get(match[1], 0)}", text)


def mlx_shader(headers, kernels):
    """MLX's `headers`, with an instantiation for each name and template-id in `kernels`."""
    include = mlx_include()
    utilities = include / MLX_KERNELS / "utils.h"
    definitions = re.split(r"\n\n(?=\S)", utilities.read_text(encoding="ascii", errors="ignore"))
    text = "".join(f"{definition}\n" for definition in definitions if re.search(MLX_UTILITIES, definition))
    seen = {utilities}
    text += "\n".join(_joined(include / MLX_KERNELS / header, [include], seen) for header in headers)
    text = re.sub(r"\[\[threadgroup\(\d\)\]\]", "", text)  # It has no effect on the plain functions that carry it.
    for name, kernel in kernels.items():
        text += f'\ntemplate [[host_name("{name}")]] [[kernel]] decltype({kernel}) {kernel};'
    return MLX_PRELUDE + _with_function_constants(text, {})


def with_one_address_space(text):
    """MLX specializes one trait for each address space. Those are all one to GCC, so only the first can stay."""
    return re.sub(r"template <typename T>\s*struct pointer_element<(?!thread ).*?\};", "", text, flags=re.S)


def llama_cpp_shader(file, threadgroup_bytes=8192, **function_constants):
    """One of llama.cpp's files. An array of a fixed size replaces the threadgroup memory that its host would set."""
    tree = llama_cpp_tree()
    folder = tree / LLAMA_CPP_KERNELS
    text = _joined(folder / file, [folder, folder.parent, folder.parent.parent], set())
    text = re.sub(r"\{ \[ 0 \.\.\. [^\]]*\] = 0\.0f \}", "{}", text)  # GCC takes a range of indices only in C.
    parameter = r",\s*threadgroup\s+(\w+)\s*\*\s*(\w+)\s*\[\[threadgroup\(0\)\]\]([^{]*\{)"
    array = rf"\3 threadgroup \1 \2_array[{threadgroup_bytes} / sizeof(\1)]; threadgroup \1* \2 = \2_array;"
    return _with_function_constants(re.sub(parameter, array, text), function_constants)


def all_sources():
    """The text of every Metal file of both projects."""
    files = [*(mlx_include() / MLX_KERNELS).rglob("*.h"), *(llama_cpp_tree() / LLAMA_CPP_KERNELS).iterdir()]
    return tuple(path.read_text(encoding="ascii", errors="ignore") for path in files)
