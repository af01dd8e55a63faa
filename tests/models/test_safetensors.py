"""Float checkpoints as they are found in the wild, and damaged ones."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from gllm_ext import FormatError, load_model
from support.tiny_models import END_OF_TURN, SHARED, random_model, tiny_model, token_ids


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model("llama3").folder, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_tensors(folder, changes):
    """Writes the tied Llama as a single file, which takes precedence over the shards."""
    tensors = dict(tiny_model("llama3").original.named_parameters()) | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


@pytest.mark.network
def test_without_quantize_the_weights_are_the_checkpoints(tmp_path):
    original = copy.deepcopy(tiny_model("qwen3").original).bfloat16()
    original.generation_config.repetition_penalty = 1.25
    original.save_pretrained(tmp_path)
    model = load_model(tmp_path)
    assert model.lm_head.weight.format == "bf16"
    assert model.generation_config.repetition_penalty == 1.25
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter.dequantize(), original.get_parameter(name).float())


@pytest.mark.network
def test_a_tied_matrix_stored_twice_is_held_once(folder):
    save_tensors(folder, {"lm_head.weight": tiny_model("llama3").original.lm_head.weight})
    model = load_model(folder, quantize="q8_0")
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.network
def test_an_output_matrix_that_differs_is_not_tied(folder):
    original = tiny_model("llama3").original
    save_tensors(folder, {"lm_head.weight": -original.lm_head.weight})
    torch.testing.assert_close(load_model(folder)(token_ids()).logits, -original(token_ids()).logits, rtol=0, atol=1e-4)


@pytest.mark.network
def test_stored_rotary_frequencies_and_no_generation_config(folder):
    save_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)})
    (folder / "generation_config.json").unlink()
    assert load_model(folder).generation_config.eos_token_id == [SHARED["eos_token_id"], END_OF_TURN]


@pytest.mark.network
def test_the_language_model_of_a_gemma3_that_reads_images(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = tiny_model("gemma3").original.config.to_dict()
    original = random_model(transformers.Gemma3Config(text_config=text, vision_config=vision))
    original.save_pretrained(tmp_path)
    model = load_model(tmp_path)
    assert isinstance(model, transformers.Gemma3ForCausalLM)
    torch.testing.assert_close(model(token_ids()).logits, original(token_ids()).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.network
def test_a_gemma3_keeps_its_tower_on_request(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=tiny_model("gemma3").original.config.to_dict(),
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=7,
    )
    (original := random_model(config)).save_pretrained(tmp_path)
    ids = torch.tensor([[2, 7, 7, 7, 7, 11, 12]])
    inputs = {"input_ids": ids, "token_type_ids": (ids == 7).long(), "pixel_values": torch.randn(1, 3, 16, 16)}
    model = load_model(tmp_path, vision=True)
    torch.testing.assert_close(model(**inputs).logits, original(**inputs).logits, rtol=1e-4, atol=1e-4)
    with pytest.raises(FileNotFoundError, match="has no mmproj file"):
        load_model(tiny_model("gemma3").f32, vision=True)


def test_rows_that_do_not_divide_into_blocks_are_named(tmp_path):
    random_model(transformers.LlamaConfig(**SHARED | {"intermediate_size": 48})).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"multiple of 32: 'model\.layers\.0\.mlp\.down_proj\.weight'"):
        mlp = load_model(tmp_path, quantize="q8_0").model.layers[0].mlp
    assert (mlp.up_proj.weight.format, type(mlp.down_proj)) == ("q8_0", torch.nn.Linear)


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def overwrite(path, start, end, content=b""):
    data = path.read_bytes()
    path.write_bytes(data[:start] + content + data[end:])


DAMAGE = {
    "shard is missing.*00002-of": lambda folder: shard(folder).unlink(),
    "truncated: it ends inside the header": lambda folder: overwrite(shard(folder), 20, 10**9),
    "truncated: it ends before the end of tensor": lambda folder: overwrite(shard(folder), -4, 10**9),
    "not a safetensors file": lambda folder: shard(folder).write_text("version 1 of a pointer to a large file"),
    "safetensors holds invalid JSON": lambda folder: overwrite(shard(folder), 8, 9, b"?"),
    "invalid type, shape or place": lambda folder: shard(folder).write_bytes(
        shard(folder).read_bytes().replace(b'"F32"', b'"F16"', 1)
    ),
    "unsupported type 'U16'": lambda folder: save_tensors(folder, {"x": torch.ones(2, dtype=torch.uint16)}),
    "missing tensors: 'model.norm.weight'": lambda folder: save_tensors(folder, {"model.norm.weight": None}),
    "left-over tensors: 'score.weight'": lambda folder: save_tensors(folder, {"score.weight": torch.ones(2)}),
    "not the name of a file beside it": lambda folder: edit_json(
        folder / "model.safetensors.index.json", weight_map={"x": "../model.safetensors"}
    ),
    "config.json is missing": lambda folder: (folder / "config.json").unlink(),
    "config.json holds invalid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "architecture 'novel' is not supported": lambda folder: edit_json(folder / "config.json", model_type="novel"),
    "'vit' is not supported, since it is no": lambda folder: edit_json(folder / "config.json", model_type="vit"),
    "quantization_config": lambda folder: edit_json(folder / "config.json", quantization_config={"bits": 4}),
    "hidden_size": lambda folder: edit_json(folder / "config.json", hidden_size="wide"),
}


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.network
def test_damage_is_named(folder, cause):
    DAMAGE[cause](folder)
    with pytest.raises(FormatError, match=cause):
        load_model(folder)
