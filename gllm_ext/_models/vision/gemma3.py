"""Gemma 3's tower is SigLIP, whose patches are pooled to a fixed number of tokens."""

from gllm_ext._models.gguf.family import ConfigDict
from gllm_ext._models.gguf.transforms import AddOne
from gllm_ext._models.vision.mmproj import Mmproj, Tower, in_each_layer, module_names

_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_MODULES = {
    "model.vision_tower.embeddings.patch_embedding": "v.patch_embd",
    "model.vision_tower.embeddings.position_embedding": "v.position_embd",
    "model.vision_tower.post_layernorm": "v.post_ln",
    "model.multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm",
}
_LAYER = {"layer_norm1": "ln1", "layer_norm2": "ln2"}
_LAYER |= {f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")}


def read(file: Mmproj, text: ConfigDict) -> Tower:
    vision = file.encoder()
    vision |= {"image_size": file.size("image_size"), "layer_norm_eps": file.epsilon()}
    width, side = vision["hidden_size"], vision["image_size"]
    patches, pooling = side // vision["patch_size"], file.size("projector.scale_factor", 4)
    if not patches or patches % pooling:
        raise file.metadata.error(f"{patches} patches on each side cannot be pooled by {pooling}")
    tokens = (patches // pooling) ** 2

    # The files that were published with Gemma 3 have the names of these two the wrong way round.
    is_swapped = file.shape("v.blk.0.ffn_down.weight", 2)[1] == width != vision["intermediate_size"]
    mlp = dict(zip(("mlp.fc1", "mlp.fc2"), ("ffn_up", "ffn_down")[:: -1 if is_swapped else 1], strict=True))
    names = in_each_layer("model.vision_tower.encoder.layers", vision["num_hidden_layers"], module_names(_LAYER | mlp))
    names |= module_names(_MODULES)
    names["model.multi_modal_projector.mm_input_projection_weight"] = "mm.input_projection.weight"
    file.undo(["mm.soft_emb_norm.weight"], [width], [width], AddOne().undo)

    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": side, "width": side}}
    return Tower(
        "gemma3",
        {"vision_config": vision | {"vision_use_head": False}, "mm_tokens_per_image": tokens},
        names,
        _TOKENS,
        {
            "processor_class": "Gemma3Processor",
            "image_seq_length": tokens,
            "image_processor": images | {"image_seq_length": tokens} | file.normalization(),
        },
    )
