"""Folders that mlx-lm itself converts, quantizes and saves, against the logits of its own models."""

import json
import pickle

import mlx.core as mx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gllm_ext import FormatError, GllmConfig, QuantizedTensor, load_model
from gllm_ext._checkpoints.shards import shard_of
from gllm_ext._formats.parts.sharding import COLUMNS, ROWS, ShardSpec
from gllm_ext._models.from_safetensors import safetensors_checkpoint
from support import families, tiny_models
from support.mlx_arrays import to_mlx, to_torch

mlx_lm = pytest.importorskip("mlx_lm.utils", reason="mlx-lm needs Python 3.11")
IDS = torch.randint(3, 150, (1, 13), generator=torch.Generator().manual_seed(1))
ROPE = {"rope_parameters": families.PLAIN}
SIX_BITS, LAYER = {"bits": 6, "group_size": 32}, "model.layers.0.self_attn.q_proj"
GEMMA3 = tiny_models.GEMMA | {"num_hidden_layers": 6}
OLDER = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 5},
    "phi3": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 48},
    "qwen3_moe": families.MIXTURE | {"head_dim": 32},
    "gemma2": tiny_models.GEMMA | {"sliding_window": 64},
}
# These are the keys of a family's published config that transformers no longer writes, and that mlx-lm needs.
PUBLISHED = {
    "qwen3_moe": {"num_experts": 5},
    "qwen3next": {"partial_rotary_factor": 0.5},
    "glm4moe": {"partial_rotary_factor": 0.25, "rope_scaling": families.PLAIN | {"partial_rotary_factor": 0.25}},
    "lfm2": {"block_dim": 64, "block_ff_dim": 130},
    "gemma3": {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    "gemma4": {"global_head_dim": 32},
    "gemma4-moe": {"global_head_dim": 32, "num_global_key_value_heads": 1},
}
NEWER = {
    **{name: {} for name in ("qwen35", "qwen35moe", "qwen3next", "lfm2", "lfm2moe", "gemma4", "gemma4-moe")},
    **{name: {} for name in ("olmo2", "glm4moe", "granite", "granitemoe", "mistral3")},
    **dict.fromkeys(("qwen2moe", "gpt-oss", "smollm3"), ROPE),
    "olmo2-olmo3": {"rope_parameters": dict.fromkeys(("full_attention", "sliding_attention"), families.PLAIN)},
}
# These are published with a vision tower, around the language model.
OUTER = {
    **{"gemma3": "gemma3", "gemma4": "gemma4", "mistral3": "mistral3"},
    **{"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"},
}


@pytest.fixture(autouse=True)
def _without_a_compiler():
    mx.disable_compile()  # MLX would run the C++ compiler for each activation function.


def original(name, **changes):
    if name in NEWER:
        return families.model_of(name, **NEWER[name] | changes)
    kind, own = ("gemma3_text", GEMMA3) if name == "gemma3" else (name, OLDER[name] | ROPE)
    return tiny_models.random_model(transformers.AutoConfig.for_model(kind, **tiny_models.SHARED | own | changes))


def convert(folder, name, dtype=mx.float32, size=32, bits=4, mode="affine", predicate=None, **changes):
    """Takes the steps of mlx_lm.convert, which would also need a tokenizer. Returns the folder and mlx-lm's model."""
    source, target = folder / "source", folder / "mlx"
    original(name, **changes).save_pretrained(source, save_original_format=name != "qwen35moe")
    config = json.loads((source / "config.json").read_text())
    config |= {"rope_theta": 3000.0} | families.AS_PUBLISHED.get(name, {}) | PUBLISHED.get(name, {})
    tensors = load_file(source / "model.safetensors")
    if name == "gpt-oss":  # mlx-lm expects the experts as OpenAI's blocks have them, with the inputs last.
        for key in [key for key in tensors if key.endswith("_proj")]:
            tensors[f"{key}.weight"] = tensors.pop(key).mT.contiguous()
    if name in OUTER:
        config = {"model_type": OUTER[name], "text_config": config, "vocab_size": config["vocab_size"]}
        tensors = {"language_model." + key.replace("language_model.", ""): each for key, each in tensors.items()}
    save_file(tensors, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps(config))

    model, config = mlx_lm.load_model(source)
    model.set_dtype(dtype)
    model, config = mlx_lm.quantize_model(model, config, size, bits, mode=mode, quant_predicate=predicate)
    mlx_lm.save_model(target, model)
    mlx_lm.save_config(config, target / "config.json")
    model.set_dtype(mx.float32)
    return target, model


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours(IDS).logits, to_torch(theirs(to_mlx(IDS))), rtol=5e-4, atol=5e-4)


def packed(model):
    return {name: each for name, each in model.named_parameters() if isinstance(each, QuantizedTensor)}


def weights_of(layer):
    numbers = layer.scales, layer.get("biases")
    return to_torch(mx.dequantize(layer.weight, *numbers, layer.group_size, layer.bits, layer.mode, dtype=mx.float32))


@pytest.mark.parametrize("name", [*OLDER, "gemma3", *NEWER])
def test_each_family_gives_mlx_lms_logits(name, tmp_path):
    def is_quantized(path, _):  # Some families would ask for groups that are longer than these rows.
        return True

    folder, theirs = convert(tmp_path, name, mx.bfloat16, predicate=is_quantized)
    ours = load_model(folder, precision="exact")
    assert_same_logits(ours, theirs)
    assert ours.get_input_embeddings().weight.format == "affine4"
    assert all(each.format == "affine4" for key, each in packed(ours).items() if "down_proj" in key)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_layers_with_settings_of_their_own_stay_exact_through_saving_and_pickling(dtype, tmp_path):
    # The first three have the same shapes on disk.
    own = {"q_proj": (4, 64), "k_proj": (8, 32), "v_proj": (2, 128), "o_proj": (3, 128), "down_proj": (5, 32)}
    own |= {"embed_tokens": (6, 64), "up_proj": None}

    def predicate(path, _):
        sizes = own.get(path.rpartition(".")[2], True)
        return dict(zip(("bits", "group_size"), sizes, strict=True)) if isinstance(sizes, tuple) else bool(sizes)

    folder, theirs = convert(tmp_path, "qwen2", dtype, predicate=predicate)
    ours = load_model(folder, precision="exact")
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert_same_logits(ours, theirs)
    layers = {path: layer for path, layer in theirs.named_modules() if "scales" in layer}
    assert len(layers) == 13
    again = load_model(families.saved(ours, tmp_path / "saved"))
    for model in (ours, again, pickle.loads(pickle.dumps(ours))):
        for path, layer in layers.items():
            weight = model.get_submodule(path).weight
            assert weight.format == f"affine{layer.bits}"
            assert torch.equal(weight.dequantize(), weights_of(layer))


def test_stacked_experts_with_f32_scales_are_saved_too(tmp_path):
    folder, theirs = convert(tmp_path, "qwen35moe", bits=3)
    saved = families.saved(load_model(folder), tmp_path / "saved")
    assert_same_logits(load_model(saved, precision="exact"), theirs)


@pytest.mark.parametrize(("mode", "size", "bits"), [("mxfp4", 32, 4), ("nvfp4", 16, 4), ("mxfp8", 32, 8)])
def test_the_other_modes(mode, size, bits, tmp_path):
    folder, theirs = convert(tmp_path, "mixtral", size=size, bits=bits, mode=mode)
    ours = load_model(folder, precision="exact")
    assert {each.format for each in packed(ours).values()} == {mode}
    experts = theirs.layers[1].block_sparse_moe.switch_mlp
    assert torch.equal(ours.model.layers[1].mlp.experts.down_proj.dequantize(), weights_of(experts.down_proj))
    assert_same_logits(ours, theirs)


@pytest.mark.parametrize("spec", [ShardSpec(ROWS, 128, (range(16, 53),)), ShardSpec(COLUMNS, 96, (range(32, 96),))])
def test_a_rank_reads_its_shard_of_the_experts(spec, tmp_path):
    folder, theirs = convert(tmp_path, "mixtral", mx.bfloat16, bits=3)
    stored = safetensors_checkpoint(folder).tensors["model.layers.1.mlp.experts.down_proj"]
    whole = weights_of(theirs.layers[1].block_sparse_moe.switch_mlp.down_proj)
    assert torch.equal(shard_of(stored, spec).read().dequantize(), whole.index_select(1 + spec.axis, spec.indices()))


def edit(folder, change_config=None, change_tensors=None):
    if change_config is not None:
        change_config(config := json.loads((folder / "config.json").read_text()))
        (folder / "config.json").write_text(json.dumps(config))
    if change_tensors is not None:
        tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        change_tensors(tensors)
        save_file(tensors, folder / "model.safetensors")


def test_an_old_config_whose_layers_differ_from_it_in_their_bits(tmp_path):
    def as_old(config):
        config["quantization"] = {"group_size": 32, "bits": 4, "lm_head": True}
        del config["quantization_config"]

    folder, theirs = convert(tmp_path, "llama", predicate=lambda path, _: "v_proj" not in path or SIX_BITS)
    edit(folder, as_old)
    assert_same_logits(load_model(folder, precision="exact"), theirs)


def test_a_tower_is_left_out_and_cannot_be_asked_for(tmp_path):
    folder, theirs = convert(tmp_path, "gemma3")
    edit(folder, change_tensors=lambda tensors: tensors.update({"vision_tower.patches.weight": torch.ones(2, 3)}))
    assert_same_logits(load_model(folder, precision="exact"), theirs)
    with pytest.raises(FormatError, match="only the language model of an MLX checkpoint"):
        load_model(folder, vision=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 7}, "has bits 7; affine supports 2, 3, 4, 5, 6, 8"),
        ({"group_size": "64"}, "has group_size '64'"),
        ({"group_size": 64}, r"has shape \[\d+, 256\], but the configuration implies"),
        ({"mode": "int3"}, "has mode 'int3'; supported are affine, mxfp4, nvfp4, mxfp8"),
        ({"mode": "nvfp4"}, "has group_size 32; nvfp4 supports 16"),
        ({"rotation": 1}, "has 'rotation', an unsupported setting"),
        ({LAYER: {"mode": "nvfp4", "global_scale": True}}, "q_proj has 'global_scale'"),
        ({LAYER: SIX_BITS}, "q_proj' has codes of 4 bits in groups of 32, going by its shapes, not 6"),
    ],
)
def test_bad_settings(settings, message, tmp_path):
    folder, _ = convert(tmp_path, "llama", intermediate_size=128)
    edit(folder, lambda config: config["quantization"].update(settings))
    with pytest.raises(FormatError, match=message):
        load_model(folder)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (lambda own: own.update(model_type="deepseek_v3"), None, "MLX's checkpoints of architecture 'deepseek_v3'"),
        (lambda own: own.update(rope_traditional=True), None, "rope_traditional is not supported"),
        (None, lambda own: own.pop(f"{LAYER}.biases"), "q_proj' lacks its biases"),
        (None, lambda own: own.update({f"{LAYER}.scales": torch.ones(5, 4)}), r"scales of shape \[5, 4\]"),
        (None, lambda own: own[f"{LAYER}.scales"][3].fill_(torch.inf), r"scales holds NaN or infinity at \[3, 0\]"),
        (None, lambda own: [own.pop(key) for key in list(own) if "norm" not in key], "no weights of that kind"),
    ],
)
def test_bad_folders(config, tensors, message, tmp_path):
    folder, _ = convert(tmp_path, "llama")
    edit(folder, config, tensors)
    with pytest.raises(FormatError, match=message):
        load_model(folder)


def test_from_pretrained_points_to_load_model(tmp_path):
    folder, _ = convert(tmp_path, "llama")
    edit(folder, lambda config: config.pop("quantization_config"))
    with pytest.raises(FormatError, match=r"only gllm_ext\.load_model opens"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=GllmConfig(None))
