"""Gemma 4 has a tower of its own design, and its unified variant embeds patches without any transformer."""

from torch import Tensor

from gllm_ext._models.gguf.family import ConfigDict
from gllm_ext._models.vision.mmproj import Mmproj, Tower, in_each_layer, module_names

_TOKENS = {
    **{"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "video_token": "<|video|>"},
    **{"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
}
_PATCHES, _POSITIONS, _PROJECTION = "v.patch_embd.weight", "v.position_embd.weight", "mm.input_projection.weight"
_NORMS = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}
_LINEARS = {f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"} | {"self_attn.o_proj": "attn_out"}
_LINEARS |= {f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
# No file records whether an image's tokens see each other. llama.cpp knows E2B and E4B, whose do not, by their widths.
_CAUSAL_WIDTHS = (1536, 2560)


def read(file: Mmproj, text: ConfigDict) -> Tower:
    vision = file.encoder()
    width, heads, patch = vision["hidden_size"], vision["num_attention_heads"], vision["patch_size"]
    bounds = [name for name in file.tensors if name.endswith(_BOUNDS)]
    vision |= {
        "head_dim": width // heads,
        "num_key_value_heads": heads,
        "rms_norm_eps": file.epsilon(),
        "pooling_kernel_size": file.size("projector.scale_factor", 3),
        "position_embedding_size": file.shape(_POSITIONS, 3)[1],
        "use_clipped_linears": bool(bounds),
        "standardize": "v.std_bias" in file.tensors,
    }
    for name in bounds:
        file.undo([name], [1], [], Tensor.squeeze)
    file.undo([_PATCHES], [width, 3, patch, patch], [width, 3 * patch**2], lambda weight: weight.movedim(1, -1))

    layer = module_names(_NORMS | {f"{ours}.linear": theirs for ours, theirs in _LINEARS.items()})
    layer |= {f"{ours}.{bound}": f"{theirs}.{bound}" for ours, theirs in _LINEARS.items() for bound in _BOUNDS}
    names = in_each_layer("model.vision_tower.encoder.layers", vision["num_hidden_layers"], layer) | {
        "model.vision_tower.patch_embedder.input_proj.weight": _PATCHES,
        "model.vision_tower.patch_embedder.position_embedding_table": _POSITIONS,
        "model.vision_tower.std_bias": "v.std_bias",
        "model.vision_tower.std_scale": "v.std_scale",
        "model.embed_vision.embedding_projection.weight": _PROJECTION,
    }
    text_settings = _text_settings(text, is_causal=text["hidden_size"] in _CAUSAL_WIDTHS)
    processor = _processor(file, "Gemma4", vision)
    return Tower("gemma4", {"vision_config": vision}, names, _TOKENS, processor, text_settings)


def read_unified(file: Mmproj, text: ConfigDict) -> Tower:
    width, positions = file.size("embedding_length"), file.shape(_POSITIONS, 3)[1]
    vision = {
        "patch_size": file.size("patch_size"),
        "pooling_kernel_size": file.size("projector.scale_factor", 3),
        "mm_embed_dim": width,
        "output_proj_dims": width,
        "mm_posemb_size": positions,
        "rms_norm_eps": file.epsilon(),
    }
    values = 3 * int(vision["patch_size"] * vision["pooling_kernel_size"]) ** 2
    file.undo([_PATCHES], [width, values], [width, values], _channels_last)
    for kind in ("weight", "bias"):
        file.undo([f"v.patch_norm.1.{kind}"], [values], [values], _channels_last)
    file.undo([_POSITIONS], [2, positions, width], [positions, 2, width], lambda table: table.transpose(0, 1))

    modules = {"patch_ln1": "v.patch_norm.1", "patch_ln2": "v.patch_norm.2", "pos_norm": "v.patch_norm.3"}
    names = module_names(modules | {"patch_dense": "v.patch_embd"})
    names |= {"pos_embedding": _POSITIONS, "multimodal_embedder.embedding_projection.weight": _PROJECTION}
    return Tower(
        "gemma4_unified",
        {"vision_config": vision},
        {f"model.embed_vision.{ours}": theirs for ours, theirs in names.items()},
        _TOKENS,
        _processor(file, "Gemma4Unified", vision),
        _text_settings(text, is_causal=False) | {"model_type": "gemma4_unified_text"},
    )


def _channels_last(values: Tensor) -> Tensor:
    """ggml lists a patch colour by colour, and transformers pixel by pixel."""
    return values.unflatten(-1, (3, -1)).transpose(-2, -1)  # type: ignore[no-any-return]


def _text_settings(text: ConfigDict, *, is_causal: bool) -> ConfigDict:
    # An image's tokens take the padding token's per-layer embeddings.
    return {"use_bidirectional_attention": None if is_causal else "vision", "pad_token_id": text["pad_token_id"] or 0}


def _processor(file: Mmproj, family: str, vision: ConfigDict) -> ConfigDict:
    shared = {key: vision[key] for key in ("patch_size", "pooling_kernel_size")} | file.normalization()
    return {
        "processor_class": f"{family}Processor",
        "image_processor": {"image_processor_type": f"{family}ImageProcessor"} | shared,
        "video_processor": {"video_processor_type": f"{family}VideoProcessor"} | shared,
        "feature_extractor": {"feature_extractor_type": f"{family}AudioFeatureExtractor"},
    }
