"""What the row operators must do on any device. A subclass supplies the fixture `device`, which makes one active."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from gllm_ext import ops
from support.operators import BF16, CASES, DTYPES, ELEMENTWISE, EPS, F16, F32, REDUCTIONS, assert_within, rotated

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["f32", "f16", "bf16"])


def inside_nan(x, step=1):
    """The same values at an odd offset, with gaps between the rows, and between the elements if `step` is over 1."""
    padded = x.new_full((*x.shape[:-1], step * x.shape[-1] + 3), torch.nan)
    return padded[..., 1:-2:step].copy_(x)


def with_gaps_between_matrices(x):
    return x.repeat(1, 2, 1)[:, : x.shape[1]] if x.dim() == 3 else x


class OperatorChecks:
    @each_case
    def test_types_and_awkward_sizes(self, device, case):
        for dtype, shape in itertools.product(DTYPES, [(1, 1, 1), (3, 3, 43), (1, 2, 328), (0, 2, 8), (2, 1, 0)]):
            inputs = case.inputs(shape, dtype, device)
            case.check(case.run(*inputs), inputs)

    @each_case
    def test_views(self, device, case):
        inputs = case.inputs((2, 3, 27), F16, device)
        for view in (inside_nan, lambda x: inside_nan(x, 2), with_gaps_between_matrices, lambda x: torch._neg_view(-x)):
            case.check(case.run(*map(view, inputs)), inputs)
        repeated = [x[:1, :1].expand_as(x) if x.dim() == 3 else x for x in inputs]
        case.check(case.run(*repeated), repeated)

    @each_case
    def test_out_is_all_that_changes(self, device, case):
        inputs = case.inputs((2, 3, 27), BF16, device)
        expected = case.run(*inputs)
        for step in (1, 2):
            buffer = expected.new_full([step * expected.numel() + 16], torch.nan)
            out = buffer[7:-9:step].view(expected.shape)
            assert case.run(*inputs, out=out) is out
            assert torch.equal(out, expected)
            assert (~buffer.isnan()).sum() == out.numel()

    @each_case
    def test_out_may_overlap_any_operand(self, device, case):
        inputs = case.inputs((2, 2, 43), F32, device)
        expected = case.run(*inputs)
        for position, operand in enumerate(inputs):
            for shift in (0, 3):
                buffer = operand.new_zeros(inputs[0].numel() + 3)
                moved = buffer[: operand.numel()].view_as(operand).copy_(operand)
                is_same = shift == 0 and moved.shape == expected.shape
                out = moved if is_same else buffer[shift:][: expected.numel()].view_as(expected)
                assert torch.equal(case.run(*inputs[:position], moved, *inputs[position + 1 :], out=out), expected)

    @each_case
    def test_nan_and_infinity_show_in_their_own_row_and_no_other(self, device, case):
        for dtype in DTYPES:
            inputs = case.inputs((7, 1, 70), dtype, device)
            for row, (value, column) in enumerate(itertools.product([torch.nan, torch.inf, -torch.inf], [2, 69])):
                inputs[0][row, 0, column] = value
            case.check(case.run(*inputs), inputs)

    @each_case
    def test_rows_that_lie_past_2_to_the_31(self, device, case, far_rows):
        inputs = case.inputs((2, 1, 24), F16, device)
        case.check(case.run(far_rows.copy_(inputs[0]), *inputs[1:]), inputs)

    @pytest.mark.parametrize("name", ["silu", "relu", "tanh", "exp", "gelu", "gelu_tanh"])
    def test_activations_over_the_whole_range(self, device, name):
        sizes = torch.cat([torch.logspace(-38, 38, 150), torch.linspace(0, 6, 250), torch.linspace(6, 110, 200)])
        for dtype in DTYPES:
            x = torch.cat([sizes, -sizes]).to(device, dtype)
            CASES[name].check(CASES[name].run(x), [x])

    @each_dtype
    def test_softmax_of_extreme_and_hidden_scores(self, device, dtype):
        most, x = torch.finfo(dtype).max, torch.randn(6, 300, device=device).to(dtype)
        x[0] *= 30
        x[1] -= 60000
        x[2, ::2], x[2, 1::2] = most, -most
        x[3, :-1] = -torch.inf
        x[4] = -most
        x[5] = -torch.inf
        weights = ops.softmax(x)
        CASES["softmax"].check(weights[:5], [x[:5]])
        assert not weights[5].any()

    def test_intermediates_may_pass_the_range_of_f16(self, device):
        def large(*values):
            return torch.tensor(values, dtype=F16, device=device).repeat(20).view(1, 1, -1)

        x, small = large(6e4, 6e4, -6e4, -5.99e4), large(0.5, 0.25, 1, -0.5)
        for name, inputs in {
            "vec_sum": [x],
            "vec_dot": [x, large(2, 2, 2, 2)],
            "vec_axpy": [x, -x],
            "gelu_tanh": [x],
            "rms_norm": [x, small[0, 0]],
            "layer_norm": [x, small[0, 0], small[0, 0]],
            "rope": [large(6e4, 5e4), small.new_full((1, 20), 1.2), small.new_full((1, 20), 1.1)],
        }.items():
            result = CASES[name].run(*inputs)
            CASES[name].check(result, inputs)
            assert result.flatten()[0].isfinite(), name

    @each_dtype
    def test_norms_of_flat_rows_do_not_divide_by_zero(self, device, dtype):
        zeros, bias = torch.zeros(2, 50, dtype=dtype, device=device), torch.randn(50, device=device).to(dtype)
        assert torch.equal(ops.rms_norm(zeros, None, 0.0), zeros)
        assert torch.equal(ops.layer_norm(zeros + 3, None, bias, 0.0), bias.expand(2, 50))

    def test_layer_norm_far_from_zero(self, device):
        inputs = CASES["layer_norm"].inputs((3, 1, 333), F32, device)
        inputs[0] += 1e5
        inputs[0][0] = 1234.567
        CASES["layer_norm"].check(CASES["layer_norm"].run(*inputs), inputs)

    @each_dtype
    def test_norms_take_a_weight_of_any_type_and_an_offset(self, device, dtype):
        x, residual = torch.randn(2, 3, 70, device=device).to(dtype)
        total = x + residual
        for weight in (torch.randn(70, device=device).to(other) for other in DTYPES):
            expected = F.rms_norm(total.cpu().double(), [70], weight.cpu().double() + 1, EPS)
            normed = ops.rms_norm(total, weight, EPS, weight_offset=1.0)
            assert_within(normed, expected, REDUCTIONS[dtype] * expected.abs())
            for order in (1, -1):
                copies = x.clone(), residual.clone()
                results = ops.add_rms_norm(*copies, weight, EPS, weight_offset=1.0, out=copies[::order])
                assert torch.equal(results[0], normed) and torch.equal(results[1], total)

    @pytest.mark.parametrize("interleaved", [False, True])
    @pytest.mark.parametrize(("head_dim", "pairs"), [(64, 32), (80, 10), (74, 37), (6, 3), (9, 0)])
    def test_rope_with_each_kind_of_positions(self, device, interleaved, head_dim, pairs):
        x = torch.randn(2, 3, 3, head_dim, device=device).to(BF16).transpose(1, 2)[:, :, :2]
        cos, sin = torch.randn(2, 9, 2 * pairs, device=device)[..., :pairs]
        indices, following = torch.tensor([[8, 0, 3], [1, 1, 7]], device=device), torch.arange(6, 9)
        kinds = [(6, following), (torch.tensor(6, device=device), following)]
        kinds += [(each, each.cpu()) for each in (indices, indices[0].int(), indices[1:], indices.T.contiguous().T)]
        for positions, meant in kinds:
            wide = *(tensor.cpu().double() for tensor in (x, cos, sin)), meant, interleaved
            actual = ops.rope_with_pos(x, cos, sin, positions, interleaved)
            assert_within(actual, rotated(*wide), ELEMENTWISE[BF16] * rotated(*wide, on_sizes=True))

    @pytest.mark.parametrize("offset", [-1, 3, 2**62])
    def test_an_offset_outside_the_tables(self, device, offset):
        x, table = torch.ones(3, 2, 8, device=device), torch.ones(5, 4, device=device)
        with pytest.raises(IndexError, match="out of range"):
            ops.rope_with_pos(x, table, table, offset)


def far_apart_rows(device):
    """[2, 1, 24] in f16. On the CPU, the memory between the rows is never touched."""
    return torch.empty(2**31 + 32, dtype=F16, device=device).as_strided((2, 1, 24), (2**31 + 8, 24, 1))
