"""The kernels that this processor cannot run, against the reference."""

import fcntl
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from gllm_ext._formats.info import LAYOUTS
from gllm_ext._formats.layouts import SPARSE_LAYOUTS

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
# The architecture that is not this one, its ISA under qemu, a processor model with only that ISA, and one without it.
OTHER, OTHER_ISA, PLAIN_MODEL, OLD_MODEL = (
    ("aarch64", "neon", "neoverse-n1", "cortex-a53")
    if platform.machine() == "x86_64"
    else ("x86_64", "avx2", "Haswell", "Nehalem")
)


class Check(NamedTuple):
    program: str
    cases: int


MATMULS = Check("check_kernels", 18 + 26 * len(LAYOUTS) + 10 * len(SPARSE_LAYOUTS))
EXTENDED_CASES = MATMULS.cases - 12 * (len(LAYOUTS) - 1)
CHECKS = [
    MATMULS,
    Check("check_attention", 43),
    Check("check_recurrent", 72),
    Check("check_rows", 645),
]


def tool(name):
    path = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    return path or pytest.skip(f"{name} is not installed; docs/contributing.md lists what these tests need")


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def build(name, target, *options):
    tree = HERE.parents[1] / "build" / name
    options += (f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_MAKE_PROGRAM={tool('ninja')}", "-DGLLM_WERROR=ON")
    tree.mkdir(parents=True, exist_ok=True)
    with (tree / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against another worker
        (tree / "CMakeCache.txt").unlink(missing_ok=True)  # it may name another environment's tools
        run(tool("cmake"), "-S", HERE, "-B", tree, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", *options)
        run(tool("cmake"), "--build", tree, "--target", target)
    return tree / target


def matched(isa, cases):
    return f"{isa}: {cases} cases, 0 mismatches\n"


def under_qemu(program, model):
    qemu, compiler = tool(f"qemu-{OTHER}"), tool(f"{OTHER}-linux-gnu-g++")
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={OTHER}", f"-DCMAKE_CXX_COMPILER={compiler}"]
    return run(qemu, "-L", f"/usr/{OTHER}-linux-gnu", "-cpu", model, build(f"tests-{OTHER}", program, *cross))


each_check = pytest.mark.parametrize("check", CHECKS, ids=[check.program for check in CHECKS])


@each_check
def test_the_other_architecture_under_qemu(check):
    if check is MATMULS and OTHER == "aarch64":
        expected = matched("i8mm", EXTENDED_CASES) + matched("neon", check.cases)
        assert under_qemu(check.program, "max") == expected
    else:
        assert under_qemu(check.program, PLAIN_MODEL) == matched(OTHER_ISA, check.cases)


def test_an_older_processor_is_offered_no_tuned_kernels():
    assert under_qemu(MATMULS.program, OLD_MODEL) == ""


@each_check
def test_avx512_and_amx_over_simulated_intrinsics(check):
    """qemu has neither."""
    if not Path("/usr/include/simde/x86/avx512.h").exists():
        pytest.skip("SIMDe is not installed; docs/contributing.md lists what these tests need")
    expected = matched("avx512", check.cases)
    if check is MATMULS:
        expected += matched("vbmi and bf16", EXTENDED_CASES) + matched("amx", EXTENDED_CASES)
    assert run(build("tests-simulated", f"{check.program}_simulated")) == expected


def test_avx_vnni_over_a_simulated_intrinsic():
    """qemu lacks it too."""
    program = "check_kernels_avx_vnni"
    output = under_qemu(program, "max") if OTHER == "x86_64" else run(build("tests-simulated", program))
    assert output == matched("avx_vnni", EXTENDED_CASES)
