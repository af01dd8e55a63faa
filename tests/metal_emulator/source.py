"""Reads a shader's text: expands its macros, and finds its kernels and its threadgroup variables."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from emulator.toolchain import tool

INCLUDE = Path(__file__).parent / "include"
FILE_NAME = "program_source"  # Metal's messages use this name too.
MAX_BUFFERS = 31

GRID_ATTRIBUTES = (
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
    "threadgroups_per_grid",
    "threads_per_grid",
    "threads_per_threadgroup",
)
INDEX_ATTRIBUTES = (
    "thread_index_in_threadgroup",
    "thread_index_in_simdgroup",
    "simdgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
    "threads_per_simdgroup",
    "thread_index_in_quadgroup",
    "quadgroup_index_in_threadgroup",
)

LIBRARY_HEADER = re.compile(r"^[ \t]*#[ \t]*include\s*<metal_(stdlib|simdgroup|simdgroup_matrix|math|common)>", re.M)
LINE_MARKER = re.compile(r'^# (\d+) ".*$', re.M)
STRING = r'"(?:\\.|[^"\\\n])*"'
ATTRIBUTE = re.compile(r"\[\[\s*(\w+)\s*(?:\((.*?)\))?\s*\]\]", re.S)
KERNEL = re.compile(r"(?:\bkernel\b|\[\[kernel\]\])\s*void\s+(\w+)\s*\(")
INSTANTIATION = re.compile(
    rf"\btemplate\s*\[\[host_name\(((?:\s*{STRING})+)\s*\)\]\]\s*(?:kernel\b|\[\[kernel\]\])\s*"
    r"(?:decltype\s*\([^;]*?\)|\w+\s)\s*((\w+)\s*<[^;]*>)\s*;"
)
DECLARATOR = r"(\w+)\s*((?:\[[^\[\];]*\]\s*)*)"
THREADGROUP_VARIABLES = re.compile(
    rf"\bthreadgroup\s+(?P<type>[\w:\s]+?(?:<[^;*&]*>)?)\s*\b(?P<names>(?<!\w){DECLARATOR}(?:,\s*{DECLARATOR})*);"
)
SUFFIXED_LITERAL = re.compile(r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+)(h|bf)\b", re.I)
NOT_IN_METAL = {
    r"\b(double|long\s+long|goto|new|virtual|throw|try)\b": "Metal has no `{}`",
    r"\[\[\s*(function_constant|threadgroup)\s*\(": "compile_shader cannot set a [[{}]]",
}


@dataclass(frozen=True)
class Parameter:
    name: str
    buffer: int | None
    attribute: str | None
    is_writable: bool


@dataclass(frozen=True)
class Kernel:
    function: str  # This is a C++ expression, which has template arguments if the kernel is an instantiation.
    parameters: tuple[Parameter, ...]


def compiler_output(*command, text):
    """Gives `text` to a compiler, and raises its complaints as torch raises those of Metal's."""
    result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SyntaxError(result.stderr[:6000])
    return result.stdout


def preprocess(text):
    """The shader without macros and comments. It keeps its line numbers, and Metal's literals become casts."""
    if not text.isascii():
        raise RuntimeError("Failed to create metal library: torch decodes the text as ASCII")
    options = ["-E", "-xc++", "-std=c++14", "-undef", "-nostdinc", "-w", "-imacros", INCLUDE / "macros.h"]
    text = compiler_output(tool("g++"), *options, "-", text=f'#line 1 "{FILE_NAME}"\n' + LIBRARY_HEADER.sub("", text))
    text = text[text.index(f'# 1 "{FILE_NAME}"') :]
    return SUFFIXED_LITERAL.sub(lambda match: f"{'half' if match[2] in 'hH' else 'bfloat'}({match[1]}f)", text)


def refuse(code, position, message):
    *_, marker = LINE_MARKER.finditer(code, 0, position)
    line = int(marker[1]) + code.count("\n", marker.end(), position) - 1
    raise SyntaxError(f"{FILE_NAME}:{line}: error: {message}")


def refuse_what_metal_lacks(code):
    """Refuses what a C++ compiler would accept."""
    code = re.sub(STRING, lambda match: '"' * len(match[0]), code)
    for pattern, message in NOT_IN_METAL.items():
        if match := re.search(pattern, code):
            refuse(code, match.start(), message.format(*match.groups()))


def replace(pattern, replacement, code):
    """Like `re.sub` with a function, but it keeps the line numbers."""

    def padded(match):
        new = replacement(match)
        return new + "\n" * (match[0].count("\n") - new.count("\n"))

    return re.sub(pattern, padded, code)


def replace_threadgroup_variables(code, declare):
    """Replaces the declaration of each threadgroup variable with `declare(type, name)`."""

    def declarations(match):
        declarators = re.findall(DECLARATOR, match["names"])
        return " ".join(declare(f"{match['type']} {extents}", name) for name, extents in declarators)

    # A declaration that the pattern missed would silently give each thread a variable of its own.
    others = replace(THREADGROUP_VARIABLES, lambda _: "", code)
    if match := re.search(r"\bthreadgroup\s+[\w:]+\s[\w:\s]*\w\s*[\[={]", others):
        refuse(others, match.start(), "a threadgroup variable needs the form `threadgroup T name[size];`")
    return replace(THREADGROUP_VARIABLES, declarations, code)


def find_kernels(code):
    """The kernels that the host can look up, by name."""
    kernels, templates = {}, {}
    for match in KERNEL.finditer(code):
        start = max(code.rfind(";", 0, match.start()), code.rfind("}", 0, match.start()), 0)
        parameters = _parameters(code, match.end())
        if re.search(r"\btemplate\s*<", code[start : match.start()]):
            templates[match[1]] = parameters
        else:
            kernels[match[1]] = Kernel(match[1], parameters)
    for match in INSTANTIATION.finditer(code):
        kernels[re.sub(r'["\s]', "", match[1])] = Kernel(match[2], templates[match[3]])
    return kernels


def block(code, start):
    """The positions from `start` to the end of the next block in braces."""
    depth = 0
    for brace in re.compile("[{}]").finditer(code, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return range(start, brace.end())
    return range(start, len(code))


def _declarations(code, start):
    """The items of the list in parentheses that begins at `start`."""
    depth = 0
    for mark in re.compile(r"[(<\[)>\],]").finditer(code, start):
        depth += (mark[0] in "(<[") - (mark[0] in ")>]")
        if depth < 0 or (depth == 0 and mark[0] == ","):
            if declaration := LINE_MARKER.sub("", code[start : mark.start()]).strip():
                yield declaration
            start = mark.end()
        if depth < 0:
            return


def _parameters(code, start):
    parameters, ranks, next_buffer = [], set(), 0
    for declaration in _declarations(code, start):
        attribute = ATTRIBUTE.search(declaration)
        words = re.findall(r"\w+", ATTRIBUTE.sub("", declaration))
        name = words[-1]
        if attribute and attribute[1] != "buffer":
            if attribute[1] not in GRID_ATTRIBUTES + INDEX_ATTRIBUTES:
                refuse(code, start, f"`{name}` has the unknown attribute [[{attribute[1]}]]")
            if attribute[1] in GRID_ATTRIBUTES:
                ranks.add(words[-2][-1] if words[-2].endswith(("2", "3")) else "1")
            parameters.append(Parameter(name, None, attribute[1], False))
            continue
        index = int(attribute[2]) if attribute else next_buffer
        if not {"device", "constant"} & set(words):
            refuse(code, start, f"the buffer `{name}` must be in the device or the constant address space")
        if index >= MAX_BUFFERS or any(parameter.buffer == index for parameter in parameters):
            refuse(code, start, f"`{name}` needs a buffer index of its own below {MAX_BUFFERS}, and has {index}")
        pointee = re.split(r"[*&]", declaration)[0]
        parameters.append(Parameter(name, index, None, not re.search(r"\b(const|constant)\b", pointee)))
        next_buffer = index + 1
    if len(ranks) > 1:
        refuse(code, start, "a kernel's positions and sizes must all have the same number of dimensions")
    return tuple(parameters)
