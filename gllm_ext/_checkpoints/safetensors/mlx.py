"""Reads MLX's quantization settings, and gathers the tensors of each of its quantized layers into one weight.

A layer has `weight`, whose uint32 words hold a stream of codes for each row, and `scales`. In the affine mode it has
`biases` too. The shapes give only the product of its bits and its group size, so the settings must tell those apart.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from gllm_ext._checkpoints.limits import MAX_EXPERTS
from gllm_ext._checkpoints.stored import Stored, StoredExperts, StoredParts, StoredTensor
from gllm_ext._core.errors import FormatError
from gllm_ext._formats.layouts import AFFINE_BITS
from gllm_ext._formats.parts import bitstream

KEY = "quantization"  # in config.json. mlx-lm copies it to quantization_config, and believes only this one.


class _Settings(NamedTuple):
    mode: str
    bits: int
    group_size: int


_DEFAULTS = {
    each.mode: each
    for each in (
        _Settings("affine", 4, 64),
        _Settings("mxfp4", 4, 32),
        _Settings("nvfp4", 4, 16),
        _Settings("mxfp8", 8, 32),
    )
}
_AFFINE_GROUP_SIZES = (32, 64, 128)


def is_mlx(config: Mapping[str, Any]) -> bool:
    """`config` is config.json."""
    stated = config.get(KEY)
    return isinstance(stated, dict) and not stated.keys().isdisjoint(_Settings._fields)


def gather_mlx_weights(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
) -> dict[str, Stored]:
    """Whatever belongs to no weight is left in place, to be reported."""
    path, stated = folder / "config.json", config[KEY]
    # A layer's entry is an object, or a flag that says whether it is quantized in the usual way.
    layers = {name: own for name, own in stated.items() if name not in _Settings._fields and type(own) in (dict, bool)}
    usual = _read_settings(path, KEY, {key: value for key, value in stated.items() if key not in layers})
    own = {name: _read_settings(path, f"{KEY}.{name}", each) for name, each in layers.items() if type(each) is dict}

    rest, weights = dict(tensors), dict[str, Stored]()
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.type == "u32":
            module = name.removesuffix(".weight")
            weights[name] = _take_weight(module, rest, own.get(module, usual), is_named=module in own)
    if not weights:
        raise FormatError(f"{folder} has MLX's {KEY} in its config.json, but no weights of that kind")
    return {**rest, **weights}


def _read_settings(path: Path, name: str, stated: Mapping[str, Any]) -> _Settings:
    """As in MLX, what a layer's entry leaves out is its mode's default, and not the model's setting."""
    stated = {key: value for key, value in stated.items() if value is not None}
    if unknown := [key for key in stated if key not in _Settings._fields]:
        raise FormatError(
            f"{path}: {name:.200} has {unknown[0]!r:.200}, an unsupported setting that may change what the weights mean"
        )
    if not isinstance(mode := stated.get("mode", "affine"), str) or mode not in _DEFAULTS:
        raise FormatError(f"{path}: {name:.200} has mode {mode!r:.60}; supported are {', '.join(_DEFAULTS)}")
    default = _DEFAULTS[mode]
    for key, choices in {"bits": AFFINE_BITS, "group_size": _AFFINE_GROUP_SIZES}.items():
        allowed = choices if mode == "affine" else (getattr(default, key),)
        if key in stated and (type(stated[key]) is not int or stated[key] not in allowed):
            supported = ", ".join(map(str, allowed))
            raise FormatError(f"{path}: {name:.200} has {key} {stated[key]!r:.60}; {mode} supports {supported}")
    return default._replace(**stated)


def _take_weight(module: str, tensors: dict[str, StoredTensor], settings: _Settings, *, is_named: bool) -> Stored:
    """Removes the layer's tensors from `tensors`."""
    name, (mode, bits, group_size) = f"{module}.weight", settings
    parts = {"codes": (codes := tensors.pop(name))}
    fault = f"{codes.path}: layer {module!r}"
    for part in ("scales", "biases") if mode == "affine" else ("scales",):
        if f"{module}.{part}" not in tensors:
            raise FormatError(f"{fault} lacks its {part}, which MLX's {mode} mode needs")
        parts[part] = tensors.pop(f"{module}.{part}")
        shape = parts[part].shape
        if len(shape) not in (2, 3) or 0 in shape or shape[:-1] != codes.shape[:-1]:
            raise FormatError(f"{fault} has a weight of shape {list(codes.shape)}, but {part} of shape {list(shape)}")

    columns = parts["scales"].shape[-1] * group_size
    found = 32 * codes.shape[-1] / columns
    # mlx-lm goes by the shapes of a layer that the settings do not name. A wrong guess cannot fit the model.
    if found != bits and (is_named or mode != "affine" or found not in AFFINE_BITS):
        raise FormatError(
            f"{fault} has codes of {found:g} bits in groups of {group_size}, going by its shapes, not {bits}"
        )
    format, shape = f"affine{int(found)}" if mode == "affine" else mode, (codes.shape[-2], columns)
    if len(codes.shape) == 2:
        return StoredParts(name, format, shape, parts, _translate)
    if codes.shape[0] > MAX_EXPERTS:
        raise FormatError(f"{fault} has {codes.shape[0]} experts; the limit is {MAX_EXPERTS}")
    experts = (dict(zip(parts, one, strict=True)) for one in zip(*(p.unbind() for p in parts.values()), strict=True))
    return StoredExperts(name, tuple(StoredParts(name, format, shape, one, _translate) for one in experts))


def _translate(codes: Tensor, **rest: Tensor) -> dict[str, Tensor]:
    return {"codes": bitstream.as_bytes(codes), **rest}
