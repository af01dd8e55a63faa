"""Maps formats, which users name, to layouts, which are the blocks that kernels read.

A ggml format is its own layout. A format whose scales lie apart from its codes is stored in a private layout, whose
name begins with an underscore. The build reads this file too, so it imports nothing.
"""

AFFINE_BITS = (2, 3, 4, 5, 6, 8)
WIDE_AFFINE_LAYOUT = "_affine8x32"

# A format that has parts usually gets this layout.
DEFAULT_LAYOUTS = {
    "awq4": "_int4x128",
    **{f"gptq{bits}": f"_int{bits}x128" for bits in (2, 3, 4, 8)},
    **{f"int{bits}": f"_int{bits}x128" for bits in (8, 4, 2)},
    "int1": "q1_0",
    **{f"affine{bits}": "q4_1" if bits < 5 else "q5_1" if bits == 5 else WIDE_AFFINE_LAYOUT for bits in AFFINE_BITS},
    "fp8_e5m2": "_e5m2x128",
    "mxfp8": "_mxfp8x32",
}
# It gets one of these instead when it has short groups, or scales that its default layout cannot hold.
_OTHER_LAYOUTS = {
    **dict.fromkeys(("awq4", "gptq2", "gptq3", "gptq4", "int4", "int2"), ("_int4x32",)),
    **dict.fromkeys(("gptq8", "int8"), ("_int8x32",)),
    "int1": ("_int2x128", "_int4x32"),
    **{f"affine{bits}": (WIDE_AFFINE_LAYOUT,) for bits in AFFINE_BITS},
    "fp8_e4m3": ("_e4m3x128",),
    "nvfp4": ("_fp4x128",),
}

# These layouts have a LUT for each row, and codes of this many bits.
LUT_BITS = {"squeeze3": 3, "squeeze4": 4}

SPARSE_SUFFIX, _SPARSE_LAYOUT_SUFFIX = "_2of4", ":2of4"
# The compressed values of a 2:4 weight may have these formats, and each has one layout.
VALUE_LAYOUTS = {
    **{name: name for name in ("f32", "f16", "bf16")},
    **{"fp8_e4m3": "_e4m3x128", "fp8_e5m2": "_e5m2x128", "mxfp4": "mxfp4", "nvfp4": "_fp4x128"},
}
SPARSE_LAYOUTS = {name + SPARSE_SUFFIX: dense + _SPARSE_LAYOUT_SUFFIX for name, dense in VALUE_LAYOUTS.items()}
_VALUES_OF_SPARSE_LAYOUTS = {dense + _SPARSE_LAYOUT_SUFFIX: dense for dense in VALUE_LAYOUTS.values()}


def value_layout(layout: str) -> str | None:
    """Returns the layout of a 2:4 layout's compressed values, or None for any other layout."""
    return _VALUES_OF_SPARSE_LAYOUTS.get(layout)


def possible_layouts(format: str) -> set[str]:
    """Returns every layout that a weight of this format may get. The choice depends on its groups and scales."""
    return {(DEFAULT_LAYOUTS | SPARSE_LAYOUTS).get(format, format), *_OTHER_LAYOUTS.get(format, ())}
