"""Checks a file's config on its way into transformers, which takes any size and any number on trust."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.utils import import_utils

from gllm_ext._checkpoints.limits import MAX_EXPERTS
from gllm_ext._core.errors import FormatError
from gllm_ext._models.architectures import SHARDABLE_TYPES
from gllm_ext._models.checkpoint import blame_file

# These limits are well above real models, and the manual lists them.
MAX_SIZES = {
    "num_hidden_layers": 1 << 10,
    "vocab_size": 1 << 21,
    "hidden_size": 1 << 17,
    "head_dim": 1 << 12,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 1 << 20),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 1 << 12),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), MAX_EXPERTS),
    **dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings", "sliding_window"), 1 << 30),
    **dict.fromkeys(("num_beams", "num_return_sequences"), 1 << 10),
}
# Each architecture has its own names for what it counts, and its config may build a list of that length.
_MAX_COUNTS = {r"(layers|n_layer|blocks|depths?)$": 1 << 10, r"^(n|num)_": 1 << 21}
# These sizes are zero in models that do not use them.
_MAY_BE_ZERO = ("sliding_window", "num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size")
_POSITIVE = (
    *("rope_theta", "factor", "short_factor", "long_factor", "attention_factor", "partial_rotary_factor"),
    *("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
)
_F32_RANGE = 2.0**-126, 2.0**127
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

# A file may not choose these. Some values of the first four have transformers fetch code, or call its own quantizers.
_IGNORED = {
    *("auto_map", "attn_implementation", "experts_implementation", "quantization_config", "compression_config"),
    *(f"_{kind}_implementation{end}" for kind in ("attn", "experts") for end in ("", "_internal")),
    *("attribute_map", "sub_configs", "sub_configs_defaults"),  # Through these, any other key could stand for those.
    *("num_labels", "id2label", "label2id", "problem_type"),  # These belong to a classifier.
    *("return_dict", "output_attentions", "output_hidden_states"),
}
# On a machine with CUDA, transformers' code for these downloads a kernel from the hub and runs it, unasked.
_FETCH_KERNELS = ("mra", "rwkv", "sam3_video", "yoso")


def model_config(path: Path, config_dict: Mapping[str, Any]) -> PreTrainedConfig:
    model_type = config_dict.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise FormatError(
            f"{path}: architecture {model_type!r:.60} is not supported by transformers {transformers.__version__}, "
            "and a checkpoint's own code is never run"
        )
    if model_type not in SHARDABLE_TYPES:
        with blame_file(path, "configuration"):
            own = _validated_tree(
                path, PreTrainedConfig._decode_special_floats(config_dict), CONFIG_MAPPING[model_type]
            )
            config: PreTrainedConfig = AutoConfig.for_model(**own)
        return config

    own = _validated(path, config_dict, CONFIG_MAPPING[model_type])
    for key in ("text_config", "decoder", "generator", "text_encoder", "per_layer_config", "is_encoder_decoder"):
        if own.get(key):  # transformers would look there for the sizes.
            raise FormatError(f"{path}: a {own['model_type']} model with {key} is not supported")
    with blame_file(path, "configuration"):
        if (activation := own.get("hidden_activation") or own.get("hidden_act", "silu")) not in ACT2FN:
            raise FormatError(f"{path}: the activation {activation!r:.60} is unknown")
        config = AutoConfig.for_model(**own)
        _check_numbers(path, vars(config))  # This also covers the sizes that follow from others.
        _check_proportions(path, config)
    return config


def language_model_config(path: Path, config_dict: Mapping[str, Any]) -> PreTrainedConfig:
    """Takes the config of a Gemma 3 that also reads images."""
    _validated(path, config_dict, CONFIG_MAPPING["gemma3"])
    if not isinstance(text := config_dict.get("text_config"), dict):
        raise FormatError(f"{path}: text_config must be an object, not {text!r:.60}")
    # The output layer belongs to the outer model, so that one's config says whether it is tied.
    is_tied = config_dict.get("tie_word_embeddings", True)
    return model_config(path, text | {"model_type": "gemma3_text", "tie_word_embeddings": is_tied})


def set_tying(config: PreTrainedConfig, is_tied: bool) -> None:
    for each in (config, config.get_text_config(decoder=True)):
        each.tie_word_embeddings = is_tied


def generation_config(path: Path, config_dict: Mapping[str, Any]) -> GenerationConfig:
    with blame_file(path, "settings"):
        config: GenerationConfig = GenerationConfig.from_dict(_validated(path, config_dict, GenerationConfig))
    return config


def head_dim_of(config: PreTrainedConfig) -> int:
    size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return size


def _validated_tree(path: Path, config_dict: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """Checks the config of any architecture, with those of its towers and its layers."""
    model_type = str(config_dict.get("model_type"))
    # transformers would ask the hub for such a backbone, and timm takes the address of a model for its name.
    if isinstance(config_dict.get("backbone"), str) or model_type.startswith("timm_"):
        raise FormatError(f"{path}: a tower from timm, or a backbone that is given by its name, is not supported")
    if model_type in _FETCH_KERNELS and import_utils.is_kernels_available() and import_utils.is_torch_cuda_available():
        raise FormatError(
            f"{path}: transformers would download a kernel for architecture {model_type!r} and run it. If you want "
            "that, load the model with from_pretrained; otherwise uninstall the kernels package"
        )
    if kind is AutoConfig:
        kind = PreTrainedConfig if model_type not in CONFIG_MAPPING else CONFIG_MAPPING[model_type]  # noqa: SIM401
    usual_names = {own: usual for usual, own in kind.attribute_map.items() if usual in MAX_SIZES}
    for key, value in config_dict.items():
        _check_bounds(path, {usual_names.get(key, key): value})
    own = _settings(path, config_dict, kind)
    heads, kv_heads = own.get("num_attention_heads"), own.get("num_key_value_heads")
    if type(heads) is int and type(kv_heads) is int and kv_heads > 0 and heads % kv_heads:
        raise FormatError(f"{path}: {heads} attention heads cannot share {kv_heads} key and value heads evenly")
    for key, value in own.items():
        if isinstance(value, dict) and key.endswith("per_layer_config"):
            own[key] = {layer: _validated_tree(path, each, kind) for layer, each in value.items()}
        elif isinstance(value, dict) and (key in kind.sub_configs or key.endswith("_config")):
            own[key] = _validated_tree(path, value, kind.sub_configs.get(key, AutoConfig))
    return own


def _check_bounds(path: Path, config_dict: Mapping[str, Any]) -> None:
    """Architectures differ in which sizes may be lists, and in whether 0 or -1 stands for none."""
    for key, values in _numbers({key: value for key, value in config_dict.items() if key not in _IGNORED}):
        counts = (most for pattern, most in _MAX_COUNTS.items() if re.search(pattern, key))
        most = MAX_SIZES.get(key) or next(counts, None)
        for value in values if isinstance(values, list) else [values]:
            if type(value) not in (int, float):
                continue
            if value != value or (most is not None and not -most <= value <= most):
                raise FormatError(
                    f"{path}: {key!s:.60} is {value!r:.60}, but must be a number up to {most or 'infinity'}"
                )
            if key == "rms_norm_eps" or (key in _POSITIVE and (value or key in ("rope_theta", "factor"))):
                _check_numbers(path, {key: value})


def _validated(path: Path, config_dict: Mapping[str, Any], kind: type) -> dict[str, Any]:
    own = _settings(path, config_dict, kind)
    _check_numbers(path, config_dict)
    return own


def _settings(path: Path, config_dict: Mapping[str, Any], kind: type) -> dict[str, Any]:
    for key in config_dict:
        # Each key becomes an attribute.
        if key.startswith("__") or callable(getattr(kind, key, None)):
            raise FormatError(f"{path}: {key!r} is not a setting, but a part of {kind.__name__}")
    for key in TOKEN_IDS:
        ids = config_dict.get(key)
        each = ids if isinstance(ids, list) and key == "eos_token_id" else [] if ids is None else [ids]
        # Files in use say "none" with -1.
        if not all(type(token_id) is int and -1 <= token_id < MAX_SIZES["vocab_size"] for token_id in each):
            raise FormatError(f"{path}: {key} must be a token's id, not {ids!r:.60}")
    own = {key: value for key, value in config_dict.items() if key not in _IGNORED}
    return own | {"eos_token_id": None} if own.get("eos_token_id") == [] else own  # generate fails on an empty list.


def check_size(path: Path, name: str, size: Any) -> None:
    least, most = int(name not in _MAY_BE_ZERO), MAX_SIZES[name]
    if type(size) not in (int, float) or not least <= size <= most or size % 1:
        raise FormatError(f"{path}: {name} is {size!r:.60}, but must be a whole number from {least} to {most}")


def _check_numbers(path: Path, config_dict: Mapping[str, Any]) -> None:
    tiny, huge = _F32_RANGE
    for key, value in _numbers(config_dict):
        if key in MAX_SIZES:
            check_size(path, key, value)
        elif key in _POSITIVE and not (type(value) in (int, float) and tiny <= value <= huge):
            raise FormatError(f"{path}: {key} must be a positive number that f32 can hold, not {value!r:.60}")
        elif key == "rms_norm_eps" and not (type(value) in (int, float) and 0 <= value <= 1):
            raise FormatError(f"{path}: {key} must be a number from 0 to 1, not {value!r:.60}")
        elif key == "partial_rotary_factor" and value > 1:
            raise FormatError(f"{path}: {key} must be at most 1, not {value}")
        elif isinstance(value, float) and not math.isfinite(value):
            raise FormatError(f"{path}: {key!r} is {value}")


def _numbers(config_dict: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the values that are set, with those of RoPE, which may be nested by type of layer."""
    for key, value in config_dict.items():
        if key in ("rope_parameters", "rope_scaling", "full_attention", "sliding_attention") and type(value) is dict:
            yield from _numbers(value)
        elif key in ("short_factor", "long_factor") and isinstance(value, list):
            yield from ((key, item) for item in value)
        elif value is not None or key == "rope_theta":
            yield key, value


def _check_proportions(path: Path, config: PreTrainedConfig) -> None:
    """With these faults a model would load, and then fail on its first token."""
    num_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = head_dim_of(config)
    check_size(path, "head_dim", head_dim)
    if num_heads % num_kv_heads:
        raise FormatError(f"{path}: {num_heads} attention heads cannot share {num_kv_heads} key and value heads evenly")
    if head_dim % 2 and config.model_type != "phi3":
        raise FormatError(f"{path}: RoPE turns pairs of dimensions, so it cannot cover {head_dim}")
    if config.model_type in ("mixtral", "qwen3_moe") and not 0 < config.num_experts_per_tok <= config.num_local_experts:
        raise FormatError(f"{path}: it uses {config.num_experts_per_tok} of {config.num_local_experts} experts")

    layer_types = getattr(config, "layer_types", None) or []
    if unknown := [kind for kind in layer_types if kind not in ("full_attention", "sliding_attention")]:
        raise FormatError(f"{path}: layers of type {unknown[0]!r} are not supported")
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in layer_types or config.model_type.startswith("gemma")
    if (slides and not window) or (window == 0 and not layer_types):
        raise FormatError(f"{path}: its attention slides, but sliding_window is {window}")
    # transformers' Mistral would give every layer the window.
    if (
        config.model_type == "mistral"
        and "full_attention" in layer_types
        and 0 < (window or 0) < config.max_position_embeddings
    ):
        raise FormatError(f"{path}: a mistral model whose layer_types give only some layers a window is not supported")
