"""What a folder's configuration files say of its quantization. Tools and people spell it in many ways."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gllm_ext._checkpoints.json_files import read_json_object
from gllm_ext._checkpoints.packed import METHOD
from gllm_ext._errors import FormatError

FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json")
_METHODS = ("awq", "gptq", "compressed-tensors", "modelopt", "fp8", "fbgemm-fp8", "mxfp4", "squeezellm")
_SYNONYMS = {
    **dict.fromkeys(("w_bit", "wbits"), "bits"),
    **dict.fromkeys(("q_group_size", "groupsize"), "group_size"),
    "checkpoint_format": "format",
}
# Without a method, a setting that only one tool writes gives it away.
_SIGNATURES = {
    "w_bit": "awq",
    "zero_point": "awq",
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "wbits": "squeezellm",
    "bits": "gptq",
}
_COMPRESSED_FORMATS = (
    *("dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


@dataclass(frozen=True)
class Scheme:
    """Most follows from the tensors. This is the rest."""

    method: str
    gptq_version: int = 1
    has_act_order: bool = False
    widths: tuple[int, ...] = ()  # in bits, that the configuration names
    group_shapes: tuple[tuple[int, int], ...] = ()  # the same, in rows and columns

    @property
    def may_be_dense(self) -> bool:
        """These tools can also quantize only the cache."""
        return self.method in ("compressed-tensors", "modelopt")


def read_scheme(folder: Path, config: dict[str, Any]) -> Scheme | None:
    """`config` is config.json, whose settings win over those of the other files."""
    sources: list[tuple[Path, Any]] = [
        (folder / name, read_json_object(folder / name)) for name in FILES if (folder / name).is_file()
    ]
    text_config = config.get("text_config")
    for holder in (text_config if isinstance(text_config, dict) else {}, config):
        sources += [
            (folder / "config.json", holder[key])
            for key in ("compression_config", "quantization_config")
            if holder.get(key)
        ]
    # Our own files describe their weights themselves.
    sources = [(path, own) for path, own in sources if not isinstance(own, dict) or own.get("quant_method") != METHOD]
    if not sources:
        return None

    settings: dict[str, Any] = {}
    spellings: set[str] = set()
    for path, source in sources:
        if not isinstance(source, dict):
            raise FormatError(f"{path}: quantization_config must be an object, not {source!r:.60}")
        own = _normalized(source)
        own |= own.pop("quantization") if isinstance(own.get("quantization"), dict) else {}
        spellings |= own.keys()
        # GPTQModel writes both names, and the older one is what every tool reads.
        own = {_SYNONYMS.get(key, key): own[key] for key in sorted(own, key=_SYNONYMS.__contains__)}
        for key in ("quant_method", "format", "bits"):
            if key in own and key in settings and own[key] != settings[key] and str(own[key]) != str(settings[key]):
                raise FormatError(
                    f"{folder}: its configuration files disagree on {key}: {settings[key]!r} and {own[key]!r}"
                )
        settings |= own
    implied = next((method for key, method in _SIGNATURES.items() if key in spellings), None)
    return _scheme(path, settings.get("quant_method", implied), settings)


def _normalized(value: Any) -> Any:
    if isinstance(value, dict):
        return {key.strip().lower(): _normalized(item) for key, item in value.items() if item is not None}
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _scheme(path: Path, method: Any, settings: dict[str, Any]) -> Scheme:
    def require(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
        if value not in allowed:
            raise FormatError(
                f"{path}: quantization_config has {name} {value!r}; supported are {', '.join(map(str, allowed))}"
            )

    def integer(name: str, value: Any) -> int:
        try:
            if not isinstance(value, bool) and int(value) == float(value):
                return int(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise FormatError(f"{path}: {name} must be a whole number, not {value!r}")

    require("quant_method", method, _METHODS)
    groups = settings.get("config_groups", {})
    if not isinstance(groups, dict) or not all(
        isinstance(group, dict) and isinstance(group.get("weights", {}), dict) for group in groups.values()
    ):
        raise FormatError(f"{path}: config_groups must be an object of groups, each with its weights")
    each = [settings, *(group.get("weights", {}) for group in groups.values())]
    widths = [integer(key, own[key]) for own in each for key in ("bits", "num_bits") if key in own]
    shapes = [(1, integer("group_size", own["group_size"])) for own in each if "group_size" in own]
    for block in (own[key] for own in each for key in ("weight_block_size", "block_structure") if key in own):
        sizes = block.split("x") if isinstance(block, str) else block
        if not isinstance(sizes, list) or len(sizes) != 2:
            raise FormatError(f"{path}: a block must have two sizes, not {block!r}")
        shapes.append((integer("a block's size", sizes[0]), integer("a block's size", sizes[1])))

    if method == "awq":
        require("version", settings.get("version", settings.get("format", "gemm")), ("gemm",))
        require("backend", "llm-awq" if settings.get("backend") == "llm-awq" else "autoawq", ("autoawq",))
        require("bits", widths[0] if widths else 4, (4,))
    elif method == "gptq":
        is_marlin = settings.get("is_marlin_format") in (True, "true")
        require("checkpoint_format", "marlin" if is_marlin else settings.get("format", "gptq"), ("gptq", "gptq-v2"))
        require("bits", widths[0] if widths else 4, (2, 3, 4, 8))
    elif method == "compressed-tensors":
        for own in (settings, *groups.values()):
            require("format", own.get("format", "dense"), _COMPRESSED_FORMATS)
        sparsity = settings.get("sparsity_config", {})
        require(
            "sparsity format", sparsity.get("format", "dense") if isinstance(sparsity, dict) else sparsity, ("dense",)
        )
        if settings.get("transform_config"):
            raise FormatError(f"{path}: a transform_config rotates activations, which is not supported")
    elif method == "modelopt":
        algorithms = ("fp8", "fp8-per-channel-per-token", "fp8-pb-wo", "mxfp8", "nvfp4", "w4a16-nvfp4")
        require("quant_algo", settings.get("quant_algo", "fp8"), (*algorithms, "mixed-precision"))
    return Scheme(
        method,
        2 if settings.get("format") == "gptq-v2" else 1,
        settings.get("desc_act") in (True, "true"),
        () if settings.get("dynamic") else tuple(widths),  # GPTQModel's name for settings that vary by layer
        tuple(shape for shape in shapes if min(shape) > 0),
    )
