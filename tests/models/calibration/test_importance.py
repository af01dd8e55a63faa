"""calibrate, llama.cpp's imatrix files, and quantizing with them."""

import copy
import re
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers

import gllm_ext
from gllm_ext import Importance, calibrate, load_model, quantize_model
from gllm_ext._models.importance import importance_by_weight
from support.families import SPECS, model_of, saved
from support.saving import assert_same_weights
from support.tiny_models import SHARED, random_model

pytestmark = pytest.mark.filterwarnings("ignore:.*llama.cpp")

TEXT = [torch.randint(3, 150, (length,), generator=torch.Generator().manual_seed(length)) for length in (40, 23, 1)]
MATRICES = re.compile(
    r"\.(attn_([qkv]|qkv|qkv_gate|output)|ffn_(up|down|gate|gate_up)(_exps|_shexp)?|ssm_(in|out))\.weight"
)
QUERY, DOWN = "model.layers.1.self_attn.q_proj.weight", "model.layers.0.mlp.down_proj.weight"


def llama(**changes):
    return random_model(transformers.LlamaConfig(**SHARED | changes))


def inputs_of(model, layer):
    seen = []
    with model.get_submodule(layer).register_forward_pre_hook(lambda _, args: seen.append(args)):
        for ids in TEXT:
            model(ids[None])
    return seen


def mean_squares(model, weight):
    inputs = [args[0].flatten(0, -2) for args in inputs_of(model, weight.removesuffix(".weight"))]
    return torch.cat(inputs).square().mean(0)


def written(model, path):
    """Returns the file's tensors as the gguf package reads them."""
    calibrate(model, TEXT).save(path)
    return {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def write_imatrix(path, tensors):
    writer = gguf.GGUFWriter(path, "none")
    for name, values in tensors.items():
        writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_the_file_is_llama_cpps(tmp_path):
    model = llama()
    tensors, fields = written(model, tmp_path / "i.gguf"), gguf.GGUFReader(tmp_path / "i.gguf").fields
    assert len(tensors) == 2 * (2 * 7 + 1)
    for name, weight in {"blk.1.attn_q": QUERY, "blk.0.ffn_down": DOWN, "output": "lm_head.weight"}.items():
        assert tensors[f"{name}.weight.counts"].tolist() == [[64]]
        torch.testing.assert_close(tensors[f"{name}.weight.in_sum2"][0] / 64, mean_squares(model, weight))
    keys = "general.type", "imatrix.chunk_count", "imatrix.chunk_size", "imatrix.datasets"
    assert [fields[key].contents() for key in keys] == ["imatrix", 3, 40, ["calibration"]]


def test_every_way_of_quantizing_takes_it(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path)
    expected = gllm_ext.quantize(model.get_parameter(DOWN), "q4_0", importance=mean_squares(model, DOWN)).dequantize()
    (importance := calibrate(model, iter(TEXT))).save(tmp_path / "i.gguf")
    loaded = load_model(tmp_path, quantize="q4_0", importance=tmp_path / "i.gguf")
    assert (loaded.get_parameter(DOWN).dequantize() - expected).norm() < 0.01 * expected.norm()
    assert (
        load_model(tmp_path, quantize="q4_0").get_parameter(DOWN).dequantize() - expected
    ).norm() > 0.05 * expected.norm()
    assert_same_weights(quantize_model(model, "q4_0", importance=importance), loaded)


def test_a_model_with_a_plan_is_seen_and_left_as_it_was(tmp_path):
    llama().bfloat16().save_pretrained(tmp_path)
    model = load_model(tmp_path)
    tiers, logits = gllm_ext.explain_model(model), model(TEXT[0][None]).logits
    model.model.norm.train()
    torch.testing.assert_close(importance_by_weight(calibrate(model, TEXT), model)[DOWN], mean_squares(model, DOWN))
    assert [name for name, module in model.named_modules() if module.training] == ["model.norm"]
    assert gllm_ext.explain_model(model.eval()) == tiers
    assert torch.equal(model(TEXT[0][None]).logits, logits)


def test_any_module(tmp_path):
    layers = torch.nn.Embedding(150, 32), torch.nn.Dropout(), torch.nn.Linear(32, 64), torch.nn.Linear(64, 5)
    calibrate(model := torch.nn.Sequential(*layers), TEXT).save(tmp_path / "i")
    importance = importance_by_weight(Importance.load(tmp_path / "i"), model)
    assert importance.keys() == {"2.weight", "3.weight"}
    torch.testing.assert_close(importance["3.weight"], mean_squares(model.eval(), "3.weight"))
    with pytest.raises(ValueError, match=r"another model: no weight of this one goes with '3\.weight'"):
        quantize_model(model[:3], "q4_0", importance=tmp_path / "i")


@pytest.mark.parametrize("is_packed", [False, True], ids=["floats", "packed"])
def test_each_expert_has_its_own_statistics(is_packed, tmp_path):
    model = model_of("qwen2moe")
    experts, calls = model.model.layers[0].mlp.experts, inputs_of(model, "model.layers.0.mlp.experts")
    x, ids = (torch.cat([args[index] for args in calls]) for index in (0, 1))
    tensors = written(quantize_model(copy.deepcopy(model), "f32") if is_packed else model, tmp_path / "i.gguf")
    for expert in range(5):
        own = x[(ids == expert).any(1)]
        gate, up = (own @ experts.gate_up_proj[expert].T).chunk(2, 1)
        for name, inputs in {"gate": own, "up": own, "down": torch.nn.functional.silu(gate) * up}.items():
            assert tensors[f"blk.0.ffn_{name}_exps.weight.counts"][expert] == len(own) > 0
            sums = tensors[f"blk.0.ffn_{name}_exps.weight.in_sum2"][expert]
            torch.testing.assert_close(sums, inputs.square().sum(0), rtol=1e-3, atol=1e-4)


def test_an_expert_that_no_token_reached_gets_a_typical_importance(tmp_path):
    model = model_of("qwen2moe")
    tensors = written(model, tmp_path / "i.gguf")
    for name in tensors:
        if "_exps" in name:
            tensors[name][2] = 0
    importance = importance_by_weight(Importance.load(write_imatrix(tmp_path / "j.gguf", tensors)), model)
    sums, counts = (tensors[f"blk.1.ffn_up_exps.weight.{kind}"] for kind in ("in_sum2", "counts"))
    torch.testing.assert_close(importance["model.layers.1.mlp.experts.up_proj"][2], sums.sum(0) / counts.sum())
    [value] = importance["model.layers.1.mlp.experts.down_proj"][2].unique()
    assert value > 0


@pytest.mark.parametrize("name", SPECS)
def test_every_family_names_its_entries_as_its_file_does(name, tmp_path):
    model = model_of(name)
    tensors = written(model, tmp_path / "i.gguf")
    shapes = {each.name: each.data.shape for each in gguf.GGUFReader(saved(model, tmp_path / "m.gguf")).tensors}
    for key, shape in shapes.items():
        if len(shape) > 1 and (f"{key}.in_sum2" in tensors or MATRICES.search(key)):
            assert tensors[f"{key}.in_sum2"].shape == (np.prod(shape[:-2]), shape[-1]), key

    # The file's model has the same inputs, though its parameters may be split or ordered in another way.
    loaded = load_model(tmp_path / "m.gguf")
    ours, theirs = (
        importance_by_weight(each, loaded) for each in (calibrate(loaded, TEXT), Importance.load(tmp_path / "i.gguf"))
    )
    assert len(ours) > 8
    torch.testing.assert_close(theirs, ours, rtol=5e-3, atol=1e-6)


def test_columns_are_in_the_files_order(tmp_path):
    model, name = model_of("qwen35"), "model.layers.0.linear_attn.out_proj.weight"
    sums, weight = written(model, tmp_path / "i.gguf")["blk.0.ssm_out.weight.in_sum2"][0], model.get_parameter(name)
    stored = gllm_ext.load_gguf(saved(model, tmp_path / "m.gguf")).tensors["blk.0.ssm_out.weight"]
    order = (stored[0, :, None] == weight[0]).int().argmax(1)
    assert order.tolist() != sorted(order.tolist())
    torch.testing.assert_close(sums / 64, mean_squares(model, name)[order])
    torch.testing.assert_close(
        importance_by_weight(Importance.load(tmp_path / "i.gguf"), model)[name], mean_squares(model, name)
    )


@pytest.mark.parametrize("has_trailer", [False, True])
def test_the_older_format(has_trailer, tmp_path):
    model = model_of("qwen2moe")
    tensors = written(model, tmp_path / "i.gguf")
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    means = {name: tensors[f"{name}.in_sum2"] / tensors[f"{name}.counts"].clamp(min=1) for name in names}
    data = struct.pack("<i", len(means))
    for name, values in means.items():
        data += (
            struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 7, values.numel())
            + (7 * values).numpy().tobytes()
        )
    (tmp_path / "i.dat").write_bytes(data + (struct.pack("<ii4s", 7, 4, b"text") if has_trailer else b""))
    importance = importance_by_weight(Importance.load(tmp_path / "i.dat"), model)
    torch.testing.assert_close(importance[QUERY], means["blk.1.attn_q.weight"][0])
    experts = importance["model.layers.2.mlp.experts.up_proj"]
    torch.testing.assert_close(experts, means["blk.2.ffn_up_exps.weight"], rtol=0.02, atol=0.01)

    for length in (0, 3, 9, len(data) - 1):
        (tmp_path / "cut.dat").write_bytes(data[:length])
        with pytest.raises(gllm_ext.FormatError, match=r"cut\.dat is not an importance matrix"):
            Importance.load(tmp_path / "cut.dat")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 64}, r"its 'blk.0.ffn_down.weight' has \[1, 64\] values"),
        ({"num_hidden_layers": 3}, "it has 3 layers, but this one has 2"),
        ({"num_hidden_layers": 1}, "it has nothing for layer 1"),
    ],
)
def test_another_models_imatrix_is_refused(changes, cause, tmp_path):
    calibrate(llama(**changes), TEXT).save(tmp_path / "other.gguf")
    with pytest.raises(ValueError, match=f"other.gguf was made for another model: {cause}"):
        quantize_model(model := llama(), "q4_0", importance=tmp_path / "other.gguf")
    assert not any(isinstance(weight, gllm_ext.QuantizedTensor) for weight in model.parameters())


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"a.weight": [[1]]}, "is not an importance matrix"),
        ({"a.in_sum2": [[1]]}, "needs both sums and counts"),
        ({"a.in_sum2": [[1, 2, 3]], "a.counts": [[1], [1]]}, "3 sums for 2 matrices"),
        ({"a.in_sum2": [[1, np.nan]], "a.counts": [[1]]}, "NaN"),
        ({"a.in_sum2": [[1, 1]], "a.counts": [[-1]]}, "negative"),
    ],
)
def test_a_damaged_file_is_refused(tensors, cause, tmp_path):
    with pytest.raises(gllm_ext.FormatError, match=cause):
        Importance.load(write_imatrix(tmp_path / "i.gguf", tensors))


@pytest.mark.parametrize(
    ("token_ids", "error", "cause"),
    [
        ([], ValueError, "is empty"),
        ([torch.zeros(0, dtype=torch.int64)], ValueError, "is empty"),
        (TEXT[0], TypeError, r"1-D tensors .* of shape \[\]"),
        ("some text", TypeError, "not str"),
        ([torch.tensor([3, 512])], ValueError, "holds 512, but the model has 512 tokens"),
    ],
)
def test_wrong_tokens_are_named(token_ids, error, cause):
    with pytest.raises(error, match=cause):
        calibrate(llama(), token_ids)


def test_a_model_that_overflows_is_named_and_keeps_no_hook():
    model = llama()
    model.model.layers[1].input_layernorm.weight[3] = torch.inf
    with pytest.raises(ValueError, match=f"{QUERY} hold NaN or infinity"):
        calibrate(model, TEXT)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_saving_replaces_only_our_own_imatrix(tmp_path):
    importance = calibrate(model := llama(), TEXT)
    for _ in range(2):
        importance.save(tmp_path / "i.gguf")
    (tmp_path / "notes").write_text("mine")
    for path in (tmp_path / "notes", saved(model, tmp_path / "m.gguf")):
        before = path.read_bytes()
        with pytest.raises(FileExistsError):
            importance.save(path)
        assert path.read_bytes() == before
    with pytest.raises(FileExistsError, match="is an importance matrix"):
        saved(model, tmp_path / "i.gguf")
    importance.save(tmp_path / "notes", overwrite=True)
    assert (tmp_path / "notes").read_bytes() == (tmp_path / "i.gguf").read_bytes()


def test_requantizing_must_be_asked_for(tmp_path):
    path = saved(model := quantize_model(llama(), "q8_0"), tmp_path / "m.gguf")
    expected = gllm_ext.quantize(model.get_parameter(QUERY).dequantize(), "q4_1").to_blocks()
    with pytest.raises(ValueError, match=r"already quantized.*requantize"):
        load_model(path, quantize="q4_1")
    assert quantize_model(model, "q4_1").get_parameter(QUERY).format == "q8_0"
    loaded = load_model(path, quantize="q4_1", requantize=True)
    assert torch.equal(loaded.get_parameter(QUERY).to_blocks(), expected)
    assert_same_weights(quantize_model(model, "q4_1", requantize=True), loaded)
