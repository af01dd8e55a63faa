"""The installed module's machine code, read with NVIDIA's cuobjdump."""

import functools
import importlib.metadata
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from emulator import toolchain
from support.cards import module_path


@dataclass(frozen=True)
class Resources:
    symbol: str
    registers: int
    stack_bytes: int  # where spills go
    static_shared_bytes: int


@functools.cache
def _tool(name):
    """The toolkit's own, since a later one may not know sm_70; or else that of NVIDIA's wheel."""
    if (beside_nvcc := Path(toolchain.nvcc()).with_name(name)).exists():
        return beside_nvcc
    try:
        return next(
            Path(file.locate()) for file in importlib.metadata.files(f"nvidia-cuda-{name}") if file.name == name
        )
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"{name} is neither in the toolkit nor installed")


def _dump(*options):
    environment = os.environ | {"NVDISASM_PATH": str(_tool("nvdisasm").parent)}
    return toolchain.run(_tool("cuobjdump"), *options, module_path(), env=environment)


def demangled(symbols):
    return toolchain.run(toolchain.tool("c++filt"), input="\n".join(symbols)).splitlines()


@functools.cache
def _all_resources():
    kernels = {}
    for image in _dump("--dump-resource-usage").split("arch = sm_")[1:]:
        own = kernels.setdefault(int(re.match(r"\d+", image)[0]), {})
        rows = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", image)
        for name, (symbol, *numbers) in zip(demangled(row[0] for row in rows), rows, strict=True):
            own[name] = Resources(symbol, *map(int, numbers))
    return kernels


def resources(sm):
    """Of every kernel that has machine code for this SM, by its C++ name."""
    return _all_resources().get(sm) or pytest.skip(f"sm_{sm} was built as PTX alone")


def _listings(sm, symbols):
    """Each kernel's instructions, as their address, opcode and operands."""
    target = "sm_" + toolchain.TARGETS.get(sm, str(sm))
    text = _dump("--dump-sass", "--gpu-architecture", target, "--function", ",".join(symbols))
    functions = (part.split(maxsplit=1) for part in text.split("Function : ")[1:])
    line = r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([\w.]+)([^;]*);"
    return {symbol: re.findall(line, code) for symbol, code in functions}


def disassemble(sm, symbols):
    """Each kernel's instructions, without their operands."""
    return {symbol: [opcode for _, opcode, _ in lines] for symbol, lines in _listings(sm, symbols).items()}


def main_loops(sm, symbols):
    """The opcodes of the shortest loop around all of a kernel's tensor-core products, for those that have one."""
    loops = {}
    for symbol, lines in _listings(sm, symbols).items():
        index_of = {int(address, 16): index for index, (address, _, _) in enumerate(lines)}
        # ptxas closes a group of wgmma with an empty one, which writes RZ.
        products = [
            i for i, (_, op, operands) in enumerate(lines) if "MMA" in op.split(".")[0] and " RZ, g" not in operands
        ]
        branches = [
            (index_of[int(to.split()[-1], 16)], i) for i, (_, op, to) in enumerate(lines) if op.split(".")[0] == "BRA"
        ]
        around = [lines[to : at + 1] for to, at in branches if products and to <= products[0] and products[-1] < at]
        if around:
            loops[symbol] = [opcode for _, opcode, _ in min(around, key=len)]
    return loops
