"""Planted errors, each beside the nearest text that Metal accepts."""

import pytest

from metal_emulator import Gpu, check_syntax

TEXT = """#include <metal_stdlib>
using namespace metal;
struct Pair {{ float a, b; }};
struct View {{ const device float* data; }};
constant float kTable[2] = {{1, 2}};
inline float first(const thread float* values) {{ return values[0]; }}
{outside}
kernel void f(device float* x [[buffer(0)]], constant Pair& pair [[buffer(1)]], uint i [[thread_position_in_grid]]) {{
  threadgroup float tile[8];
  float local[8];
  {inside}
}}
"""

# Each case is the text with a gap, what makes it right, what makes it wrong, and a part of the message.
IN_A_KERNEL = [
    ("x[0] = first(@);", "local", "x", "no matching function"),
    ("x[0] = first(@);", "local", "tile", "no matching function"),
    ("@ float* p = tile;", "threadgroup", "device", "cannot initialize|address space"),
    ("@ float* p = kTable;", "constant", "const device", "cannot initialize|address space"),
    ("x[0] = ((@ float4*)x)->y;", "device", "thread", "address space|not allowed"),
    ("x[0] = reinterpret_cast<@ half*>(x)[0];", "device", "threadgroup", "address space|not allowed"),
    ("const View view = {@};", "x", "tile", "cannot initialize|address space"),
    ("@ float* p = local;", "thread", "", "explicit address space"),
    ("x[0] = ((const @ Pair*)x)->a;", "device", "", "explicit address space"),
    ("Pair copy = *(device Pair*)x; @.a = 1;", "copy", "pair", "read-only|const"),
    ("simdgroup_float8x8 m; simdgroup_load(m, @);", "tile", "local", "no matching function"),
    ("auto g = @;", "1", "[&](int a) { return a; }", "lambdas"),
    ("const Pair p = {@, 0};", "float(i)", "i", "narrow"),
]
OUTSIDE = [
    ("@ constexpr int kSize = 4;", "constant", "", "constant address space"),
    ("void g(@ float& out) {}", "thread", "", "explicit address space"),
    ("@ void g() { threadgroup float t[4]; }", "kernel", "inline", "only a kernel"),
]
# The compiler that runs a shader refuses these too.
ALWAYS_IN_A_KERNEL = [
    ("@ y = 1;", "float", "double", "no `double`"),
    ("x[0] = min(@, long(i));", "1l", "1", "ambiguous"),
    ("x[0] = exp(@);", "1.0", "1", "ambiguous"),
    ("bfloat y = @;", "bfloat(x[0])", "x[0]", "conver"),
    ("float4 y = @;", "float4(int4(1))", "int4(1)", "conver"),
    ("x[0] = as_type<float>(@(i));", "int", "long", "one size"),
    ("x[0] = simd_sum(@(i));", "int", "long", "no matching function"),
    ("x[0] = @(x[1]);", "tanh", "erf", "erf"),
    ("threadgroup float y[2] @;", "", "= {1, 2}", "needs the form"),
]
ALWAYS_OUTSIDE = [
    ("kernel void g(device float* y [[buffer(@)]]) {}", "30", "31", "below 31"),
    ("kernel void g(device float* y [[buffer(0)]], device float* z [[buffer(@)]]) {}", "1", "0", "of its own"),
    ("kernel void g(@ n [[buffer(0)]]) {}", "constant long&", "long", "address space"),
    ("kernel void g(uint n [[@]]) {}", "threads_per_grid", "thread_in_grid", "unknown attribute"),
    ("kernel void g(uint3 a [[threads_per_grid]], @ b [[threadgroups_per_grid]]) {}", "uint3", "uint", "dimensions"),
    ("constant bool kFlag @;", "= true", "[[function_constant(0)]]", "function_constant"),
    ("#include <@>", "metal_simdgroup", "cmath", "cmath"),
]


def cases(in_a_kernel, outside):
    places = [("inside", in_a_kernel), ("outside", outside)]
    return [
        pytest.param(
            *(TEXT.format(**{"inside": "", "outside": "", place: text.replace("@", fill)}) for fill in (right, wrong)),
            message,
            id=text.replace("@", wrong),
        )
        for place, table in places
        for text, right, wrong, message in table
    ]


@pytest.mark.parametrize(
    ("right", "wrong", "message"), cases(IN_A_KERNEL + ALWAYS_IN_A_KERNEL, OUTSIDE + ALWAYS_OUTSIDE)
)
def test_the_syntax_pass_finds_a_planted_error(right, wrong, message):
    check_syntax(right)
    with pytest.raises(SyntaxError, match=message):
        check_syntax(wrong)


@pytest.mark.parametrize(("right", "wrong", "message"), cases(ALWAYS_IN_A_KERNEL, ALWAYS_OUTSIDE))
def test_compiling_finds_a_planted_error(right, wrong, message):
    assert "f" in dir(Gpu().compile_shader(right))
    with pytest.raises(SyntaxError, match=message):
        Gpu().compile_shader(wrong)


@pytest.mark.parametrize("statement", ["double y;", "undeclared = 1;"])
def test_an_error_names_its_line(statement):
    for check in (check_syntax, Gpu().compile_shader):
        with pytest.raises(SyntaxError, match="program_source:11:"):
            check(TEXT.format(outside="", inside=statement))


def test_the_text_must_be_ascii():
    with pytest.raises(RuntimeError, match="ASCII"):
        Gpu().compile_shader("// \N{MICRO SIGN}s")
