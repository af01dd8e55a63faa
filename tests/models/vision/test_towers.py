"""A GGUF model with its mmproj file gives the logits of the float model that llama.cpp's converter started from."""

import copy
import functools
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers

from gllm_ext import FormatError, QuantizedTensor, explain_model, load_model, load_processor, save_model
from support.architectures import rounded
from support.gguf_files import rewrite_gguf
from support.small_models import run_example
from support.tiers import GREEDY, count_tiers, generated_logits
from support.vision_models import SPECS, chat, converted, inputs_of, original, picture

pytestmark = [pytest.mark.network, pytest.mark.filterwarnings("ignore:.*also holds an audio tower")]
assert_close = functools.partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)


def rewritten(name, folder, file="mmproj-f32.gguf", **changes):
    """Returns a folder with the model's two files, of which one is changed."""
    for other in {"model.gguf", "mmproj-f32.gguf"} - {file}:
        shutil.copy(converted(name) / other, folder)
    rewrite_gguf(converted(name) / file, folder / file, **changes)
    return folder


def arrays_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", SPECS)
def test_an_answer_about_a_picture_has_the_float_models_logits_and_runs_as_a_plan(name, monkeypatch):
    model = load_model(converted(name) / "model.gguf", vision=True)
    assert type(model).__name__ == type(original(name)).__name__
    assert explain_model(model).splitlines()[0].endswith(": plan")
    inputs, tiers = inputs_of(load_processor(converted(name))), count_tiers(monkeypatch)
    assert_close(generated_logits(model, inputs), generated_logits(original(name), inputs))
    assert tiers["plan"] >= GREEDY["max_new_tokens"] - 1  # A prompt whose image tokens see each other has no plan.


@pytest.mark.parametrize("name", ["gemma3", "gemma4-moe", "gemma4-unified", "qwen35"])
def test_a_quantized_tower_stays_packed(name):
    path = converted(name) / "q8_0/mmproj.gguf"
    model, twin = load_model(converted(name), mmproj=path, precision="exact"), copy.deepcopy(original(name))
    packed = [key for key, weight in model.named_parameters() if getattr(weight, "format", None) == "q8_0"]
    tensors = [tensor for tensor in gguf.GGUFReader(path).tensors if not tensor.name.startswith("mm.a.")]
    assert len(packed) == sum(tensor.tensor_type.name == "Q8_0" for tensor in tensors) > 0
    for key in packed:
        twin.get_parameter(key).data = rounded(twin.get_parameter(key))
    inputs = inputs_of(load_processor(converted(name)))
    assert_close(model(**inputs).logits, twin(**inputs).logits)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4-unified", "qwen35moe"])
def test_a_saved_folder_has_the_tower_and_the_processor(name, tmp_path):
    model, processor = load_model(converted(name), vision=True), load_processor(converted(name))
    for _ in range(2):  # The second time replaces our own files.
        save_model(model, tmp_path)
    inputs = inputs_of(load_processor(tmp_path))
    torch.testing.assert_close(dict(inputs), dict(inputs_of(processor)), rtol=0, atol=0)
    assert_close(load_model(tmp_path, vision=True)(**inputs).logits, original(name)(**inputs).logits)
    if name == "gemma3":  # The others' need torchvision.
        assert inputs_of(transformers.AutoProcessor.from_pretrained(tmp_path)).input_ids.equal(inputs.input_ids)


@pytest.mark.parametrize("name", ["gemma3", "gemma4-unified", "qwen35"])
def test_a_saved_gguf_file_warns_of_the_tower_and_fits_the_old_mmproj_file(name, tmp_path):
    with pytest.warns(UserWarning, match="holds only the language model"):
        save_model(load_model(converted(name), vision=True), tmp_path / "saved.gguf")
    model = load_model(tmp_path, mmproj=converted(name) / "mmproj-f32.gguf")
    inputs = inputs_of(load_processor(converted(name)))
    assert_close(model(**inputs).logits, original(name)(**inputs).logits)


def test_saving_spares_the_mmproj_file(tmp_path):
    model = load_model(rewritten("qwen35", tmp_path), vision=True)
    with pytest.raises(FileExistsError, match="the source itself"):
        save_model(model, tmp_path / "mmproj-f32.gguf")


def test_quantizing_reaches_the_tower_and_a_pipeline_answers_in_bf16():
    model = load_model(converted("qwen35"), vision=True, quantize="q8_0", dtype=torch.bfloat16)
    assert isinstance(model.model.visual.blocks[0].attn.qkv.weight, QuantizedTensor)
    processor = load_processor(converted("qwen35"))
    inputs = inputs_of(processor)
    result, expected = model(**inputs).logits.float(), original("qwen35")(**inputs).logits
    assert (result - expected).norm() < 0.1 * expected.norm()
    answer = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs.input_ids.shape[1] :]
    pipeline = transformers.pipeline("image-text-to-text", model=model, processor=processor)
    [output] = pipeline(chat(picture()), generate_kwargs={"max_new_tokens": 4, "do_sample": False})
    assert output["generated_text"][-1]["content"] == processor.decode(answer, skip_special_tokens=True)


def test_an_audio_tower_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="also holds an audio tower"):
        assert load_model(converted("gemma4"), vision=True).model.audio_tower is None
    with pytest.raises(ValueError, match="takes no sound"):
        load_processor(converted("gemma4"))(text="<|audio|>", audio=[np.zeros(1600)])


def test_the_first_files_of_gemma3_have_swapped_names(tmp_path):
    arrays = arrays_of(converted("gemma3") / "mmproj-f32.gguf")
    ups = [name for name in arrays if "ffn_up" in name]
    swapped = {up: arrays[up.replace("up", "down")] for up in ups} | {
        up.replace("up", "down"): arrays[up] for up in ups
    }
    model = load_model(rewritten("gemma3", tmp_path, tensors=swapped), vision=True)
    inputs = inputs_of(load_processor(tmp_path))
    assert_close(model(**inputs).logits, original("gemma3")(**inputs).logits)


def test_a_gemma3_whose_vocabulary_ends_before_the_placeholder(tmp_path):
    size, reader = original("gemma3").config.image_token_id, gguf.GGUFReader(converted("gemma3") / "model.gguf")
    keys = {key: reader.fields[key].contents()[:size] for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")}
    embedding = arrays_of(converted("gemma3") / "model.gguf")["token_embd.weight"][:size]
    rewritten("gemma3", tmp_path, "model.gguf", metadata=keys, tensors={"token_embd.weight": embedding})
    model, inputs = load_model(tmp_path, vision=True), inputs_of(load_processor(tmp_path))
    expected = generated_logits(original("gemma3"), inputs, suppress_tokens=list(range(size, 320)))
    assert_close(generated_logits(model, inputs), expected[..., :size])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3", {"metadata": {"clip.vision.projection_dim": 96}}, "does not fit .* gives 96 features"),
        ("gemma3", {"metadata": {"clip.projector_type": "gemma4v"}}, "does not fit .* not for a gemma3_text"),
        ("gemma3", {"metadata": {"clip.projector_type": "pixtral"}}, "projector type 'pixtral' is not supported"),
        ("gemma3", {"metadata": {"clip.has_vision_encoder": None}}, "holds no vision tower"),
        ("gemma3", {"metadata": {"clip.use_silu": True}}, "may change the model's results.*clip.use_silu"),
        ("gemma3", {"metadata": {"clip.vision.feature_layer": [1]}}, "may change the model's results"),
        ("gemma3", {"metadata": {"clip.vision.projector.scale_factor": 4}}, "cannot be pooled by 4"),
        ("gemma3", {"metadata": {"clip.vision.image_std": [1.0, 0.0, 1.0]}}, "positive deviation"),
        ("gemma3", {"metadata": {"clip.vision.block_count": 2**30}}, "declares 1073741824 layers"),
        ("gemma3", {"metadata": {"clip.vision.attention.head_count": 5}}, "cannot share 64"),
        ("gemma3", {"metadata": {"clip.vision.image_size": 48}}, "'v.position_embd.weight' has shape"),
        ("gemma3", {"tensors": {"v.blk.1.ln1.bias": None}}, "missing tensors: 'v.blk.1.ln1.bias'"),
        ("gemma3", {"tensors": {"output_norm.weight": np.ones(64, np.float32)}}, "left-over tensors"),
        ("gemma4-moe", {"metadata": {"clip.vision.patch_size": 8}}, "'v.patch_embd.weight' has shape"),
        ("qwen35", {"tensors": {"v.patch_embd.weight.1": None}}, "'v.patch_embd.weight.1' is missing"),
        ("qwen35", {"metadata": {"clip.vision.is_deepstack_layers": [True, False]}}, "belongs to a Qwen3-VL"),
        ("qwen35", {"file": "model.gguf", "metadata": {"tokenizer.ggml.tokens": [*map(str, range(320))]}}, "lacks <"),
    ],
)
def test_faults(name, changes, message, tmp_path):
    with pytest.raises(FormatError, match=message):
        load_model(rewritten(name, tmp_path, **changes), vision=True)


def test_the_example(tmp_path):
    picture().save(tmp_path / "picture.png")
    example = run_example("describe_picture.py", converted("gemma3"), tmp_path / "picture.png", "hi")
    expected = original("gemma3").generate(**example["inputs"], max_new_tokens=100, eos_token_id=2)
    assert example["output"].equal(expected)
