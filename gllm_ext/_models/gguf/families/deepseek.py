"""DeepSeek V3 and GLM-4.7-Flash, which have multi-head latent attention (MLA)."""

from typing import Any

from gllm_ext._core.warn import warn
from gllm_ext._models.config import check_size
from gllm_ext._models.gguf.family import ConfigDict, Family, Keys, ModelFile, ModelToSave
from gllm_ext._models.gguf.layout import DECODER, Layout, Piece, Rule, mlp, tensor
from gllm_ext._models.gguf.rope_keys import rope_keys, rope_type, with_log_multiplier
from gllm_ext._models.gguf.routing import (
    DENSE_LAYERS,
    grouped_routing_keys,
    grouped_routing_layout,
    read_grouped_routing,
)
from gllm_ext._models.gguf.shared import EPSILON, KV_HEADS, WIDTH, decoder_keys, read_model, read_rope
from gllm_ext._models.gguf.transforms import Reshape

_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"  # In this architecture alone, it is a tenth of `mscale_all_dim`.
_GLM_TOKENS = 154_880  # llama.cpp knows GLM-4.7-Flash by the size of its vocabulary too.


def _read(file: ModelFile) -> ConfigDict:
    if not file.has("exp_probs_b.bias"):
        raise file.metadata.error(
            "a deepseek2 model without a bias in its router, such as DeepSeek V2, is not supported"
        )
    settings = read_model(file) | read_grouped_routing(file) | _read_attention(file)
    settings |= {"intermediate_size": file.size(WIDTH), "rms_norm_eps": file.number(EPSILON)}
    dense = file.get(DENSE_LAYERS, int, 0)
    if settings["vocab_size"] != _GLM_TOKENS and file.metadata.raw("tokenizer.ggml.pre") != "glm4":
        return settings | {"first_k_dense_replace": dense}
    kinds = ["dense" if layer < dense else "sparse" for layer in range(file.layers)]
    return settings | {"model_type": "glm4_moe_lite", "mlp_layer_types": kinds}


def _read_attention(file: ModelFile) -> ConfigDict:
    """Newer files give the plain keys to the latent vectors, which llama.cpp treats as one shared head."""
    heads, rotated = file.size("attention.head_count"), file.size("rope.dimension_count")
    check_size(file.metadata.path, "head_dim", rotated)
    file.expect(KV_HEADS, 1, heads)
    key, value = (
        file.get(f"attention.{part}_length_mla", int, 0) or file.size(f"attention.{part}_length")
        for part in ("key", "value")
    )
    rank = file.size("attention.kv_lora_rank")
    file.expect("attention.key_length", rank + rotated, key)
    file.expect("attention.value_length", rank, value)
    if key <= rotated or value <= 0:
        raise file.metadata.error(f"heads of {key} and {value} dimensions are too small for RoPE over {rotated}")

    rope = read_rope(file, rotated)
    if rope["rope_type"] == "yarn" and (multiplier := file.get(_LOG_MULTIPLIER, float, 0.0)):
        file.expect("rope.scaling.attn_factor", 1.0)
        file.expect("rope.scaling.yarn_attn_factor", 1.0)
        rope.pop("attention_factor", None)
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6))
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key - rotated,
        "v_head_dim": value,
        "kv_lora_rank": rank,
        "q_lora_rank": file.get("attention.q_lora_rank", int, 0) or None,
        "rope_parameters": rope,
    }


def _write(model: ModelToSave) -> Keys:
    config = model.config
    model.require("rope_interleave", True)
    model.require("attention_bias", False)
    model.require("num_key_value_heads", config.num_attention_heads)
    keys = decoder_keys(model) | _rope_keys(model) | grouped_routing_keys(config)
    is_dense = [f"model.layers.{layer}.mlp.gate.weight" not in model.shapes for layer in range(keys["block_count"])]
    if is_dense != sorted(is_dense, reverse=True) or all(is_dense):
        raise model.inexpressible("anything but leading dense layers that layers of experts follow")
    return keys | {
        DENSE_LAYERS: sum(is_dense),
        KV_HEADS: 1,
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
    }


def _rope_keys(model: ModelToSave) -> Keys:
    keys, rope = rope_keys(model), model.config.rope_parameters
    if rope_type(rope) == "default":
        return keys
    if not (weight := rope.get("mscale_all_dim")):
        warn("without mscale_all_dim, llama.cpp may scale this model's attention otherwise than gllm_ext does")
        return keys
    if rope_type(rope) != "yarn" or rope.get("mscale") != weight or rope.get("attention_factor"):
        raise model.inexpressible("mscale_all_dim, unless with YaRN, an equal mscale and no attention_factor")
    return with_log_multiplier(keys, 0.1 * weight)


def _layout(config: Any) -> Layout:
    """llama.cpp multiplies queries by the keys' half of `kv_b_proj`, so it wants that half transposed."""
    keys, values, rank = config.qk_nope_head_dim, config.v_head_dim, config.kv_lora_rank
    halves = Piece("attn_k_b", keys, transposed=True), Piece("attn_v_b", values)
    by_head = Reshape((-1, rank), (-1, keys + values, rank))
    modules: dict[str, Rule | str] = {
        "self_attn.q_proj": "attn_q",
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": Rule(halves, reshape=by_head, older="attn_kv_b", may_split=True),
        "self_attn.kv_b_proj.keys": tensor("attn_k_b", reshape=Reshape((-1, keys), (-1, rank, keys))),
        "self_attn.kv_b_proj.values": tensor("attn_v_b", reshape=Reshape((-1, rank), (-1, values, rank))),
        "self_attn.o_proj": "attn_output",
    }
    return DECODER | Layout(modules) | mlp() | grouped_routing_layout(config)


FAMILIES = [Family("deepseek2", ("deepseek_v3", "glm4_moe_lite"), _read, _write, _layout, has_mtp=True)]
