"""Reads what a folder's config files say of its quantization. Tools and people spell it in many ways."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gllm_ext._checkpoints.json_files import read_json_object
from gllm_ext._checkpoints.safetensors.mlx import is_mlx
from gllm_ext._checkpoints.safetensors.packed import METHOD
from gllm_ext._checkpoints.safetensors.scheme_keys import check_keys, check_method
from gllm_ext._core.errors import FormatError

FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json")
_SYNONYMS = {
    **dict.fromkeys(("w_bit", "wbits", "num_bits"), "bits"),
    **dict.fromkeys(("q_group_size", "groupsize"), "group_size"),
    "block_structure": "weight_block_size",
    "checkpoint_format": "format",
    "method": "quant_method",
}
# Without a method, a setting that only one tool writes gives it away.
_SIGNATURES = {
    "w_bit": "awq",
    "zero_point": "awq",
    "quant_algo": "modelopt",
    "producer": "modelopt",
    "config_groups": "compressed-tensors",
    "wbits": "squeezellm",
    "bits": "gptq",
}
_WIDTHS = {"awq": (4,), "gptq": (2, 3, 4, 8), "fp8": (8,)}
_DEFAULT_SIZE = 128  # GPTQModel, transformers and ModelOpt all default to this size for GPTQ's groups and FP8's blocks.
_TRUE = (True, "true")
# AutoRound's own method stores another's tensors, and its packing_format says whose.
_AUTO_ROUND = {
    **dict.fromkeys(("auto-round:auto-gptq", "auto-round:gptq"), ("gptq", "gptq")),
    **dict.fromkeys(("auto-round", "auto-round:gptqmodel"), ("gptq", "gptq-v2")),
    **dict.fromkeys(("auto-round:auto-awq", "auto-round:awq"), ("awq", "gemm")),
}


class LayerScheme(NamedTuple):
    """Holds what the quantization config says of some layers."""

    bits: int | None
    group_shape: tuple[int, int] | None  # in rows and columns, with -1 for all of them
    has_zeros: bool
    has_act_order: bool


@dataclass(frozen=True)
class Scheme:
    """Holds what the tensors themselves do not show.

    A layer is matched to `layers` by its tensors. The files name layers by regular expressions, which are never run,
    since one could take any time.
    """

    method: str
    layers: frozenset[LayerScheme] = frozenset()
    gptq_version: int = 1
    gptqmodel_release: tuple[int, int] | None = None  # if that tool wrote the checkpoint
    scales_divide: bool = False

    @property
    def may_be_dense(self) -> bool:
        """These tools can also quantize only the KV cache."""
        return self.method in ("compressed-tensors", "modelopt")


def read_scheme(folder: Path, config: dict[str, Any]) -> Scheme | None:
    """`config` is config.json."""
    if is_mlx(config):  # Its settings would pass for GPTQ's.
        raise FormatError(f"{folder} is a checkpoint of MLX, which only gllm_ext.load_model opens")
    sources = list(_sources(folder, config))
    if not sources:
        return None
    method: Any = _agreed(folder, "quant_method", [own for _, own in sources])
    if method is None:
        method = next((name for key, name in _SIGNATURES.items() if any(key in own for _, own in sources)), None)
    check_method(sources[-1][0], method)
    for path, own in sources:
        # ModelOpt's own file may lie beside a config.json that gives the same weights another method's name.
        check_keys(path, "modelopt" if path.name == "hf_quant_config.json" else method, own)

    synonyms = _SYNONYMS | ({"version": "format"} if method in ("awq", "gptq") else {})
    each = [(path, _respelled(path, own, synonyms)) for path, own in sources]
    for key in ("format", "bits"):
        _agreed(folder, key, [own for _, own in each])
    quant_config = {key: value for _, own in each for key, value in own.items()}
    if (
        method in _WIDTHS
        and "bits" in quant_config
        and _integer(folder, "bits", quant_config["bits"]) not in _WIDTHS[method]
    ):
        supported = ", ".join(map(str, _WIDTHS[method]))
        raise FormatError(f"{folder}: quantization_config has bits {quant_config['bits']!r}; supported are {supported}")

    layers = [(path, layer) for path, own in each for layer in _layer_configs(path, quant_config | own)]
    releases = [release for _, own in each for release in _gptqmodel_releases(own)]
    return Scheme(
        method,
        frozenset(_layer_scheme(path, method, layer) for path, layer in layers),
        2 if quant_config.get("format") == "gptq-v2" else 1,
        max(releases, default=None),
        method == "fp8" and _scales_divide(folder, [layer for _, layer in layers], bool(releases)),
    )


def _sources(folder: Path, config: dict[str, Any]) -> Iterator[tuple[Path, dict[str, Any]]]:
    found: list[tuple[Path, Any]] = [
        (folder / name, read_json_object(folder / name)) for name in FILES if (folder / name).is_file()
    ]
    text_config = config.get("text_config")
    for holder in (text_config if isinstance(text_config, dict) else {}, config):
        found += [
            (folder / "config.json", holder[key])
            for key in ("compression_config", "quantization_config")
            if holder.get(key)
        ]
    for path, source in found:
        if not isinstance(source, dict):
            raise FormatError(f"{path}: quantization_config must be an object, not {source!r:.60}")
        if source.get("quant_method") == METHOD:
            check_keys(path, METHOD, source)
            continue
        own = _normalized(source)
        if own.get("quant_method") == "auto-round":
            own = _as_packed(path, own)
        # ModelOpt nests its config under the first name, and transformers that of compressed-tensors under the last.
        inner = [own.pop(key) for key in ("quantization", "quantization_config") if isinstance(own.get(key), dict)]
        for key in (key for nested in inner for key in nested):
            _agreed(path, key, [own, *inner])
        yield path, own | {key: value for nested in inner for key, value in nested.items()}


def _as_packed(path: Path, quant_config: dict[str, Any]) -> dict[str, Any]:
    """Returns AutoRound's config as that of the method whose tensors it wrote."""
    packing = quant_config.pop("packing_format", None)
    if not isinstance(packing, str) or packing not in _AUTO_ROUND:
        supported = ", ".join(_AUTO_ROUND)
        raise FormatError(f"{path}: quantization_config has packing_format {packing!r:.60}; supported are {supported}")
    method, format = _AUTO_ROUND[packing]
    _agreed(path, "format", [quant_config, {"format": format}])
    return quant_config | {"quant_method": method, "format": format}


def _normalized(value: Any) -> Any:
    if isinstance(value, dict):
        return {key.strip().lower(): _normalized(item) for key, item in value.items() if item is not None}
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _agreed(path: Path, key: str, sources: list[dict[str, Any]]) -> Any:
    """Returns the value that all the sources give a key under any of its names, or None if none has it."""
    names = [key, *(name for name, usual in _SYNONYMS.items() if usual == key)]
    values = [own[name] for own in sources for name in names if name in own]
    for value in values[1:]:
        if value != values[0] and str(value) != str(values[0]):
            raise FormatError(f"{path}: its settings disagree on {key:.200}: {values[0]!r:.60} and {value!r:.60}")
    return values[0] if values else None


def _respelled(path: Path, quant_config: dict[str, Any], synonyms: dict[str, str] = _SYNONYMS) -> dict[str, Any]:
    """Tools differ in which of two names they believe, so both must have the same value."""
    spellings: dict[str, list[dict[str, Any]]] = {}
    for key, value in quant_config.items():
        usual = synonyms.get(key, key)
        spellings.setdefault(usual, []).append({usual: value})
    return {key: _agreed(path, key, each) for key, each in spellings.items()}


def _layer_configs(path: Path, quant_config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the config of each kind of layer."""
    groups = [group["weights"] for group in quant_config.get("config_groups", {}).values() if "weights" in group]
    yield from (_respelled(path, own) for own in (*groups, *quant_config.get("quantized_layers", {}).values()))
    if "quant_algo" in quant_config or not groups:
        yield quant_config
    for key in ("dynamic", "extra_config"):
        yield from (quant_config | _respelled(path, own) for own in quant_config.get(key, {}).values())


def _layer_scheme(path: Path, method: str, quant_config: dict[str, Any]) -> LayerScheme:
    size, block = quant_config.get("group_size"), quant_config.get("weight_block_size")
    if method == "fp8" and isinstance(size, list):  # AutoRound names a block so.
        size, block = None, size
    size = None if size is None else _integer(path, "group_size", size)

    shape = None
    if block is not None:
        sizes = block.split("x") if isinstance(block, str) else block
        if not isinstance(sizes, list) or len(sizes) != 2:
            raise FormatError(f"{path}: a block must have two sizes, not {block!r:.60}")
        shape = _integer(path, "a block's size", sizes[0]), _integer(path, "a block's size", sizes[1])
    elif quant_config.get("quant_algo") == "fp8-pb-wo":
        shape = size or _DEFAULT_SIZE, size or _DEFAULT_SIZE
    elif size is not None:
        shape = 1, size
    elif method in ("gptq", "fp8"):
        shape = _DEFAULT_SIZE if method == "fp8" else 1, _DEFAULT_SIZE
    return LayerScheme(
        _integer(path, "bits", quant_config["bits"]) if "bits" in quant_config else None,
        None if shape is None else (shape[0] if shape[0] > 0 else -1, shape[1] if shape[1] > 0 else -1),
        quant_config.get("symmetric") in (False, "false") and quant_config.get("type", "int") == "int",
        quant_config.get("desc_act") in _TRUE or quant_config.get("actorder") in (*_TRUE, "group", "dynamic"),
    )


def _integer(path: Path, name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool) and int(value) == float(value):
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise FormatError(f"{path}: {name} must be a whole number, not {value!r:.60}")


def _gptqmodel_releases(quant_config: dict[str, Any]) -> list[tuple[int, int]]:
    """`meta.quantizer` has one tool or a list of them, each as "name:version"."""
    tools = str(quant_config.get("meta", {}).get("quantizer", "")).lower()
    return [(int(major), int(minor)) for major, minor in re.findall(r"\bgptqmodel:v?(\d{1,9})\.(\d{1,9})", tools)]


def _scales_divide(folder: Path, layers: list[dict[str, Any]], is_gptqmodels: bool) -> bool:
    """A `weight_scale_inv` divides in GPTQModel's FP8, and multiplies in everyone else's."""
    if is_gptqmodels or all("weight_scale_semantics" in own for own in layers):
        return True
    if any("weight_scale_semantics" in own or "weight_scale_method" in own for own in layers):
        raise FormatError(
            f"{folder}: quantization_config has GPTQModel's settings for FP8, but no weight_scale_semantics for the "
            "whole model, so its scales might multiply or divide"
        )
    return False
