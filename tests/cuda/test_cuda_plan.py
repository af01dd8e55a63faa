"""A model's forward as a plan on the card, against transformers' own on the CPU."""

import copy

import pytest
import torch

import gllm_ext
from gllm_ext._models.plan.cuda.executor import CudaExecutor
from support.card_models import assert_near, expecting_plans, in_pieces, moved, on_card, on_cpu
from support.gpu_plans import TOLERANCES, EveryGpu
from support.small_models import k_quant_file
from support.tiers import MODELS, assert_close, padded
from support.tiny_models import token_ids

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


class TestEachCard(EveryGpu):
    pass


@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_in_pieces_and_then_token_by_token(card, name):
    ids = token_ids(2, 16)
    expected = on_cpu(name)(ids).logits
    with card.active(), expecting_plans():
        model = on_card(card, name)
        assert gllm_ext.explain_model(model).endswith(": plan")
        assert_close(in_pieces(model, ids, [11, 3, 1, 1]), expected)
        assert_close(in_pieces(model, ids[:1, :3], 1), expected[:1, :3])


@pytest.mark.each_sm
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_q4_k_m_in_16_bits(card, dtype):
    ids = token_ids(1, 14)
    expected = gllm_ext.load_model(k_quant_file(), precision="exact")(ids).logits
    with card.active(), expecting_plans():
        model = gllm_ext.load_model(k_quant_file(), device=card.device, dtype=dtype)
        assert_near(in_pieces(model, ids, [10, 2, 1, 1]), expected, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_large_heads(card, dtype):
    ids = token_ids(2, 12)
    expected = on_cpu("qwen3-large-heads")(ids).logits
    with card.active(), expecting_plans():
        model = on_card(card, "qwen3-large-heads", dtype=dtype)
        assert_near(in_pieces(model, ids, [9, 1, 1, 1]), expected, TOLERANCES.get(dtype, 1e-4))


@pytest.mark.parametrize("name", ["qwen2-windows", "gemma2", "phi3", "qwen3_moe"])
def test_ragged_prefill_on_the_tensor_cores(card, name, monkeypatch):
    """Steps end within a sequence and within a page, and windows begin within one."""
    monkeypatch.setattr(CudaExecutor, "max_step_tokens", 60)
    inputs = padded(75, padding=58)
    expected = on_cpu(name)(**inputs).logits[:, -12:]
    with card.active(), expecting_plans(), torch.no_grad():
        logits = on_card(card, name, dtype=torch.float16)(**moved(inputs, card), logits_to_keep=12).logits
    assert_near(logits.cpu(), expected, TOLERANCES[torch.float16])
    if hasattr(card, "gpu"):
        kernel = "wgmma_prefill_kernel" if card.gpu.sm == 90 else "prefill_attention_kernel"
        assert (kernel in card.kernels()) == (card.gpu.sm >= 75)


@pytest.mark.parametrize(("dtype", "cache_dtype"), [(torch.float16, "q8_0"), (torch.float32, torch.float16)], ids=str)
def test_a_cache_of_another_type_survives_a_look_and_a_copy(card, dtype, cache_dtype):
    ids, tolerance = token_ids(1, 24), 3e-2 if cache_dtype == "q8_0" else 5e-3
    expected = on_cpu("qwen3")(ids, use_cache=True)
    with card.active(), expecting_plans(), torch.no_grad():
        model = on_card(card, "qwen3", dtype=dtype, cache_dtype=cache_dtype)
        cache = model(ids[:, :11].to(card.device)).past_key_values
        assert cache.layers[0]._pool.dtype == (torch.uint8 if cache_dtype == "q8_0" else cache_dtype)
        twin = copy.deepcopy(cache)
        assert_near(twin.layers[1].values.cpu(), expected.past_key_values.layers[1].values[:, :, :11], tolerance)
        for each in (cache, twin):
            assert_near(in_pieces(model, ids[:, 11:], [11, 1, 1], each), expected.logits[:, 11:], tolerance)


def test_activations_that_f16_cannot_hold_before_their_norm(card):
    """The residual times the norm's weight is past 65504, though both, and the norm's result, are within it."""

    def with_large_states(model):
        layer = model.model.layers[0]
        layer.self_attn.o_proj.bias[3] = 6000
        layer.post_attention_layernorm.weight[3] = 20
        return model

    ids = token_ids(1, 2)
    expected = with_large_states(on_cpu("llama-biases"))(ids).logits
    with card.active(), expecting_plans():
        logits = in_pieces(with_large_states(on_card(card, "llama-biases", dtype=torch.float16)), ids, 1)
    assert_near(logits, expected, TOLERANCES[torch.float16])


def test_nan_stays_in_its_own_sequence(card):
    ids, plain = token_ids(2, 3), on_cpu("mixtral")
    expected, embeddings = plain(ids).logits, plain.model.embed_tokens(ids)
    embeddings[0] = torch.nan
    with card.active(), expecting_plans():
        logits = on_card(card, "mixtral")(inputs_embeds=embeddings.to(card.device)).logits.cpu()
    assert logits[0].isnan().all()
    assert_close(logits[1], expected[1])


def test_a_hook_takes_the_packed_tier_and_the_cache_goes_back_and_forth(card):
    ids, seen = token_ids(1, 8), []
    expected = on_cpu("qwen2-windows")(ids).logits
    with card.active(), torch.no_grad():
        model = on_card(card, "qwen2-windows")
        cache = model(ids[:, :5].to(card.device)).past_key_values
        with model.model.layers[1].mlp.register_forward_hook(lambda *_: seen.append(1)):
            hooked = in_pieces(model, ids[:, 5:6], 1, cache)
        assert_close(torch.cat([hooked, in_pieces(model, ids[:, 6:], 1, cache)], 1), expected[:, 5:])
    assert seen == [1]
