"""PEFT's adapters on packed GGUF models, against the same adapters on transformers' float models."""

import itertools

import peft
import pytest
import torch

import gllm_ext
from support.adapters import ADAPTERS, IDS, with_lora
from support.small_models import config, float_twin, gguf_file, load, run_example
from support.tiny_models import random_model

SAVED_MODULES = "llama", ["v_proj"], {"modules_to_save": ["lm_head", "embed_tokens"]}


def gradients(model):
    model(IDS, labels=IDS).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(
    ("kind", "targets", "options"), [*ADAPTERS.values(), ("mixtral", ["v_proj"], {}), SAVED_MODULES]
)
def test_gradients_are_those_of_the_float_model(kind, targets, options, is_training):
    model = load(kind)
    theirs = gradients(with_lora(float_twin(model), targets, **options))
    assert theirs and all(gradient.any() for gradient in theirs.values())
    ours = gradients(with_lora(model, targets, **options).train(is_training))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_activation_checkpointing():
    (model := load()).gradient_checkpointing_enable()
    model = with_lora(model).train()
    assert model.is_gradient_checkpointing
    torch.testing.assert_close(gradients(model), gradients(with_lora(load())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss_falls_and_the_packed_weights_stay(dtype):
    model = load(dtype=dtype, precision="auto")
    before = {weight: weight.to_blocks() for weight in model.parameters() if weight.dim() == 2}
    model = with_lora(model).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(20):
        optimizer.zero_grad()
        (loss := model(IDS, labels=IDS).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert all(torch.equal(weight.to_blocks(), blocks) for weight, blocks in before.items())


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.slow
def test_a_training_step_never_holds_an_expanded_weight(is_compiled):
    model = gllm_ext.load_model(gguf_file(hidden_size=512, intermediate_size=1024, vocab_size=512))
    packed, ids = sum(parameter.nbytes for parameter in model.parameters()), IDS[:1, :4]
    model = with_lora(model, ["q_proj", "v_proj"]).train()
    if is_compiled:
        model = torch.compile(model, fullgraph=True, backend="aot_eager_decomp_partition")
        model(ids, labels=ids).loss.backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        model(ids, labels=ids).loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert 0 < peak < packed / 3  # The floats of the smallest matrix are more than that.


@pytest.mark.parametrize("loader", ["peft", "transformers"])
def test_a_saved_adapter_is_applied_by_the_plan(tmp_path, loader):
    model = load()
    plain, reference = model(IDS).logits, with_lora(float_twin(model)).eval()
    with_lora(load()).save_pretrained(tmp_path)
    if loader == "peft":
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    else:
        model.load_adapter(tmp_path)
    with torch.no_grad():
        expected = reference(IDS).logits
        assert (expected - plain).abs().max() > 0.5
        torch.testing.assert_close(model(IDS).logits, expected, rtol=1e-4, atol=1e-4)
        tokens = [each.generate(IDS[:1], max_new_tokens=4, do_sample=False) for each in (model, reference)]
        assert torch.equal(*tokens)
        if loader == "peft":
            assert torch.equal(model.unload()(IDS).logits, plain)


def test_a_hook_on_an_adapted_layer_sees_the_base_layers_own_result():
    model, seen = with_lora(load()).train(), []
    base = model.model.model.layers[0].mlp.up_proj.base_layer
    base.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs, output]))
    model(IDS)
    torch.testing.assert_close(seen[1], seen[0] @ base.weight.dequantize().T)


def test_training_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        ours = gradients(with_lora(load()).train())
    for name, gradient in gradients(with_lora(float_twin(load()))).items():
        assert (ours[name] - gradient).norm() < 0.1 * gradient.norm()


def test_quantizing_an_adapted_model_leaves_the_adapters_trainable():
    model = with_lora(random_model(config()))
    names = gradients(model).keys()
    gllm_ext.quantize_model(model, "q8_0")
    assert model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight.format == "q8_0"
    assert gradients(model).keys() == names


def test_the_example():
    result = run_example("train_lora.py", gguf_file())
    assert result["losses"][-1] < result["losses"][0] - 0.5
    assert result["reloaded_loss"] < result["losses"][-1]
