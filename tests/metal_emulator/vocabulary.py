"""Finds what a shader uses that MLX and llama.cpp do not. Apple's compiler is known to accept only what they use."""

import functools
import re

from emulator.toolchain import run, tool
from metal_emulator import peers, source

KEYWORDS = """
_Pragma alignas alignof and asm auto bool break case catch char class const const_cast constant consteval constexpr
constinit continue decltype default delete device do double dynamic_cast else enum explicit extern false float for
friend goto half if inline int kernel long mutable namespace new noexcept not nullptr operator or private protected
public register reinterpret_cast requires return short signed sizeof static static_assert static_cast struct switch
template this thread thread_local threadgroup throw true try typedef typeid typename union unsigned using virtual void
volatile while xor
"""


def builtins_not_in_peers(text):
    """The builtins, attributes and keywords in `text` that neither project uses. It needs the `network` marker."""
    sources = peers.all_sources()
    builtins = _library_names() | set(KEYWORDS.split())
    used = {name for name in _names(text) if name in builtins or "::" in name or name.startswith(("[[", "__"))}
    return {name.removeprefix("[[") for name in used - _peer_names(sources)}


def _names(text):
    """Every word outside comments and strings. Attributes and qualified functions also count with their prefixes."""
    code = re.sub(rf"{source.STRING}|//[^\n]*|/\*.*?\*/", " ", text, flags=re.S)
    return {name for pattern in (r"\w+", r"\[\[\w+", r"\b(?:precise|fast)::\w+") for name in re.findall(pattern, code)}


@functools.cache
def _peer_names(sources):
    return _names("\n".join(sources))


@functools.cache
def _library_names():
    """The functions, types, flags and macros that the stand-in offers to a shader."""
    code = run(tool("g++"), "-E", "-P", "-xc++", source.INCLUDE / "metal_stdlib.h")
    while (start := code.find("namespace emulator")) >= 0:
        code = code[:start] + code[source.block(code, start).stop :]
    code = re.sub(r"emulator::\w+", "", code)
    patterns = (r"(\w+) ?\(", r"\b(?:struct|class|namespace) (\w+) [{:=]", r"\b(?:using|bool) (\w+) =", r"\b(mem_\w+)")
    names = {name for pattern in patterns for name in re.findall(pattern, code)}
    return names | set(re.findall(r"#define (\w+)", (source.INCLUDE / "macros.h").read_text()))
