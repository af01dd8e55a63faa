"""The build's last step: gathers the GPU kernels' sources, and with nvcc compiles the common CUDA kernels.

They go into the build tree, as `_kernels/{sources,metal,precompiled}`, from where setup.py installs them.
"""

import argparse
import os
import re
import shutil
import sys
import types
from pathlib import Path

import targets

ROOT = Path(__file__).resolve().parents[2]
# The package's own __init__ imports torch, which the build does not have.
sys.modules["gllm_ext"] = package = types.ModuleType("gllm_ext")
package.__path__ = [str(ROOT / "gllm_ext")]

from gllm_ext._core.errors import CompilerError  # noqa: E402
from gllm_ext._formats.layouts import possible_layouts  # noqa: E402
from gllm_ext._kernels import loader, program  # noqa: E402
from gllm_ext._kernels.catalogue import COMMON_FORMATS, Entry, catalogue, common_kernels, common_plan_kernels  # noqa: E402
from gllm_ext._kernels.nvcc import Nvcc  # noqa: E402
from gllm_ext._kernels.store import Store  # noqa: E402


def gather_sources(tree: Path) -> None:
    """Each file gets the name that it is included by."""
    roots = {
        ROOT / "csrc": ["cuda/**/*.cu", "cuda/**/*.cuh", "cuda/**/*.h"],
        ROOT / "csrc" / "include": ["gllm/**/*.h"],
        ROOT / "gllm_ext" / "include": ["gllm/**/*.cuh"],
        tree / "generated": ["gllm/*.h"],
    }
    for root, patterns in roots.items():
        for path in (path for pattern in patterns for path in root.glob(pattern)):
            copy = program.bundle() / "sources" / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def chosen_layouts(text: str, entries: list[Entry]) -> set[str]:
    """`entries` are of a GPU that has kernels for every layout."""
    known = {entry.layout for entry in entries} | {"f32:2of4", "squeeze3", "squeeze4"}
    names = re.findall(r"[^;,\s]+", text.lower()) or COMMON_FORMATS
    if names in (["all"], ["none"]):
        return known if names == ["all"] else set()
    if unknown := [name for name in names if not possible_layouts(name) <= known]:
        sys.exit(f"GLLM_CUDA_FORMATS holds {unknown[0]!r}; write formats like 'q4_k,q6_k,awq4', or 'all' or 'none'")
    return {layout for name in names for layout in possible_layouts(name)}


def precompile(tree: Path, nvcc: Nvcc, is_strict: bool) -> None:
    from gllm_ext import _native_cuda

    known = [sm for sm in nvcc.sms if sm >= program.OLDEST_SM]
    sms = targets.choose(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), targets.visible_gpus(), known)
    layouts = chosen_layouts(os.environ.get("GLLM_CUDA_FORMATS", ""), catalogue(_native_cuda, targets.DEFAULT))
    programs = [program.Program(each, sm) for sm in sms for each in common_kernels(_native_cuda, sm, layouts)]
    programs += [program.Program(each, sm) for sm in sms for each in common_plan_kernels(_native_cuda, sm, layouts)]
    # As with object files, a later build compiles only what has changed.
    earlier = Store(tree / "kernel-objects", is_private=False)

    def build(one: program.Program) -> None:
        if (code := earlier.read(key := one.key(nvcc.identity))) is None:
            earlier.write(key, code := nvcc.compile(one))
        if code.log:
            message = f"{one.kernel.expression} for {one.target}:\n{code.log}"
            # This includes ptxas's notices that it repaired or serialized something, which to it are no warnings.
            if is_strict:
                raise CompilerError(message)
            print(message, file=sys.stderr)
        loader.package_store(one.sm).write(one.key(loader.ANY_NVCC), code)

    count = sum(1 for _ in loader.in_parallel(build, programs))
    print(f"{count} CUDA kernels from {nvcc.identity}, for {', '.join(loader.packaged_targets()) or 'no GPU'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--nvcc")
    parser.add_argument("--strict", action="store_true", help="fail on any warning, spill or notice")
    arguments = parser.parse_args()

    package.__path__.insert(0, str(arguments.tree))  # It has the module that was just built.
    if program.bundle().exists():
        shutil.rmtree(program.bundle())
    (program.bundle() / "precompiled").mkdir(parents=True)
    gather_sources(arguments.tree)
    shutil.copytree(ROOT / "csrc" / "metal", program.bundle() / "metal")
    if not arguments.nvcc:
        return
    if (nvcc := Nvcc(arguments.nvcc)).version >= program.OLDEST_CUDA:
        precompile(arguments.tree, nvcc, arguments.strict)
    elif os.environ.get("GLLM_BUILD_CUDA") == "1":
        sys.exit(f"GLLM_BUILD_CUDA is 1, but {nvcc.identity} is older than 12.4; name another in CUDACXX")
    else:
        print(f"warning: {nvcc.identity} is older than 12.4, so NVRTC will compile every kernel", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (CompilerError, ValueError) as error:
        sys.exit(str(error))
