"""Which format each layer gets."""

import json
import re
from pathlib import Path

import gguf
import pytest
import torch
import transformers

import gllm_ext
from gllm_ext import load_model, quantize_model, save_model
from gllm_ext._nn.mixes import MIXES, Matrix, choose_formats
from support.families import model_of
from support.saving import assert_same_weights, fields_of, formats_of
from support.tiny_models import SHARED, random_model, tiny_model, token_ids, variant

# llama-quantize chose these for models of these shapes: for each mix and kind of tensor, a letter for each layer. Its
# choices with an importance matrix are recorded where they differ.
RECORDED = json.loads((Path(__file__).parents[1] / "support" / "llama_quantize_types.json").read_text())


@pytest.mark.parametrize("is_weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("name", RECORDED["models"])
def test_a_mix_chooses_as_llama_quantize_did(name, mix, is_weighted):
    model = RECORDED["models"][name]
    config = transformers.PreTrainedConfig(**model["heads"])
    mixes = model["mixes"] | (model["with_imatrix"] if is_weighted else {})
    matrices, expected = [], {}
    for kind, shape in model["shapes"].items():
        for layer, letter in enumerate(mixes[mix][kind]):
            matrices.append(Matrix([f"{layer}.{alias}" for alias in kind.split(" = ")], shape))
            expected[matrices[-1].names[0]] = RECORDED["letters"][letter]
    assert choose_formats(mix, matrices, config, is_weighted=is_weighted) == expected


@pytest.mark.parametrize("mix", ["iq1_s", "q4_k_m"])
def test_a_mix_keeps_routers_and_the_gates_of_recurrences_in_floats(mix):
    model = quantize_model(model_of("qwen35moe"), mix)
    formats = formats_of(model)
    small = [name for name in formats if re.search(r"in_proj_[ab]\.|\.(gate|shared_expert_gate)\.weight", name)]
    assert len(small) == 10
    assert {formats[name] for name in small} == {"f32", None}


def test_a_mix_knows_the_layers_of_newer_families():
    def chosen(*names):
        return list(choose_formats("iq2_m", [Matrix([f"layers.0.{name}.weight"], (8, 256)) for name in names]).values())

    assert chosen("linear_attn.in_proj_qkv", "self_attn.out_proj", "self_attn.o_proj.linear") == ["iq3_s"] * 3
    assert chosen("self_attn.q_proj", "conv.out_proj", "linear_attn.in_proj_z") == ["iq2_s"] * 3


def test_shared_experts_count_with_their_layer():
    kinds = {"experts.down_proj": (4, 8, 256), "shared_expert.down_proj.weight": (8, 256)}
    matrices = [Matrix([f"layers.{n}.mlp.{kind}"], shape) for n in range(8) for kind, shape in kinds.items()]
    formats = "".join(format[1] for format in choose_formats("q4_k_m", matrices).values())
    assert formats == "6644446644446666"


def test_a_name_of_both_kinds_means_the_format_outside_a_language_model():
    with pytest.warns(UserWarning, match="without an importance matrix or a calibration text, iq2_s loses"):
        assert list(formats_of(quantize_model(layers(256), "iq2_s")).values()) == ["iq2_s"]


def layers(*columns):
    return torch.nn.Sequential(*(torch.nn.Linear(count, 8) for count in columns))


def test_a_plain_k_quant_falls_back_and_says_so():
    with pytest.warns(UserWarning) as caught:
        model = quantize_model(layers(256, 96, 40), "Q4_K")
    assert list(formats_of(model).values()) == ["q4_k", "q5_0", None]
    cause = "since q4_k needs rows of a multiple of 256"
    assert [(str(warning.message), warning.filename) for warning in caught] == [
        (f"quantized to q5_0, {cause}: 1.weight", __file__),
        (f"left unquantized, {cause}: 2.weight", __file__),
    ]


@pytest.mark.network
def test_both_ways_of_quantizing_give_one_mix_which_a_file_names(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 96, "tie_word_embeddings": True}
    original = random_model(transformers.LlamaConfig(**SHARED | sizes))
    original.save_pretrained(tmp_path)
    model = load_model(tmp_path, quantize="Q4_K_M")
    first, last = model.model.layers
    assert (first.self_attn.v_proj.weight.format, first.mlp.down_proj.weight.format) == ("q4_k", "q5_0")
    assert (last.self_attn.v_proj.weight.format, last.mlp.down_proj.weight.format) == ("q6_k", "q8_0")
    assert model.lm_head.weight.format == "q6_k"
    assert_same_weights(quantize_model(original, "q4_k_m"), model)
    original.save_pretrained(tmp_path / "packed")
    assert_same_weights(load_model(tmp_path / "packed"), model)

    save_model(model, tmp_path / "m.gguf", tokenizer=gllm_ext.load_tokenizer(tiny_model("llama3").f32))
    assert fields_of(tmp_path / "m.gguf")["general.file_type"][1] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert_same_weights(load_model(tmp_path / "m.gguf", quantize="q4_k_m"), model)


@pytest.mark.network
def test_a_loaded_16_bit_model_can_be_quantized_after_it_has_run():
    model, expected = load_model(variant("bf16")), load_model(variant("bf16"), quantize="q4_0")
    model(token_ids())
    quantize_model(model, "q4_0")
    assert_same_weights(model, expected)
    assert torch.equal(model(token_ids()).logits, expected(token_ids()).logits)


def test_an_unknown_name_lists_the_mixes():
    with pytest.raises(ValueError, match=r"unknown format 'q4_k_x'.*q8_0.*q4_k_m") as caught:
        quantize_model(layers(32), "q4_k_x")
    assert "awq4" not in str(caught.value), "it can only be read"


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_loading_refuses_to_quantize_what_is_not_finite(name, value, tmp_path):
    original = random_model(transformers.LlamaConfig(**SHARED)).bfloat16()
    original.get_parameter(name)[5] = value
    original.save_pretrained(tmp_path)
    for format in ("q8_0", "bf16"):
        with pytest.raises(ValueError, match=f"{name}.*NaN or infinity"):
            load_model(tmp_path, quantize=format)


def error_of(packed, weight):
    return float((packed.dequantize().double() - weight).norm() / weight.double().norm())


@pytest.mark.parametrize(("max_error", "rows"), [(0.001, 8), (0.01, 8), (0.05, 8), (0.12, 8), (0.12, 2048), (0.5, 8)])
def test_auto_takes_the_smallest_format_within_the_error(max_error, rows):
    weight = torch.randn(rows, 256)
    layer = torch.nn.Linear(256, rows)
    layer.weight.data = weight
    chosen = quantize_model(layer, "auto", max_error=max_error).weight
    assert error_of(chosen, weight) <= max_error
    bits = gllm_ext.formats()[chosen.format].bits_per_weight
    smaller = [name for name, info in gllm_ext.formats().items() if info.writable and info.bits_per_weight < bits]
    assert [name for name in smaller if error_of(gllm_ext.quantize(weight, name), weight) <= max_error] == []


def test_auto_judges_each_layer_and_leaves_floats_that_nothing_matches():
    model = layers(32, 32, 32)
    model[1].weight.data = torch.arange(-8.0, 8).repeat(8, 2)
    model[2].weight.data *= 1e30  # This is beyond the scales of most formats.
    quantize_model(model, "auto", max_error=1e-6)
    assert (type(model[0]), type(model[2])) == (torch.nn.Linear, torch.nn.Linear)
    assert gllm_ext.formats()[model[1].weight.format].bits_per_weight <= 4.5


def test_auto_refuses_what_is_not_finite():
    model = layers(32, 32)
    model[1].weight.data[3, 0] = torch.inf
    with pytest.raises(ValueError, match=r"1\.weight holds NaN or infinity, first in row 3"):
        quantize_model(model, "auto", max_error=0.1)


@pytest.mark.parametrize(("format", "max_error"), [("auto", None), ("auto", -1), ("auto", torch.nan), ("q8_0", 0.1)])
def test_max_error_is_checked(format, max_error):
    with pytest.raises(ValueError, match="max_error"):
        quantize_model(layers(32), format, max_error=max_error)
