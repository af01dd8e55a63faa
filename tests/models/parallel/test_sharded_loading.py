"""Compares each rank's shard and results with transformers' model or one process's."""

import json

import gguf
import numpy as np
import pytest
import torch
from checkpoints.test_quantized_checkpoints import CASES, GPTQ, fp8
from safetensors.torch import load_file, save_file

import gllm_ext
from gllm_ext import load_model, save_model
from support import on_ranks
from support.gguf_files import rewrite_gguf
from support.on_ranks import IDS, observe
from support.parts import awq_layer, gptq_layer
from support.tiny_models import GEMMA, SPECS

# They warn of formats that do not fit, and of no tokenizer.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DOWN, OUTPUT = "model.layers.0.mlp.down_proj.weight", "model.layers.0.self_attn.o_proj.weight"
SMOLLM = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 64}
MODELS = {
    "llama-biases": SPECS["llama-biases"],
    "mistral": SPECS["mistral"],
    "qwen2": SPECS["qwen2"],
    "qwen3": SPECS["qwen3"],
    "gemma2": SPECS["gemma2"],
    "gemma3": ("gemma3_text", GEMMA | {"num_key_value_heads": 1, "num_hidden_layers": 2}),
    "phi3": ("phi3", {"sliding_window": 8}),
    "mixtral": ("mixtral", EXPERTS | {"num_local_experts": 3}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 3, "moe_intermediate_size": 768, "norm_topk_prob": True}),
}


def assert_logits(shards, expected):
    for shard in shards:
        assert torch.equal(shard.logits, shards[0].logits)
        torch.testing.assert_close(shard.logits, expected, rtol=1e-4, atol=1e-4)


def compare(team, source, ranks=2, **options):
    """The shards make up one process's weights bit for bit. Returns the dimension along which each is sharded."""
    whole = observe(None, source, precision="exact", **options)
    shards = team.run(observe, source, precision="exact", ranks=ranks, **options)
    assert_logits(shards, whole.logits)
    dims = {}
    for name, weight in whole.weights.items():
        pieces = [shard.weights[name] for shard in shards]
        assert {shard.formats[name] for shard in shards} == {whole.formats[name]}
        if weight.dim() > 1 and not name.endswith(("qkv_proj.weight", "gate_up_proj.weight", "gate.weight")):
            dims[name] = -1 if pieces[0].shape[-2] == weight.shape[-2] else -2
            assert torch.equal(torch.cat(pieces, dims[name]), weight), name
    assert max(shard.nbytes for shard in shards) < 1.13 * whole.nbytes / ranks
    return dims


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_gives_the_logits_of_transformers(team, saved, name):
    original, folder = saved(MODELS[name][0], **MODELS[name][1])
    assert_logits(team.run(observe, folder, precision="exact"), original(IDS).logits)


@pytest.mark.parametrize(
    ("model_type", "heads", "num_kv_heads", "ranks", "held"),
    [
        ("llama", 8, 4, 1, [4]),
        ("llama", 8, 4, 3, [2, 1, 1]),
        ("llama", 8, 2, 3, [1, 1, 1]),
        ("phi3", 8, 1, 3, [1, 1, 1]),
        ("phi3", 8, 8, 3, [3, 3, 2]),
        ("llama", 4, 2, 4, [1, 1, 1, 1]),
    ],
)
def test_uneven_and_repeated_kv_heads(team, saved, model_type, heads, num_kv_heads, ranks, held):
    original, folder = saved(model_type, num_attention_heads=heads, num_key_value_heads=num_kv_heads)
    shards = team.run(observe, folder, ranks=ranks)
    assert_logits(shards, original(IDS).logits)
    assert [shard.keys.shape[1] for shard in shards] == held


@pytest.mark.parametrize(("format", "ranks", "dim"), [("q4_k_m", 2, -1), ("int4", 2, -2), ("q8_0", 3, -1)])
def test_the_shapes_of_smollm(team, saved, format, ranks, dim):
    dims = compare(team, saved(**SMOLLM, tie_word_embeddings=True)[1], ranks, quantize=format)
    assert (dims[OUTPUT], dims[DOWN]) == (dim, -1)


@pytest.mark.parametrize("format", [name for name, info in gllm_ext.formats().items() if info.writable])
def test_quantizing_gives_one_process_s_weights(team, llama, format):
    dims = compare(team, llama, quantize=format)
    assert dims[DOWN] == -1
    assert dims[OUTPUT] == (-2 if gllm_ext.formats()[format].block_size == 256 else -1)


def test_each_shard_takes_the_importance_of_its_columns(team, llama, tmp_path):
    gllm_ext.calibrate(load_model(llama), IDS).save(tmp_path / "imatrix.gguf")
    assert compare(team, llama, quantize="q4_0", importance=tmp_path / "imatrix.gguf")[DOWN] == -1


@pytest.mark.parametrize("file", ["model.gguf", "folder"])
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("llama-biases", "q4_k_m"),
        ("llama-biases", "bf16"),
        ("phi3", "q5_0"),
        ("gemma2", "q8_0"),
        ("mixtral", "q4_0"),
        ("qwen3_moe", "q4_k"),
    ],
)
def test_packed_files(team, saved, tmp_path, name, format, file):
    save_model(load_model(saved(MODELS[name][0], **MODELS[name][1])[1], quantize=format), tmp_path / file)
    compare(team, tmp_path / file)


@pytest.mark.parametrize("format", ["int4", "fp8_e4m3", "nvfp4"])
def test_experts_with_parts(team, saved, tmp_path, format):
    folder = saved("mixtral", **MODELS["mixtral"][1])[1]
    compare(team, folder, quantize=format)
    save_model(load_model(folder, quantize=format), tmp_path)
    compare(team, tmp_path)


def test_a_gguf_with_a_scale_for_a_whole_matrix(team, llama, tmp_path):
    save_model(load_model(llama, quantize="q8_0"), tmp_path / "plain.gguf")
    blocks = gllm_ext.quantize(torch.randn(256, 512), "nvfp4").to_blocks().numpy()
    tensors = {
        "blk.0.ffn_down.weight": (blocks, gguf.GGMLQuantizationType.NVFP4),
        "blk.0.ffn_down.scale": np.array([0.05], np.float32),
    }
    assert compare(team, rewrite_gguf(tmp_path / "plain.gguf", tmp_path / "scaled.gguf", tensors=tensors))[DOWN] == -1


@pytest.mark.parametrize("format", ["f16_2of4", "fp8_e4m3_2of4", "mxfp4_2of4", "nvfp4_2of4"])
def test_sparse_weights(team, saved, tmp_path, format):
    model, folder = saved()
    for name, weight in model.named_parameters():
        if "_proj" in name:
            weight.data = gllm_ext.sparse.prune(weight.data)
    model.save_pretrained(folder)
    compare(team, folder, quantize=format)
    save_model(load_model(folder, quantize=format), tmp_path)
    compare(team, tmp_path)


CHECKPOINTS = {name: case[1:] for name, case in CASES.items()} | {
    "awq-128": (CASES["awq"][1], lambda rows, columns: awq_layer(rows, columns, 128)),
    "gptq3-in-order": (GPTQ | {"desc_act": False}, lambda rows, columns: gptq_layer(rows, columns, 64, 3)),
    "fp8-rows": ({"quant_method": "fp8"}, lambda rows, columns: fp8(rows, columns, height=1)),
}


def quantized_checkpoint(saved, case, model_type="llama", **settings):
    (config, make_layer), folder = CHECKPOINTS[case], saved(model_type, **settings)[1]
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        parts = make_layer(*tensors.pop(name).shape)[0]
        tensors |= {name.removesuffix("weight") + key: part.contiguous() for key, part in parts.items()}
    (folder / "model.safetensors").unlink()  # It is mapped.
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return folder


@pytest.mark.parametrize("case", CHECKPOINTS)
@pytest.mark.network
def test_quantized_checkpoints(team, saved, case):
    dims = compare(team, quantized_checkpoint(saved, case))
    assert dims[DOWN] == dims[OUTPUT] == (-2 if case in ("gptq", "squeeze") else -1)


@pytest.mark.parametrize("case", ["awq", "gptq", "w4-zeros", "fp8-blocks", "squeeze", "modelopt"])
@pytest.mark.network
def test_joined_matrices_of_quantized_checkpoints(team, saved, case):
    """The shards' boundaries fall within FP8's blocks, and within the words of GPTQ's zeros."""
    sizes = {"hidden_size": 320, "intermediate_size": 448, "num_attention_heads": 4}
    compare(team, quantized_checkpoint(saved, case, "phi3", **sizes))


@pytest.mark.parametrize("case", ["awq-128", "fp8-blocks"])
@pytest.mark.network
def test_experts_of_quantized_checkpoints(team, saved, case):
    compare(team, quantized_checkpoint(saved, case, "mixtral", **MODELS["mixtral"][1]))


@pytest.mark.parametrize(
    ("case", "part"), [("awq", "scales"), ("awq", "qweight"), ("gptq", "scales"), ("modelopt", "weight_scale")]
)
@pytest.mark.network
def test_a_part_of_a_wrong_size_is_not_cut_to_fit(team, saved, case, part):
    folder = quantized_checkpoint(saved, case)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    name = f"model.layers.0.mlp.up_proj.{part}"
    tensors[name] = torch.cat([tensors[name]] * 2, 0 if case == "modelopt" else 1)
    save_file(tensors, folder / "model.safetensors")
    for error in team.attempt(on_ranks.load, folder):
        assert isinstance(error, gllm_ext.FormatError) and "up_proj" in str(error)


@pytest.mark.parametrize("kind", ["quantize", "gguf", "awq"])
@pytest.mark.network
def test_a_rank_reads_only_its_shard(team, saved, llama, tmp_path, kind):
    source, options = llama, {"quantize": "q4_0"} if kind == "quantize" else {}
    if kind == "gguf":
        save_model(load_model(llama, quantize="q8_0"), source := tmp_path / "model.gguf")
    elif kind == "awq":
        source = quantized_checkpoint(saved, "awq-128", hidden_size=1024, vocab_size=32)
    size = (source if kind == "gguf" else source / "model.safetensors").stat().st_size
    for count in team.run(on_ranks.count_bytes_read, source, **options):
        assert 0.45 * size < count < 0.6 * size
