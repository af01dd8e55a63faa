"""The processor of a GGUF model, or of a folder, prepares what transformers' parts do with the folder's settings."""

import importlib.util
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from gllm_ext import FormatError, load_gguf, load_model, load_processor, save_model
from support.llama_cpp import source_tree
from support.vision_models import GEMMA4_TOKENS, converted, image_settings, inputs_of, original, picture

pytestmark = pytest.mark.network
IMAGE_PROCESSORS = {
    "gemma3": transformers.Gemma3ImageProcessorPil,
    "gemma4-moe": transformers.Gemma4ImageProcessorPil,
    "qwen35": transformers.Qwen2VLImageProcessorPil,
}


@pytest.mark.parametrize("source", ["model.gguf", "floats"])
@pytest.mark.parametrize("name", IMAGE_PROCESSORS)
def test_pixels_and_tokens(name, source):
    processor, reference = load_processor(converted(name) / source), original(name)
    assert type(processor) is transformers.PROCESSOR_MAPPING[type(reference.config)]
    inputs = inputs_of(processor)
    expected = IMAGE_PROCESSORS[name].from_dict(image_settings(name))(picture(), return_tensors="pt")
    for key in expected.keys() - {"num_crops", "num_soft_tokens_per_image"}:
        torch.testing.assert_close(inputs[key], expected[key], rtol=0, atol=0)

    # The picture is 50 by 70. Gemma 4 fits it in 280 tokens, and Qwen3.5 raises it to 64 or more, of 8 by 8 pixels.
    image = reference.config.image_token_id
    first, count, last = {
        "gemma3": ("\n\n<start_of_image>", 9, "<end_of_image>\n\n"),
        "gemma4-moe": ("<|image>", 14 * 19, "<image|>"),
        "qwen35": ("<|vision_start|>", 7 * 10, "<|vision_end|>"),
    }[name]
    encode = transformers.AutoTokenizer.from_pretrained(converted(name) / "floats").encode
    assert inputs.input_ids[0].tolist() == encode(first) + [image] * count + encode(f"{last}what is this")


@pytest.mark.parametrize("source", ["model.gguf", "floats"])
def test_the_unified_variant_takes_patches_of_three_by_three_small_ones(source):
    image = picture(14 * 12, 20 * 12)  # It has exactly 280 tokens, so it is not resized.
    inputs = inputs_of(load_processor(converted("gemma4-unified") / source), image)
    pixels = torch.tensor(np.array(image)) / 255
    assert inputs.image_position_ids[0].tolist() == [[x, y] for y in range(14) for x in range(20)]
    expected = [pixels[12 * y : 12 * y + 12, 12 * x : 12 * x + 12].flatten() for x, y in inputs.image_position_ids[0]]
    torch.testing.assert_close(inputs.pixel_values[0], torch.stack(expected))


def test_gemma4s_published_vocabulary_has_the_tokens_where_transformers_expects_them():
    tokens = load_gguf(source_tree() / "models/ggml-vocab-gemma-4.gguf").metadata["tokenizer.ggml.tokens"]
    processor, config = load_processor(converted("gemma4")), transformers.Gemma4Config()
    for name in GEMMA4_TOKENS:
        token_id = config.eoa_token_index if name == "eoa_token" else getattr(config, f"{name}_id")
        assert getattr(processor.tokenizer, name) == tokens[token_id]


@pytest.mark.parametrize("name", ["gemma4-unified", "qwen35"])
def test_the_processor_saves_itself(name, tmp_path):
    (processor := load_processor(converted(name))).save_pretrained(tmp_path)
    torch.testing.assert_close(dict(inputs_of(load_processor(tmp_path))), dict(inputs_of(processor)), rtol=0, atol=0)


def test_saving_a_model_keeps_its_folders_processor(tmp_path):
    floats = converted("gemma3") / "floats"
    save_model(load_model(floats, vision=True, quantize="q8_0"), tmp_path / "whole")
    assert json.loads((tmp_path / "whole/preprocessor_config.json").read_text()) == image_settings("gemma3")
    save_model(load_model(floats), tmp_path / "text")
    with pytest.raises(FormatError, match="holds no processor"):
        load_processor(tmp_path / "text")


def test_a_video_needs_torchvision():
    processor, video = load_processor(converted("qwen35")), np.zeros((4, 32, 32, 3), np.uint8)
    if importlib.util.find_spec("torchvision"):
        assert type(processor.video_processor) is transformers.Qwen3VLVideoProcessor
        return
    with pytest.raises(ValueError, match="needs torchvision"):
        processor(text="<|video_pad|>", videos=[video])


@pytest.mark.parametrize("key", ["image_processor_type", "processor_class"])
@pytest.mark.parametrize("name", ["OwnProcessor", "AutoModel"])
def test_only_transformers_own_classes_are_built(key, name, tmp_path):
    folder = shutil.copytree(converted("gemma3") / "floats", tmp_path / "model")
    (folder / "own.py").write_text("raise SystemExit")
    settings = image_settings("gemma3") | {key: name, "auto_map": {"AutoImageProcessor": "own.OwnProcessor"}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(FormatError, match="own code is never run"):
        load_processor(folder)
