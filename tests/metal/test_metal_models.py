"""Tiny models run as plans on Metal, against transformers' own code on the CPU."""

import functools
import weakref
from itertools import pairwise
from unittest import mock

import pytest
import torch

import gllm_ext
from gllm_ext._models.plan import paged_cache, paged_layer
from gllm_ext._models.plan.arguments import CACHE
from gllm_ext._models.plan.batching import batching_runner
from gllm_ext._models.plan.metal.executor import MetalExecutor
from gllm_ext._models.plan.metal.launcher import Launcher
from gllm_ext._models.plan.shared_pools import Chunk, SharedPools
from support import families, tiers
from support.card_models import assert_near, expecting_plans, in_pieces, moved
from support.gpu_plans import EveryGpu
from support.tiers import GREEDY, transformers_own
from support.tiny_models import workspace

pytestmark = pytest.mark.filterwarnings("ignore:left unquantized", "ignore:`past_key_values` is deprecated")
# Between them, these have every operator that a plan runs on Metal.
OTHERS = [
    "qwen2-windows",
    "gemma2",
    "qwen35moe",
    "lfm2",
    "gemma4-moe",
    "gpt-oss",
    "mistral3",
    "deepseek2",
    "granitemoe",
]


@functools.cache
def folder_of(name):
    if name in tiers.MODELS:
        return tiers.folder_of(name)
    families.model_of(name).save_pretrained(folder := workspace() / f"metal-{name}")
    return folder


def on_cpu(name, quantize="q8_0"):
    return transformers_own(gllm_ext.load_model(folder_of(name), quantize=quantize, precision="exact"))


def on_gpu(mac, name, **options):
    defaults = {"quantize": "q8_0", "device": mac.device, "dtype": torch.float32}
    return gllm_ext.load_model(folder_of(name), **defaults | options)


def left_padded(tokens, *padding):
    ids = torch.randint(3, 150, (len(padding), tokens), generator=torch.Generator().manual_seed(tokens))
    return {"input_ids": ids, "attention_mask": (torch.arange(tokens) >= torch.tensor(padding)[:, None]).long()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("name", ["llama3", "qwen35", *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)])
def test_a_prompt_and_then_token_by_token(mac, name):
    ids = left_padded(14, 0)["input_ids"]
    expected = on_cpu(name)(ids).logits
    with mac.active(), expecting_plans():
        model = on_gpu(mac, name)
        assert gllm_ext.explain_model(model).endswith(": plan")
        assert_close(in_pieces(model, ids, [9, 2, 1, 1, 1]), expected)


@pytest.mark.parametrize(("name", "options"), [("llama3", {"quantize": None}), ("qwen35", {})], ids=str)
def test_16_bits(mac, name, options):
    ids = left_padded(11, 0)["input_ids"]
    expected = on_cpu(name, options.get("quantize", "q8_0"))(ids).logits
    with mac.active(), expecting_plans():
        model = on_gpu(mac, name, dtype=torch.float16, **options)
        assert_near(in_pieces(model, ids, [9, 1, 1]), expected, 5e-3)


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
@torch.no_grad()
def test_a_padded_batch_in_chunks(mac, name, monkeypatch):
    """Steps end within a sequence, and some have no token with a result."""
    monkeypatch.setattr(MetalExecutor, "max_step_tokens", 6)
    inputs = left_padded(9, 7, 0)
    expected = on_cpu(name)(**inputs).logits[:, -3:]
    with mac.active(), expecting_plans():
        logits = on_gpu(mac, name)(**moved(inputs, mac), logits_to_keep=3).logits.cpu()
    assert logits.isfinite().all()
    assert_close(logits[0, 1:], expected[0, 1:])
    assert_close(logits[1], expected[1])


@pytest.mark.parametrize(("name", "recordings"), [("llama3", 1), ("qwen35", 2)])
def test_generate_runs_ahead_of_the_host_on_recorded_dispatches(mac, name, recordings):
    inputs, options = left_padded(4, 2, 0), GREEDY | {"max_new_tokens": 6, "repetition_penalty": 3.0, "pad_token_id": 0}
    expected = on_cpu(name).generate(**inputs, **options)
    spy = mock.patch.object(Launcher, "dispatches", autospec=True, side_effect=Launcher.dispatches)
    with mac.active(), expecting_plans(), spy as built:
        assert torch.equal(on_gpu(mac, name).generate(**moved(inputs, mac), **options).cpu(), expected)
    assert built.call_count == 1 + recordings
    if hasattr(mac, "gpu"):  # Whenever the host waits for a token, the next step is already on its way.
        assert len(mac.waits) == 6 and min(mac.waits[:-1]) > 20


@torch.no_grad()
def test_steps_with_new_rope_tables_share_a_recording(mac):
    ids = left_padded(7, 0)["input_ids"]
    expected = on_cpu("llama3")(ids).logits[0, 3:]
    spy = mock.patch.object(Launcher, "dispatches", autospec=True, side_effect=Launcher.dispatches)
    with mac.active(), expecting_plans(), spy as built:
        runner = batching_runner(on_gpu(mac, "llama3"))
        pools = SharedPools(runner.spec, 1)
        chunks = [Chunk(ids[0, start:end].tolist(), start, (0,), True) for start, end in pairwise([0, 4, 5, 6, 7])]
        assert_close(torch.cat([pools.run(runner, [chunk]).cpu() for chunk in chunks]), expected)
    assert built.call_count == 2


def test_the_step_too_many_leaves_no_trace(mac):
    inputs, plain = left_padded(3, 0), on_cpu("qwen35")
    options = GREEDY | {"repetition_penalty": 3.0, "return_dict_in_generate": True, "pad_token_id": 0}
    options["eos_token_id"] = int(plain.generate(**inputs, **options).sequences[0, 5])
    expected = plain.generate(**inputs, **options).sequences
    with mac.active(), expecting_plans():
        model = on_gpu(mac, "qwen35")
        output = model.generate(**moved(inputs, mac), **options)
        following = in_pieces(model, expected[:, -1:], 1, output[CACHE])
    assert torch.equal(output.sequences.cpu(), expected)
    assert_close(following, plain(expected).logits[:, -1:])


@pytest.mark.parametrize("name", ["qwen2-windows", "lfm2"])
def test_drafts_give_the_same_tokens(mac, name):
    ids, options = left_padded(3, 0)["input_ids"].repeat(1, 3), GREEDY | {"max_new_tokens": 5}
    expected = on_cpu(name).generate(ids, **options)
    with mac.active(), expecting_plans():
        tokens = on_gpu(mac, name).generate(ids.to(mac.device), **options, prompt_lookup_num_tokens=3)
    assert torch.equal(tokens.cpu(), expected)


def test_a_growing_cache_frees_each_layers_old_pool_before_the_next_grows(mac, monkeypatch):
    def noted(*arguments, new_pool=paged_cache.new_pool, **options):
        most.append(sum(each() is not None for each in pools))
        pools.append(weakref.ref((pool := new_pool(*arguments, **options)).untyped_storage()))
        return pool

    pools, most, ids, options = [], [], left_padded(62, 0)["input_ids"], GREEDY | {"max_new_tokens": 5}
    expected = on_cpu("llama3").generate(ids, **options)
    for module in (paged_cache, paged_layer):
        monkeypatch.setattr(module, "new_pool", noted)
    with mac.active(), expecting_plans():
        assert torch.equal(on_gpu(mac, "llama3").generate(ids.to(mac.device), **options).cpu(), expected)
    assert most == [0, 1, 2, 2, 2, 2]


def test_a_cache_in_q8_0_gives_the_logits_of_the_cpus_plan(mac):
    ids, options = left_padded(11, 0)["input_ids"], {"cache_dtype": "q8_0", "precision": "exact"}
    expected = in_pieces(gllm_ext.load_model(folder_of("llama3"), quantize="q8_0", **options), ids, [9, 1, 1])
    with mac.active(), expecting_plans():
        assert_near(in_pieces(on_gpu(mac, "llama3", **options), ids, [9, 1, 1]), expected, 1e-3)


def test_beams_share_and_copy_pages(mac):
    ids, options = left_padded(4, 0)["input_ids"], GREEDY | {"max_new_tokens": 5, "num_beams": 3}
    expected = on_cpu("qwen35").generate(ids, **options)
    with mac.active():
        assert torch.equal(on_gpu(mac, "qwen35").generate(ids.to(mac.device), **options).cpu(), expected)


class TestPlans(EveryGpu):
    @pytest.fixture
    def card(self, mac):
        return mac


def test_a_hook_takes_the_tier_below_and_a_seed_gives_the_same_tokens(mac):
    def sampled():
        torch.manual_seed(3)
        return model.generate(ids, **GREEDY | {"do_sample": True, "max_new_tokens": 4, "top_k": 40, "top_p": 0.9}).cpu()

    ids = left_padded(4, 0)["input_ids"].to(mac.device)
    with mac.active():
        model = on_gpu(mac, "llama3")
        planned = sampled()
        model.model.layers[0].register_forward_hook(lambda *_: None)
        assert not gllm_ext.explain_model(model).endswith(": plan")
        assert torch.equal(sampled(), planned)
