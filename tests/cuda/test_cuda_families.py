"""The newer families run as plans on the card, against transformers' own code on the CPU."""

import copy
import functools
from unittest import mock

import pytest
import torch
import transformers
from transformers.cache_utils import LinearAttentionLayer

import gllm_ext
from gllm_ext._models.plan.arguments import CACHE
from gllm_ext._models.plan.builder import Builder
from gllm_ext._models.plan.cuda.executor import CudaExecutor
from gllm_ext._models.split_projection import SplitLatentProjection
from support.architectures import tiny
from support.card_models import assert_near, expecting_plans, in_pieces, moved
from support.cards import MAIN_SM, EmulatedCard
from support.families import model_of
from support.tiers import GREEDY, generated_logits, transformers_own
from support.tiny_models import workspace

pytestmark = pytest.mark.filterwarnings("ignore:left unquantized", "ignore:`past_key_values` is deprecated")
VARIANTS = {
    "deepseek2-tiled": ("deepseek2", {"v_head_dim": 32, "num_hidden_layers": 1}),
    "gpt-oss": ("gpt-oss", {"swiglu_limit": 1.0, "num_hidden_layers": 2}),
    "smollm3": ("smollm3", {"num_hidden_layers": 2, "no_rope_layer_interval": 2}),
    "lfm3-sandwich": ("lfm3", {"use_sandwich_norm": True, "use_attention_gate": True, "conv_bias": True}),
    "gemma4-large": ("gemma4", {"global_head_dim": 512, "num_attention_heads": 2, "num_key_value_heads": 1}),
    "deepseek2-large": (
        "deepseek2",
        {"kv_lora_rank": 288, "v_head_dim": 32, "num_hidden_layers": 1, "rope_interleave": False},
    ),
}
# A decode step of each tiny model launches this many kernels, from its first embedding to its head.
KERNELS = {
    **{"qwen35": 27, "qwen35moe": 47, "qwen3next": 49, "qwen2moe": 39, "lfm2": 19, "lfm2moe": 24, "lfm3-sandwich": 22},
    **{"gemma4": 58, "gemma4-moe": 83, "gpt-oss": 23, "smollm3": 14, "mistral3": 22, "olmo2": 27, "olmo2-olmo3": 34},
    **{"glm4moe": 30, "deepseek2": 54, "deepseek2-glm": 48, "granite": 31, "granitemoe": 40},
}
STATEFUL = ["qwen35", "lfm2"]
HAVE_STATES = ("qwen35", "qwen3next", "qwen4", "lfm")


@functools.cache
def folder_of(name):
    kind, changes = VARIANTS.get(name, (name, {}))
    if kind.startswith(HAVE_STATES) and not hasattr(LinearAttentionLayer(), "cumulative_length_linear"):
        pytest.skip("plans of models with states need a newer transformers")
    model_of(kind, **changes).save_pretrained(folder := workspace() / f"card-{name}")
    return folder


def on_cpu(name):
    return transformers_own(gllm_ext.load_model(folder_of(name), quantize="q8_0", precision="exact"))


def on_card(card, name, dtype=torch.float32):
    return gllm_ext.load_model(folder_of(name), quantize="q8_0", device=card.device, dtype=dtype)


def ids_of(batch, tokens):
    return torch.randint(3, 150, (batch, tokens), generator=torch.Generator().manual_seed(tokens))


def left_padded(tokens, *padding):
    mask = torch.arange(tokens) >= torch.tensor(padding)[:, None]
    return {"input_ids": ids_of(len(padding), tokens), "attention_mask": mask.long()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def states_of(cache):
    layers = [layer for layer in cache.layers if hasattr(layer, "conv_states")]
    tables = [table for layer in layers for table in (layer.conv_states, layer.recurrent_states)]
    return [each.cpu() for table in tables for each in table.values() if each is not None]


@pytest.mark.parametrize("name", KERNELS)
def test_a_prompt_and_then_token_by_token(card, name):
    """The last token is a replay."""
    ids = ids_of(1, 13)
    expected = on_cpu(name)(ids).logits
    with card.active(), expecting_plans():
        model = on_card(card, name)
        assert gllm_ext.explain_model(model).endswith(": plan")
        cache = transformers.DynamicCache(config=model.config)
        assert_close(in_pieces(model, ids[:, :-1], [9, 2, 1], cache), expected[:, :-1])
        launched = len(card.gpu.launches) if hasattr(card, "gpu") else 0
        assert_close(in_pieces(model, ids[:, -1:], 1, cache), expected[:, -1:])
    if hasattr(card, "gpu"):
        assert (card.stream.captures, card.stream.replays) == (1, 1)
        assert len(card.gpu.launches) - launched == KERNELS[name]


@pytest.mark.parametrize("name", ["qwen35", "lfm2", "olmo2", "gpt-oss", "deepseek2-large"])
def test_16_bits(card, name):
    ids = ids_of(1, 11)
    expected = on_cpu(name)(ids).logits
    with card.active(), expecting_plans():
        assert_near(in_pieces(on_card(card, name, torch.float16), ids, [9, 1, 1]), expected, 5e-3)


def test_the_halves_of_mlas_projection_are_not_dequantized_in_a_decode_step(card):
    def with_halves(model):
        halves = SplitLatentProjection(4, 64, 32, 32, torch.float32)
        for name, weight in weights.items():
            packed = gllm_ext.QuantizedTensor.from_parts("q8_0", weight.shape, **parts[name]).to(model.device)
            setattr(halves, name, gllm_ext.nn.Linear(packed, None, precision="exact"))
        model.model.layers[0].self_attn.kv_b_proj = halves.eval()
        return model

    ids, weights = ids_of(2, 4), {"keys": torch.randn(4 * 64, 32) / 8, "values": torch.randn(4 * 32, 64) / 8}
    parts = {name: gllm_ext.quantize(weight, "q8_0").to_parts() for name, weight in weights.items()}
    expected = with_halves(on_cpu("deepseek2-tiled"))(ids).logits
    with card.active(), expecting_plans():
        model = with_halves(on_card(card, "deepseek2-tiled"))
        assert_close(in_pieces(model, ids, [2, 1, 1]), expected)
    if hasattr(card, "gpu"):
        assert [graph.torch_operations for graph in card.stream.graphs] == [[]]


def test_heads_of_512_in_16_bits_are_as_accurate_as_in_transformers(card):
    """Gemma 4 does not scale its scores down, so a rounding error in a key counts for much."""
    ids, plain = ids_of(1, 11), on_cpu("gemma4-large")
    expected = plain(ids).logits
    errors = (plain.half()(ids).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    with card.active(), expecting_plans():
        assert_near(in_pieces(on_card(card, "gemma4-large", torch.float16), ids, [9, 1, 1]), expected, errors.max())


@pytest.mark.parametrize("name", [*STATEFUL, "gemma4", "deepseek2"])
@torch.no_grad()
def test_a_padded_batch_in_chunks(card, name, monkeypatch):
    """Steps end within a sequence, and some have no token with a result."""
    monkeypatch.setattr(CudaExecutor, "max_step_tokens", 6)
    inputs = left_padded(9, 7, 0)
    expected = on_cpu(name)(**inputs).logits[:, -3:]
    with card.active(), expecting_plans():
        logits = on_card(card, name)(**moved(inputs, card), logits_to_keep=3).logits.cpu()
    assert logits.isfinite().all()
    assert_close(logits[0, 1:], expected[0, 1:])
    assert_close(logits[1], expected[1])


@pytest.mark.parametrize("name", STATEFUL)
def test_the_step_too_many_leaves_no_trace_in_the_states(card, name):
    """One graph serves both caches, whose texts stop after an odd and an even number of steps."""
    inputs, plain = left_padded(3, 0), on_cpu(name)
    options = GREEDY | {"repetition_penalty": 3.0, "return_dict_in_generate": True, "pad_token_id": 0}
    free = plain.generate(**inputs, **options).sequences[0]
    stops = [options | {"eos_token_id": int(free[end])} for end in (4, 5)]
    expected = [plain.generate(**inputs, **each) for each in stops]
    assert [each.sequences.shape[1] for each in expected] == [5, 6]
    with card.active(), expecting_plans():
        model = on_card(card, name)
        outputs = [model.generate(**moved(inputs, card), **each) for each in stops]
    for output, own in zip(outputs, expected, strict=True):
        assert torch.equal(output.sequences.cpu(), own.sequences)
        assert int(output[CACHE].get_seq_length()) == int(own[CACHE].get_seq_length())
        assert_close(states_of(output[CACHE]), states_of(own[CACHE]))
    if hasattr(card, "gpu"):
        assert card.stream.captures == 1
        assert card.stream.log[-4:] == ["replay 2", "wait 2", "replay 3", "wait 3"]


@torch.no_grad()
def test_an_interrupted_generate_leaves_a_cache_that_goes_on(card):
    class Interrupter(transformers.generation.BaseStreamer):
        def put(self, value):
            if len(seen := self.__dict__.setdefault("seen", [])) == 3:
                raise KeyboardInterrupt
            seen.append(value.view(2, -1))

    ids, streamer = ids_of(2, 2), Interrupter()
    with card.active(), expecting_plans():
        model = on_card(card, "qwen35")
        cache = transformers.DynamicCache(config=model.config)
        with pytest.raises(KeyboardInterrupt):
            model.generate(**moved(left_padded(2, 0, 0), card), past_key_values=cache, streamer=streamer, **GREEDY)
        logits = in_pieces(model, ids[:, :1], 1, cache)
    assert_close(logits, on_cpu("qwen35")(torch.cat([*streamer.seen, ids[:, :1]], 1)).logits[:, -1:])


@pytest.mark.parametrize("name", STATEFUL)
@torch.no_grad()
def test_tokens_are_taken_back(card, name):
    ids, end = ids_of(1, 6), 0
    expected = on_cpu(name)(ids).logits
    with card.active(), expecting_plans():
        model = on_card(card, name)
        cache = transformers.DynamicCache(config=model.config)
        cache.activate_past_recording(recurrent_states_to_keep=3)
        for kept, dropped in [(3, 2), (0, 1), (1, 0), (1, 1), (1, 0)]:
            wrong = torch.cat([ids[:, end : end + kept], torch.full((1, dropped), 7)], 1)
            assert_close(in_pieces(model, wrong, kept + dropped, cache)[:, :kept], expected[:, end : end + kept])
            cache.crop(-dropped)
            end += kept


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4", "deepseek2"])
def test_loading_puts_every_kernel_of_a_plan_on_the_device(name):
    card = EmulatedCard(MAIN_SM, copy.copy(EmulatedCard(MAIN_SM)._loader))
    folder_of(name)
    with card.active(), expecting_plans():
        model = on_card(card, name)
        with mock.patch.object(card._loader, "load", side_effect=AssertionError("a kernel was not on the device")):
            model.generate(ids_of(1, 2), **GREEDY | {"max_new_tokens": 2})


@pytest.mark.parametrize("model_type", ["gemma4", "muse_glimmer"])
@pytest.mark.filterwarnings("ignore:.*are left unquantized")
def test_the_language_model_of_a_vision_language_model(card, model_type, tmp_path):
    """It is given embeddings, and Gemma 4 also those for each layer."""
    text = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 2}
    others = {"audio_config": None, "image_token_id": 150} if model_type == "gemma4" else {}
    original = tiny(model_type, transformers.AutoModelForImageTextToText, text_config=text, **others)
    original.save_pretrained(tmp_path)
    inputs = {"input_ids": ids_of(1, 3) % 100}
    expected = generated_logits(original, inputs, max_new_tokens=2)
    with card.active():
        model = type(original).from_pretrained(tmp_path, quantization_config=gllm_ext.GllmConfig("f32")).to(card.device)
        assert_close(generated_logits(model, moved(inputs, card), max_new_tokens=2).cpu(), expected)
    if hasattr(card, "gpu"):
        assert card.kernels().count("paged_attention_kernel") == 4


def test_what_has_no_kernel_takes_the_packed_tier(card):
    folder_of("qwen4exp")
    with card.active():
        explanation = gllm_ext.explain_model(on_card(card, "qwen4exp"))
    assert explanation.endswith("packed\nNo plan: on CUDA, plans have no kernel for an indexer.")


def test_a_model_whose_plan_cannot_be_built_loads_and_takes_the_packed_tier(card, monkeypatch):
    """Loading builds the plan, to see which kernels it needs. transformers 5.17 has another name for LFM's RoPE."""
    own = Builder.own
    monkeypatch.setattr(Builder, "own", lambda self, parent, name, *rest: own(self, parent, f"old_{name}", *rest))
    ids = ids_of(1, 2)
    expected = on_cpu("smollm3")(ids).logits
    with card.active():
        model = on_card(card, "smollm3")
        assert gllm_ext.explain_model(model).endswith("packed\nNo plan: model has no module 'old_rotary_emb'.")
        assert_close(in_pieces(model, ids, 2), expected)
