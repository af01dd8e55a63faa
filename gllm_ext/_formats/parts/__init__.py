"""Converts between a format's public tensors, which are called its parts, and the blocks of a layout.

The conversions use only torch's own operations, and lose no bit. docs/reference/formats.md lists each format's parts.
"""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from gllm_ext._formats.parts import affine, floats, integers, lut, sparse
from gllm_ext._formats.parts.packed_weight import PackedWeight, QuantParams

__all__ = [
    "SHARED_BY_EXPERTS",
    "PackedWeight",
    "QuantParams",
    "cpu_by_default",
    "export_weight",
    "import_weight",
    "place_parts",
]

_Importer = Callable[..., PackedWeight]  # It takes a matrix's rows, its columns and its parts.
_Exporter = Callable[[PackedWeight, int, int], dict[str, Tensor]]
_FAMILIES: dict[str, tuple[_Importer, _Exporter]] = {
    r"awq(4)": (integers.from_awq, integers.to_awq),
    r"gptq(\d)": (integers.from_gptq, integers.to_gptq),
    r"int(\d)": (integers.from_plain, integers.to_plain),
    r"affine(\d)": (affine.from_affine, affine.to_affine),
    r"fp8_(e4m3|e5m2)": (floats.from_fp8, floats.to_fp8),
    r"(mxfp8)": (floats.from_mxfp8, floats.to_mxfp8),
    r"(mxfp4)": (floats.from_mxfp4, floats.to_nvfp4),
    r"(nvfp4)": (floats.from_nvfp4, floats.to_nvfp4),
    r"squeeze(\d)": (lut.from_squeeze, lut.to_squeeze),
    r"(f32|f16|bf16)_2of4": (sparse.from_floats, sparse.to_parts),
    r"(fp8_e4m3|fp8_e5m2)_2of4": (sparse.from_fp8, sparse.to_parts),
    r"(mxfp4)_2of4": (sparse.from_mxfp4, sparse.to_parts),
    r"(nvfp4)_2of4": (sparse.from_nvfp4, sparse.to_parts),
}
SHARED_BY_EXPERTS = ("g_idx", "group_shape", "columns")
_IMPORTED_ON_THE_CPU = r"awq4|gptq\d|squeeze\d|.*_2of4"


def _family(format: str) -> tuple[_Importer, _Exporter]:
    for pattern, (importer, exporter) in _FAMILIES.items():
        if match := re.fullmatch(pattern, format):
            return partial(importer, match[1]), exporter
    raise TypeError(f"the only part of {format} is 'blocks'")


def cpu_by_default() -> AbstractContextManager[object]:
    """Group indices are computed on the CPU, whichever device the caller has made torch's default."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def place_parts(format: str, parts: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Moves parts to where `import_weight` needs them. Only plain codes and scales stay on their device."""
    is_meta = device.type == "meta"
    if not is_meta and (absent := [name for name, part in parts.items() if part.is_meta]):
        raise ValueError(f"{absent[0]} is on the meta device, but the other parts are on {device}")
    needs_cpu = device.type == "mps" or re.fullmatch(_IMPORTED_ON_THE_CPU, format)  # Apple's GPUs have no FP8 tensors.
    home = torch.device("cpu") if needs_cpu and not is_meta else device
    return {
        name: part.detach().to("cpu" if name in SHARED_BY_EXPERTS and not part.is_meta else home)
        for name, part in parts.items()
    }


def import_weight(format: str, shape: Sequence[int], parts: Mapping[str, Tensor]) -> PackedWeight:
    """The parts of a weight with more than two dimensions, such as experts, have its leading dimensions too."""
    importer = _family(format)[0]
    try:
        inspect.signature(importer).bind(0, 0, **parts)
    except TypeError as error:
        names = ", ".join(list(inspect.signature(importer).parameters)[2:])
        raise TypeError(f"the parts of {format} are {names}: {error}") from None
    if len(shape) == 2:
        return importer(*shape, **parts)

    for name, part in parts.items():
        if part.shape[:1] != (shape[0],) and not (name in SHARED_BY_EXPERTS and part.dim() == 1):
            raise ValueError(f"{name} has shape {list(part.shape)}, but the weight has {shape[0]} matrices")
    if format.startswith("affine"):  # Its layout depends on the scales, and all the matrices must get the same one.
        for name, part in parts.items():
            if part.shape[:-1] != tuple(shape[:-1]):
                raise ValueError(f"{name} has shape {list(part.shape)}, but the weight has {list(shape[:-1])} rows")
        whole = importer(math.prod(shape[:-1]), shape[-1], **{n: p.flatten(0, -2) for n, p in parts.items()})
        return whole._replace(blocks=whole.blocks.unflatten(0, shape[:-1]))
    each = [
        import_weight(
            format, shape[1:], {n: p if n in SHARED_BY_EXPERTS and p.dim() == 1 else p[i] for n, p in parts.items()}
        )
        for i in range(shape[0])
    ]
    return PackedWeight.stack(each)


def export_weight(format: str, shape: Sequence[int], packed: PackedWeight) -> dict[str, Tensor]:
    if len(shape) == 2:
        parts = _family(format)[1](packed, *shape)
        return {name: part.clone(memory_format=torch.contiguous_format) for name, part in parts.items()}
    each = [export_weight(format, shape[1:], packed._replace(blocks=blocks)) for blocks in packed.blocks]
    return {
        name: part if name in SHARED_BY_EXPERTS else torch.stack([p[name] for p in each])
        for name, part in each[0].items()
    }
