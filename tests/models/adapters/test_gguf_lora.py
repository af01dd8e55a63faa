"""GGUF LoRAs, against llama.cpp's converter and the float model with the same adapter."""

import sys

import gguf
import pytest
import torch

import gllm_ext
from gllm_ext import FormatError
from support import families
from support.adapters import ADAPTERS, logits_of, with_lora
from support.gguf_files import rewrite_gguf
from support.llama_cpp import _run, source_tree
from support.small_models import config, float_twin, gguf_file, load
from support.tiny_models import random_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
UNTIED = {"tie_word_embeddings": False}
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def tensors_of(path):
    return {each.name: torch.from_numpy(each.data.copy()) for each in gguf.GGUFReader(path).tensors}


@pytest.mark.network
def test_llama_cpps_converter_writes_the_same_file(tmp_path):
    model = gllm_ext.load_model(gguf_file(**UNTIED), precision="exact")
    model = with_lora(model, [*LINEAR, "embed_tokens", "lm_head"], lora_alpha=6)
    model.save_pretrained(tmp_path / "peft")
    gllm_ext.save_model(model, tmp_path / "ours.gguf")
    options = ["--base", gguf_file(**UNTIED).with_suffix(""), "--outfile", tmp_path / "theirs.gguf", "--outtype", "f32"]
    _run([sys.executable, "convert_lora_to_gguf.py", tmp_path / "peft", *options], cwd=source_tree())

    torch.testing.assert_close(tensors_of(tmp_path / "ours.gguf"), tensors_of(tmp_path / "theirs.gguf"))
    ours, theirs = (gllm_ext.load_gguf(tmp_path / f"{name}.gguf").metadata for name in ("ours", "theirs"))
    for key in ("general.architecture", "general.type", "adapter.type", "adapter.lora.alpha"):
        assert ours[key] == theirs[key]
    again = gllm_ext.load_model(gguf_file(**UNTIED), precision="exact", adapter=tmp_path / "theirs.gguf")
    torch.testing.assert_close(logits_of(again), logits_of(model), rtol=1e-4, atol=1e-4)


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("qwen35", "f32"),
        ("qwen35moe", "joined"),
        ("qwen3next", "f32"),
        ("gpt-oss", "f32"),
        ("gemma4", "joined"),
        ("glm4moe", "f32"),
    ],
)
def test_the_file_holds_what_merging_adds_to_the_converters_tensors(tmp_path, name, variant):
    """These families reorder rows and columns, cut matrices apart, join them, and transpose their experts."""
    source = families.converted(name, variant)
    has_experts = name in ("qwen35moe", "gpt-oss", "glm4moe")
    options = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]} if has_experts else {}
    options |= {"rank_pattern": {"v_proj": 2}, "use_rslora": True}
    model = with_lora(gllm_ext.load_model(source, precision="exact"), **options)
    gllm_ext.save_model(model, path := tmp_path / "adapter.gguf")
    families.assert_same_logits(gllm_ext.load_model(source, precision="exact", adapter=path), model.eval())

    lora, alpha, before = tensors_of(path), gllm_ext.load_gguf(path).metadata["adapter.lora.alpha"], tensors_of(source)
    for key in [key.removesuffix(".lora_a") for key in lora if key.endswith("_a")]:
        a, b = lora[f"{key}.lora_a"], lora[f"{key}.lora_b"]
        before[key] = before[key] + (alpha / b.shape[-1] * b @ a).view(before[key].shape)
    rewrite_gguf(
        source, merged := tmp_path / "merged.gguf", tensors={key: each.numpy() for key, each in before.items()}
    )
    families.assert_same_logits(gllm_ext.load_model(merged, precision="exact"), model)


@pytest.mark.parametrize("name", ["LoRA", "experts"])
def test_an_adapter_of_the_float_model_fits_the_packed_one(tmp_path, name):
    kind, targets, _ = ADAPTERS[name]
    gllm_ext.save_model(theirs := with_lora(float_twin(load(kind)), targets), tmp_path / "adapter.gguf")
    ours = load(kind, adapter=tmp_path / "adapter.gguf")
    torch.testing.assert_close(logits_of(ours), logits_of(theirs), rtol=1e-4, atol=1e-4)
    assert not any(weight.requires_grad for weight in ours.parameters())
    assert kind == "mixtral" or gllm_ext.explain_model(ours).endswith("plan")


@pytest.mark.parametrize(
    ("name", "cause"), [("DoRA", "also trains"), ("tokens", "also trains"), ("embeddings", "is tied")]
)
def test_what_the_file_cannot_hold_is_refused(tmp_path, name, cause):
    kind, targets, options = ADAPTERS[name]
    with pytest.raises(ValueError, match=f"{cause}.*merge_and_unload"):
        gllm_ext.save_model(with_lora(load(kind), targets, **options), tmp_path / "adapter.gguf")
    assert not list(tmp_path.iterdir())


def test_an_adapter_and_a_model_do_not_replace_each_other(tmp_path):
    gllm_ext.save_model(load(), tmp_path / "model.gguf")
    gllm_ext.save_model(with_lora(load()), tmp_path / "adapter.gguf")
    with pytest.raises(FileExistsError, match="is a model"):
        gllm_ext.save_model(with_lora(load()), tmp_path / "model.gguf")
    with pytest.raises(FileExistsError, match="is an adapter"):
        gllm_ext.save_model(load(), tmp_path / "adapter.gguf")
    with pytest.raises(ValueError, match="has an adapter"):
        gllm_ext.save_model(with_lora(load()), tmp_path / "folder")


def test_a_file_that_does_not_fit_is_refused(tmp_path):
    def refused(cause, path):
        with pytest.raises(FormatError, match=cause):
            load(adapter=path)

    refused("no LoRA adapter", gguf_file())
    for cause, settings in {
        "no weight that takes": {"num_hidden_layers": 2},
        "another model": {"hidden_size": 64},
    }.items():
        gllm_ext.save_model(with_lora(random_model(config(**settings))), path := tmp_path / "other.gguf")
        refused(cause, path)
    gllm_ext.save_model(with_lora(load()), path)
    a, changed = "blk.0.attn_q.weight.lora_a", tmp_path / "changed.gguf"
    refused("architecture 'qwen2'", rewrite_gguf(path, changed, metadata={"general.architecture": "qwen2"}))
    refused("not one of a pair", rewrite_gguf(path, changed, tensors={a: None}))
    refused("disagree", rewrite_gguf(path, changed, tensors={a: tensors_of(path)[a][:3].numpy()}))
    refused("NaN", rewrite_gguf(path, changed, tensors={a: (tensors_of(path)[a] * torch.nan).numpy()}))
