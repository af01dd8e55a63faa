"""Attention's CUDA kernels."""

import pytest
import torch

from gllm_ext.ops import attention
from support.attention import BF16, F16, F32, EveryDevice, assert_attends, operands, spoiled, wrong_elements
from support.cards import EmulatedCard

PREFILL, DECODE, MERGE = "prefill_attention_kernel", "decode_attention_kernel", "merge_states_kernel"
LARGE_HEAD, WGMMA = "large_head_attention_kernel", "wgmma_prefill_kernel"


def run(card, q, k, v, *, view=lambda x: x, mask=None, key_lengths=None, sinks=None, **options):
    def attend(q, k, v, mask, key_lengths, sinks):
        return attention(view(q), view(k), view(v), mask=mask, key_lengths=key_lengths, sinks=sinks, **options)

    return card.run(attend, q, k, v, mask, key_lengths, sinks)


def kernel_for(sm, q, v, mask=None):
    is_aligned = q.stride(3) != 1 or all(size % 8 == 0 for size in (q.storage_offset(), *q.stride()[:3]))
    if sm < {F16: 75, BF16: 80}.get(q.dtype, 1000) or not is_aligned or q.shape[3] % 8 or v.shape[3] % 8:
        return DECODE
    if max(q.shape[3], v.shape[3]) > 256:
        return LARGE_HEAD if v.shape[3] <= 512 else DECODE
    if q.shape[2] <= 8:
        return DECODE
    return WGMMA if sm == 90 and mask is None and v.shape[2] > 0 else PREFILL


class TestEachCard(EveryDevice):
    @pytest.fixture
    def attend(self, card):
        def emulate(q, k, v, view=lambda x: x, **options):
            sm, early = card.gpu.sm, EmulatedCard(card.gpu.sm)
            result = run(early, q, k, v, view=view, **options)
            if (kernel := kernel_for(sm, view(q), view(v), options.get("mask"))) == DECODE:
                assert early.kernels() in ([[DECODE], [DECODE, MERGE]] if q.numel() else [[]])
                return result
            assert early.kernels() in ([kernel], [LARGE_HEAD, MERGE])
            assert early.gpu.launches[0].bank_conflicts == 0
            if sm >= 80:  # Nothing else copies asynchronously.
                late = run(EmulatedCard(sm, late=True, seed=2), q, k, v, view=view, **options)
                torch.testing.assert_close(late, result, rtol=0, atol=0, equal_nan=True)
            return result

        return emulate if isinstance(card, EmulatedCard) else lambda *tensors, **options: run(card, *tensors, **options)

    @pytest.mark.parametrize(
        ("queries", "keys", "head_dim"), [(1, 20, 8), (1, 300, 8), (12, 20, 8), (1, 20, 512), (1, 130, 512)]
    )
    def test_a_length_out_of_range_gives_nan(self, attend, queries, keys, head_dim):
        tensors = operands(queries, keys, batch=4, head_dim=head_dim, dtype=F16)
        actual = attend(*tensors, key_lengths=torch.tensor([keys + 1, keys, -1, (1 << 32) + 5]))
        assert actual[[0, 2, 3]].isnan().all()
        assert not wrong_elements(actual, *tensors)[1].any()

    @pytest.mark.parametrize("head_dim", [64, 96, 128, 192, 256])
    def test_a_prompt_with_a_mask(self, check, head_dim):
        """On SM90 only a mask leads to the kernel on mma.sync."""
        tensors = operands(70, 70, head_dim=head_dim, value_dim=128 if head_dim == 192 else None, dtype=F16)
        check(*tensors, mask=torch.rand(1, 1, 70, 70) < 0.8)

    @pytest.mark.parametrize("step", [0.01, 0.04, 0.125, 2.0, -0.125])
    def test_scores_that_keep_rising(self, check, step):
        """On SM90 a row's maximum moves only once a score is far past it. These get there after several tiles of keys
        or within each, and the rows of one warp at different times.
        """
        q, k, v = operands(20, 700, head_dim=8, dtype=F16)
        q[..., 0], k[..., 0] = torch.linspace(0, 1, 20), torch.arange(700) * step
        check(q, k, v, scale=1.0)


@pytest.mark.parametrize(("head_dim", "window"), [(16, None), (16, 150), (136, 150)])
def test_a_block_goes_through_many_work_tiles(card, head_dim, window):
    """Some see no key, and the rings wrap round between the others. A real card needs more heads for that."""
    is_emulated = isinstance(card, EmulatedCard)
    heads, lengths = (1, 1) if is_emulated else (150, 3), torch.tensor([400, 0, 70, 270])
    q, k, v = operands(140, 410, batch=4, heads=heads, head_dim=head_dim, dtype=F16)
    is_unfilled, options = torch.arange(410) >= lengths[:, None], {"causal": True, "window": window}
    card = EmulatedCard(card.gpu.sm, sm_count=2, late=True) if is_emulated else card
    actual = run(card, q, spoiled(k, is_unfilled), spoiled(v, is_unfilled), key_lengths=lengths, **options)
    assert_attends(actual, q, k, v, key_lengths=lengths, **options)


def test_more_heads_than_are_under_way_at_a_time(card):
    tensors = operands(130, 3, batch=5, heads=(7, 1), head_dim=8, dtype=F16)
    assert_attends(run(card.with_sms(3), *tensors), *tensors)


def bytes_read_from_cache(card, q, k, v, **options):
    k, v = k.clone(), v.clone()  # apart, so that they are counted apart
    run(card, q, k, v, **options)
    return [sum(launch.bytes_read_from(cache) for launch in card.gpu.launches) for cache in (k, v)]


def test_decoding_reads_each_key_once_for_a_whole_gqa_group(emulated):
    q, k, v = operands(1, 512, heads=(8, 1), dtype=F16)
    assert bytes_read_from_cache(emulated, q, k, v) == [k.nbytes, v.nbytes]
    assert emulated.kernels() == [DECODE, MERGE]


@pytest.mark.parametrize("queries", [1, 12])
@pytest.mark.parametrize(
    "options",
    [
        {"key_lengths": torch.tensor([64])},
        {"mask": torch.arange(1024)[None] // 64 == 5},
        {"mask": (torch.arange(1024)[None] // 64 == 15).float().log()},
        {"causal": True, "window": 64},
    ],
    ids=["length", "mask", "bias", "window"],
)
def test_hidden_tiles_are_not_read(emulated, queries, options):
    q, k, v = operands(queries, 1024, dtype=F16)
    in_sight = 64 + (queries - 1) * ("window" in options)
    # The decode kernel has a block for every eight queries, and reads 32 keys at a time. TMA reads 64.
    most = {PREFILL: in_sight, DECODE: -(-queries // 8) * -(-in_sight // 32) * 32, WGMMA: -(-in_sight // 64) * 64}[
        kernel_for(emulated.gpu.sm, q, v, options.get("mask"))
    ]
    assert all(0 < count <= most * k[0, 0, 0].nbytes for count in bytes_read_from_cache(emulated, q, k, v, **options))


def test_a_causal_prefill_skips_the_tiles_above_the_diagonal(emulated):
    q, k, v = operands(256, 256, head_dim=8, dtype=F16)
    tile = 8 if kernel_for(emulated.gpu.sm, q, v) == DECODE else 128
    triangle = sum(-(-end // 32) * 32 for end in range(tile, 257, tile)) * k[0, 0, 0].nbytes
    assert bytes_read_from_cache(emulated, q, k, v, causal=True) == [triangle, triangle]


@pytest.mark.parametrize("queries", [1, 12])
def test_launches_do_not_depend_on_the_lengths(emulated, queries):
    tensors, shapes = operands(queries, 300, head_dim=8, dtype=F16), []
    for length in (0, 40, 300):
        emulated.gpu.launches.clear()
        run(emulated, *tensors, key_lengths=torch.tensor([length]))
        shapes.append([(each.kernel, each.grid, each.block, each.shared_bytes) for each in emulated.gpu.launches])
    assert shapes[0] == shapes[1] == shapes[2] != []


def test_the_order_of_blocks_changes_no_bit(emulated):
    tensors = operands(2, 700, heads=(2, 1), head_dim=8, dtype=F32)
    assert torch.equal(run(emulated, *tensors), run(EmulatedCard(emulated.gpu.sm, seed=7), *tensors))


def test_more_splits_than_a_warp_has_lanes(card):
    tensors = operands(1, 4500, head_dim=8, dtype=F16)
    assert_attends(run(card, *tensors), *tensors)


def test_a_full_grid_is_not_split(emulated):
    card, tensors = EmulatedCard(emulated.gpu.sm, sm_count=1), operands(1, 400, heads=(4, 4), head_dim=8, dtype=BF16)
    assert_attends(run(card, *tensors, causal=True), *tensors, causal=True)
    assert card.kernels() == [DECODE]


@pytest.mark.parametrize("queries", [2, 12])
def test_offsets_past_32_bits(emulated, queries):
    """The pages between the two heads are never touched."""
    q, k, v = operands(queries, 20, heads=(2, 2), head_dim=8, dtype=F16)
    stride = (1 << 31) + 64
    storage = torch.UntypedStorage(2 * (stride + 1024))
    far = [
        torch.empty(0, dtype=F16).set_(storage, 256 * i, x.shape, (0, stride, 8, 1)) for i, x in enumerate((q, k, v))
    ]
    assert_attends(run(emulated, *map(torch.Tensor.copy_, far, (q, k, v))), q, k, v)
