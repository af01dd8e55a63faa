"""The joined GEMV and the norm between layers, against torch in f64."""

import pytest
import torch
import torch.nn.functional as F

import gllm_ext
from gllm_ext._backends.cuda import backend as cuda
from support.blocks import FORMATS, random_weight
from support.cards import sweep
from support.products import TOLERANCES, awkward_columns

EPS, OFFSET = 1e-3, 1.0
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def fields(weight, x, y, bias=None, scale=1.0):
    if type(weight) is torch.Tensor:
        return weight, None, *weight.shape, x, bias, y, scale
    return weight._packed, weight._layout, weight.shape[-2], weight.shape[-1], x, bias, y, scale


def launch(matrices, gate=None, accumulates=False, experts=None, deferred=None, folded=None, tail=None):
    use_pdl = cuda.uses_pdl(cuda.native().describe_device(matrices[0][0])[0])
    cuda.native().joined_gemv(matrices, gate, accumulates, experts, deferred, folded, tail, use_pdl)


def assert_product(actual, expected, x, floats):
    size = (x.double().square() @ floats.double().square().mT).sqrt()
    assert ((actual - expected).abs() <= TOLERANCES[x.dtype] * size).all()


def normalized(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * (weight.double() + OFFSET)


@each_type
@pytest.mark.parametrize("format", sweep(FORMATS, rest=pytest.mark.full))
def test_every_layout_with_a_gate(card, format, dtype):
    """Each warp takes several turns, and the last tile is short both ways."""
    columns = awkward_columns(format, 1300)
    (gate, first), (up, second) = (random_weight(format, 21, columns, seed) for seed in range(2))

    def run(x, gate, up):
        y = x.new_empty(len(x), 21)
        launch([fields(gate, x, y), fields(up, x, y)], "relu")
        return y

    for tokens in (1, 3):
        x = torch.randn(tokens, columns).to(dtype)
        gates, ups = x.double() @ first.double().T, x.double() @ second.double().T
        sizes = [(x.double().square() @ each.double().square().T).sqrt() for each in (first, second)]
        error = (card.run(run, x, gate, up) - gates.relu() * ups).abs()
        assert (error <= TOLERANCES[dtype] * (sizes[0] * ups.abs() + sizes[1] * gates.abs())).all()


@pytest.mark.each_sm
@pytest.mark.parametrize("tokens", [1, 8])
def test_three_formats_with_inputs_of_their_own(card, tokens):
    """The first has fewer packed tiles than the block has warps."""
    shapes = [("q8_0", 5, 96), ("q4_k", 37, 2304), ("f16", 17, 203)]
    (weights, floats), biases = zip(*(random_weight(*shape) for shape in shapes), strict=True), torch.randn(3, 37)
    inputs = [torch.randn(tokens, columns) for _, _, columns in shapes]

    def run(biases, *operands):
        outs = [operands[0].new_ones(tokens, len(weight)) for weight in operands[3:]]
        each = zip(operands[3:], operands[:3], outs, biases, strict=True)
        launch([fields(weight, x, y, bias[: len(weight)], 0.5) for weight, x, y, bias in each], accumulates=True)
        return torch.cat(outs, 1)

    results = card.run(run, biases, *inputs, *weights).split([5, 37, 17], 1)
    for actual, x, own, bias in zip(results, inputs, floats, biases, strict=True):
        assert_product(actual, 1 + (x.double() @ own.double().T + bias[: len(own)]) / 2, x, own)


def with_row_tiles(card, of_each_sm):
    """Returns a card, and so many rows that each of its SMs gets that many row tiles, of which the last is short."""
    card = card.with_sms(2) if hasattr(card, "gpu") else card
    return card, 16 * of_each_sm * card.target.architecture.sm_count - 5


@pytest.mark.each_sm
@pytest.mark.parametrize(("tokens", "row_tiles"), [(2, 5), (3, 7), (8, 13)])
def test_a_block_with_several_row_tiles_of_a_gate_in_two_formats(card, tokens, row_tiles):
    """Warps change columns within their share. With 8 tokens, smem takes fewer row tiles than an SM gets."""
    card, rows = with_row_tiles(card, row_tiles)
    (gate, first), (up, second) = random_weight("q4_k", rows, 768), random_weight("q6_k", rows, 768)
    x, biases = torch.randn(tokens, 768).bfloat16(), torch.randn(2, rows)

    def run(x, biases, gate, up):
        y = biases.new_empty(tokens, rows)
        launch([fields(gate, x, y, biases[0]), fields(up, x, y, biases[1])], "relu")
        return y

    gates, ups = x.double() @ first.double().T + biases[0], x.double() @ second.double().T + biases[1]
    sizes = [(x.double().square() @ each.double().square().T + 1).sqrt() for each in (first, second)]
    # Nothing is rounded to bf16, so the tolerance is that of f32.
    error = (card.run(run, x, biases, gate, up) - gates.relu() * ups).abs()
    assert (error <= TOLERANCES[torch.float32] * (sizes[0] * ups.abs() + sizes[1] * gates.abs())).all()


@pytest.mark.parametrize("tokens", [2, 7])
def test_a_block_with_more_outputs_than_threads_folds_a_norm(card, tokens):
    card, rows = with_row_tiles(card, 35 // tokens)
    (weight, floats), x = random_weight("q4_1", rows, 288), torch.randn(tokens, 288).bfloat16()
    residual, gains = torch.randn(tokens, rows), torch.randn(rows)

    def run(x, residual, gains, weight):
        residual, out, squares = residual.clone(), x.new_empty(tokens, rows), gains.new_empty(tokens, -(-rows // 16))
        launch([fields(weight, x, torch.empty_like(out))], folded=(residual, (gains, EPS, OFFSET), out, squares))
        return torch.cat([residual, out.float(), squares], 1)

    summed, out, squares = card.run(run, x, residual, gains, weight).split(rows, 1)
    assert_product(summed, residual + x.double() @ floats.double().T, x.float(), floats)
    assert torch.equal(out, (summed * (gains + OFFSET)).bfloat16().float())
    torch.testing.assert_close(squares, F.pad(summed, (0, 5)).view(tokens, -1, 16).square().sum(2))


@each_type
def test_each_slot_has_its_expert_and_its_tokens_input(card, dtype):
    floats, x, ids = torch.randn(4, 53, 512), torch.randn(2, 512).to(dtype), torch.tensor([3, 0, 2, 1, 3, 3])
    stack = gllm_ext.quantize(floats, "q4_k")

    def run(x, ids, stack):
        launch([fields(stack, x, y := x.new_empty(6, 53))], experts=(ids, 4))
        return y

    inputs, chosen = x.repeat_interleave(3, 0)[:, None], stack.dequantize()[ids]
    assert_product(card.run(run, x, ids, stack)[:, None], inputs.double() @ chosen.double().mT, inputs, chosen)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("columns", "offset"), [(5, 0), (1032, 0), (1032, 1)])
def test_ordinary_tensors_of_any_alignment(card, dtype, columns, offset):
    memory, x = torch.randn(offset + 19 * columns).to(dtype), torch.randn(2, columns)

    def run(x, memory):
        launch([fields(memory[offset:].view(19, columns), x, y := x.new_empty(len(x), 19))])
        return y

    floats = memory[offset:].view(19, columns).double()
    for tokens in (1, 2):
        assert_product(card.run(run, x[:tokens], memory), x[:tokens].double() @ floats.T, x[:tokens], floats)


@each_type
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_norm_folded_into_the_matmuls_on_both_sides(card, dtype, tokens):
    """The first matmul has more row tiles than a warp has lanes."""
    (first, before), (second, after) = random_weight("q8_0", 544, 64), random_weight("q8_0", 20, 544, 1)
    x, residual, gains = torch.randn(tokens, 64).to(dtype), 9 * torch.randn(tokens, 544), torch.randn(544).bfloat16()

    def run(x, residual, gains, first, second):
        residual, squares = residual.clone(), residual.new_empty(tokens, 34)
        between, unused, y = x.new_empty(tokens, 544), x.new_empty(tokens, 544), residual.new_empty(tokens, 20)
        launch([fields(first, x, unused)], folded=(residual, (gains, EPS, OFFSET), between, squares))
        launch([fields(second, between, y)], deferred=(squares, 544, EPS))
        return torch.cat([residual, y], 1)

    summed, y = card.run(run, x, residual, gains, first, second).split(544, 1)
    expected = residual + x.double() @ before.double().T
    assert_product(summed, expected, x, before)
    states = normalized(expected, gains)
    assert_product(y, states @ after.double().T, states.to(dtype), after)


@pytest.mark.each_sm
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (2, torch.float32), (2, torch.bfloat16)], ids=str)
def test_the_last_block_normalizes_the_result_and_resets_its_counter(card, tokens, dtype):
    (weight, floats), x = random_weight("q8_0", 603, 512), torch.randn(tokens, 512).to(dtype)
    residual, gains = torch.randn(tokens, 603), torch.randn(2, 603)

    def run(x, residual, gains, weight):
        residual, counter = residual.clone(), x.new_zeros(1, dtype=torch.int32)
        y, out, norms = torch.empty_like(residual), torch.empty_like(residual), [(each, EPS, OFFSET) for each in gains]
        for _ in range(2):
            launch([fields(weight, x, y)], tail=((y, None, norms[0], residual, norms[1], out), counter))
        return out

    expected = normalized(residual + 2 * normalized(x.double() @ floats.double().T, gains[0]), gains[1])
    torch.testing.assert_close(card.run(run, x, residual, gains, weight).double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("columns", [3, 4099])
def test_a_weighted_sum_of_experts_and_its_norm(card, columns):
    products, mixture = torch.randn(2, 3, columns).half(), torch.rand(2, 3)
    residual, gains = torch.randn(2, columns), torch.randn(columns)

    def run(products, mixture, residual, gains):
        residual, out = residual.clone(), torch.empty_like(residual)
        cuda.native().add_norm((products, mixture, None, residual, (gains, EPS, OFFSET), out), False)
        return torch.stack([residual, out])

    summed = residual + (products.double() * mixture[..., None]).sum(1)
    expected = torch.stack([summed, normalized(summed, gains)])
    torch.testing.assert_close(
        card.run(run, products, mixture, residual, gains).double(), expected, rtol=1e-5, atol=1e-5
    )


def test_operands_that_disagree_are_refused(card):
    def run(x, weight):
        y = x.new_empty(1, 16)
        for matrices, options, message in [
            ([fields(weight, x, y)] * 4, {}, "1 to 3 matrices"),
            ([fields(weight, x, y)], {"gate": "silu"}, "two matrices"),
            ([fields(weight, x.repeat(9, 1), y)], {}, "too many"),
            ([fields(weight, x[:, :16], y)], {}, "x"),
            ([fields(weight, x, y)], {"deferred": (y, 32, EPS)}, "squares"),
            ([fields(weight, x, y)], {"experts": (x.new_zeros(1, dtype=torch.int64), 2)}, "packed"),
        ]:
            with pytest.raises(ValueError, match=message):
                launch(matrices, **options)
        return x

    card.run(run, torch.ones(1, 32), random_weight("q8_0", 16, 32)[0])
