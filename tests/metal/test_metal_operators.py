"""The operators' Metal kernels, in the tests that every device takes, and with indices that only the GPU can check."""

import math

import pytest
import torch

from gllm_ext import ops
from support import attention, choice, paged, recurrent
from support.apple_gpus import EmulatedMac
from support.operator_checks import OperatorChecks, far_apart_rows
from support.operators import CASES, F16, F32


class Runs:
    @pytest.fixture
    def run(self, mac):
        return mac.run


class TestRows(OperatorChecks):
    @pytest.fixture
    def device(self, mac, far_rows):  # Those come first, or they would be filled with NaN from end to end.
        with mac.active():
            yield mac.device

    @pytest.fixture
    def far_rows(self, mac):
        return far_apart_rows(mac.device)


class TestAttention(attention.EveryDevice):
    @pytest.fixture
    def attend(self, mac):
        def attend(q, k, v, view=lambda x: x, **options):
            def call(q, k, v, *values):
                return ops.attention(view(q), view(k), view(v), **dict(zip(options, values, strict=True)))

            return mac.run(call, q, k, v, *options.values())

        return attend

    @pytest.mark.parametrize(("queries", "keys"), [(1, 20), (1, 300), (12, 20)])
    def test_a_length_out_of_range_gives_nan(self, attend, queries, keys):
        tensors = attention.operands(queries, keys, batch=4, head_dim=8, dtype=F16)
        actual = attend(*tensors, key_lengths=torch.tensor([keys + 1, keys, -1, (1 << 32) + 5]))
        assert actual[[0, 2, 3]].isnan().all()
        assert not attention.wrong_elements(actual, *tensors)[1].any()


class TestPages(Runs, paged.EveryDevice):
    @pytest.mark.parametrize("queries", [[1, 2], [9, 12]])
    @pytest.mark.parametrize("page", [-1, 7, 1 << 40])
    def test_a_page_out_of_range_spoils_only_its_sequence(self, run, queries, page):
        batch = paged.Batch([70, 130], queries, head_dim=16)
        batch.table[0, 1] = page
        actual = batch.attend(run)
        assert actual[: queries[0]].isnan().all()
        assert batch.wrong_tokens(actual, 1e-4) == list(range(queries[0]))

    @pytest.mark.parametrize("scale", [1, 6])
    @pytest.mark.parametrize("starts", [[1, 2, 3], [0, 4, 3], [0, 1, 2], [0, -5, 3], [0, 1, 1 << 30]])
    def test_starts_that_do_not_cover_the_tokens_give_nan(self, run, starts, scale):
        batch = paged.Batch([70, 30], [scale, 2 * scale], head_dim=16)
        batch.cu_seqlens = scale * torch.tensor(starts)
        assert batch.attend(run).isnan().all()

    def test_a_slot_out_of_range_is_skipped(self, run):
        (k, v), before = torch.randn(2, 3, 1, 8), torch.zeros(2, 1, 1, 64, 8)
        after = paged.appended(run, k, v, before, torch.tensor([-1, 5, 64]))
        before[:, 0, 0, 5] = torch.stack([k[1, 0], v[1, 0]])
        assert torch.equal(after, before.flatten(2, 3))


class TestRecurrences(Runs, recurrent.EveryDevice):
    pass


class TestChoice(Runs, choice.EveryDevice):
    def test_a_row_without_a_distribution_gives_minus_one(self, run):
        logits = torch.full((4, 21), -math.inf)
        logits[0, 20], logits[1, 3], logits[3, 7] = math.nan, math.inf, 0
        assert run(ops.sample, logits).tolist() == [-1, -1, -1, 7]


@pytest.mark.parametrize("name", ["vec_dot", "vec_max", "softmax", "add_rms_norm", "layer_norm"])
def test_rows_longer_than_a_threadgroup(mac, name):
    inputs = CASES[name].inputs((1, 2, 2301), F32)
    CASES[name].check(mac.run(CASES[name].run, *inputs), inputs)


@pytest.mark.parametrize("position", [-1, 5, 2**40])
def test_a_position_outside_the_tables_gives_a_token_of_nan(mac, position):
    x, (cos, sin) = torch.randn(3, 2, 24), torch.randn(2, 5, 9)
    rotated = mac.run(ops.rope_with_pos, x, cos, sin, torch.tensor([0, position, 2]))
    assert rotated[1].isnan().all()
    torch.testing.assert_close(rotated[::2], ops.rope(x, cos, sin)[::2])


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (ops.attention, [(1, 2, 1, 24), (1, 1, 150, 24), (1, 1, 150, 24)]),
        (ops.attention, [(1, 2, 37, 24), (1, 1, 70, 24), (1, 1, 70, 24)]),
        (lambda x: ops.layer_norm(x, None, None, 1e-5), [(2, 700)]),
        (lambda x: ops.route_experts(x, 3, groups=4, top_groups=2)[0], [(3, 72)]),
        (lambda x: ops.sample(x, top_k=40, top_p=0.8, generator=torch.Generator().manual_seed(1)), [(2, 900)]),
    ],
)
def test_the_order_of_threads_changes_no_bit(function, shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    first, *others = (EmulatedMac(order).run(function, *inputs) for order in ("forward", "backward", "random"))
    assert all(torch.equal(first, other) for other in others)
