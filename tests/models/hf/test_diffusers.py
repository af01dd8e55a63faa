"""diffusers' models on packed weights, against its float models with the values that the gguf package gives."""

import functools
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.models.transformers import transformer_flux

from gllm_ext import GllmConfig, QuantizedTensor, nn, quantize_model
from support.architectures import rounded
from support.diffusion_models import (
    MODELS,
    dequantized_model,
    float_model,
    folder_of,
    from_gguf,
    inputs_of,
    output_of,
    pipeline_of,
)
from support.small_models import run_example

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
LOADERS = {
    "afterwards": lambda name, **options: quantize_model(from_gguf(name, **options), None, precision="exact"),
    "while loading": lambda name, **options: from_gguf(name, GllmConfig(None, precision="exact"), **options),
}


def formats_of(model):
    return {name: weight.format for name, weight in model.named_parameters() if isinstance(weight, QuantizedTensor)}


def rounded_like(model, name):
    twin = float_model(name)
    for key in formats_of(model):
        twin.get_parameter(key).copy_(rounded(twin.get_parameter(key)))
    return twin


def latents_of(pipeline):
    _, prompt, pooled, *_ = inputs_of("flux")
    options = {"height": 64, "width": 48, "num_inference_steps": 2, "output_type": "latent"}
    generator = torch.Generator().manual_seed(2)
    return pipeline(prompt_embeds=prompt, pooled_prompt_embeds=pooled, generator=generator, **options).images


@pytest.mark.parametrize("how", LOADERS)
@pytest.mark.parametrize("name", MODELS)
def test_a_gguf_model_keeps_its_blocks_and_is_saved_with_them(name, how, tmp_path):
    model, reference = LOADERS[how](name), dequantized_model(name)
    if (name, how) == ("wan", "afterwards"):  # diffusers' loader has dequantized these already, and rounds to f16.
        reference.condition_embedder.time_embedder = from_gguf(name).condition_embedder.time_embedder
    expected = output_of(reference, name)
    theirs = {key: each for key, each in from_gguf(name).named_parameters() if hasattr(each, "quant_type")}
    assert formats_of(model) == {key: weight.quant_type.name.lower() for key, weight in theirs.items()}
    assert all(model.get_parameter(key).to_blocks().equal(weight.as_tensor()) for key, weight in theirs.items())
    assert model.get_memory_footprint() < 0.7 * float_model(name).get_memory_footprint()
    assert_close(output_of(model, name), expected)
    assert_close(output_of(pickle.loads(pickle.dumps(model)), name), expected)

    model.save_pretrained(tmp_path, max_shard_size="10GB" if how == "afterwards" else "50KB")
    loaded = type(model).from_pretrained(tmp_path)
    assert formats_of(loaded) == {key: format for key, format in formats_of(model).items() if format != "bf16"}
    assert_close(output_of(loaded, name), expected)

    loaded.dequantize().save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in (tmp_path / "floats/config.json").read_text()
    assert_close(output_of(type(model).from_pretrained(tmp_path / "floats"), name), expected)


@pytest.mark.parametrize("how", LOADERS)
@pytest.mark.parametrize("name", MODELS)
def test_bf16_is_as_near_to_the_float_model_as_diffusers_own_path(name, how):
    model, theirs = LOADERS[how](name, dtype=torch.bfloat16), from_gguf(name, dtype=torch.bfloat16)
    result, peer = (output_of(each, name, torch.bfloat16) for each in (model, theirs))
    assert model.dtype == result.dtype == torch.bfloat16
    expected = dequantized_model(name)(*(x.float() for x in inputs_of(name, torch.bfloat16))).sample
    assert (result - expected).norm() < 1.5 * (peer - expected).norm()


@pytest.mark.parametrize("loader", ["from_pretrained", "from_single_file"])
@pytest.mark.parametrize("name", MODELS)
def test_floats_are_quantized_as_they_load(name, loader, tmp_path):
    kind, folder = MODELS[name][0], folder_of(name)
    config = GllmConfig("q8_0", skip="proj_out", precision="exact")
    if loader == "from_pretrained":
        model = kind.from_pretrained(folder, quantization_config=config)
    else:
        file = str(folder / "diffusion_pytorch_model.safetensors")
        model = kind.from_single_file(file, config=str(folder), quantization_config=config)
    linears = [key for key, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    kept = ("proj_out", "time_embedder")  # Wan wants the last in f32.
    assert formats_of(model) == {f"{key}.weight": "q8_0" for key in linears if not any(part in key for part in kept)}
    expected = output_of(rounded_like(model, name), name)
    assert_close(output_of(model, name), expected)
    model.save_pretrained(tmp_path)
    assert_close(output_of(kind.from_pretrained(tmp_path), name), expected)


def test_a_format_that_does_not_divide_the_rows_warns_and_auto_chooses():
    kind, folder = MODELS["flux"][0], folder_of("flux")
    with pytest.warns(UserWarning, match="q4_k needs rows of a multiple of 256"):
        model = kind.from_pretrained(folder, quantization_config=GllmConfig("q4_k"))
    assert formats_of(model)["transformer_blocks.0.ff.net.2.weight"] == "q4_k"
    model = kind.from_pretrained(folder, quantization_config=GllmConfig("auto", max_error=0.02))
    for key in formats_of(model):
        floats = float_model("flux").get_parameter(key)
        assert (model.get_parameter(key).dequantize() - floats).norm() <= 0.02 * floats.norm()
    assert formats_of(model)


@pytest.mark.parametrize("by", ["mapping", "backend"])
def test_a_pipeline_quantizes_its_transformer_and_its_text_encoder(by, tmp_path):
    encoder = transformers.T5EncoderModel(transformers.T5Config(vocab_size=64, d_model=32, num_layers=1, num_heads=32))
    pipeline_of(float_model("flux"), text_encoder_2=encoder).save_pretrained(tmp_path / "floats")
    parts, settings = ["transformer", "text_encoder_2"], {"format": "q8_0", "precision": "exact"}
    options = {"quant_mapping": dict.fromkeys(parts, GllmConfig(**settings))}
    if by == "backend":
        options = {"quant_backend": "gllm_ext", "quant_kwargs": settings, "components_to_quantize": parts}
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "tokenizer_2"))
    config = diffusers.PipelineQuantizationConfig(**options)
    pipeline = diffusers.FluxPipeline.from_pretrained(tmp_path / "floats", quantization_config=config, **absent)
    expected = latents_of(pipeline_of(rounded_like(pipeline.transformer, "flux")))
    pipeline.save_pretrained(tmp_path / "packed")
    for each in (pipeline, diffusers.FluxPipeline.from_pretrained(tmp_path / "packed", **absent)):
        assert {*formats_of(each.transformer).values()} == {*formats_of(each.text_encoder_2).values()} == {"q8_0"}
        assert_close(latents_of(each.to("cpu")), expected)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_pipeline_loads_a_lora_before_or_after(is_first):
    donor = float_model("flux")
    donor.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "add_k_proj", "proj_mlp"], init_lora_weights=False))
    lora = {f"transformer.{key}": value for key, value in peft.get_peft_model_state_dict(donor).items()}
    pipeline, reference = pipeline_of(from_gguf("flux")), pipeline_of(dequantized_model("flux"))
    plain = latents_of(reference)
    reference.load_lora_weights(dict(lora))
    steps = [
        lambda: quantize_model(pipeline.transformer, None, precision="exact"),
        lambda: pipeline.load_lora_weights(dict(lora)),
    ]
    for step in steps[:: -1 if is_first else 1]:
        step()
    assert type(pipeline.transformer.transformer_blocks[0].attn.to_q.base_layer) is nn.Linear
    assert_close(latents_of(pipeline), latents_of(reference))
    assert (latents_of(reference) - plain).abs().max() > 0.01
    pipeline.unload_lora_weights()
    assert_close(latents_of(pipeline), plain)


@pytest.mark.parametrize("change", ["none", "a hook on a norm", "a mask", "a back end", "other tables", "gradients"])
def test_flux_attention_takes_our_kernels_unless_that_would_ignore_something(change, monkeypatch):
    model, reference = LOADERS["afterwards"]("flux"), dequantized_model("flux")
    options, stock, calls = {}, transformer_flux.apply_rotary_emb, []
    for each in (model, reference):
        if change == "a hook on a norm":
            each.transformer_blocks[0].attn.norm_added_k.register_forward_hook(lambda _, __, output: 2 * output)
        elif change == "a mask":
            options = {"joint_attention_kwargs": {"attention_mask": (torch.arange(17) % 3 > 0).expand(2, 1, 17, 17)}}
        elif change == "a back end":
            for processor in each.attn_processors.values():  # The model's own method would also set the global one.
                processor._attention_backend = "_native_math"
        elif change == "other tables":
            each.pos_embed.register_forward_hook(lambda _, __, tables: [table.roll(1, -1) for table in tables])
    expected = reference(*inputs_of("flux"), **options).sample
    monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda *a, **k: calls.append(1) or stock(*a, **k))
    with torch.set_grad_enabled(change == "gradients"):
        assert_close(model(*inputs_of("flux"), **options).sample, expected)
    assert len(calls) == {"none": 0, "a hook on a norm": 2}.get(change, 4)


@pytest.mark.parametrize("change", ["none", "a hook on the MLP", "a cache of blocks"])
def test_flux_takes_a_long_sequence_in_chunks_unless_a_hook_would_see_them(change):
    _, prompt, pooled, steps, _, text_ids = inputs_of("flux")
    inputs = torch.randn(2, 450, 32), prompt, pooled, steps, torch.rand(450, 3) * 20, text_ids
    results = []
    for model in (LOADERS["afterwards"]("flux"), dequantized_model("flux")):
        if change == "a hook on the MLP":
            model.single_transformer_blocks[0].proj_mlp.register_forward_hook(lambda _, __, output: output.flip(1))
        elif change == "a cache of blocks":
            model.enable_cache(diffusers.FirstBlockCacheConfig())
        with torch.no_grad(), model.cache_context("prompt"):
            results.append([model(*inputs).sample for _ in range(2)])
    assert_close(*results)


def test_a_control_lora_widens_a_packed_layer():
    lora = {"lora_A": 0.1 * torch.randn(4, 64), "lora_B": torch.randn(64, 4)}
    latents, *others = inputs_of("flux")
    results = []
    for model in (LOADERS["afterwards"]("flux"), dequantized_model("flux")):
        pipeline_of(model).load_lora_weights({f"transformer.x_embedder.{key}.weight": lora[key] for key in lora})
        results.append(model(torch.cat([latents, latents.flip(1)], -1), *others).sample)
    assert_close(*results)


def test_skipped_layers_stay_with_diffusers_and_cannot_be_saved(tmp_path):
    model = quantize_model(from_gguf("flux"), None, skip="x_embedder")
    assert type(model.x_embedder).__name__ == "GGUFLinear"
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path)
    assert type(quantize_model(model, None).x_embedder) is nn.Linear


def test_faults():
    kind, folder = MODELS["flux"][0], folder_of("flux")
    with pytest.raises(ValueError, match="needs a format, not None"):
        quantize_model(float_model("flux"), None)
    with pytest.raises(ValueError, match="needs a format, not None"):
        kind.from_pretrained(folder, quantization_config=GllmConfig(None))
    with pytest.raises(ValueError, match="is already quantized"):
        from_gguf("flux", GllmConfig("q4_0"))
    with pytest.raises(ValueError, match="on one device"):
        kind.from_pretrained(folder, quantization_config=GllmConfig("q8_0"), device_map="balanced")
    with pytest.raises(ValueError, match=r"has shape \[64, 32\], but the configuration implies \[64, 64\]"):
        from_gguf("flux", GllmConfig(None), joint_attention_dim=64)

    model = from_gguf("flux")
    with pytest.raises(TypeError, match="of a pipeline, pass a model"):
        quantize_model(pipeline_of(model), None)
    with pytest.raises(ValueError, match="matches no module"):
        quantize_model(model, None, skip="nothing")
    offloaded = from_gguf("flux")
    offloaded.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    with pytest.raises(ValueError, match="call quantize_model first"):
        quantize_model(offloaded, None)
    assert formats_of(model) == formats_of(offloaded) == {}


@pytest.mark.slow
def test_importing_gllm_ext_is_enough_to_load_a_saved_model(tmp_path):
    quantize_model(float_model("wan"), "q8_0").save_pretrained(tmp_path)
    code = f"""if True:
        import sys, gllm_ext
        assert sys.modules.keys().isdisjoint(("diffusers", "transformers", "gguf"))
        from diffusers import WanTransformer3DModel
        assert WanTransformer3DModel.from_pretrained({str(tmp_path)!r}).proj_out.weight.format == "q8_0"
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)


def test_the_example():
    example = run_example("diffusers_gguf.py")
    assert type(example["model"].blocks[0].attn1.to_q) is nn.Linear
    # Q8_0 and activations in int8 each cost a matmul about 0.5%.
    assert (example["result"] - example["expected"]).norm() < 0.02 * example["expected"].norm()


def test_the_benchmark_runs_and_its_two_sides_agree(monkeypatch, capsys):
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[3] / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["", "--heads", "2", "--pixels", "64", "--repeats", "1", "--dtype", "f32"])
    runpy.run_path(str(folder / "diffusion.py"), run_name="__main__")
    differences = [float(line.split()[-2][:-1]) for line in capsys.readouterr().out.splitlines() if "%" in line]
    assert len(differences) == 4
    assert max(differences) < 2
