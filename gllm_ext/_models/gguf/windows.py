"""GGUF describes sliding windows by a width, and by a pattern that is a period or a flag for each layer."""

from collections.abc import Mapping
from typing import Any

from gllm_ext._core.warn import warn
from gllm_ext._models.gguf.family import ConfigDict, Keys, ModelFile, ModelToSave
from gllm_ext._models.gguf.metadata import Metadata

WINDOW, PATTERN = "{arch}.attention.sliding_window", "{arch}.attention.sliding_window_pattern"
EVERY_LAYER, NO_LAYER = 0, 1  # These periods make every layer slide, and none.

_MISTRAL_7B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32_768,
}


def sliding_layers(layers: int, period: int) -> list[bool]:
    """The last layer of each period attends to everything."""
    return [period == EVERY_LAYER or (layer + 1) % period != 0 for layer in range(layers)]


def pattern_of(sliding: list[bool]) -> int | list[bool]:
    """Returns a period if there is one, since older builds of llama.cpp pass over a list."""
    return next(
        (period for period in range(len(sliding) + 1) if sliding_layers(len(sliding), period) == sliding), sliding
    )


def read_windows(metadata: Metadata, layers: int, usual_window: int, usual_period: int) -> tuple[int, list[bool]]:
    """Returns the width, which is zero if there is none, and whether each layer slides."""
    window = metadata.get(WINDOW, int, usual_window)
    if isinstance(metadata.raw(PATTERN), list):
        sliding = [bool(flag) for flag in metadata.by_layer(PATTERN, layers)]
    else:
        sliding = sliding_layers(layers, metadata.get(PATTERN, int, usual_period))
    return window, [bool(window) and flag for flag in sliding]


def implied_window(model_type: str, config_dict: Mapping[str, Any]) -> int:
    """Returns the window of a published model whose files do not record it, and which is known by its sizes."""
    if model_type == "phi3":  # These are Phi-3-mini-4k and Phi-3-medium-4k.
        return (
            2047
            if config_dict["num_hidden_layers"] in (32, 40) and config_dict["max_position_embeddings"] == 4096
            else 0
        )
    # Mistral 7B lost its window in v0.2, which also raised RoPE's base.
    rope = config_dict["rope_parameters"]
    is_first_version = (rope.get("rope_type"), rope.get("rope_theta")) == ("default", 10_000)
    has_its_sizes = all(config_dict[key] == size for key, size in _MISTRAL_7B.items())
    return 4096 if model_type in ("llama", "mistral") and is_first_version and has_its_sizes else 0


def layer_types(sliding: list[bool]) -> list[str]:
    return ["sliding_attention" if flag else "full_attention" for flag in sliding]


def read_common_window(file: ModelFile, settings: ConfigDict, model_type: str, period: int = EVERY_LAYER) -> int | None:
    """Returns the window of a model that transformers gives one in every layer or in none."""
    window, sliding = read_windows(file.metadata, file.layers, implied_window(model_type, settings), period)
    if any(sliding) != all(sliding):
        raise file.metadata.error(
            f"'{file.metadata.architecture}.attention.sliding_window_pattern' gives only some layers a window, "
            f"which is not supported in a {model_type} model"
        )
    return window if any(sliding) else None


def sliding_flags(model: ModelToSave) -> list[bool]:
    """Tells which layers slide, in a model that goes by its `layer_types`."""
    sliding = [kind == "sliding_attention" for kind in model.config.layer_types]
    if any(sliding) and not model.config.sliding_window:
        raise model.inexpressible("layer_types that slide without a sliding_window")
    return sliding


def periodic_window_keys(model: ModelToSave, usual_period: int) -> Keys:
    """The pattern is left out if it is the one that llama.cpp takes for granted."""
    sliding = sliding_flags(model)
    pattern = None if sliding == sliding_layers(len(sliding), usual_period) else pattern_of(sliding)
    if isinstance(pattern, list):
        warn("the sliding layers have no period, which older builds of llama.cpp need")
    return window_keys(model.config.sliding_window or None, pattern)


def ignored_window_keys(model: ModelToSave, pattern: int | list[bool] | None = None) -> Keys:
    """Records a window that llama.cpp does not apply in this architecture."""
    if (window := model.config.sliding_window) < model.config.max_position_embeddings:
        warn(
            f"llama.cpp ignores the sliding window of a {model.architecture}, so its results differ beyond {window} "
            "tokens; gllm_ext's do not"
        )
    return window_keys(window, pattern)


def window_keys(window: int | None, pattern: int | list[bool] | None = None) -> Keys:
    return {"attention.sliding_window": window, "attention.sliding_window_pattern": pattern}
