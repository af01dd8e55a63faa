"""`generate` on the card, where a decode step is one graph, against transformers' own loop on the CPU."""

import gc
import sys
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

import gllm_ext
from gllm_ext._models.plan import paged_cache, paged_layer
from gllm_ext._models.plan.arguments import CACHE
from gllm_ext._models.plan.pages import FREED
from support.card_models import expecting_plans, in_pieces, moved, on_card, on_cpu
from support.small_models import k_quant_file
from support.tiers import GREEDY, assert_close, padded, transformers_own
from support.tiny_models import random_model, token_ids

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


class Recorder(transformers.generation.BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


def keys_of(output):
    return torch.stack([layer.keys[:, :, -5:].cpu() for layer in output[CACHE].layers])


@pytest.mark.parametrize("batch", [1, 2])
def test_a_replay_far_past_its_capture_gives_the_cpus_tokens(card, tmp_path, batch):
    """One layer sees all keys, which come to be split, and the other's window frees its pages."""
    sizes = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    windows = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1, "num_key_value_heads": 1}
    random_model(transformers.Qwen2Config(num_hidden_layers=2, **sizes, **windows)).save_pretrained(tmp_path)
    inputs = {name: tensor[:batch] % 48 for name, tensor in padded(9).items()}
    options = GREEDY | {"max_new_tokens": 135, "repetition_penalty": 1.3, "return_dict_in_generate": True}
    plain = transformers_own(gllm_ext.load_model(tmp_path, quantize="q8_0", precision="exact"))
    expected = plain.generate(**inputs, **options)
    with card.active(), expecting_plans():
        model = gllm_ext.load_model(tmp_path, quantize="q8_0", device=card.device, dtype=torch.float32)
        output = model.generate(**moved(inputs, card), **options)
    pages = [[page != FREED for page in layer._table.pages[-1]] for layer in output[CACHE].layers]
    assert pages == [[True, True, True], [False, True, True]]
    assert torch.equal(output.sequences.cpu(), expected.sequences)
    assert len(set(expected.sequences[0, -40:].tolist())) > 3
    assert_close(keys_of(output), keys_of(expected))
    if hasattr(card, "gpu"):
        assert (card.stream.captures, card.stream.replays) == (1, 133)


def test_sequences_stop_one_by_one_and_the_step_too_many_leaves_no_trace(card):
    plain = on_cpu("gemma2")
    free = plain.generate(**padded(9), **GREEDY, repetition_penalty=2.0)
    options = GREEDY | {"eos_token_id": [int(free[0, 10]), int(free[1, 14])], "pad_token_id": 7}
    options |= {"repetition_penalty": 2.0, "return_dict_in_generate": True}
    streamers = Recorder(), Recorder()
    expected = plain.generate(**padded(9), **options, streamer=streamers[0])
    with card.active(), expecting_plans():
        output = on_card(card, "gemma2").generate(**moved(padded(9), card), **options, streamer=streamers[1])
    assert expected.sequences[0, -2:].tolist() == [7, 7] and expected.sequences.shape[1] < free.shape[1]
    assert output.sequences.device.type == card.device
    assert torch.equal(output.sequences.cpu(), expected.sequences)
    assert streamers[0].seen == streamers[1].seen
    assert output[CACHE].get_seq_length() == expected[CACHE].get_seq_length()
    assert_close(keys_of(output), keys_of(expected))


@pytest.mark.parametrize(
    "options",
    [
        {"min_new_tokens": 3, "eos_token_id": list(range(400)), "pad_token_id": 0},
        {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(0.2)]},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"do_sample": True, "top_k": 1, "temperature": 0.7},
        {"logits_processor": [lambda ids, scores: -scores]},
        {"num_beams": 2},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_give_transformers_tokens(card, options):
    options = GREEDY | {"max_new_tokens": 4} | options
    expected = on_cpu("qwen3").generate(**padded(6, 2), **options)
    with card.active():
        assert torch.equal(on_card(card, "qwen3").generate(**moved(padded(6, 2), card), **options).cpu(), expected)


def test_a_repetition_penalty_on_a_batch_without_padding(card):
    ids, options = token_ids(2, 3), GREEDY | {"max_new_tokens": 3, "repetition_penalty": 0.2}
    expected = on_cpu("llama3").generate(ids, **options)
    with card.active(), expecting_plans():
        assert torch.equal(on_card(card, "llama3").generate(ids.to(card.device), **options).cpu(), expected)


def test_a_growing_cache_frees_each_layers_old_pool_before_the_next_grows(card, monkeypatch):
    pools, most = [], []

    def noted(*arguments, new_pool=paged_cache.new_pool, **options):
        most.append(sum(each() is not None for each in pools))
        pools.append(weakref.ref((pool := new_pool(*arguments, **options)).untyped_storage()))
        return pool

    monkeypatch.setattr(paged_cache, "new_pool", noted)
    monkeypatch.setattr(paged_layer, "new_pool", noted)
    with card.active(), expecting_plans():
        on_card(card, "llama3").generate(token_ids(1, 63).to(card.device), **GREEDY | {"max_new_tokens": 4})
    assert most == [0, 1, 2, 2, 2, 2]


def test_drafts_give_the_same_tokens(card):
    ids, options = token_ids(1, 3).repeat(1, 3), GREEDY | {"max_new_tokens": 6}
    expected = on_cpu("qwen2-windows").generate(ids, **options)
    with card.active(), expecting_plans():
        tokens = on_card(card, "qwen2-windows").generate(ids.to(card.device), **options, prompt_lookup_num_tokens=3)
    assert torch.equal(tokens.cpu(), expected)


def test_a_seed_gives_the_same_tokens_with_any_settings_of_one_graph_and_with_a_hook(card):
    ids = token_ids(1, 4).to(card.device)
    settings = [{"temperature": 3.0, "top_k": 0}, {"top_k": 40, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.5}]

    def sampled(model, seed):
        torch.manual_seed(seed)
        options = GREEDY | {"do_sample": True, "max_new_tokens": 4, "eos_token_id": list(range(100)), "pad_token_id": 0}
        return model.generate(ids, **options, **settings[seed % 2]).tolist(), torch.rand(1, device=card.device).item()

    with card.active():
        model = on_card(card, "llama3")
        ahead = [sampled(model, seed) for seed in range(3)]
        if hasattr(card, "gpu"):
            assert card.stream.captures == 1
        model.lm_head.register_forward_hook(lambda *_: None)
        assert [sampled(model, seed) for seed in range(3)] == ahead
    assert ahead[0] != ahead[2]


def test_scores_that_cannot_be_sampled_are_an_error(card):
    with card.active(), expecting_plans():
        model = on_card(card, "llama3")
        model.model.norm.weight[0] = torch.nan
        with pytest.raises(RuntimeError, match="cannot sample"):
            model.generate(token_ids(1, 2).to(card.device), **GREEDY | {"do_sample": True})


def test_a_graph_serves_other_caches_and_keeps_neither_those_nor_the_weights(card):
    ids, plain = token_ids(2, 3), on_cpu("llama-biases")
    before = plain(ids).logits
    plain.model.layers[0].mlp.up_proj.weight = plain.model.layers[1].mlp.up_proj.weight
    after = plain(ids).logits
    with card.active(), expecting_plans():
        model = on_card(card, "llama-biases")
        with torch.inference_mode():
            cache = model(ids[:1, :1].to(card.device)).past_key_values
        pool = weakref.ref(cache.layers[0]._pool.untyped_storage())
        del cache
        gc.collect()
        assert pool() is None
        for rows in (slice(1, 2), slice(0, 2), slice(0, 1)):
            assert_close(in_pieces(model, ids[rows], 1), before[rows])
        if hasattr(card, "gpu"):
            assert card.stream.captures == 2

        first, second = (layer.mlp.up_proj for layer in model.model.layers)
        replaced = weakref.ref(first.weight._packed.untyped_storage())
        first.weight = second.weight
        assert replaced() is None
        assert_close(in_pieces(model, ids[:1], 1), after[:1])


def test_graphs_can_be_turned_off(emulated, monkeypatch):
    ids, options = token_ids(1, 3), GREEDY | {"max_new_tokens": 4}
    with emulated.active():
        model = on_card(emulated, "llama3")
        expected, replays = model.generate(ids, **options), emulated.stream.replays
        monkeypatch.setenv("GLLM_CUDA_GRAPHS", "0")
        assert torch.equal(model.generate(ids, **options), expected)
    assert emulated.stream.replays == replays == 2


def test_a_call_within_a_call_has_a_graph_of_its_own(card):
    """So do threads, which the emulator cannot serve."""
    ids, options, inner = token_ids(2, 3), GREEDY | {"max_new_tokens": 4}, []
    expected = on_cpu("llama3").generate(ids, **options)

    class Nested(Recorder):
        def put(self, value):
            super().put(value)
            if len(self.seen) == 3:
                inner.append(model.generate(ids[1:].to(card.device), **options))

    with card.active(), expecting_plans():
        model = on_card(card, "llama3")
        model.generate(ids[:1].to(card.device), **options)  # This leaves an idle graph, which both calls would want.
        outer = model.generate(ids[:1].to(card.device), **options, streamer=Nested())
    assert torch.equal(torch.cat([outer, *inner]).cpu(), expected)


def launches_of_a_token(card, model, batch=1):
    """Returns those of the last step, which is a replay."""
    ids = token_ids(batch, 2)
    model.generate(ids, attention_mask=torch.ones_like(ids), **GREEDY | {"max_new_tokens": 3})
    last = max(index for index, name in enumerate(card.kernels()[:-1]) if name == "sample_kernel")
    (graph,) = card.stream.graphs
    return card.gpu.launches[last + 1 :], graph.torch_operations


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("name", "of_layers"), [("qwen3", [5, 5]), ("gemma2", [5, 5]), ("phi3", [6, 6]), ("qwen3_moe", [5, 8])]
)
def test_a_layer_is_a_few_kernels(emulated, name, of_layers, batch):
    with emulated.active():
        launches, of_torch = launches_of_a_token(emulated, on_card(emulated, name, dtype=torch.bfloat16), batch)
    # The embedding, the first norm, the head and the sampler are the others, and the last norm unless a kernel has it.
    assert len(launches) == sum(of_layers) + 4 + (name in ("qwen3", "phi3"))
    assert of_torch == ["mul_.Tensor"] * (name == "gemma2")
    if emulated.gpu.sm >= 90:
        assert all(each.use_pdl or "elementwise" in each.kernel for each in launches[1:])


@pytest.mark.each_sm
def test_q4_k_m_joins_two_formats_and_attends_on_the_tensor_cores(emulated):
    with emulated.active():
        model = gllm_ext.load_model(k_quant_file(), dtype=torch.float16)
        launches, _ = launches_of_a_token(emulated, model)
    attention = model.model.layers[0].self_attn
    projections = [getattr(attention, f"{name}_proj").weight for name in "qkv"]
    assert len({weight.format for weight in projections}) == 2
    assert all(launches[2].bytes_read_from(weight._packed) >= weight.nbytes * 0.9 for weight in projections)
    assert any(opcode.startswith("mma") for opcode in launches[3].opcodes) == (emulated.gpu.sm >= 75)


def test_only_the_chosen_experts_are_read(emulated):
    with emulated.active():
        model = on_card(emulated, "qwen3_moe")
        launches, _ = launches_of_a_token(emulated, model)
    for weight in model.model.layers[1].mlp.experts.parameters():
        read = 32 * sum(launch.sectors_read_from(weight._packed) for launch in launches)
        assert read == pytest.approx(len(weight._packed) * 3 / 7, rel=0.1)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}], ids=str)
def test_a_token_is_one_graph_launch_few_python_calls_and_a_late_wait(emulated, options):
    tests = str(Path(__file__).parents[1])

    def run(tokens):
        """Counts what is not the emulator's own work. Any method that reads a tensor's values would wait for it."""
        counts, depth = Counter(), 0

        def count(frame, event, function):
            nonlocal depth
            if depth or (event == "call" and frame.f_code.co_filename.startswith(tests)):
                depth += {"call": 1, "return": -1}.get(event, 0)
            elif event in ("call", "c_call"):
                counts["calls"] += 1
                if event == "c_call" and function.__name__ in ("item", "tolist", "cpu", "numpy"):
                    counts[f"{function.__name__} in {frame.f_code.co_name}"] += 1

        emulated.stream.log.clear()
        emulated.stream.replays = 0
        sys.setprofile(count)
        try:
            model.generate(token_ids(1, 2), **GREEDY | options | {"max_new_tokens": tokens, "eos_token_id": 9999})
        finally:
            sys.setprofile(None)
        return counts

    with emulated.active():
        model = on_card(emulated, "llama3")
        run(2)
        short, long = run(2), run(10)
    extra = long - short
    assert extra.pop("calls") / 8 <= 150
    assert extra == {"tolist in wait": 8, "tolist in _append": 8}  # Both tensors are on the host.
    # The wait for a step's token comes after the launch of the next step.
    assert emulated.stream.log == [*(f"{event} {step}" for step in range(9) for event in ("replay", "wait")), "wait 9"]
