"""Qwen3.5 has the tower of Qwen3-VL, without the features that this one takes from its inner layers (DeepStack)."""

import torch

from gllm_ext._models.gguf.family import ConfigDict
from gllm_ext._models.vision.mmproj import Mmproj, Tower, in_each_layer, module_names

_TOKENS = {
    **{"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
    **{"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
}
_MODULES = {
    "model.visual.patch_embed.proj": "v.patch_embd",
    "model.visual.pos_embed": "v.position_embd",
    "model.visual.merger.norm": "v.post_ln",
    "model.visual.merger.linear_fc1": "mm.0",
    "model.visual.merger.linear_fc2": "mm.2",
}
_LAYER = {"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"}
_LAYER |= {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
# The converter does not record the fewest and the most tokens of an image. Qwen's own processor has these.
_MIN_TOKENS, _MAX_TOKENS = 64, 16384


def read(file: Mmproj, text: ConfigDict) -> Tower:
    if any(file.metadata.array("clip.vision.is_deepstack_layers", bool)):
        raise file.metadata.error("its tower has DeepStack layers, so it belongs to a Qwen3-VL and not to a Qwen3.5")
    file.epsilon()  # The converter takes this from the language model. transformers' tower has a fixed one.
    vision, merge = file.encoder(), file.size("spatial_merge_size", 2)
    layers, heads = vision.pop("num_hidden_layers"), vision.pop("num_attention_heads")
    width, patch = vision["hidden_size"], vision["patch_size"]
    vision |= {"depth": layers, "num_heads": heads, "spatial_merge_size": merge, "out_hidden_size": text["hidden_size"]}
    vision["num_position_embeddings"] = (file.size("image_size") // patch) ** 2

    # ggml has no convolution over time, so each of a patch's two frames has a tensor.
    frames = "v.patch_embd.weight", "v.patch_embd.weight.1"
    file.undo(frames, [width, 3, patch, patch], [width, 3, 2, patch, patch], lambda *each: torch.stack(each, 2))
    names = module_names(_MODULES) | in_each_layer("model.visual.blocks", layers, module_names(_LAYER))

    size = {
        "shortest_edge": file.size("image_min_pixels", _MIN_TOKENS * (merge * patch) ** 2),
        "longest_edge": file.size("image_max_pixels", _MAX_TOKENS * (merge * patch) ** 2),
    }
    shared = {"patch_size": patch, "merge_size": merge} | file.normalization()
    processor = {
        "processor_class": "Qwen3VLProcessor",
        "image_processor": {"image_processor_type": "Qwen2VLImageProcessor", "size": size} | shared,
        "video_processor": {"video_processor_type": "Qwen3VLVideoProcessor"} | shared,
    }
    return Tower(text["model_type"].removesuffix("_text"), {"vision_config": vision}, names, _TOKENS, processor)
