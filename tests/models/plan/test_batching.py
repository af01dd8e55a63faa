"""transformers' continuous batching on a plan, against `generate` on transformers' own code."""

import random

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import gllm_ext
from gllm_ext._models.plan.batching import PlannedBatchProcessor
from support import families
from support.tiers import pair, transformers_own

_draw = random.Random(0)
SHARED = _draw.choices(range(3, 150), k=130)
PROMPTS = [
    SHARED[:shared] + _draw.choices(range(3, 150), k=own)
    for shared, own in [(0, 1), (130, 3), (128, 1), (64, 0), (0, 61)]
]


def batched(model, prompts=PROMPTS, generation=(), **options):
    config = GenerationConfig(**{"max_new_tokens": 9, "do_sample": False, "eos_token_id": -1} | dict(generation))
    results = model.generate_batch(prompts, config, ContinuousBatchingConfig(**options)).values()
    assert not any(result.error for result in results)
    return list(results)


def one_by_one(model, prompts=PROMPTS):
    options = {"max_new_tokens": 9, "do_sample": False, "eos_token_id": None}
    return [model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts]


@pytest.mark.parametrize(
    "name", ["llama-biases", "gemma2", "qwen2-windows", "qwen3_moe", "deepseek2", "gemma4", "gpt-oss"]
)
def test_each_prompt_gets_its_own_tokens(name, tiers, tmp_path):
    if name in families.SPECS:
        families.original(name).save_pretrained(tmp_path)
    model = gllm_ext.load_model(tmp_path, precision="exact") if name in families.SPECS else pair(name)[0]
    assert [result.generated_tokens for result in batched(model, max_batch_tokens=50)] == one_by_one(
        transformers_own(model)
    )
    assert 9 < tiers["plan"] < 30


@pytest.mark.parametrize(
    "options", [{}, {"page_size": 64, "num_blocks": 3}, {"scheduler_type": "prefill_first", "max_batch_tokens": 7}]
)
def test_a_small_cache_and_other_schedulers(options):
    model, plain = pair("llama-biases")
    prompts = [*PROMPTS, PROMPTS[4][::-1], PROMPTS[4][1:]]  # These three outgrow their pages together.
    assert [result.generated_tokens for result in batched(model, prompts, **options)] == one_by_one(plain, prompts)


def test_forks_copy_their_pages_and_log_probabilities_are_the_models():
    model, plain = pair("llama-biases")
    results = batched(
        model, PROMPTS[1:2], {"do_sample": True, "top_k": 0, "num_return_sequences": 3}, return_logprobs=True
    )
    assert len({tuple(result.generated_tokens) for result in results}) == 3
    for result in results:
        logits = plain(torch.tensor([PROMPTS[1] + result.generated_tokens])).logits[0, -10:-1]
        expected = logits.log_softmax(1)[range(9), result.generated_tokens]
        torch.testing.assert_close(torch.tensor(result.logprobs), expected, rtol=1e-4, atol=1e-4)


def test_requests_have_their_own_settings_and_give_their_pages_back():
    model, plain = pair("llama-biases")
    config = GenerationConfig(max_new_tokens=9, do_sample=True, temperature=9.0, top_k=99, eos_token_id=-1)
    options = ContinuousBatchingConfig(per_request_processors=True)
    with model.continuous_batching_context_manager(config, continuous_batching_config=options) as manager:
        manager.add_request(PROMPTS[1], "endless", max_new_tokens=10**4)
        manager.add_request(PROMPTS[2], "wild")
        manager.add_request(PROMPTS[4], "tame", top_k=1)
        results = {
            result.request_id: result.generated_tokens for result in (manager.get_result(timeout=60) for _ in "12")
        }
        processor = manager.batch_processor
        manager.cancel_request("endless")
    assert results["wild"] != one_by_one(plain)[2] and results["tame"] == one_by_one(plain)[4]
    assert type(processor) is PlannedBatchProcessor and processor.cache.pages_in_use() == 0


@pytest.mark.parametrize("name", ["llama-biases", "gemma2"])
def test_a_hook_leaves_the_batch_to_transformers(name, tiers):
    model, plain = pair(name)
    for each in (model, plain):
        each.model.norm.register_forward_hook(lambda _, __, output: -output)
    ours, theirs = (batched(each, PROMPTS[3:], num_blocks=8, max_batch_tokens=64) for each in (model, plain))
    assert [result.generated_tokens for result in ours] == [result.generated_tokens for result in theirs]
    assert not tiers and model.config._attn_implementation == plain.config._attn_implementation
