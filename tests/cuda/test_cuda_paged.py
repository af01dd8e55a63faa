"""The CUDA kernels for a paged KV cache."""

from unittest import mock

import pytest
import torch

from gllm_ext import ops
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda.graph import Graph
from support import paged
from support.attention import BF16, F16, F32
from support.paged import REGIMES, Batch, appended, each_pool, random_rows
from support.products import TOLERANCES

each_kernel = pytest.mark.parametrize("queries", [None, [2, 3, 1, 2], [12, 9, 10, 11]], ids=["one", "few", "many"])


class TestEachCard(paged.EveryDevice):
    rounds_to_the_pool = True

    @pytest.fixture
    def run(self, card):
        return card.run


@pytest.mark.parametrize(
    ("dtype", "queries", "kernel"),
    [(F16, [8], "paged_attention"), (F16, [9], "prefill_attention"), (F32, [9], "paged_attention")],
)
def test_a_call_is_one_kernel(emulated, dtype, queries, kernel):
    Batch([20], queries, types=(dtype, dtype)).attend(emulated.run)
    if kernel == "prefill_attention":
        kernel = {70: "paged_attention", 90: "wgmma_prefill"}.get(emulated.gpu.sm, kernel)
    assert emulated.kernels() == [f"{kernel}_kernel"]


@pytest.mark.parametrize("heads", [16, 64, 128])
def test_mla_reads_each_key_once_for_as_many_heads_as_a_block_holds(emulated, heads):
    batch = Batch([64], types=(F16, F16), heads=(heads, 1), head_dim=576, value_dim=512)
    TestEachCard().check(emulated.run, batch)
    held = {70: 4, 75: 16, 80: 64, 90: 64, 100: 64}.get(emulated.gpu.sm, 32)
    read = sum(launch.bytes_read_from(batch.pages) for launch in emulated.gpu.launches)
    assert read == -(-heads // held) * 2 * 64 * (
        576 if emulated.gpu.sm >= 75 else 576 + 512
    )  # The FMA units load values anew.


def test_a_bad_length_gives_nan_when_large_heads_are_split(card):
    batch = Batch([70, 20, 30], [2, 3, 1], types=(F16, F16), head_dim=512)
    batch.lengths[1] = -1
    actual = batch.attend(card.run)
    assert batch.wrong_tokens(actual, TOLERANCES[F16]) == [2, 3, 4]
    assert actual[2:5].isnan().all()


@each_kernel
@pytest.mark.parametrize("bad", [-1, 129, 1 << 32, -(1 << 63), (1 << 63) - 1])
def test_a_bad_length_or_page_gives_its_sequence_nan(card, queries, bad):
    batch = Batch([70, 20, 100, 30], queries, types=(F16, F16), heads=(1, 1), head_dim=8, window=40)
    batch.lengths[1] = batch.table[2, 0] = bad
    actual, first, end = batch.attend(card.run), batch.starts[1], batch.starts[3]
    assert batch.wrong_tokens(actual, TOLERANCES[F16]) == list(range(first, end))
    assert actual[first:end].isnan().all()


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize(
    "starts",
    [[1, 9, 30], [0, 9, 29], [0, 9, 31], [0, 31, 30], [-1, 9, 29], [30, 0, 30], [0, 1 << 62, -(1 << 63)]],
    ids=str,
)
def test_bad_cu_seqlens_give_nan(card, dtype, starts):
    batch = Batch([70, 30], [9, 21], types=(dtype, dtype), head_dim=8)
    batch.cu_seqlens = torch.tensor(starts)
    assert batch.attend(card.run).isnan().all()


@each_pool
def test_a_bad_slot_is_skipped_and_the_others_get_the_bytes_of_the_cpu(card, pool_type):
    (k, v), pages = torch.randn(2, 6, 2, 40), random_rows((2, 2, 2, 64), 40, pool_type)
    slots = torch.tensor([-1, 127, 128, (1 << 32) + 5, 3, -(1 << 63)])
    actual = appended(card.run, k, v, pages, slots)
    ops.append_kv(k[[1, 4]], v[[1, 4]], pages, slots[[1, 4]])
    assert torch.equal(actual, pages.flatten(2, 3))


@REGIMES
def test_split_kv_leaves_its_workspace_ready_for_the_next_launch(card, types):
    """A plan zeroes the counters only once."""

    def run(function, *arguments):
        def launching_twice(*arguments):
            kernels = cuda.native()

            def twice(*operands):
                kernels.paged_decode(*operands)
                out, _, counters = operands[5:8]
                assert not counters.any()
                out.fill_(torch.nan)
                kernels.paged_decode(*operands)

            names = (
                "describe_device",
                "has_paged_prefill",
                "layer_addresses",
                "SPLIT_KV_FLOATS",
                "ALIGNMENT",
                "MAX_SMALL_HEAD_DIM",
            )
            spy = mock.Mock(paged_decode=twice, **{name: getattr(kernels, name) for name in names})
            with mock.patch.object(cuda, "native", lambda: spy):
                return function(*arguments)

        return card.run(launching_twice, *arguments)

    TestEachCard().check(run, Batch([700, 129], types=types, heads=(9, 1), head_dim=16))


@REGIMES
def test_a_full_grid_is_not_split(emulated, types):
    card = emulated.with_sms(1)
    TestEachCard().check(card.run, Batch([300, 129, 5], types=types, head_dim=16))
    assert card.gpu.launches[0].grid[0] == 3


@each_kernel
def test_a_graph_follows_the_tables_as_they_change(card, queries):
    """Capturing also shows that nothing waits for the device."""
    batch = Batch([70, 20, 100, 30], queries, types=(BF16, BF16), heads=(1, 1), head_dim=8)

    def replayed(q, pages, table, lengths, starts, k, slots):
        def step():
            ops.append_kv(k, k, pages, slots)
            ops.paged_attention(q, pages, table, lengths, cu_seqlens=starts, out=out)

        out = torch.empty_like(q)
        step()
        graph = Graph(step, q.device)
        lengths[0] += 1
        slots += 1
        graph.replay()
        actual = out.clone()
        step()
        return torch.stack([actual, out])

    tensors = batch.q, batch.pages, batch.table, batch.lengths, batch.cu_seqlens
    actual, expected = card.run(replayed, *tensors, torch.randn(1, 1, 8), batch.table[:1, 1] * 64 + 5)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "rotary_dim", "normalized"),
    [(BF16, 128, 128, ""), (F16, 96, 32, "qk"), (F16, 256, 64, "k"), (F16, 64, 24, "q"), (F32, 40, 40, "qk")],
    ids=str,
)
def test_norms_and_rope_on_the_way_to_the_cache(card, dtype, head_dim, rotary_dim, normalized):
    """The last two cases go through smem. The second sequence begins with a token of padding."""
    heads, kv_heads, eps = 21, 3, 0.25
    segments, table = torch.tensor([[0, 2, 65, 1, 4], [2, 3, 2, 0, 0]]).int(), torch.tensor([[1, -1], [2, 0]]).int()
    rope_rows, appended_tokens, slots = [4, 5, 0, 1, 2], [0, 1, 3, 4], [191, 0, 64, 65]
    qkv, weights = torch.randn(5, heads + 2 * kv_heads, head_dim).to(dtype), torch.randn(2, head_dim).to(dtype)
    pool, angles = random_rows((2, kv_heads, 3, 64), head_dim, dtype), torch.randn(2, 6, rotary_dim)
    layer = heads, kv_heads, head_dim, 0, paged.NAMES[dtype], 1.0, 0.0

    def append(qkv, weights, pool, angles, segments, table):
        kernels = cuda.native()
        addresses = torch.tensor(kernels.layer_addresses(pool, table, *angles, layer), device=pool.device)
        q, k, v = (part.flatten(1) for part in qkv.split([heads, kv_heads, kv_heads], 1))
        norms = [(weight, eps, 1.0) if name in normalized else None for name, weight in zip("qk", weights, strict=True)]
        kernels.rope_append(q, layer, (segments, 3), addresses, (k, v, *norms), False)
        return torch.cat([q.flatten(), pool.flatten()])

    def rotated(x, name):
        if name in normalized:
            x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weights["qk".index(name)].double() + 1)
        cos, sin = angles[:, rope_rows, None, : rotary_dim // 2]
        a, b = x[..., :rotary_dim].chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos, x[..., rotary_dim:]], -1)

    actual = card.run(append, qkv.clone(), weights, pool.clone(), angles, segments, table)
    (q, k, v), cache = qkv.double().split([heads, kv_heads, kv_heads], 1), pool.double().flatten(2, 3)
    cache[:, :, slots] = torch.stack([rotated(k, "k"), v])[:, appended_tokens].transpose(1, 2)
    torch.testing.assert_close(actual, torch.cat([rotated(q, "q").flatten(), cache.flatten()]).to(dtype))
