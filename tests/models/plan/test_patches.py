"""Whatever a user has changed in transformers' code applies, whether that was before loading or after."""

import functools
import inspect
import textwrap

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import activations, cache_utils, masking_utils
from transformers.integrations import sdpa_attention
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama as llama

import gllm_ext
from support.small_models import float_twin, gguf_file
from support.tiers import GREEDY, assert_close, count_tiers, generated_logits, padded, transformers_own
from support.tiny_models import token_ids

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
IDS = token_ids(length=7)


def load(**options):
    return gllm_ext.load_model(gguf_file(num_hidden_layers=2), precision="exact", **options)


def logits_of(model):
    """Returns the logits of prefill and of one decode step, first through forward and then through generate."""
    first = model(IDS[:, :-1])
    second = model(IDS[:, -1:], past_key_values=first.past_key_values)
    generated = generated_logits(model, {"input_ids": IDS}, max_new_tokens=2).transpose(0, 1)
    return torch.cat([first.logits, second.logits, generated], 1)


def halved(function):
    """It takes the original's names, as careful patches do."""

    @functools.wraps(function)
    def patched(*args, **kwargs):
        result = function(*args, **kwargs)
        return tuple(each if each is None else each / 2 for each in result) if type(result) is tuple else result / 2

    return patched


def halving(owner, name):
    return lambda patches: patches.setattr(owner, name, halved(getattr(owner, name)))


def edited_source(patches):
    source, made = textwrap.dedent(inspect.getsource(llama.LlamaMLP.forward)), {}
    exec(source.replace("return down_proj", "return -down_proj"), vars(llama), made)
    made["forward"].__qualname__ = "LlamaMLP.forward"
    patches.setattr(llama.LlamaMLP, "forward", made["forward"])


def another_models_method(patches):
    for name, value in {"forward": GemmaRMSNorm.forward, "_norm": GemmaRMSNorm._norm, "eps": 1e-5}.items():
        patches.setattr(llama.LlamaRMSNorm, name, value, raising=False)


def registered_attention(patches):
    patches.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", halved(sdpa_attention.sdpa_attention_forward))


def last_two_keys(**arguments):
    near = {"mask_function": masking_utils.sliding_window_causal_mask_function(2), "allow_is_causal_skip": False}
    return masking_utils.sdpa_mask(**arguments | near)


PATCHES = {
    "layer": halving(llama.LlamaDecoderLayer, "forward"),
    "attention": halving(llama.LlamaAttention, "forward"),
    "mlp": halving(llama.LlamaMLP, "forward"),
    "call": halving(llama.LlamaMLP, "__call__"),
    "norm": halving(llama.LlamaRMSNorm, "forward"),
    "activation": halving(activations.SiLUActivation, "forward"),
    "projection": halving(gllm_ext.nn.Linear, "forward"),
    "embedding": halving(gllm_ext.nn.Embedding, "forward"),
    "rope": halving(llama, "apply_rotary_pos_emb"),
    "rotate_half": halving(llama, "rotate_half"),
    "sdpa": halving(F, "scaled_dot_product_attention"),
    "silu": halving(F, "silu"),
    "cache": halving(cache_utils.Cache, "update"),
    "cache_layer": halving(cache_utils.DynamicLayer, "update"),
    "call_impl": halving(gllm_ext.nn.Linear, "_call_impl"),
    "lookup_of_attention": lambda patches: patches.setattr(
        type(ALL_ATTENTION_FUNCTIONS), "get_interface", lambda *_: halved(sdpa_attention.sdpa_attention_forward)
    ),
    "rope_tables": lambda patches: patches.setattr(
        llama.LlamaRotaryEmbedding,
        "forward",
        lambda *args, run=llama.LlamaRotaryEmbedding.forward, **kwargs: tuple(
            table.chunk(2, -1)[0].repeat_interleave(2, -1) for table in run(*args, **kwargs)
        ),
    ),
    "registered_mask": lambda patches: patches.setitem(
        masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "sdpa", last_two_keys
    ),
    "registered_attention": registered_attention,
    "edited_source": edited_source,
    "another_models_method": another_models_method,
}


@pytest.mark.parametrize("is_before_loading", [False, True])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_applies_while_it_lasts(name, is_before_loading, monkeypatch):
    model = load()
    stock = logits_of(model)
    with monkeypatch.context() as patches:
        PATCHES[name](patches)
        model = load() if is_before_loading else model
        assert_close(patched := logits_of(model), logits_of(transformers_own(model)))
    assert not torch.allclose(patched, stock, rtol=1e-3, atol=1e-3)
    tiers = count_tiers(monkeypatch)
    assert torch.equal(logits_of(model), stock)
    assert tiers == {"plan": 4}


def test_a_patch_of_our_own_subclass_applies(monkeypatch):
    model, seen = load(), []
    logits_of(model)
    kind = type(model.model)
    monkeypatch.setattr(
        kind, "forward", lambda *args, run=kind.forward, **kwargs: seen.append(1) or run(*args, **kwargs)
    )
    logits_of(model)
    assert len(seen) == 4


@pytest.mark.parametrize("name", ["forward", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"])
@pytest.mark.parametrize("place", ["class", "instance"])
def test_generate_calls_a_method_that_has_been_replaced(name, place, monkeypatch):
    model, seen = load(), []
    owner = type(model) if place == "class" else model
    run = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, functools.wraps(run)(lambda *args, **kwargs: seen.append(1) or run(*args, **kwargs))
    )
    model.generate(IDS, **GREEDY)
    assert len(seen) == GREEDY["max_new_tokens"]


@pytest.mark.parametrize("name", ["LlamaMLP", "LlamaRMSNorm", "LlamaAttention", "LlamaDecoderLayer"])
def test_a_class_that_was_replaced_before_loading(name, monkeypatch):
    original, stock = getattr(llama, name), logits_of(load())
    with monkeypatch.context() as patches:
        patches.setattr(llama, name, type(name, (original,), {"forward": halved(original.forward)}))
        model = load()
        expected = logits_of(float_twin(model))
    assert_close(logits_of(model), expected)
    assert not torch.allclose(expected, stock, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_models_own_loop_sees_finished_states(attention, monkeypatch):
    def steered(self, input_ids, position_ids=None, attention_mask=None, inputs_embeds=None, **kwargs):
        states = self.embed_tokens(input_ids)
        rope = self.rotary_emb(states, torch.arange(input_ids.shape[1])[None])
        for layer in self.layers:
            states = layer(states, position_embeddings=rope, **kwargs) + 0.5
        return BaseModelOutputWithPast(last_hidden_state=self.norm(states))

    monkeypatch.setattr(llama.LlamaModel, "forward", steered)
    (model := load()).set_attn_implementation(attention)
    assert_close(model(IDS, logits_to_keep=1).logits, transformers_own(model)(IDS).logits[:, -1:])


def test_a_mask_that_lets_tokens_see_later_ones(monkeypatch):
    monkeypatch.setattr(llama, "create_causal_mask", lambda **_: torch.ones(2, 1, 7, 7, dtype=torch.bool))
    model = load()
    assert_close(model(IDS, logits_to_keep=4).logits, transformers_own(model)(IDS).logits[:, -4:])


def test_a_patched_part_of_the_masks(monkeypatch):
    monkeypatch.setattr(masking_utils, "causal_mask_function", lambda batch, head, query, key: key <= query + 1)
    model, inputs = load(), padded(9, padding=2)
    assert_close(model(**inputs).logits, transformers_own(model)(**inputs).logits)


def test_a_norm_whose_weight_is_a_buffer():
    norm = (model := load()).model.layers[0].input_layernorm
    weight = 2 * norm.weight
    del norm.weight
    norm.register_buffer("weight", weight)
    assert_close(logits_of(model), logits_of(transformers_own(model)))


def test_a_cache_of_another_class_gets_what_transformers_gives_it():
    class Recording(transformers.DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            seen.append((args[0], len(args), sorted(kwargs)))
            return super().update(keys, 2 * values, *args, **kwargs)

    model, seen = load(), []
    assert_close(*(each(IDS, past_key_values=Recording()).logits for each in (model, transformers_own(model))))
    assert seen[:2] == seen[2:]


def test_fewer_heads_than_at_loading():
    model = load()
    attention = model.model.layers[0].self_attn
    for name in ("q_proj", "k_proj", "v_proj"):
        weight = getattr(attention, name).weight.dequantize().chunk(2)[0]
        setattr(attention, name, gllm_ext.nn.Linear(gllm_ext.quantize(weight, "f32")))
    weight = attention.o_proj.weight.dequantize().chunk(2, 1)[0].contiguous()
    attention.o_proj = gllm_ext.nn.Linear(gllm_ext.quantize(weight, "f32"))
    assert_close(logits_of(model), logits_of(transformers_own(model)))
