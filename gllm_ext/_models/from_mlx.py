"""Undoes what mlx-lm does to a family's tensors when it converts a model.

It may change their values without changing a name or a shape, so a family that is not listed here is refused.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from gllm_ext._checkpoints.limits import MAX_EXPERTS
from gllm_ext._checkpoints.safetensors.mlx import KEY, gather_mlx_weights
from gllm_ext._checkpoints.safetensors.reader import index_safetensors
from gllm_ext._checkpoints.stored import TORCH_DTYPES, Stored, StoredExperts, StoredResult, StoredTensor
from gllm_ext._core.errors import FormatError
from gllm_ext._models.experts import put_once

_Tensors = dict[str, Stored]

# Of a model that also reads images, mlx-lm keeps only the language model. These are the types of those.
_LANGUAGE_MODELS = {
    **{kind: f"{kind}_text" for kind in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")},
    "mistral3": "mistral",
}
_LANGUAGE_PREFIX = "language_model."
_TOWERS = ("vision_tower.", "multi_modal_projector.", "audio_tower.", "embed_vision.", "embed_audio.")
_STACKED = re.compile(r"(.+)\.(?:switch_mlp|experts\.switch_glu|experts)\.((?:gate|up|down)_proj\.(?:weight|bias))")
_QWEN_NORMS = (".input_layernorm", ".post_attention_layernorm", "model.norm", ".q_norm", ".k_norm")
_LFM_PROJECTIONS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def read_mlx_folder(folder: Path, config: Mapping[str, Any], *, vision: bool) -> tuple[dict[str, Any], _Tensors]:
    """Returns config.json and the tensors as transformers would have saved them, but with the weights packed."""
    path, kind = folder / "config.json", config.get("model_type")
    has_towers = isinstance(kind, str) and kind in _LANGUAGE_MODELS and "text_config" in config
    if vision and has_towers:
        raise FormatError(f"{folder}: only the language model of an MLX checkpoint is read, so leave out vision=True")
    own = _language_config(path, config) if has_towers else dict(config)
    if not isinstance(kind := own.get("model_type"), str) or kind not in _FAMILIES:
        raise FormatError(
            f"{path}: MLX's checkpoints of architecture {kind!r:.60} are not supported, since mlx-lm may have changed "
            f"their tensors; supported are {', '.join(sorted({*_FAMILIES, *_LANGUAGE_MODELS}))}"
        )
    for key in ("rope_traditional", "model_file"):  # Only mlx-lm obeys these, and they change what the model computes.
        if config.get(key) or own.get(key):
            raise FormatError(f"{path}: MLX's setting {key} is not supported")
    own.pop(KEY, None)  # It would make a folder that is saved from this model pass for MLX's.

    tensors: _Tensors = {}
    for name, tensor in gather_mlx_weights(folder, config, index_safetensors(folder)).items():
        if not (has_towers and name.startswith(_TOWERS)):
            for key, each in _unstacked(name.removeprefix(_LANGUAGE_PREFIX), tensor).items():
                put_once(tensors, key, each)
    return own, _FAMILIES[kind](tensors)


def _language_config(path: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(text := config["text_config"], dict):
        raise FormatError(f"{path}: text_config must be an object, not {text!r:.60}")
    own = {"model_type": _LANGUAGE_MODELS[config["model_type"]], **text}
    # Either config may say that the head is tied. If the checkpoint has one all the same, that is used.
    if ties := [each["tie_word_embeddings"] for each in (config, text) if "tie_word_embeddings" in each]:
        own["tie_word_embeddings"] = any(ties)
    return own


def _unstacked(name: str, tensor: Stored) -> _Tensors:
    """Gives each expert linear layers of its own, as other quantizers do."""
    if (match := _STACKED.fullmatch(name)) is None:
        return {name: tensor}
    members: tuple[Stored, ...]
    if isinstance(tensor, StoredExperts):
        members = tensor.members
    elif isinstance(tensor, StoredTensor) and len(tensor.shape) > 1 and 0 < tensor.shape[0] <= MAX_EXPERTS:
        members = tensor.unbind()
    else:
        raise FormatError(f"{tensor.path}: tensor {name!r} of shape {list(tensor.shape)} is no stack of experts")
    return {f"{match[1]}.experts.{index}.{match[2]}": member for index, member in enumerate(members)}


def _convolutions(tensors: _Tensors, suffix: str) -> _Tensors:
    """Returns the weights that are in MLX's order, `[channels, taps, 1]`, in torch's."""
    return {
        name: StoredResult(name, each.type, (each.shape[0], 1, each.shape[1]), (each,), lambda taps: taps.mT)
        for name, each in tensors.items()
        if name.endswith(suffix) and each.type in TORCH_DTYPES and each.shape[2:] == (1,)
    }


def _gated_delta_net(tensors: _Tensors) -> _Tensors:
    """mlx-lm adds one to the norms' weights when it turns the convolutions, and tells by those whether it has."""
    if not (turned := _convolutions(tensors, ".conv1d.weight")) and any(".conv1d." in name for name in tensors):
        return tensors
    # In 16 bits the difference could be rounded.
    norms = {
        name: StoredResult(name, "f32", each.shape, (each,), lambda weight: weight.to(torch.float32) - 1)
        for name, each in tensors.items()
        if name.removesuffix(".weight").endswith(_QWEN_NORMS) and each.type in ("f32", "f16", "bf16")
    }
    return tensors | turned | norms


def _lfm(tensors: _Tensors) -> _Tensors:
    """mlx-lm gives the dense layers of the mixture Llama's names."""

    def rename(match: re.Match[str]) -> str:
        return _LFM_PROJECTIONS[match[0]]

    turned = tensors | _convolutions(tensors, ".conv.weight")
    return {re.sub(r"(?<=\.feed_forward\.)(gate|up|down)_proj", rename, name): each for name, each in turned.items()}


_FAMILIES: dict[str, Callable[[_Tensors], _Tensors]] = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "mixtral", "phi3", "smollm3", "olmo2", "olmo3"), dict),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "gemma4_text"), dict),
    **dict.fromkeys(("glm4_moe", "gpt_oss", "granite", "granitemoe"), dict),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _gated_delta_net),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _lfm),
}
