"""The tests of `attention` that run on every device, and what it should give by torch in f64."""

import math
from functools import partial

import pytest
import torch

from gllm_ext.ops import attention
from support.products import TOLERANCES

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TYPES = [(F32, F32), (F16, F16), (BF16, BF16), (F32, F16), (F32, BF16)]  # of q, and of k and v
# Few queries, and many, in the types that have tensor cores and in one that has not.
REGIMES = pytest.mark.parametrize(
    ("queries", "dtype"), [(1, BF16), (3, F32), (70, F16), (10, F32)], ids=["one", "few", "prompt", "f32-prompt"]
)


def operands(queries, keys, *, batch=1, heads=(1, 1), head_dim=64, dtype=F32, cache_dtype=None, value_dim=None):
    q = torch.randn(batch, heads[0], queries, head_dim).to(dtype)
    k, v = (
        torch.randn(batch, heads[1], keys, size).to(cache_dtype or dtype) for size in (head_dim, value_dim or head_dim)
    )
    return q, k, v


def weights_of(q, k, *, causal=False, scale=None, mask=None, key_lengths=None, window=None, softcap=None, sinks=None):
    """A mask must broadcast as torch's do."""
    scores = q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(mask == 0, -math.inf)
    for batch, length in enumerate([k.shape[2]] * len(q) if key_lengths is None else key_lengths.tolist()):
        seen, diagonal = torch.ones(scores.shape[2:], dtype=torch.bool), length - q.shape[2]
        seen[:, length:] = False
        seen = seen.tril(diagonal) if causal else seen
        seen = seen.triu(diagonal - window + 1) if window else seen
        scores[batch].masked_fill_(~seen, -math.inf)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    share = 1 if sinks is None else (scores.logsumexp(-1, keepdim=True) - sinks.double()[:, None, None]).sigmoid()
    return (share * scores.softmax(-1)).masked_fill(is_blind, 0)


def wrong_elements(actual, q, k, v, **options):
    """Each is held to a product's tolerance, relative to the root of the sum of its squared terms."""
    weights, values = weights_of(q, k, **options), v.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    assert (actual.dtype, actual.shape) == (q.dtype, (*q.shape[:3], v.shape[3]))
    size = (weights.square() @ values.square()).sqrt()
    return ~((actual - weights @ values).abs() <= TOLERANCES[q.dtype] * size)


def assert_attends(actual, q, k, v, **options):
    is_wrong = wrong_elements(actual, q, k, v, **options)
    assert not is_wrong.any(), f"{is_wrong.sum()} wrong, the first at {is_wrong.nonzero()[0]}"


def spoiled(cache, is_spoiled):
    """With NaN or an infinity in some columns of the tokens that `is_spoiled` marks, as [batch, keys]."""
    junk = torch.tensor([math.nan, math.inf, -math.inf])[torch.randint(3, (*cache.shape[:3], 1))].to(cache.dtype)
    return torch.where(is_spoiled[:, None, :, None] & (torch.rand(cache.shape) < 0.05), junk, cache)


def call_each_cuda_kernel(card):
    for dtype in (F32, F16, BF16):
        for queries in (1, 4, 8):
            card.run(attention, *operands(queries, 1, head_dim=8, value_dim=16, dtype=dtype))
        for head_dim in (64, 128, 256):
            card.run(attention, *operands(1, 2, head_dim=head_dim, dtype=dtype))
        for head_dim, value_dim in ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256)):
            for attend in (attention, partial(attention, mask=torch.ones(1, 1, dtype=torch.bool))):
                card.run(attend, *operands(9, 1, head_dim=head_dim, value_dim=value_dim, dtype=dtype))
        for head_dim, value_dim in ((512, 512), (576, 512), (576, 576)):
            card.run(attention, *operands(9, 1, head_dim=head_dim, value_dim=value_dim, dtype=dtype))
    card.run(attention, *operands(1, 200, head_dim=3))
    card.run(attention, *operands(1, 1, head_dim=257))


class EveryDevice:
    """A subclass has the fixture `attend`. It is `attention` from and to the CPU, and also takes a function `view`,
    which it applies to q, k and v once they are on the device.
    """

    @pytest.fixture
    def check(self, attend):
        return lambda *operands, **options: assert_attends(attend(*operands, **options), *operands, **options)

    @pytest.mark.parametrize(("dtype", "cache_dtype"), TYPES, ids=str)
    @pytest.mark.parametrize(("queries", "heads"), [(1, (2, 2)), (1, (6, 2)), (2, (5, 1)), (17, (2, 1))])
    def test_types_and_groups(self, check, dtype, cache_dtype, queries, heads):
        check(*operands(queries, 37, batch=2, heads=heads, head_dim=32, dtype=dtype, cache_dtype=cache_dtype))

    @pytest.mark.parametrize("head_dim", [1, 7, 8, 40, 64, 80, 96, 100, 128, 136, 255, 256])
    @pytest.mark.parametrize(("queries", "dtype"), [(1, F32), (2, BF16), (9, F16)], ids=str)
    def test_head_sizes(self, check, head_dim, queries, dtype):
        check(*operands(queries, 67, head_dim=head_dim, dtype=dtype), causal=True)

    @pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
    def test_a_prompt_of_several_tiles(self, check, head_dim):
        check(*operands(131, 131, head_dim=head_dim, dtype=BF16 if head_dim == 64 else F16), causal=True)

    @pytest.mark.parametrize(
        ("queries", "keys"), [(1, 1), (1, 513), (2, 1100), (5, 512), (8, 130), (64, 64), (65, 193)]
    )
    def test_sizes(self, check, queries, keys):
        check(*operands(queries, keys, head_dim=16, dtype=F16), causal=queries % 2 == 1)

    @pytest.mark.parametrize(("queries", "keys"), [(5, 2), (140, 9), (1, 0), (20, 0)])
    def test_queries_before_the_first_key_give_zeros(self, check, queries, keys):
        check(*operands(queries, keys, head_dim=8, dtype=F16), causal=True)

    @REGIMES
    @pytest.mark.parametrize(("window", "causal"), [(1, True), (33, True), (140, True), (20, False), (1 << 40, True)])
    def test_window(self, check, queries, dtype, window, causal):
        check(*operands(queries, 150, head_dim=16, dtype=dtype), causal=causal, window=window)

    @REGIMES
    @pytest.mark.parametrize(
        "options", [{"softcap": 2.0, "scale": 1.0}, {"softcap": 1e6}, {"scale": -0.3}, {"scale": 0.0}], ids=str
    )
    def test_scale_and_soft_cap(self, check, queries, dtype, options):
        check(*operands(queries, 75, head_dim=16, dtype=dtype), causal=True, **options)

    @REGIMES
    @pytest.mark.parametrize(
        ("mask_dtype", "full_axes"), [(torch.bool, "bhqk"), (F32, "hk"), (F16, "bqk"), (BF16, "qk"), (torch.bool, "bq")]
    )
    def test_masks_broadcast(self, check, queries, dtype, mask_dtype, full_axes):
        shape = [size if axis in full_axes else 1 for axis, size in zip("bhqk", (2, 2, queries, 41), strict=True)]
        mask = torch.rand(shape[::-1]).permute(3, 2, 1, 0) < 0.7
        mask[0, 0, 0] = False
        if mask_dtype != torch.bool:
            mask = torch.randn(shape).where(mask, -math.inf).to(mask_dtype)
        check(*operands(queries, 41, batch=2, heads=(2, 1), head_dim=8, dtype=dtype), mask=mask)

    @REGIMES
    def test_everything_at_once(self, check, queries, dtype):
        mask = torch.randn(2, 1, queries, 200).where(torch.rand(200) < 0.8, -math.inf)
        options = {"causal": True, "window": 90, "softcap": 3.0, "scale": 0.5, "key_lengths": torch.tensor([170, 60])}
        check(*operands(queries, 200, batch=2, heads=(2, 1), head_dim=8, dtype=dtype), mask=mask, **options)

    @REGIMES
    def test_the_unfilled_part_of_a_cache_has_no_effect(self, attend, queries, dtype):
        q, k, v = operands(queries, 600, batch=3, head_dim=16, dtype=dtype)
        lengths = torch.tensor([0, 131, 2], dtype=torch.int32)
        is_unfilled = torch.arange(600) >= lengths[:, None]
        for causal in (False, True):
            actual = attend(q, spoiled(k, is_unfilled), spoiled(v, is_unfilled), causal=causal, key_lengths=lengths)
            assert_attends(actual, q, k, v, causal=causal, key_lengths=lengths)

    @REGIMES
    @pytest.mark.parametrize("is_additive", [False, True])
    def test_padding_has_no_effect(self, attend, queries, dtype, is_additive):
        q, k, v = operands(queries, 280, batch=2, head_dim=16, dtype=dtype)
        is_padding = torch.arange(280) < torch.tensor([[135], [280]])
        is_padding[0, 260:263] = True
        mask = torch.zeros(2, 280).masked_fill(is_padding, -math.inf) if is_additive else (~is_padding).long()
        actual = attend(q, spoiled(k, is_padding), spoiled(v, is_padding), mask=mask)
        assert_attends(actual, q, k, v, mask=mask[:, None, None])

    @pytest.mark.parametrize(
        ("queries", "dtype", "head_dim"), [(6, F32, 64), (70, F16, 96), (20, BF16, 64), (7, F16, 512)], ids=str
    )
    @pytest.mark.parametrize("junk", [math.nan, math.inf])
    @pytest.mark.parametrize("operand", ["k", "v"])
    def test_a_spoiled_token_reaches_just_the_queries_that_see_it(
        self, attend, queries, dtype, head_dim, junk, operand
    ):
        q, k, v = operands(queries, 80, head_dim=head_dim, dtype=dtype)
        q[..., -1], cache = 1, {"k": k.clone(), "v": v.clone()}
        cache[operand][0, 0, -5, -1] = junk
        actual = attend(q, cache["k"], cache["v"], causal=True, window=3)
        sees_it = torch.zeros(queries, dtype=torch.bool)
        sees_it[-5:-2] = True
        assert not actual[0, 0, sees_it, -1].isfinite().any()
        assert not wrong_elements(actual, q, k, v, causal=True, window=3)[0, 0, ~sees_it].any()

    @REGIMES
    def test_nan_in_a_query_stays_in_its_row(self, attend, queries, dtype):
        q, k, v = operands(queries, 140, heads=(2, 1), head_dim=8, dtype=dtype)
        q[0, 1, -1, 3] = math.nan
        actual = attend(q, k, v)
        assert actual[0, 1, -1].isnan().all()
        assert wrong_elements(actual, q, k, v).sum() == 8

    @REGIMES
    @pytest.mark.parametrize("sign", [1, -1])
    def test_extreme_scores(self, check, queries, dtype, sign):
        """Products of small integers are exact, so the largest of these scores, near 1e10, tie exactly."""
        _, k, v = operands(queries, 140, head_dim=8, dtype=dtype)
        q, k = torch.randint(1, 3, (1, 1, queries, 8)) * 1024 * sign, torch.randint_like(k, 1, 3) * 1024
        check(q.to(dtype), k, v, scale=512.0)

    @REGIMES
    def test_the_lowest_finite_bias_hides_too(self, check, queries, dtype):
        mask = torch.zeros(1, 1, 1, 140).masked_fill(torch.arange(140) < 130, torch.finfo(F32).min)
        check(*operands(queries, 140, head_dim=8, dtype=dtype), mask=mask)

    @pytest.mark.parametrize("queries", [2, 12])
    @pytest.mark.parametrize(
        "view",
        [
            pytest.param(lambda x: x[..., :16].transpose(1, 2).contiguous().transpose(1, 2), id="token-major"),
            pytest.param(lambda x: x[:, 1:, 1:, 8:24], id="sliced"),
            pytest.param(lambda x: x[..., 1:17], id="odd-offset"),
            pytest.param(lambda x: x[..., :17].contiguous()[..., :16], id="odd-pitch"),
            pytest.param(lambda x: x[..., ::2], id="strided-columns"),
            pytest.param(lambda x: x[:1, :1].expand_as(x), id="expanded"),
        ],
    )
    def test_views(self, attend, queries, view):
        tensors = operands(queries, 35, batch=2, heads=(2, 2), head_dim=32, dtype=F16)
        assert_attends(attend(*tensors, view=view, causal=True), *map(view, tensors), causal=True)

    @pytest.mark.parametrize("shape", [(0, 2, 3, 8), (1, 0, 3, 8), (1, 2, 0, 8), (1, 2, 3, 0)])
    def test_empty_inputs(self, attend, shape):
        q = torch.ones(shape)
        assert attend(q, q, q, causal=True).shape == shape

    @REGIMES
    @pytest.mark.parametrize("options", [{"softcap": 2.0}, {"scale": 0.4}], ids=str)
    def test_sinks(self, check, queries, dtype, options):
        """They are neither scaled nor capped. The first sequence's keys are split, and the second's first queries
        see no key.
        """
        sinks = torch.tensor([6.0, -math.inf, 0.5, 3.0]).to(F16 if "scale" in options else dtype)
        options = options | {"causal": True, "key_lengths": torch.tensor([290, 2]), "sinks": sinks}
        check(*operands(queries, 290, batch=2, heads=(4, 2), head_dim=16, dtype=dtype), **options)

    @REGIMES
    def test_extreme_sinks(self, attend, queries, dtype):
        q, k, v = operands(queries, 30, heads=(3, 1), head_dim=16, dtype=dtype)
        actual = attend(q, k, v, sinks=torch.tensor([-1e30, 1e30, math.nan]))
        assert_attends(actual[:, :1], q[:, :1], k, v)
        assert actual[:, 1].eq(0).all() and actual[:, 2].isnan().all()

    @pytest.mark.parametrize(
        ("head_dim", "value_dim"),
        [(192, 128), (16, 80), (64, 7), (3, 264), (264, 264), (512, 512), (576, 512), (575, 576)],
    )
    @pytest.mark.parametrize(("queries", "dtype"), [(1, F32), (2, BF16), (9, F16)], ids=str)
    def test_large_heads_and_values_of_another_size(self, check, head_dim, value_dim, queries, dtype):
        check(*operands(queries, 67, heads=(2, 1), head_dim=head_dim, value_dim=value_dim, dtype=dtype), causal=True)

    @pytest.mark.parametrize(
        ("queries", "dtype", "head_dim", "value_dim"),
        [(1, BF16, 48, 32), (10, F32, 48, 32), (14, F16, 576, 512), (1, BF16, 272, 264)],
        ids=str,
    )
    def test_values_that_are_the_start_of_their_keys(self, attend, queries, dtype, head_dim, value_dim):
        q, k, _ = operands(queries, 140, heads=(5, 1), head_dim=head_dim, dtype=dtype)
        is_padding = (torch.arange(140) % 50 == 3)[None]
        bad = spoiled(k, is_padding)
        actual = attend(q, bad, bad[..., :value_dim], mask=~is_padding[None, None])
        assert_attends(actual, q, k, k[..., :value_dim], mask=~is_padding)

    @pytest.mark.parametrize(("queries", "keys", "dtype"), [(1, 200, BF16), (19, 70, F16), (3, 150, F32)], ids=str)
    def test_everything_at_once_with_large_heads(self, attend, queries, keys, dtype):
        q, k, v = operands(queries, keys, batch=2, heads=(4, 2), head_dim=320, value_dim=392, dtype=dtype)
        is_padding, lengths = torch.rand(2, keys) < 0.2, torch.tensor([keys - 3, 11])
        mask = torch.randn(2, 4, queries, keys).masked_fill(is_padding[:, None, None], -math.inf)
        options = {"causal": True, "window": keys - 40, "softcap": 3.0, "key_lengths": lengths, "sinks": torch.randn(4)}
        is_hidden = is_padding | (torch.arange(keys) >= lengths[:, None])
        actual = attend(q, spoiled(k, is_hidden), spoiled(v, is_hidden), mask=mask, **options)
        assert_attends(actual, q, k, v, mask=mask, **options)
