"""TRL's trainers and PEFT's Auto classes, which open a model's source again by its name."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
import trl

import gllm_ext
from gllm_ext import QuantizedTensor
from support import families
from support.adapters import ADAPTERS, IDS, logits_of, with_lora
from support.small_models import float_twin, gguf_file, load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
TRAINERS = {
    "SFT": (trl.SFTTrainer, trl.SFTConfig, {"text": "the cat is called Biscuit"}),
    "DPO": (trl.DPOTrainer, trl.DPOConfig, {"prompt": "the cat is", "chosen": " Biscuit", "rejected": " a dog"}),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_needs_only_the_model_and_the_data(tmp_path, name):
    kind, settings, example = TRAINERS[name]

    def train(model, **options):
        arguments = settings(tmp_path, max_steps=3, learning_rate=3e-3, logging_steps=1, use_cpu=True, bf16=False)
        data = datasets.Dataset.from_list([example] * 4)
        transformers.set_seed(0)
        trainer = kind(
            model, args=arguments, train_dataset=data, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"), **options
        )
        trainer.train()
        return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    _, expected = train(float_twin(load()), processing_class=gllm_ext.load_tokenizer(gguf_file()))
    trainer, losses = train(load())
    assert losses == pytest.approx(expected, rel=1e-3) and losses[-1] < losses[0]

    trainer.save_model(tmp_path / "adapter")
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert again.model.lm_head.weight.format == trainer.model.model.lm_head.weight.format
    assert torch.equal(logits_of(again), logits_of(load(adapter=tmp_path / "adapter", precision="auto")))
    torch.testing.assert_close(
        logits_of(load(adapter=tmp_path / "adapter")), logits_of(trainer.model), rtol=1e-4, atol=1e-4
    )


def test_a_model_knows_its_source_and_a_saved_one_does_not_tell(tmp_path):
    model = load()
    assert (model.name_or_path, model.config.architectures) == (str(gguf_file()), ["LlamaForCausalLM"])
    gllm_ext.save_model(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert not any(gguf_file().name in path.read_text() for path in tmp_path.glob("*/*.json"))
    assert gllm_ext.load_model(tmp_path / "ours").name_or_path == str(tmp_path / "ours")
    with pytest.raises(TypeError, match="takes no 'num_labels' here"):
        transformers.AutoModelForCausalLM.from_pretrained(model.name_or_path, num_labels=3)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_moves_between_the_packed_and_the_float_model(tmp_path, name):
    kind, targets, options = ADAPTERS[name]
    (theirs := with_lora(float_twin(load(kind)), targets, **options)).save_pretrained(tmp_path / "theirs")
    ours = load(kind, adapter=tmp_path / "theirs")
    torch.testing.assert_close(logits_of(ours), logits_of(theirs), rtol=1e-4, atol=1e-4)
    assert isinstance(ours.model.model.layers[0].self_attn.o_proj.weight, QuantizedTensor)
    ours.save_pretrained(tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(float_twin(load(kind)), tmp_path / "ours")
    torch.testing.assert_close(logits_of(again), logits_of(theirs))


def test_an_adapter_of_another_model_is_refused(tmp_path):
    for settings, cause in [({"num_hidden_layers": 2}, "left-over tensors"), ({"hidden_size": 64}, "size mismatch")]:
        with_lora(gllm_ext.load_model(gguf_file(**settings))).save_pretrained(tmp_path)
        with pytest.raises(gllm_ext.FormatError, match=cause):
            load(adapter=tmp_path)
    with pytest.raises(gllm_ext.FormatError, match=r"holds no adapter_config\.json"):
        load(adapter=gguf_file().with_suffix(""))


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("change", [-7, 0, 5])
def test_resizing_keeps_the_old_rows_and_the_format(is_tied, change):
    model = gllm_ext.load_model(gguf_file(tie_word_embeddings=is_tied), precision="exact")
    old, size = copy.deepcopy(model), model.config.vocab_size
    model.resize_token_embeddings(size + change)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    for name in ("lm_head", "model.embed_tokens"):
        new, before = (each.get_submodule(name).weight for each in (model, old))
        assert len(new) == size + change and torch.equal(new.to_blocks()[:size], before.to_blocks()[: size + change])
        mean = before.dequantize().mean(0)
        assert ((new.dequantize()[size:] - mean).norm(dim=1) < 0.15 * mean.norm()).all()
    ids = IDS % (size - 7)
    torch.testing.assert_close(model(ids).logits[..., :size], old(ids).logits[..., : size + change])
    assert model.generate(torch.tensor([[size + change - 1]]), max_new_tokens=1).shape == (1, 2)


def test_added_tokens_are_trained_saved_merged_and_shipped(tmp_path):
    model, tokenizer = load(), gllm_ext.load_tokenizer(gguf_file())
    tokenizer.add_tokens([f"<new {index}>" for index in range(model.config.vocab_size + 2 - len(tokenizer))])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ids = torch.tensor([[5, len(tokenizer) - 1, len(tokenizer) - 2]])
    model = with_lora(model, ["v_proj"], trainable_token_indices=[len(tokenizer) - 1]).eval()
    model.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(load(adapter=tmp_path / "adapter")(ids).logits, model(ids).logits)

    merged = model.merge_and_unload()
    gllm_ext.save_model(merged, path := tmp_path / "merged.gguf", tokenizer=tokenizer)
    assert gllm_ext.load_tokenizer(path).encode("<new 0>") == tokenizer.encode("<new 0>")
    torch.testing.assert_close(gllm_ext.load_model(path, precision="exact")(ids).logits, merged(ids).logits)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_dequantize_leaves_transformers_own_model(tmp_path, kind):
    twin, model = float_twin(load(kind)), load(kind).dequantize()
    assert [type(each).__name__ for each in model.modules()] == [type(each).__name__ for each in twin.modules()]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    model(IDS, labels=IDS).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())
    model.save_pretrained(tmp_path)
    assert "gllm" not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(logits_of(type(twin).from_pretrained(tmp_path)), logits_of(model), rtol=1e-4, atol=1e-4)


@pytest.mark.network
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3next", "deepseek2", "nemotron_h_moe", "qwen4exp", "inkling2"])
def test_dequantize_gives_back_the_converters_model(name):
    model = gllm_ext.load_model(families.converted(name), quantize="f16", requantize=True).dequantize()
    original = families.original(name)
    assert not any(type(each).__module__.startswith("gllm_ext") for each in model.modules())
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=1e-3, atol=1e-3)
