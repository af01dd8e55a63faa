"""A syntax-only pass that keeps address spaces apart, which running a shader as plain C++ cannot.

clang reads the shader as C++ for OpenCL, whose address spaces and rules for program-scope variables are Metal's.
The rules that only Metal has are checked on the text.
"""

import importlib.util
import re
from pathlib import Path

import pytest

from metal_emulator import source

SPACES = {"device": "__global", "threadgroup": "__local", "constant": "__constant", "thread": "__private"}
OPENCL_KEYWORDS = r"\b(global|local|generic|pipe|read_only|write_only|read_write|vec_step)\b"

# The generic address space stays, since without it no structure could be copied out of device memory.
FEATURES = "-all,+cl_khr_fp16,+__opencl_c_generic_address_space,+__cl_clang_function_pointers,+__cl_clang_bitfields"
OPTIONS = (
    *("-fsyntax-only", "-xclcpp", "-cl-std=clc++2021", "--target=spir64", "-cl-no-stdinc", "-nostdinc"),
    *("-cl-single-precision-constant", "-Xclang", f"-cl-ext={FEATURES}", "-ferror-limit=8", f"-I{source.INCLUDE}"),
    *("-Wno-everything", "-Werror=return-type", "-Werror=c++20-extensions", "-Wno-c++20-designator"),
    *("-Werror=c++11-narrowing", "-Werror=address-of-temporary"),
)
PRELUDE = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION __cl_clang_function_pointers : enable
#pragma OPENCL EXTENSION __cl_clang_bitfields : enable
#include "metal_stdlib.h"
"""

LAMBDA = r"(?:[=(,]|\breturn)\s*\[[&=\w\s,]*\]\s*[({]"
BUILT_IN_TYPE = (
    r"(?:packed_)?(?:void|bool|u?char|u?short|u?int|u?long|half|b?float)(?:\d(?:x\d)?|\d+_t)?|simdgroup_\w+8x8"
)
QUALIFIERS = r"(?:\b(?:const|volatile|unsigned|signed|static|inline|constexpr|device|threadgroup|constant|thread)\s+)*"


def check_syntax(text):
    """Raises SyntaxError, with the compiler's message, for a shader that Metal would refuse."""
    code = source.preprocess(text)
    source.refuse_what_metal_lacks(code)
    source.find_kernels(code)  # This checks the kernels' parameters.
    if match := re.search(LAMBDA, code):
        source.refuse(code, match.end(), "Metal 3.1 has no lambdas")
    _require_address_spaces(code)
    _require_threadgroup_variables_in_kernels(code)
    source.compiler_output(_zig(), "clang", *OPTIONS, "-", text=PRELUDE + _as_opencl(code))


def _zig():
    spec = importlib.util.find_spec("ziglang") or pytest.skip("ziglang, which holds a clang, is not installed")
    return Path(spec.origin).parent / "zig"


def _require_address_spaces(code):
    """Refuses a pointer or a reference with no address space, which OpenCL would take as generic."""
    declared = set(re.findall(r"\b(?:struct|class|typename|enum|using)\s+(\w+)\b(?!\s*::)", code))
    variables = set(re.findall(rf"\b(?:{BUILT_IN_TYPE})\s+(\w+)", code))
    types = "|".join([BUILT_IN_TYPE, *sorted(declared - variables)])
    for match in re.finditer(rf"{QUALIFIERS}\b(?:{types})\b(?:<[^<>;()]*>)?\s*{QUALIFIERS}(?:\*|&(?!&))", code):
        if not SPACES.keys() & set(re.findall(r"\w+", match[0])):
            source.refuse(code, match.start(), f"`{match[0]}` must have an explicit address space")


def _require_threadgroup_variables_in_kernels(code):
    bodies = [source.block(code, kernel.end()) for kernel in source.KERNEL.finditer(code)]
    for match in source.THREADGROUP_VARIABLES.finditer(code):
        if not any(match.start() in body for body in bodies):
            source.refuse(code, match.start(), "only a kernel can declare a threadgroup variable")


def _as_opencl(code):
    def declare(type_, name):
        return f"auto& {name} = *(threadgroup metal::enable_if_t<true, {type_}>*)nullptr;"

    # OpenCL's kernels cannot be templates or take references, so Metal's become plain functions.
    code = source.replace(source.INSTANTIATION, lambda match: f"template decltype({match[2]}) {match[2]};", code)
    code = re.sub(r"\[\[kernel\]\]|\bkernel\b", "", code)
    code = source.replace_threadgroup_variables(code, declare)
    # OpenCL would put the function of a template's pointer parameter in an address space, and no argument would match.
    code = re.sub(r"\bvoid\s*\(\*(\w+)\)\s*\(", r"void \1(", code)
    # clang constructs a member in the generic address space, even if its owner is a thread's.
    code = re.sub(r"(\b[A-Z]\w*\(\)) thread\b", r"\1", code)
    code = re.sub(OPENCL_KEYWORDS, r"\1_", code)
    return re.sub(rf"\b({'|'.join(SPACES)})\b", lambda match: SPACES[match[1]], code)
