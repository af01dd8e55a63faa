"""The row operators on each ISA and on the reference, against torch in f64."""

import pytest
import torch

from gllm_ext import _native, ops
from support.operator_checks import OperatorChecks, each_case, far_apart_rows
from support.operators import BF16, CASES, F32


class TestOnEachIsa(OperatorChecks):
    @pytest.fixture
    def device(self, isa):
        return "cpu"

    @pytest.fixture
    def far_rows(self):
        return far_apart_rows("cpu")


@each_case
@pytest.mark.parametrize(("shape", "dtype"), [((1, 1, 100_003), F32), ((7, 5, 3001), BF16)])
def test_threads_share_the_work_and_change_no_bit(isa, threads, case, shape, dtype):
    inputs = case.inputs(shape, dtype)
    threads(1)
    alone = case.run(*inputs)
    case.check(alone, inputs)
    threads(3)
    assert torch.equal(case.run(*inputs), alone)
    assert torch.equal(case.run(inputs[0].repeat(1, 1, 2)[..., : shape[-1]], *inputs[1:]), alone)


def test_threads_share_the_tokens_of_a_batch(isa, threads):
    x, (cos, sin), positions = torch.randn(4, 25, 16, 64), torch.randn(2, 30, 32), torch.randint(30, (4, 25))
    threads(3)
    for given, rows in ((positions, positions), (5, [5] * 4)):
        apart = [ops.rope_with_pos(sequence, cos, sin, row) for sequence, row in zip(x, rows, strict=True)]
        assert torch.equal(ops.rope_with_pos(x, cos, sin, given), torch.stack(apart))


@pytest.mark.parametrize("name", ["vec_sum", "vec_sum_squares", "softmax", "rms_norm"])
def test_a_long_sum_does_not_round_its_terms_away(isa, name):
    inputs = [tensor.fill_(0.1) for tensor in CASES[name].inputs((1, 1, 1 << 21))]
    inputs[0][..., 0] = 1
    CASES[name].check(CASES[name].run(*inputs), inputs)


@pytest.mark.parametrize("position", [-1, 5, 2**40])
def test_a_position_outside_the_tables(position):
    x, table = torch.ones(2, 2, 1, 8), torch.ones(5, 4)
    with pytest.raises(IndexError, match=f"position {position} is out of range"):
        ops.rope_with_pos(x, table, table, torch.tensor([[0, 1], [2, position]]))


X, ROW, HEADS, TABLE = torch.ones(3, 8), torch.ones(8), torch.ones(1, 3, 1, 8), torch.ones(3, 4)
INDICES = torch.zeros(1, 3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("elementwise", ("cube", X, None, 1, X), ValueError, "unknown operation"),
        ("elementwise", ("add", X, None, 1, X), TypeError, "b must be a tensor"),
        ("elementwise", ("add", X, X[:2], 1, X), ValueError, "b must have the shape"),
        ("elementwise", ("add", X, X.half(), 1, X), TypeError, "b must have the type"),
        ("elementwise", ("exp", X.double(), None, 1, X), TypeError, "a must be float32"),
        ("elementwise", ("exp", X.T, None, 1, X), ValueError, "contiguous rows"),
        ("elementwise", ("exp", torch.ones(2, 3, 6)[:, :2], None, 1, X), ValueError, "evenly spaced"),
        ("elementwise", ("exp", X, None, 1, ROW), ValueError, "out has 8 elements"),
        ("elementwise", ("exp", X, None, 1, ROW.expand(3, 8)), ValueError, "out must be contiguous"),
        ("reduce", ("sum", X, None, ROW), ValueError, "out has 8 elements"),
        ("reduce", ("dot", X, ROW, ROW[:3]), ValueError, "b must have the shape"),
        ("softmax", (X, X.half()), TypeError, "out must have the type"),
        ("norm", (X, None, ROW[:7], None, 0, 0, False, X, None), ValueError, "weight has 7 elements"),
        ("norm", (X, None, ROW, ROW.int(), 0, 0, True, X, None), TypeError, "bias must be float32"),
        ("norm", (X, ROW, ROW, None, 0, 0, False, X, X), ValueError, "residual must have the shape"),
        ("norm", (X, X, ROW, None, 0, 0, False, X, None), TypeError, "sum must be a tensor"),
        ("rope", (X, TABLE, TABLE, None, 0, False, X), ValueError, "4 dimensions"),
        ("rope", (HEADS, X, X, None, 0, False, X), ValueError, "more pairs"),
        ("rope", (HEADS, TABLE, TABLE[:2], None, 0, False, X), ValueError, "sin has shape"),
        ("rope", (HEADS, TABLE, TABLE, None, 0, False, ROW), ValueError, "out has 8 elements"),
        ("rope", (HEADS, TABLE, TABLE, None, 1, False, X), IndexError, "position 3"),
        ("rope", (HEADS, TABLE, TABLE, INDICES.int(), 0, False, X), TypeError, "int64"),
        ("rope", (HEADS, TABLE, TABLE, INDICES[:, :2], 0, False, X), ValueError, "positions has shape"),
        ("rope", (HEADS, TABLE, TABLE, INDICES[:, :1].expand(1, 3), 0, False, X), ValueError, "contiguous"),
    ],
)
def test_the_native_module_checks_its_arguments_itself(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(_native, name)(*arguments, 1)
