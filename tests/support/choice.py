"""The tests of `route_experts` and `sample` that run on every device, against torch in f64 and transformers."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from transformers.generation import logits_process as hf

from gllm_ext import ops

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
VOCABULARY = 8203
FILTERS = [
    {},
    {"temperature": 0.6, "top_k": 40},
    {"top_k": 1500},
    {"top_p": 0.8},
    {"min_p": 0.05},
    {"temperature": 1.7, "top_k": 1100, "top_p": 0.9, "min_p": 0.02},
]


def routed(run, logits, top_k, **options):
    """`run` brings back one tensor, so both results travel as f32."""

    def route(logits):
        moved = {name: each.to(logits.device) if torch.is_tensor(each) else each for name, each in options.items()}
        weights, ids = ops.route_experts(logits[:, 1:], top_k, **moved)
        assert (weights.dtype, ids.dtype) == (F32, torch.int64)
        return torch.stack([weights, ids.float()])

    weights, ids = run(route, torch.cat([logits[:, :1], logits], 1))
    return weights.double(), ids.long()


def probabilities(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    scores = hf.TemperatureLogitsWarper(float(temperature))(None, logits.double())
    for warper in (
        hf.TopKLogitsWarper(top_k or logits.shape[1]),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ):
        # Top-p leaves the order of equal scores to torch's sort, which defines one only if it is stable.
        with mock.patch.object(torch, "sort", partial(torch.sort, stable=True)):
            scores = warper(None, scores)
    return scores.softmax(-1)


def sampled(run, logits, uniforms, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    return run(torch.ops.gllm_ext.sample, logits, uniforms, temperature, top_k, top_p, min_p)


def assert_picked(tokens, expected, uniforms):
    """A token's share of the cumulative distribution holds its random number, within a softmax's tolerance."""
    own, upto = (each.gather(1, tokens[:, None])[:, 0] for each in (expected, expected.cumsum(1)))
    assert (own > 0).all()
    assert ((upto - own - 1e-5 <= uniforms) & (uniforms <= upto + 1e-5)).all()


def random_logits(rows, vocabulary, dtype):
    """In 16 bits, many are equal."""
    return (2 * torch.randn(rows, vocabulary)).masked_fill(torch.rand(rows, vocabulary) < 0.1, -math.inf).to(dtype)


class EveryDevice:
    """A subclass has the fixture `run`, which calls a function on the device, from and to the CPU."""

    @pytest.mark.parametrize("renormalize", [True, False])
    @pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
    @pytest.mark.parametrize(
        ("experts", "top_k"), [pytest.param(7, 3, marks=pytest.mark.each_sm), (1, 1), (33, 33), (129, 8), (300, 70)]
    )
    def test_routing(self, run, experts, top_k, dtype, renormalize):
        logits = (3 * torch.randn(6, experts)).to(dtype)
        logits[1], logits[2], logits[3, 1::2] = logits[1].round(), 0, -math.inf
        logits[2, ::2], logits[4] = -0.0, 100 * logits[4]  # Row 4 has experts whose weights all underflow to 0.
        weights, ids = routed(run, logits, top_k, renormalize=renormalize)
        assert ids.tolist() == [sorted(range(experts), key=lambda i: -row[i])[:top_k] for row in logits.tolist()]
        expected = logits.double().softmax(1).gather(1, ids)
        expected = expected / expected.sum(1, keepdim=True) if renormalize else expected
        torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-37)

    @pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
    @pytest.mark.parametrize(
        ("experts", "groups", "top_groups", "has_bias", "renormalize"),
        [
            pytest.param(35, 5, 2, True, True, marks=pytest.mark.each_sm),
            (96, 32, 31, False, False),
            (41, 1, 1, True, False),
            (9, 3, 3, False, True),
        ],
    )
    def test_the_variants_of_routing(self, run, scoring, experts, groups, top_groups, has_bias, renormalize):
        logits, bias, scales = (
            torch.randn(4, experts),
            has_bias * (torch.randn(experts) / 8 - 1),
            torch.rand(experts).half(),
        )
        options = {"scoring": scoring, "bias": bias if has_bias else None, "groups": groups, "top_groups": top_groups}
        options |= {"renormalize": renormalize, "eps": 0.25, "scale": 2.5, "expert_scales": scales}
        weights, ids = routed(run, logits, 5, **options)
        scores, size = (
            logits.double().sigmoid() if scoring == "sigmoid" else logits.double().softmax(1),
            experts // groups,
        )
        for ranks, chosen in zip((scores + bias).tolist(), ids.tolist(), strict=True):
            best = sorted(range(groups), key=lambda g: -sum(sorted(ranks[g * size :][:size])[-2:]))[:top_groups]
            assert chosen == sorted((i for i in range(experts) if i // size in best), key=lambda i: -ranks[i])[:5]
        expected = scores.gather(1, ids)
        expected = expected / (expected.sum(1, keepdim=True) + 0.25) if renormalize else expected
        torch.testing.assert_close(weights, 2.5 * expected * scales[ids], rtol=1e-5, atol=0)

    @pytest.mark.parametrize("renormalize", [True, False])
    def test_a_token_without_a_softmax_gets_nan_and_different_experts(self, run, renormalize):
        logits = torch.randn(5, 40)
        logits[0], logits[1, 37], logits[2], logits[3, 5] = math.nan, math.nan, -math.inf, math.inf
        weights, ids = routed(run, logits, 4, renormalize=renormalize)
        assert weights[:4].isnan().all() and weights[4].isfinite().all()
        assert ids[:, 0].tolist() == [0, 37, 0, 5, logits[4].argmax()]
        assert all(len(set(row) & set(range(40))) == 4 for row in ids.tolist())

    @pytest.mark.parametrize("filters", FILTERS, ids=lambda filters: "-".join(filters) or "plain")
    @pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
    def test_sampling_has_the_distribution_of_transformers(self, run, dtype, filters):
        logits, uniforms = random_logits(3, VOCABULARY, dtype), torch.rand(3, dtype=torch.float64)
        before = logits.clone()
        assert_picked(sampled(run, logits, uniforms, **filters), probabilities(logits, **filters), uniforms)
        assert torch.equal(logits, before)

    @pytest.mark.each_sm
    def test_the_first_and_the_last_random_number(self, run):
        logits, filters = random_logits(1, 13, F16).expand(2, -1), {"top_k": 5, "top_p": 0.99}
        kept = probabilities(logits, **filters)[0].nonzero()[:, 0]
        tokens = sampled(run, logits, torch.tensor([0, 1 - 2**-53], dtype=torch.float64), **filters)
        assert torch.equal(tokens, kept[[0, -1]])

    def test_tokens_that_tie_with_the_last_of_top_k_stay(self, run):
        logits, uniforms = torch.tensor([[1.0, 0, 1, 2, 1, 0]] * 2), torch.tensor([0.1, 0.99], dtype=torch.float64)
        assert sampled(run, logits, uniforms, top_k=2).tolist() == [0, 4]

    @pytest.mark.parametrize(
        "filters", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-300}], ids=str
    )
    def test_the_strictest_filters_leave_the_best_token(self, run, filters):
        logits = random_logits(1, 100, F32)
        assert torch.equal(run(lambda x: ops.sample(x, **filters), logits), logits.argmax(1))

    def test_the_loosest_filters_leave_all_that_are_possible(self, run):
        logits, uniforms = random_logits(1, 100, F32), torch.rand(1, dtype=torch.float64)
        tokens = sampled(run, logits, uniforms, temperature=1e300, top_k=1 << 40)
        assert_picked(tokens, probabilities(logits, temperature=1e300), uniforms)

    @pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
    def test_greedy_is_argmax(self, run, dtype):
        logits = random_logits(4, VOCABULARY, dtype)
        logits[0, -1], logits[1, [8200, 77, 4000]], logits[2, [9, 8197]], logits[3] = 20, 20, math.nan, -math.inf
        tokens = run(lambda x: ops.sample(x, temperature=0, top_k=3), logits)
        assert tokens.dtype == torch.int64 and tokens.tolist() == [VOCABULARY - 1, 77, 9, 0]

    def test_no_rows(self, run):
        assert run(ops.sample, torch.zeros(0, 5)).shape == (0,)
        assert routed(run, torch.zeros(0, 5), 2)[1].shape == (0, 2)
