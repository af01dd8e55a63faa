"""Builds the emulator, and compiles CUDA sources into libraries that run on it."""

import ctypes
import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "emulator"
TARGETS = {70: "70", 75: "75", 80: "80", 86: "86", 89: "89", 90: "90a", 100: "100a", 103: "103a", 120: "120a"}


def tool(name):
    path = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    return path or pytest.skip(f"{name} is not installed, and the emulator's tests need it")


def _find_nvcc():
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "bin"
    return os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)


def nvcc():
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    return _find_nvcc() or pytest.skip("nvcc is not installed, and the emulator's tests need it")


def jobs():
    return int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@functools.cache
def emulator_library():
    """The path of the stand-in for libcudart, brought up to date."""
    options = [f"-DCUDAToolkit_NVCC_EXECUTABLE={nvcc()}", f"-DCMAKE_MAKE_PROGRAM={tool('ninja')}"]
    folder = BUILD / f"cuda-{nvcc_version()}"  # Each toolkit has its own symbols and structures.
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against another test run
        (folder / "CMakeCache.txt").unlink(missing_ok=True)  # it may name another environment's tools
        run(tool("cmake"), "-S", HERE, "-B", folder, "-G", "Ninja", *options)
        run(tool("cmake"), "--build", folder, "--parallel", str(jobs()))
    return folder / "libptx_emulator.so"


def cached(folder, name, ingredients, make):
    """The file or folder that `make(path)` writes, made anew only for a new list of ingredients."""
    path = folder / f"{hashlib.sha256(repr(ingredients).encode()).hexdigest()[:16]}-{name}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            make(Path(staging) / name)
            if not path.exists():  # Another test run may have been quicker.
                (Path(staging) / name).rename(path)
    return path


@functools.cache
def _nvcc_banner():
    return run(nvcc(), "--version")


def nvcc_version():
    return re.search(r"V([\d.]+)", _nvcc_banner())[1]


def compiles_for(sm):
    """False only for sm_70 with CUDA 13 or later. It never skips, so it can choose a test's parameters."""
    return sm >= 75 or (sys.platform == "linux" and bool(_find_nvcc()) and nvcc_version().startswith("12."))


def compile_object(source, sm, *options, folder=BUILD / "kernels"):
    """Compiles a file. ptxas runs too, so the SM is known to have every instruction in it.

    The cache notices changes to the file, and to the .cuh files beside it that it includes itself.
    If `sm` is None, the options name the targets.
    """
    options += ("-std=c++17", "--no-compress", "-Xcompiler=-fPIC")
    if sm is not None:
        options += (f"-gencode=arch=compute_{TARGETS[sm]},code=[sm_{TARGETS[sm]},compute_{TARGETS[sm]}]",)
    headers = [path for path in sorted(source.parent.glob("*.cuh")) if f'"{path.name}"' in source.read_text()]
    ingredients = [*(path.read_text() for path in (source, *headers)), options, _nvcc_banner()]
    return cached(folder, f"{source.stem}.o", ingredients, lambda path: run(nvcc(), *options, "-c", source, "-o", path))


@functools.cache
def link(*objects):
    """Loads nvcc's object files with the emulator in the place of libcudart."""
    emulator = emulator_library()
    command = [tool("c++"), "-shared", *objects, emulator, f"-Wl,-rpath,{emulator.parent}", "-Wl,--no-undefined"]
    ingredients = [command, [hashlib.sha256(path.read_bytes()).digest() for path in objects]]
    library = cached(BUILD / "kernels", f"{objects[0].stem}.so", ingredients, lambda path: run(*command, "-o", path))
    # Without deep binding, a real libcudart that torch has loaded would get the calls.
    return ctypes.CDLL(str(library), mode=os.RTLD_DEEPBIND)
