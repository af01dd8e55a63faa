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
# The architecture that is not this one, its ISA under qemu, and a processor model without that ISA.
OTHER, OTHER_ISA, OLD_MODEL = (
    ("aarch64", "neon", "cortex-a53") if platform.machine() == "x86_64" else ("x86_64", "avx2", "Nehalem")
)


class Check(NamedTuple):
    program: str
    cases: int


CHECKS = [
    Check("check_kernels", 26 * len(LAYOUTS) + 10 * len(SPARSE_LAYOUTS)),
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


def assert_all_matched(output, isa, cases):
    assert output == f"{isa}: {cases} cases, 0 mismatches\n"


@pytest.fixture(scope="module", params=CHECKS, ids=[check.program for check in CHECKS])
def check(request):
    return request.param


@pytest.fixture(scope="module")
def under_qemu(check):
    qemu, compiler = tool(f"qemu-{OTHER}"), tool(f"{OTHER}-linux-gnu-g++")
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={OTHER}", f"-DCMAKE_CXX_COMPILER={compiler}"]
    program = build(f"tests-{OTHER}", check.program, *cross)
    return lambda model: run(qemu, "-L", f"/usr/{OTHER}-linux-gnu", "-cpu", model, program)


def test_the_other_architecture_under_qemu(under_qemu, check):
    assert_all_matched(under_qemu("max"), OTHER_ISA, check.cases)


def test_an_older_processor_is_offered_no_tuned_kernels(under_qemu):
    assert under_qemu(OLD_MODEL) == ""


def test_avx512_over_simulated_intrinsics(check):
    """qemu has no AVX-512."""
    if not Path("/usr/include/simde/x86/avx512.h").exists():
        pytest.skip("SIMDe is not installed; docs/contributing.md lists what these tests need")
    assert_all_matched(run(build("tests-simulated", f"{check.program}_simulated")), "avx512", check.cases)
