"""Gemma 2 and Gemma 3."""

import math
from typing import Any, NamedTuple

from gllm_ext._core.warn import warn
from gllm_ext._models.config import head_dim_of
from gllm_ext._models.gguf.family import ConfigDict, Family, Keys, ModelFile, ModelToSave
from gllm_ext._models.gguf.layout import SANDWICH_NORMS, Layout, with_one_added
from gllm_ext._models.gguf.rope import sliding_rope_parameters
from gllm_ext._models.gguf.rope_keys import rope_keys, scaling_of
from gllm_ext._models.gguf.shared import decoder_keys, decoder_layout, has_output_bias, read_dense
from gllm_ext._models.gguf.windows import layer_types, periodic_window_keys, read_windows, sliding_flags

_ATTENTION_FACTOR = "rope.scaling.attn_factor"


class _Usual(NamedTuple):
    """Holds what llama.cpp takes for granted of one generation of Gemma."""

    window: int
    period: int  # of the layers that attend to everything
    layers_of_27b: int

    def query_scalar(self, layers: int, hidden_size: int, num_heads: int, head_dim: int) -> int:
        """Files do not record the scale of queries. Only the 27B models depart from the head size."""
        return hidden_size // num_heads if layers == self.layers_of_27b else head_dim


_GEMMA2, _GEMMA3 = _Usual(4096, 2, 46), _Usual(0, 6, 62)


def _read(file: ModelFile, usual: _Usual) -> ConfigDict:
    settings = read_dense(file)
    window, sliding = read_windows(file.metadata, file.layers, usual.window, usual.period)
    sizes = settings["hidden_size"], settings["num_attention_heads"], settings["head_dim"]
    return settings | {
        # transformers prepares a sliding mask even if no layer uses it.
        "sliding_window": window or settings["max_position_embeddings"],
        "layer_types": layer_types(sliding),
        "query_pre_attn_scalar": usual.query_scalar(file.layers, *sizes),
    }


def _read_gemma2(file: ModelFile) -> ConfigDict:
    settings = _read(file, _GEMMA2)
    theta = settings["rope_parameters"]["rope_theta"]
    if file.get("rope.freq_base_swa", float, theta) != theta:
        raise file.metadata.error("a Gemma 2 whose sliding layers have a RoPE base of their own is not supported")
    return settings | {
        "attn_logit_softcapping": file.get("attn_logit_softcapping", float, 50.0) or None,
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 30.0) or None,
    }


def _read_gemma3(file: ModelFile) -> ConfigDict:
    settings = _read(file, _GEMMA3)
    local_rope = sliding_rope_parameters(file.metadata, settings["head_dim"], settings["max_position_embeddings"])
    return settings | {
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 0.0) or None,
        "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": local_rope},
    }


def _write(model: ModelToSave, usual: _Usual) -> Keys:
    config = model.config
    sizes = config.hidden_size, config.num_attention_heads, head_dim_of(config)
    model.require("hidden_activation", "gelu_pytorch_tanh")
    model.require("query_pre_attn_scalar", usual.query_scalar(config.num_hidden_layers, *sizes))
    model.require("use_bidirectional_attention", False, None)
    model.warn_if_only_we_load(has_output_bias(config))
    return decoder_keys(model) | rope_keys(model)


def _write_gemma2(model: ModelToSave) -> Keys:
    keys = _write(model, _GEMMA2)
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        if not getattr(model.config, cap):  # llama.cpp always applies Gemma 2's.
            raise model.inexpressible(f"the absence of {cap}")
        keys[cap] = float(getattr(model.config, cap))
    model.warn_if_only_we_load({"an output matrix of its own": not model.config.tie_word_embeddings})
    return keys | periodic_window_keys(model, _GEMMA2.period)


def _write_gemma3(model: ModelToSave) -> Keys:
    keys, cap = _write(model, _GEMMA3), model.config.final_logit_softcapping
    keys["final_logit_softcapping"] = float(cap) if cap else None
    keys["rope.freq_base_swa"] = float(model.config.rope_parameters["sliding_attention"]["rope_theta"])
    if not any(sliding_flags(model)):  # With a window that no layer uses, llama.cpp aborts.
        return keys
    keys[_ATTENTION_FACTOR] = _shared_attention_factor(model, keys)
    is_lost = keys.get("rope.scaling.yarn_attn_factor") and not keys[_ATTENTION_FACTOR]
    model.warn_if_only_we_apply({"YaRN's attention_factor": is_lost})
    return keys | periodic_window_keys(model, _GEMMA3.period)


def _shared_attention_factor(model: ModelToSave, keys: Keys) -> float | None:
    """llama.cpp applies `attn_factor` in Gemma 3's sliding layers too, which it scales in no other way."""
    local, _ = scaling_of(model, model.config.rope_parameters["sliding_attention"], head_dim_of(model.config))
    if local.get("type", "linear") != "linear" or local.get("factor", 1) != 1:
        raise model.inexpressible("scaled RoPE in the sliding layers")
    factor: float | None = local.get("attn_factor")
    is_yarn, stated = keys.get("rope.scaling.type") == "yarn", keys.get(_ATTENTION_FACTOR)
    if not math.isclose(factor or 1, 1 if is_yarn else stated or 1, rel_tol=1e-4):
        raise model.inexpressible("an attention_factor in the sliding layers that differs from the others'")
    if not is_yarn:
        return factor
    if stated is None or "rope.scaling.yarn_attn_factor" in keys:  # That key is for the full layers alone.
        return None
    warn("llama.cpp applies YaRN's attention_factor to the sliding layers too; gllm_ext does not")
    return float(stated)


def _layout(config: Any) -> Layout:
    return with_one_added(decoder_layout(config) | SANDWICH_NORMS)


FAMILIES = [
    Family("gemma2", ("gemma2",), _read_gemma2, _write_gemma2, _layout),
    Family("gemma3", ("gemma3_text",), _read_gemma3, _write_gemma3, _layout),
]
