"""The parts of `quantize --bits`: streaming, second moments, sensitivity, the choice of formats and tuning."""

import itertools
import random

import pytest
import torch
import transformers

import gllm_ext
from gllm_ext._models.calibration.allocation import Option, allocate
from gllm_ext._models.calibration.budget import Budget
from gllm_ext._models.calibration.checkpoints import measure_divergences
from gllm_ext._models.calibration.hooks import observing
from gllm_ext._models.calibration.moments import Moments
from gllm_ext._models.calibration.tuning import tuner
from gllm_ext._models.load import open_checkpoint
from gllm_ext._models.packing import Quantizers
from gllm_ext._models.quantize_checkpoint import Job, split_chunks
from gllm_ext._models.sources import Source
from gllm_ext._models.streaming import StreamedModel
from gllm_ext._nn.convert import named_weights
from support.families import SPECS, model_of, perturbed, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*llama.cpp", "ignore:the model has no tokenizer")

CPU = torch.device("cpu")


def chunks_of(count, length):
    return torch.randint(3, 150, (count, length), generator=torch.Generator().manual_seed(count))


def divergence(model, reference, ids):
    log_q, log_p = (each(ids, use_cache=False).logits.double().log_softmax(-1) for each in (model, reference))
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


def test_a_streamed_model_holds_one_layer_at_a_time(tmp_path):
    (original := model_of("qwen35moe")).save_pretrained(tmp_path)
    streamed, held = StreamedModel(open_checkpoint(Source(tmp_path)), CPU), []

    def note(*_):
        held.append([not layer.mlp.experts.up_proj.is_meta for layer in streamed.model.model.layers])

    for layer in streamed.model.model.layers:
        layer.mlp.register_forward_pre_hook(note)
    with torch.no_grad():
        logits = streamed.model(ids := chunks_of(2, 20), use_cache=False).logits
    torch.testing.assert_close(logits, original(ids).logits, rtol=2e-4, atol=2e-4)
    assert held == torch.eye(3).bool().tolist()


def test_second_moments_add_up_over_batches(tmp_path):
    model, seen = model_of("olmo2", intermediate_size=352), []
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with observing(model, moments := Moments(model, tmp_path, 9)):
        for batch in chunks_of(5, 9).split(2):
            model(batch)
    x, inputs = torch.cat(seen), moments.inputs
    sums, firsts = inputs["model.layers.1.mlp.down_proj.weight"].read()
    torch.testing.assert_close(sums, torch.einsum("sti,stj->ij", x[:, 1:], x[:, 1:]), rtol=1e-4, atol=1e-4)
    assert torch.equal(firsts, x[:, 0])
    query, value, output = (inputs[f"model.layers.0.self_attn.{name}_proj.weight"] for name in "qvo")
    assert query is value is not output
    assert query.tokens == 45


def test_the_estimated_divergence_is_the_real_one(tmp_path):
    """Each kind of matrix is quantized alone, in all layers. Every token takes all experts, so none can change them."""
    (model := model_of("qwen2moe", tie_word_embeddings=True, num_experts_per_tok=5)).save_pretrained(tmp_path)
    checkpoint, ids = open_checkpoint(Source(tmp_path)), chunks_of(48, 32)
    budget = Budget(checkpoint, 8, is_gguf=False, requantize=False)
    estimates = measure_divergences(checkpoint, ids, Quantizers({}), budget, CPU, tmp_path)

    weights = {names[0]: weight for weight, names in named_weights(model).items()}
    reference = model(ids).logits.double().log_softmax(-1)
    for kind in ("embed_tokens", "k_proj", "v_proj", "o_proj", "experts.up_proj", "experts.down_proj"):
        chosen = {name: weight.clone() for name, weight in weights.items() if kind in name and name in estimates}
        for name, weight in chosen.items():  # The estimate is exact only for small errors.
            weights[name] += (gllm_ext.quantize(weight, "q5_0").dequantize() - weight) / 100
        log_q = model(ids).logits.double().log_softmax(-1)
        actual = 100**2 * float((reference.exp() * (reference - log_q)).sum(-1).mean())
        assert sum(estimates[name]["q5_0"] for name in chosen) == pytest.approx(actual, rel=0.25), kind
        for name, weight in chosen.items():
            weights[name].copy_(weight)


@pytest.mark.parametrize("saved_as", ["m.gguf", "folder"])
def test_tuning_undoes_a_matrix_that_is_too_large(saved_as, tmp_path):
    source = open_checkpoint(Source(saved(model := model_of("olmo2"), tmp_path / "floats.gguf")))
    gate = (worse := model_of("olmo2")).model.layers[0].mlp.gate_proj.weight.mul_(1.1).clone()
    path = saved(gllm_ext.quantize_model(worse, "q8_0"), tmp_path / saved_as)
    before = divergence(gllm_ext.load_model(path, precision="exact"), model, ids := chunks_of(4, 32))
    tuner(source, chunks_of(64, 16), CPU, tmp_path)(path)
    tuned = gllm_ext.load_model(path, precision="exact")
    assert tuned.model.layers[0].mlp.gate_proj.weight.dequantize().norm() < 0.997 * gate.norm()
    assert divergence(tuned, model, ids) < 0.97 * before


def test_an_encoder_takes_feedback_but_no_budget(tmp_path):
    sizes = {"vocab_size": 160, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    model = perturbed(transformers.BertModel, transformers.BertConfig(**sizes, num_hidden_layers=2))
    model.save_pretrained(tmp_path / "floats")
    job = Job(
        open_checkpoint(Source(tmp_path / "floats")), tmp_path / "m", None, CPU, requantize=False, overwrite=False
    )
    errors = []
    for text in (None, chunks_of(32, 32)):
        job.to_format("q4_0", text)
        errors.append((gllm_ext.load_model(job.path)(ids := chunks_of(4, 32))[0] - model(ids)[0]).norm())
    assert errors[1] < errors[0]
    with pytest.raises(ValueError, match="a BertModel makes none"):
        job.to_size(6, None, None)


@pytest.mark.parametrize("seed", range(5))
def test_allocation_is_within_one_change_of_the_best(seed):
    draw = random.Random(seed).uniform
    options = {}
    for name in "abcdef":
        size, sensitivity = round(draw(5, 20)), 10 ** draw(-1, 1)
        options[name] = [
            Option(str(bits), size * bits, sensitivity * draw(0.7, 1.3) / 4**bits) for bits in (2, 3, 4, 6)
        ]
    totals = [(sum(o.size for o in each), sum(o.error for o in each)) for each in itertools.product(*options.values())]
    for budget in range(min(totals)[0], max(totals)[0] + 20, 17):
        chosen = allocate(options, budget).values()
        assert sum(option.size for option in chosen) <= budget
        best = min((error for size, error in totals if size <= budget - 40), default=float("inf"))
        assert sum(option.error for option in chosen) <= best * (1 + 1e-9)


@pytest.mark.parametrize(("count", "expected"), [(1, [0]), (3, [1]), (8, [2, 6]), (64, list(range(4, 64, 8)))])
def test_formats_are_judged_on_other_chunks_than_feedback_saw(count, expected):
    fitted, held_out = (each[:, 0].tolist() for each in split_chunks(torch.arange(count)[:, None].expand(-1, 512)))
    assert (held_out, fitted) == (expected, [n for n in range(count) if n not in expected or count == 1])


@pytest.mark.parametrize(("context", "shape"), [(128, (16, 128)), (1024, (8, 512)), (8192, (8, 512))])
def test_a_long_context_still_leaves_enough_chunks_for_tuning(context, shape):
    fitted, held_out = split_chunks(torch.arange(context).expand(64, -1))
    assert (held_out.shape, fitted.shape) == (shape, (64 - shape[0], context))
    assert (held_out[:, 0] == 0).all(), "or they would lose their BOS"


@pytest.mark.parametrize(
    "name",
    [name if name in ("qwen35moe", "deepseek2") else pytest.param(name, marks=pytest.mark.slow) for name in SPECS],
)
def test_every_family_fits_its_budget(name, tmp_path):
    source, path, reports = saved(model := model_of(name), tmp_path / "floats.gguf"), tmp_path / "m.gguf", []
    job = Job(open_checkpoint(Source(source)), path, None, CPU, requantize=False, overwrite=False)
    job.to_format("q4_0", None)
    plain, size = divergence(gllm_ext.load_model(path), model, ids := chunks_of(4, 32)), path.stat().st_size
    weights = sum(tensor.numel() for tensor in gllm_ext.load_gguf(path).tensors.values())

    job.to_size(bits := 8 * size / weights + 2, lambda: chunks_of(32, 16), reports.append)
    assert 0.97 * bits < 8 * path.stat().st_size / weights <= bits
    assert divergence(gllm_ext.load_model(path), model, ids) < plain
    assert sum(choice.divergence is not None for choice in reports[0].values()) > 0.6 * len(reports[0])
    assert {each.name for each in tmp_path.iterdir()} == {"floats.gguf", "m.gguf"}
