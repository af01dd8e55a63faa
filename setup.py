"""Builds the native modules with CMake and Ninja. Everything else is in pyproject.toml."""

import os
import shlex
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def find_tool(name: str) -> str:
    # The interpreter's own folder covers an environment that was not activated.
    search_path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    tool = shutil.which(name, path=search_path)
    if tool is None:
        raise RuntimeError(f"building gllm_ext needs {name}: pip install {name}")
    return tool


def find_nvcc() -> str | None:
    wish = os.environ.get("GLLM_BUILD_CUDA", "")
    if wish not in ("", "0", "1"):
        raise RuntimeError(f"GLLM_BUILD_CUDA must be 0 or 1, not {wish!r}")
    if wish == "0":
        return None
    if named := os.environ.get("CUDACXX"):
        if (nvcc := shutil.which(named)) is None:
            raise RuntimeError(f"CUDACXX is {named!r}, which is no program")
        return str(Path(nvcc).absolute())
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [*(f"{home}/bin" for home in homes if home), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if nvcc is None and wish == "1":
        raise RuntimeError("GLLM_BUILD_CUDA is 1, but there is no nvcc in CUDACXX, CUDA_HOME or PATH")
    return nvcc


def platform_options() -> list[str]:
    """On macOS the module loads torch's OpenMP runtime, and an editable install does not lie beside torch."""
    if sys.platform != "darwin":
        return []
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return [f"-DGLLM_SITE_PACKAGES={';'.join(folders)}"]


# Not setuptools' temporary folder, which is new for each editable install: Ninja resumes from this one.
TREE = ROOT / "build" / f"cmake-{sys.implementation.cache_tag}"
MODULES = ["gllm_ext._native", "gllm_ext._native_cuda"]


class CMakeBuild(build_ext):
    def run(self) -> None:
        super().run()
        # Only now is this the source folder, for an editable install.
        package = Path(self.get_ext_fullpath(MODULES[0])).parent
        for bundled in (TREE / "_kernels").iterdir():
            if (destination := package / "_kernels" / bundled.name).exists():
                shutil.rmtree(destination)
            shutil.copytree(bundled, destination)

    def build_extensions(self) -> None:
        TREE.mkdir(parents=True, exist_ok=True)
        # Build isolation installs pybind11 at a new path each time, which would make the bindings look changed.
        pybind11_copy = TREE / f"pybind11-{pybind11.__version__}"
        if not pybind11_copy.exists():
            shutil.copytree(Path(pybind11.__file__).parent, pybind11_copy)

        cmake = find_tool("cmake")
        # A fresh cache, since the old one names tools in an isolated environment that is gone. Objects are kept.
        (TREE / "CMakeCache.txt").unlink(missing_ok=True)
        configure = [
            *(cmake, "-S", ROOT, "-B", TREE, "-G", "Ninja"),
            f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11_copy / 'share' / 'cmake' / 'pybind11'}",
            f"-DGLLM_NVCC={find_nvcc() or ''}",
            *platform_options(),
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        jobs = ["--parallel", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run([cmake, "--build", TREE, *jobs], check=True)

        for extension in self.extensions:
            destination = Path(self.get_ext_fullpath(extension.name))
            destination.parent.mkdir(parents=True, exist_ok=True)
            # macOS remembers a file's code signature, and kills a process that loads one which was overwritten.
            destination.unlink(missing_ok=True)
            shutil.copy(TREE / destination.name, destination)


setup(ext_modules=[Extension(name, sources=[]) for name in MODULES], cmdclass={"build_ext": CMakeBuild})
