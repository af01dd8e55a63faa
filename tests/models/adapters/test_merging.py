"""Merging adapters into packed weights, against PEFT's merge into the float model."""

import copy

import pytest
import torch

import gllm_ext
from gllm_ext import QuantizedTensor
from gllm_ext._tensor.requantize import requantized
from support.adapters import ADAPTERS, IDS, logits_of, with_lora
from support.parts import make
from support.small_models import float_twin, gguf_file, load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def packed_bytes(model):
    return [weight.to_blocks() for weight in model.parameters() if isinstance(weight, QuantizedTensor)]


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merge_into_f32_is_that_of_the_float_model(name, safe_merge):
    kind, targets, options = ADAPTERS[name]
    twin = float_twin(model := load(kind))
    plain, expected = logits_of(model), logits_of(with_lora(twin, targets, **options).merge_and_unload())
    merged = with_lora(model, targets, **options).merge_and_unload(safe_merge=safe_merge, format="f32")
    assert (expected - plain).abs().max() > 0.01
    torch.testing.assert_close(logits_of(merged), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["LoRA", "DoRA", "tokens", "experts"])
def test_a_merged_model_keeps_its_formats_and_its_plan_and_is_saved(tmp_path, name):
    kind, targets, options = ADAPTERS[name]
    formats = {key: getattr(weight, "format", None) for key, weight in load(kind).named_parameters()}
    model = with_lora(load(kind), targets, **options)
    plain, expected = logits_of(load(kind)), logits_of(model)
    merged = model.merge_and_unload()
    assert {key: getattr(weight, "format", None) for key, weight in merged.named_parameters()} == formats
    assert (logits_of(merged) - expected).norm() < 0.6 * (plain - expected).norm()
    assert "plan" in gllm_ext.explain_model(merged).splitlines()[0]
    gllm_ext.save_model(merged, tmp_path / "merged.gguf")
    assert torch.equal(logits_of(gllm_ext.load_model(tmp_path / "merged.gguf", precision="exact")), logits_of(merged))


@pytest.mark.parametrize("name", ADAPTERS)
def test_unmerging_gives_the_same_bytes_back(name):
    kind, targets, options = ADAPTERS[name]
    model = with_lora(load(kind), targets, **options)
    before, logits = packed_bytes(model), logits_of(model)
    for _ in range(2):
        model.merge_adapter()
        assert not all(map(torch.equal, packed_bytes(model), before))
        model.unmerge_adapter()
        assert all(map(torch.equal, packed_bytes(model), before))
    torch.testing.assert_close(logits_of(model), logits)


def test_a_broken_adapter_changes_nothing():
    model = with_lora(load(), ["v_proj"])
    before, layer = packed_bytes(model), model.model.model.layers[0].self_attn.v_proj
    layer.lora_A["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="adapter merged holds NaN"):
        model.merge_and_unload()
    assert not layer.merged and all(map(torch.equal, packed_bytes(model), before))


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q8_0", "iq4_xs", "q2_k"])
def test_a_change_far_below_one_step_survives(format):
    old = gllm_ext.quantize(floats := torch.randn(96, 1280), format)
    change = torch.randn(96, 4) @ torch.randn(4, 1280)
    change *= 0.3 * (old.dequantize() - floats).norm() / change.norm()
    change[5] = 0
    new = requantized(old, old.dequantize() + change)
    kept = ((new.dequantize() - old.dequantize()) * change).sum() / change.square().sum()
    assert new.format == format and 0.85 < kept < 1.15
    assert torch.equal(new.to_blocks()[5], old.to_blocks()[5])


@pytest.mark.network
def test_a_format_that_cannot_be_written_becomes_int8():
    old, floats = make("gptq3-act-order-100")
    new = requantized(old, floats := floats + 0.01 * torch.randn_like(floats))
    assert new.format == "int8" and (new.dequantize() - floats).norm() < 0.01 * floats.norm()


@pytest.mark.parametrize("given_to", ["load_model", "merge_and_unload"])
def test_importance_moves_the_error_out_of_the_columns_that_matter(given_to):
    def error(importance):
        model = gllm_ext.load_model(gguf_file(), **{"importance": importance} if given_to == "load_model" else {})
        model = with_lora(model, ["down_proj"])
        exact = copy.deepcopy(model).merge_and_unload(format="f32").model.layers[0].mlp.down_proj.weight.dequantize()
        merged = model.merge_and_unload(**{} if given_to == "load_model" else {"importance": importance})
        return (merged.model.layers[0].mlp.down_proj.weight.dequantize() - exact)[:, ::8].norm()

    def louder(_, inputs):
        return inputs[0] * torch.tensor([30, *[1] * 7]).repeat(inputs[0].shape[-1] // 8)

    (heard := load()).model.layers[0].mlp.down_proj.register_forward_pre_hook(louder)
    assert error(gllm_ext.calibrate(heard, list(IDS))) < 0.9 * error(None)
