"""The table of formats, as the native module describes them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from gllm_ext import _native
from gllm_ext._formats.layouts import DEFAULT_LAYOUTS, LUT_BITS, SPARSE_LAYOUTS, SPARSE_SUFFIX, VALUE_LAYOUTS

# The CPU's int8 kernels take integer codes, which these formats and layouts lack. FP4's values double into integers.
_WITHOUT_INTEGER_CODES = frozenset(
    ("f32", "f16", "bf16", "fp8_e4m3", "fp8_e5m2", "mxfp8", *LUT_BITS, "_e4m3x128", "_e5m2x128", "_mxfp8x32")
)


@dataclass(frozen=True)
class FormatInfo:
    name: str
    ggml_type: int | None
    """It is None for a format whose scales lie apart from its codes. If groups may vary, the sizes are for 128."""
    block_size: int
    """A block has this many weights. A row is a whole number of blocks."""
    block_bytes: int
    group_size: int
    """This many consecutive weights share a scale."""
    writable: bool
    """It is true if `quantize` writes this format."""

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

    @property
    def _cpu_auto_precision(self) -> str:
        """The precision that "auto" stands for on the CPU."""
        return "exact" if self.name.removesuffix(SPARSE_SUFFIX) in _WITHOUT_INTEGER_CODES else "int8"

    @property
    def _has_grid(self) -> bool:
        """Tells whether each 8 weights are one point of a codebook, as in IQ1 to IQ3."""
        return self.name.startswith(("iq1", "iq2", "iq3"))

    def divides(self, columns: int) -> bool:
        """Tells whether rows may have that length."""
        return self.ggml_type is None or columns % self.block_size == 0

    def row_bytes(self, columns: int) -> int:
        if columns % self.block_size:
            raise ValueError(f"{self.name} needs rows of a multiple of {self.block_size} weights, not {columns}")
        return columns // self.block_size * self.block_bytes

    def columns(self, row_bytes: int) -> int:
        if row_bytes % self.block_bytes:
            raise ValueError(f"{self.name} needs rows of a multiple of {self.block_bytes} bytes, not {row_bytes}")
        return row_bytes // self.block_bytes * self.block_size


# The kernels know these layouts: ggml's formats, and private ones whose names begin with an underscore.
LAYOUTS = {name: FormatInfo(name, kind if kind >= 0 else None, *rest) for name, kind, *rest in _native.formats()}  # type: ignore[arg-type]
# `quantize` writes these formats with any group size.
GROUPED_FORMATS = ("int8", "int4", "int2", "int1", "fp8_e4m3", "fp8_e5m2")
_FORMATS = {
    **{name: info for name, info in LAYOUTS.items() if info.ggml_type is not None},
    **{
        name: replace(LAYOUTS[layout], name=name, ggml_type=None, writable=False)
        for name, layout in DEFAULT_LAYOUTS.items()
    },
    **{name: FormatInfo(name, None, 128, 16 * bits, 128, False) for name, bits in LUT_BITS.items()},
}
_FORMATS |= {name: replace(_FORMATS[name], writable=True) for name in (*GROUPED_FORMATS, "mxfp8")}
_GGML_ALIASES = {"f8_e4m3": "fp8_e4m3"}


def _sparse_info(name: str, layout: str) -> FormatInfo:
    """The sizes of a 2:4 format count its zeros too. A block has at least one byte of metadata."""
    values = LAYOUTS[layout.partition(":")[0]]
    block = max(8, 2 * values.block_size)
    group = 1 if values.block_size == 1 else 2 * values.group_size
    return FormatInfo(name, None, block, values.row_bytes(block // 2) + block // 8, group, name != layout)


# `formats()` leaves 2:4 weights out, since these formats hold only some matrices.
_SPARSE = {name: _sparse_info(name, layout) for format, layout in SPARSE_LAYOUTS.items() for name in (format, layout)}


def sparse_format_of(value_format: str) -> str:
    """Returns the 2:4 format whose compressed values have the given format. A 2:4 format gives itself."""
    if not isinstance(value_format, str):
        raise TypeError(f"a format is named by a string, not by {type(value_format).__name__}")
    name = value_format.lower().removesuffix(SPARSE_SUFFIX)
    if (name := _GGML_ALIASES.get(name, name)) not in VALUE_LAYOUTS:
        choices = ", ".join(VALUE_LAYOUTS)
        raise ValueError(f"a 2:4 weight cannot keep its values in {value_format!r}; choose from {choices}")
    return name + SPARSE_SUFFIX


def formats() -> Mapping[str, FormatInfo]:
    """Returns every format, by its lower-case name."""
    return MappingProxyType(_FORMATS)


def format_info(name: str) -> FormatInfo:
    return _look_up(name, _FORMATS)


def _look_up(name: str, suggestions: Iterable[str]) -> FormatInfo:
    if not isinstance(name, str):
        raise TypeError(f"a format is named by a string, not by {type(name).__name__}")
    if name.lower().endswith(SPARSE_SUFFIX):
        return _SPARSE[sparse_format_of(name)]
    info = _FORMATS.get(_GGML_ALIASES.get(name.lower(), name.lower())) or LAYOUTS.get(name) or _SPARSE.get(name)
    if info is None:
        raise ValueError(f"unknown format {name!r}; choose from {', '.join(suggestions)}")
    return info


def writable_format_info(name: str) -> FormatInfo:
    writable = [other.name for other in _FORMATS.values() if other.writable]
    if not (info := _look_up(name, writable)).writable:
        raise ValueError(f"{info.name} can be read but not written; choose from {', '.join(writable)}")
    return info
