"""Gemma 4, whose sliding and full layers have heads of their own sizes."""

from typing import Any

from gllm_ext._core.warn import warn
from gllm_ext._models.config import check_size
from gllm_ext._models.gguf.family import ConfigDict, Family, Keys, ModelFile, ModelToSave
from gllm_ext._models.gguf.layout import DECODER, SANDWICH_NORMS, Join, Layout, attention, experts, mlp, router
from gllm_ext._models.gguf.proportional_rope import proportional_rope_keys, read_proportional_rope
from gllm_ext._models.gguf.routing import EXPERT_WIDTH, expert_keys, read_experts
from gllm_ext._models.gguf.shared import EPSILON, KV_HEADS, WIDTH, decoder_keys, has_output_bias, read_model
from gllm_ext._models.gguf.windows import layer_types, read_windows, sliding_flags, window_keys

_SHARED_LAYERS, _INPUT_WIDTH = "attention.shared_kv_layers", "embedding_length_per_layer_input"


def _read(file: ModelFile) -> ConfigDict:
    window, sliding = read_windows(file.metadata, file.layers, 0, 6)
    if sliding[-1] or not any(sliding):
        raise file.unsupported("attention.sliding_window_pattern", "must make some layers slide, but not the last")
    own_kv = file.layers - file.get(_SHARED_LAYERS, int, 0)
    if not 0 < own_kv <= file.layers:
        raise file.unsupported(_SHARED_LAYERS, f"must be less than the {file.layers} layers")
    # Google's checkpoints hold these in every layer, and the converter keeps them.
    unused = tuple(f"blk.{n}.attn_{key}." for n in range(own_kv, file.layers) for key in ("k", "v", "k_norm"))
    for name in [name for name in file.tensors if name.startswith(unused)]:
        del file.tensors[name]

    widths = file.sizes(WIDTH)
    width = file.common(WIDTH, widths[:own_kv])
    if set(widths[own_kv:]) not in (set(), {width}, {2 * width}):
        raise file.unsupported(WIDTH, "must be the same, or twice as much, in the layers that share keys and values")
    first_full = f"blk.{sliding.index(False)}"
    settings = read_model(file) | _read_heads(file, sliding)
    table = file.tensors.get("per_layer_token_embd.weight")
    settings |= {
        "intermediate_size": width,
        "use_double_wide_mlp": widths[-1] != width,
        "rms_norm_eps": file.number(EPSILON),
        "sliding_window": window,
        "layer_types": layer_types(sliding),
        "num_kv_shared_layers": file.layers - own_kv,
        "attention_k_eq_v": file.tensors.keys().isdisjoint(f"{first_full}.attn_{v}.weight" for v in ("v", "qkv")),
        "attention_bias": file.has("attn_output.bias"),
        "hidden_size_per_layer_input": file.get(_INPUT_WIDTH, int, 0),
        "vocab_size_per_layer_input": table.shape[0] if table and table.shape else settings["vocab_size"],
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 0.0) or None,
    }
    if file.has("ffn_gate_inp.weight"):
        settings |= read_experts(file, used="top_k_experts")
        settings |= {"enable_moe_block": True, "moe_intermediate_size": file.size(EXPERT_WIDTH)}
    return settings


def _read_heads(file: ModelFile, sliding: list[bool]) -> ConfigDict:
    heads = file.size("attention.head_count")
    kv_heads, by_kind = file.sizes(KV_HEADS, heads), {}
    for slides, suffix in ((True, "_swa"), (False, "")):
        size = file.size(f"attention.key_length{suffix}")
        check_size(file.metadata.path, "head_dim", size)
        file.expect(f"attention.value_length{suffix}", size)
        count = file.common(KV_HEADS, [n for n, flag in zip(kv_heads, sliding, strict=True) if flag == slides])
        if heads % count or size % 2:
            raise file.metadata.error(f"{heads} heads cannot share {count} key and value heads of {size} dimensions")
        by_kind[slides] = {"head_dim": size, "num_key_value_heads": count}
    full = {key: value for key, value in by_kind[False].items() if key == "head_dim" or value != by_kind[True][key]}
    return by_kind[True] | {
        "num_attention_heads": heads,
        "per_layer_config": {layer: dict(full) for layer, slides in enumerate(sliding) if not slides},
        "rope_parameters": read_proportional_rope(file, by_kind[False]["head_dim"], by_kind[True]["head_dim"]),
    }


def _write(model: ModelToSave) -> Keys:
    config, sliding = model.config, sliding_flags(model)
    model.require("hidden_activation", "gelu_pytorch_tanh")
    model.require("use_bidirectional_attention", None, "vision")
    each = [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]
    kinds = {(slides, layer.head_dim, layer.num_key_value_heads) for slides, layer in zip(sliding, each, strict=True)}
    if len(kinds) != 2 or not any(sliding):
        raise model.inexpressible("layers other than one kind of sliding and one kind of full attention")
    local, full = each[sliding.index(True)], each[-1]
    own_kv = len(each) - config.num_kv_shared_layers
    if config.num_kv_shared_layers and sliding[max(own_kv - 2, 0) : own_kv] != [True, False]:
        warn("llama.cpp takes shared keys and values from other layers of this model than gllm_ext does")
    model.warn_if_only_we_load(has_output_bias(config))

    keys = decoder_keys(model, full) | proportional_rope_keys(model, full.head_dim)
    if getattr(config, "enable_moe_block", False):
        keys |= expert_keys(config.num_experts, config.top_k_experts, config.moe_intermediate_size)
    widths = [model.shapes[f"model.layers.{layer}.mlp.up_proj.weight"][0] for layer in range(len(each))]
    sizes = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    keys |= window_keys(config.sliding_window, sliding) | dict.fromkeys(sizes, local.head_dim)
    return keys | {
        WIDTH: _one_if_equal(widths),
        KV_HEADS: _one_if_equal([layer.num_key_value_heads for layer in each]),
        _SHARED_LAYERS: config.num_kv_shared_layers,
        _INPUT_WIDTH: getattr(config, "hidden_size_per_layer_input", None) or 0,
        # Without the key, llama.cpp would take 30.
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }


def _one_if_equal(sizes: list[int]) -> int | list[int]:
    return sizes if len(set(sizes)) > 1 else sizes[0]


def _layout(config: Any) -> Layout:
    modules = {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }
    parameters = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    joins: list[Join] = []
    for index in range(config.num_hidden_layers):
        layer = config.per_layer_config[index]
        heads = attention(
            "self_attn", layer.num_attention_heads, layer.num_key_value_heads, layer.head_dim, layers=[index]
        )
        joins += heads.joins
    layout = DECODER | SANDWICH_NORMS | mlp() | Layout(heads.modules, parameters, tuple(joins)) | Layout(modules)
    if getattr(config, "enable_moe_block", False):
        layout |= Layout({"router.proj": router()}) | experts("experts", config.moe_intermediate_size, joined=True)
    return layout


FAMILIES = [Family("gemma4", ("gemma4_text", "gemma4_unified_text"), _read, _write, _layout)]
