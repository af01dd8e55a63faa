"""Tiny random vision-language models, and the two GGUF files that llama.cpp's converter makes of each."""

import copy
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from gllm_ext import load_tokenizer
from support import families
from support.downloads import require_network
from support.gguf_files import rewrite_gguf, write_gguf
from support.tiny_models import workspace
from support.vocabularies import CONTROL, FIRST_OWN, byte_level_keys, model_file, model_folder

# transformers' names for the special tokens, as each family's tokenizer_config.json has them.
GEMMA3_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
GEMMA4_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
GEMMA4_TOKENS |= {"video_token": "<|video|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
GEMMA4_TOKENS |= {"audio_token": "<|audio|>"}
QWEN_TOKENS = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
QWEN_TOKENS |= {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)

TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 4}
GEMMA3 = families.SLIDING | {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 4, "head_dim": 16, "position_embedding_size": 64}
AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 96, "depth": 2, "num_heads": 4, "patch_size": 4}
QWEN_TOWER |= {"num_position_embeddings": 25, "out_hidden_size": 64}
BIDIRECTIONAL = {"use_bidirectional_attention": "vision"}
# Name -> model type, the language model's settings, and the others.
SPECS = {
    "gemma3": (
        "gemma3",
        GEMMA3,
        {"vision_config": TOWER | {"image_size": 24, "vision_use_head": False, "layer_norm_eps": 1e-3}}
        | {"mm_tokens_per_image": 9},
    ),
    # It is like E2B, which also hears, and which llama.cpp knows by its width.
    "gemma4": (
        "gemma4",
        families.SPECS["gemma4"][1] | {"vocab_size_per_layer_input": 320, "hidden_size": 1536},
        {"vision_config": GEMMA4_TOWER | {"use_clipped_linears": True}, "audio_config": AUDIO},
    ),
    "gemma4-moe": (
        "gemma4",
        families.SPECS["gemma4-moe"][1] | BIDIRECTIONAL,
        {"vision_config": GEMMA4_TOWER | {"standardize": True}},
    ),
    "gemma4-unified": (
        "gemma4_unified",
        families.GEMMA4 | BIDIRECTIONAL,
        {"vision_config": {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 40}}
        | {"audio_config": {"audio_embed_dim": 32}},
    ),
    "qwen35": ("qwen3_5", families.QWEN35, {"vision_config": QWEN_TOWER}),
    "qwen35moe": ("qwen3_5_moe", families.SPECS["qwen35moe"][1], {"vision_config": QWEN_TOWER}),
}
MEAN, STD = [0.25, 0.5, 0.75], [0.5, 0.25, 0.125]


def tokens_of(name):
    return GEMMA3_TOKENS if name == "gemma3" else GEMMA4_TOKENS if name.startswith("gemma4") else QWEN_TOKENS


def _own_tokens(name):
    """They fill the vocabulary up to the model's 320."""
    tokens = [*tokens_of(name).values(), *(f"<unused{n}>" for n in range(320))]
    return dict.fromkeys(tokens[: 320 - FIRST_OWN], CONTROL)


def template_of(name):
    qwen = "<|vision_start|><|image_pad|><|vision_end|>"
    return TEMPLATE.replace("IMAGE", {"gemma3": "<start_of_image>", "gemma4": "<|image|>"}.get(name[:6], qwen))


def image_settings(name):
    """These are in the folder's preprocessor_config.json."""
    if name == "gemma3":
        own = {
            "size": {"height": 24, "width": 24},
            "image_seq_length": 9,
            "image_processor_type": "Gemma3ImageProcessor",
        }
    elif name.startswith("gemma4"):
        kind = "Gemma4UnifiedImageProcessor" if name.endswith("unified") else "Gemma4ImageProcessor"
        return {"patch_size": 4, "image_mean": [0.0] * 3, "image_std": [1.0] * 3, "image_processor_type": kind}
    else:
        own = {"size": {"shortest_edge": 64 * 64, "longest_edge": 16384 * 64}, "patch_size": 4}
        own |= {"image_processor_type": "Qwen2VLImageProcessorFast"}
    return own | {"image_mean": MEAN, "image_std": STD}


@functools.cache
def original(name):
    kind, text, others = copy.deepcopy(SPECS[name])
    text = families.SIZES | text | {"vocab_size": 320, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "qwen3_5_moe":
        del text["intermediate_size"]
    for offset, token in enumerate(tokens_of(name)):
        others[f"{token}_index" if kind == "gemma3" or token == "eoa_token" else f"{token}_id"] = FIRST_OWN + offset
    config = transformers.AutoConfig.for_model(kind, text_config=text, **others)
    model = families.perturbed(_with_vectors_for_scalars, config)
    for key, value in model.state_dict(keep_vars=True).items():
        if key.endswith(("put_min", "put_max")):  # Each bound cuts some values off.
            value.data = (1 + torch.rand(())) * (-1 if key.endswith("min") else 1)
        elif key.endswith(("std_bias", "std_scale")):
            value.normal_()
        elif key.endswith("mm_input_projection_weight"):  # The converter always writes it in f16.
            value.copy_(value.half())
    return model


def _with_vectors_for_scalars(config):
    """`perturbed` takes no scalars, and Gemma 4's bounds are such."""
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for buffer in model.buffers():
        buffer.data = torch.atleast_1d(buffer) if buffer.isinf().all() else buffer
    return model


def picture(height=50, width=70, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def chat(image):
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "what is this"}]}]


def inputs_of(processor, image=None):
    return processor.apply_chat_template(chat(image or picture()), tokenize=True, return_dict=True, return_tensors="pt")


def converted(name):
    """Returns a folder with `floats`, `model.gguf` and `mmproj-f32.gguf`, and with `q8_0/mmproj.gguf`."""
    require_network()
    return _converted() / name


@functools.cache
def _converted():
    root, jobs = workspace() / "vision", []
    for name in SPECS:
        settings = {"extra_special_tokens": tokens_of(name), "chat_template": template_of(name), "pad_token": "<stop>"}
        folder = model_folder(root / name / "floats", _own_tokens(name), model=original(name), **settings)
        (folder / "preprocessor_config.json").write_text(json.dumps(image_settings(name)))
        if name == "gemma3":
            (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 9}))
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= families.AS_PUBLISHED.get(name, {})
        (folder / "config.json").write_text(json.dumps(config))
        if name == "gemma3":  # The converter knows only the names that Google published.
            weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
            weights = {key.replace("vision_tower.", "vision_tower.vision_model."): weights[key] for key in weights}
            save_file(weights, folder / "model.safetensors", {"format": "pt"})
        (root / name / "q8_0").mkdir()
        jobs += [
            [folder, "--outfile", root / name / "bare", "--outtype", "f32", *["--no-mtp"] * name.startswith("qwen")],
            [folder, "--outfile", root / name / "mmproj-f32.gguf", "--outtype", "f32", "--mmproj"],
            [folder, "--outfile", root / name / "q8_0/mmproj.gguf", "--outtype", "q8_0", "--mmproj"],
        ]
    families.convert(*jobs)
    for name in SPECS:
        keys = byte_level_keys(_own_tokens(name), bos_token_id=1, eos_token_id=2)
        keys["tokenizer.ggml.padding_token_id"] = 0 if "gemma4" in name else 2
        keys["tokenizer.chat_template"] = template_of(name)
        rewrite_gguf(root / name / "bare", root / name / "model.gguf", metadata=keys)
        (root / name / "bare").unlink()
    return root


def given_images():
    """Makes the files that docs/images.md takes for granted, with neither the converter nor a download."""
    from support.diffusion_models import folder_of, whole_pipeline  # Only this page needs diffusers.

    keys = byte_level_keys(_own_tokens("gemma4"), bos_token_id=1, eos_token_id=2, padding_token_id=2)
    (folder := Path("gemma-4")).mkdir()
    text = families.model_of("gemma4", vocab_size=320, hidden_size_per_layer_input=0)
    model_file(folder, keys | {"tokenizer.chat_template": template_of("gemma4")}, text)
    (folder / "bare.gguf").unlink()
    shapes = {"v.patch_embd.weight": (32, 27), "v.patch_embd.bias": (32,), "v.position_embd.weight": (2, 40, 32)}
    shapes |= {f"v.patch_norm.{n}.{kind}": (32 if n > 1 else 27,) for n in (1, 2, 3) for kind in ("weight", "bias")}
    tensors = {name: torch.randn(shape).numpy() for name, shape in shapes.items()}
    vision = {"projector_type": "gemma4uv", "projection_dim": 64, "embedding_length": 32, "patch_size": 1}
    vision |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "attention.layer_norm_epsilon": 1e-6}
    keys = {f"clip.vision.{key}": value for key, value in vision.items()} | {"clip.has_vision_encoder": True}
    tensors["mm.input_projection.weight"] = torch.randn(64, 32).numpy()
    write_gguf(folder / "mmproj-F32.gguf", tensors, keys, architecture="clip")
    picture().save("picture.png")

    shutil.copy(folder_of("flux") / "model.gguf", "flux.gguf")
    whole_pipeline(load_tokenizer(folder)).save_pretrained("black-forest-labs/FLUX.1-dev")
    return {}
