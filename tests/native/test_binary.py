"""What the built module assumes of the processor and of torch."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from emulator import toolchain
from gllm_ext import _native

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("objdump"), reason="needs Linux's objdump")
def test_each_isas_instructions_stay_in_its_own_functions():
    """A shared inline function compiled with an ISA's flags could be linked into code that must run without it."""
    if platform.machine() == "x86_64":
        avx512 = ["avx512", "avx512_vbmi", "avx512_bf16", "amx"]
        allowed = {
            r"\tv[a-z0-9]+ .*%[xy]mm": ["avx2", "avx_vnni", *avx512],
            r"\t\{vex\} vpdpbusd ": ["avx_vnni"],
            r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)": avx512,
            r"\tvperm(i2|t2)?b ": ["avx512_vbmi"],
            r"\tvdpbf16ps ": ["avx512_bf16"],
            r"%tmm|tilecfg ": ["amx"],
        }
    else:
        allowed = {r"\tsdot\t": ["neon"], r"\tsmmla\t": ["i8mm"], r"\tbfdot\t": ["neon_bf16"]}
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", _native.__file__]
    functions = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split("\n\n")
    for pattern, isas in allowed.items():
        users = [function.partition("\n")[0] for function in functions if re.search(pattern, function)]
        assert users
        assert [name for name in users if not any(f"gllm::cpu::{isa}::" in name for isa in isas)] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mapped files")
def test_threads_are_torchs():
    program = "import gllm_ext; print(open('/proc/self/maps').read())"  # alone: other packages bring their own
    maps = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert len(set(re.findall(r"/\S*lib[gi]?omp\S*", maps))) == 1


def test_our_dlpack_declarations_match_torchs():
    includes = [f"-I{HERE.parents[1] / 'csrc'}", f"-I{Path(torch.__file__).parent / 'include'}"]
    command = ["c++", "-std=c++20", "-fsyntax-only", *includes, HERE / "dlpack_layout.cpp"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_our_driver_declarations_match_the_toolkits(tmp_path):
    options = ["-std=c++20", f"-I{HERE.parents[1] / 'csrc'}", "-c", "-o", tmp_path / "layout.o"]
    toolchain.run(toolchain.nvcc(), *options, HERE / "driver_layout.cpp")
