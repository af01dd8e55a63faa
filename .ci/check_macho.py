"""Checks that cross-compiled modules ask macOS's loader only for what a Mac with Python and torch has."""

import argparse
import re
import struct
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OPENMP, SYSTEM = "@rpath/libomp.dylib", "/usr/lib/libSystem.B.dylib"
OLDEST_MACOS = 14 << 16

# These numbers are from <mach-o/loader.h>, <mach-o/nlist.h> and <mach/machine.h>.
MH_MAGIC_64, CPU_TYPE_ARM64 = 0xFEEDFACF, 0x0100000C
LC_SYMTAB, LC_LOAD_DYLIB, LC_ID_DYLIB, LC_RPATH, LC_BUILD_VERSION = 0x2, 0xC, 0xD, 0x8000001C, 0x32
N_STAB, N_TYPE, N_EXT, PLATFORM_MACOS = 0xE0, 0x0E, 0x01, 1

PYTHON = re.compile(r"__?Py")
# These are the names in namespace std, the allocation operators, the types' descriptions, and the C++ ABI's functions.
LIBCXX = re.compile(r"__Z(T[ISTV])?N?K?(St|10__cxxabiv1)|__Z(nw|na|dl|da)|__ZTIP?K?[a-z]$|___(cxa_|gxx_|dynamic_cast)")


class MachO:
    def __init__(self, data: bytes) -> None:
        magic, cpu, _, _, count = struct.unpack_from("<5I", data)
        self.is_arm64 = (magic, cpu) == (MH_MAGIC_64, CPU_TYPE_ARM64)
        self.platform = self.compatibility = None
        self.libraries, self.run_paths, self.exports, self._imports = [], [], set(), {}

        def text(start: int) -> str:
            return data[start : data.index(0, start)].decode()

        at = 32
        for _ in range(count if self.is_arm64 else 0):
            command, size, *words = struct.unpack_from("<6I", data, at)
            if command == LC_LOAD_DYLIB:
                self.libraries.append(text(at + words[0]))
            elif command == LC_ID_DYLIB:
                self.compatibility = words[3]
            elif command == LC_RPATH:
                self.run_paths.append(text(at + words[0]))
            elif command == LC_BUILD_VERSION:
                self.platform = tuple(words[:2])
            elif command == LC_SYMTAB:
                table = data[words[0] : words[0] + 16 * words[1]]
                for name, kind, _, description, _ in struct.iter_unpack("<IBBHQ", table):
                    if kind & (N_STAB | N_EXT) == N_EXT and kind & N_TYPE:
                        self.exports.add(text(words[2] + name))
                    elif kind & (N_STAB | N_EXT) == N_EXT:
                        self._imports[text(words[2] + name)] = description >> 8
            at += size

    def imports(self) -> dict[str, str | None]:
        """Maps each undefined symbol to its library, or to None if the loader is to look in all of them."""
        numbered = dict(enumerate(self.libraries, 1))
        return {name: numbered.get(ordinal) for name, ordinal in self._imports.items()}


def faults_of(path: Path, openmp: MachO, system: set[str]) -> Iterator[str]:
    module, name = MachO(path.read_bytes()), path.name.partition(".")[0]
    if not module.is_arm64 or module.platform != (PLATFORM_MACOS, OLDEST_MACOS):
        yield "is not for macOS 14 on arm64"
    if f"_PyInit_{name}" not in module.exports:
        yield f"does not export PyInit_{name}"
    expected = {SYSTEM, OPENMP} if name == "_native" else {SYSTEM}
    if set(module.libraries) != expected:
        yield f"loads {module.libraries}, not {sorted(expected)}"
    if OPENMP in expected and module.run_paths != ["@loader_path/../torch/lib"]:
        yield f"looks for libraries in {module.run_paths}, and not just in torch's folder"
    for symbol, library in sorted(module.imports().items()):
        if library is None and symbol in openmp.exports:
            yield f"would take {symbol} from any OpenMP runtime; add it to csrc/build/libomp.tbd"
        elif library is None and not (PYTHON.match(symbol) or LIBCXX.match(symbol)):
            yield f"needs {symbol}, which is not Python's, the system's or OpenMP's"
        elif library is not None and symbol not in (openmp.exports if library == OPENMP else system):
            yield f"needs {symbol}, which {library} lacks"


def faults_of_torch(wheel: zipfile.ZipFile, openmp: MachO) -> Iterator[str]:
    """Checks the stub that stands for torch's OpenMP runtime, and the names that the bindings look up at run time."""
    stub = (ROOT / "csrc/build/libomp.tbd").read_text()
    if openmp.compatibility != int(re.findall(r"compatibility-version: (\d+)", stub)[0]) << 16:
        yield "has a libomp of another compatibility version than csrc/build/libomp.tbd"
    sources = "".join(path.read_text() for path in (ROOT / "csrc/bindings").rglob("*.cpp"))
    wanted = {f"_{name}" for name in re.findall(r'find_in_torch\("(\w+)"\)', sources)}
    missing = wanted - openmp.exports - MachO(wheel.read("torch/lib/libtorch_cpu.dylib")).exports
    yield from (f"lacks {symbol}" for symbol in sorted(missing | set(re.findall(r"\b_\w+", stub)) - openmp.exports))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", type=Path, required=True, help="torch's wheel for macOS")
    parser.add_argument("--system", type=Path, required=True, help="Apple's libSystem.tbd")
    parser.add_argument("modules", type=Path, nargs="+")
    arguments = parser.parse_args()

    system = set(re.findall(r"[\w$]+", arguments.system.read_text()))
    with zipfile.ZipFile(arguments.torch) as wheel:
        openmp = MachO(wheel.read("torch/lib/libomp.dylib"))
        faults = [f"{arguments.torch.name} {fault}" for fault in faults_of_torch(wheel, openmp)]
    faults += [f"{path.name} {fault}" for path in arguments.modules for fault in faults_of(path, openmp, system)]
    if faults:
        sys.exit("\n".join(faults))
    print(f"{len(arguments.modules)} modules link for arm64 macOS, against {arguments.torch.name}")


if __name__ == "__main__":
    main()
