"""Every way to a packed weight gives the gradient of its floats, or an error."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import gllm_ext
from gllm_ext import ops
from gllm_ext._backends import torch_gemm
from support.blocks import FORMATS, random_weight
from support.experts import random_experts
from support.parts import gptq_layer, make

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:There is a performance drop")
IDS = torch.tensor([[2, 0], [0, 0], [3, 2]])  # One expert is idle, and one is chosen twice.


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(torch_gemm, "CHUNK_BYTES", 2000)


def stored(weight):
    return weight._packed, weight._layout


def routed(x, floats):
    return (floats[IDS] @ (x if x.dim() == 3 else x[:, None])[..., None])[..., 0]


def act_order_experts():
    layers = []
    for expert in range(4):
        torch.manual_seed(0)  # All the experts must have one order of columns.
        parts, floats = gptq_layer(32, 64, 32, 4, act_order=True)
        layers.append((parts | {"scales": parts["scales"] * 2**expert}, floats * 2**expert))
    parts = {name: torch.stack([parts[name] for parts, _ in layers]) for name in layers[0][0]}
    return gllm_ext.QuantizedTensor.from_gptq(**parts), torch.stack([floats for _, floats in layers])


def routes():
    """Each entry has our function, torch's, and the shapes of the inputs."""
    (matrix, floats), (stack, stacked) = random_weight("q4_0", 19, 64), random_experts("q8_0", 4, 19, 64)
    (gathered, gathered_floats), (ordered, ordered_floats) = make("gptq3-act-order-100"), act_order_experts()
    direct = torch.ops.gllm_ext
    return {
        "linear": (
            lambda x, b: gllm_ext.linear(x, gathered, b, precision="exact"),
            lambda x, b: F.linear(x, gathered_floats, b),
            [(3, 384), (32,)],
        ),
        "linear's operator": (
            lambda x, b: direct.linear(x, *stored(matrix), 19, 64, b, "silu", "exact"),
            lambda x, b: F.silu(F.linear(x, floats, b)),
            [(2, 3, 64), (19,)],
        ),
        "an alias with out": (
            lambda x: ops.gemm_q4(x, matrix, precision="exact", out=torch.empty(3, 19)),
            lambda x: x @ floats.T,
            [(3, 64)],
        ),
        "experts": (
            lambda x: ops.grouped_linear(x, stack, IDS, precision="exact"),
            lambda x: routed(x, stacked),
            [(3, 64)],
        ),
        "act-order experts": (
            lambda x: ops.grouped_linear(x, ordered, IDS.int(), precision="exact", out=torch.empty(3, 2, 32)),
            lambda x: routed(x, ordered_floats),
            [(3, 2, 64)],
        ),
        "experts' operator": (
            lambda x: direct.grouped_linear(x, *stored(stack), 4, 19, 64, IDS, "exact"),
            lambda x: routed(x, stacked),
            [(3, 64)],
        ),
    }


def assert_near(actual, expected):
    for one, wanted in zip(actual, expected, strict=True):
        assert one.shape == wanted.shape
        assert (one - wanted).abs().max() <= 1e-5 * wanted.abs().max()


@pytest.mark.parametrize("name", routes())
@pytest.mark.network
def test_first_second_and_forward_derivatives(name):
    ours, theirs, shapes = routes()[name]
    inputs, directions = ([torch.randn(shape) for shape in shapes] for _ in range(2))

    def derivatives(function):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        first = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(first, leaves, directions)
        with torch.no_grad(), forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(*map(forward_ad.make_dual, inputs, directions))).tangent
        return *first, *second, tangent

    assert_near(derivatives(ours), derivatives(theirs))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
@pytest.mark.parametrize("name", ["linear", "experts"])
@pytest.mark.network
def test_function_transforms(name, transform):
    ours, theirs, shapes = routes()[name]
    x, *rest = (torch.randn(shape) for shape in shapes)

    def derivative(function):
        return [transform(lambda row: function(x * row[:, None], *rest).square().sum(0))(torch.ones(3))]

    assert_near(derivative(ours), derivative(theirs))


@pytest.mark.parametrize("name", ["linear's operator", "experts' operator"])
@pytest.mark.network
def test_function_transforms_refuse_the_bare_operators(name):
    ours, _, shapes = routes()[name]
    with pytest.raises(NotImplementedError, match=r"torch\.func cannot differentiate"):
        torch.func.jacrev(ours)(*(torch.randn(shape) for shape in shapes))


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_experts_pass_gradients_to_tokens_and_router(activation):
    packed, (gate, up, down) = zip(
        *(random_experts("q8_0", 4, *s) for s in [(32, 64), (32, 64), (64, 32)]), strict=True
    )
    x, routing_weights = torch.randn(3, 64, requires_grad=True), torch.rand(3, 2, requires_grad=True)
    ours = gllm_ext.nn.Experts(*packed, activation=activation, precision="exact")(x, IDS, routing_weights)
    theirs = (routed(getattr(F, activation)(routed(x, gate)) * routed(x, up), down) * routing_weights[..., None]).sum(1)
    assert_near(*(torch.autograd.grad(result, (x, routing_weights), x.detach()) for result in (ours, theirs)))


def test_a_16_bit_gradient_is_summed_in_f32():
    stack, floats = random_experts("q8_0", 4, 200, 64)
    x, grad = torch.randn(3, 64).bfloat16().requires_grad_(), torch.randn(3, 2, 200).bfloat16()
    ops.grouped_linear(x, stack, IDS).backward(grad)
    expected = (grad.double()[:, :, None] @ floats[IDS].double()).sum((1, 2))
    assert ((x.grad - expected).abs() <= 2**-8 * expected.abs() + 1e-6 * expected.abs().max()).all()


def test_no_tokens():
    x = torch.zeros(0, 64, requires_grad=True)
    ops.grouped_linear(x, random_experts("q8_0", 4, 19, 64)[0], IDS[:0]).sum().backward()
    gllm_ext.linear(x, random_weight("q4_0", 19, 64)[0]).sum().backward()
    assert x.grad.shape == (0, 64)


@pytest.mark.parametrize(
    "use",
    [
        lambda matrix, _: F.linear(torch.ones(64), matrix),
        lambda matrix, _: F.embedding(IDS, matrix),
        lambda matrix, _: matrix.dequantize(),
        lambda matrix, _: ops.gemv(matrix, torch.ones(64)),
        lambda _, stack: ops.grouped_linear(torch.ones(3, 64), stack, IDS),
    ],
)
def test_a_packed_weight_that_wants_a_gradient_is_an_error(use):
    weights = random_weight("q4_0", 19, 64)[0].requires_grad_(), random_experts("q8_0", 4, 19, 64)[0].requires_grad_()
    with pytest.raises(ValueError, match="cannot be trained"):
        use(*weights)
    with torch.no_grad():
        use(*weights)


def test_packing_does_not_drop_a_tangent():
    with forward_ad.dual_level(), pytest.raises(ValueError, match="cannot be trained"):
        ops.pack_b(forward_ad.make_dual(torch.ones(4, 4), torch.ones(4, 4)))


def test_overwriting_a_weight_before_the_backward_pass_is_an_error():
    weight = random_weight("q4_0", 19, 64)[0]
    product = gllm_ext.linear(torch.randn(64, requires_grad=True), weight)
    weight.copy_(random_weight("q4_0", 19, 64, seed=1)[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("format", FORMATS)
def test_the_transposed_product_of_every_format(format):
    """The sizes leave ragged tiles, chunks and mc blocks on both sides of the weight."""
    block = gllm_ext._formats.info.LAYOUTS[format].block_size
    for tokens, rows, columns in [(1, 3, 5), (7, 275, 290), (550, 41, 520), (100, 529, 33)]:
        weight, floats = random_weight(format, rows, columns + -columns % block)
        grad, floats = torch.randn(tokens, rows), floats.double()
        actual = torch.ops.gllm_ext.transposed_product(grad, *stored(weight), 1, *weight.shape, None)
        size = (grad.double().square() @ floats.square()).sqrt()
        assert ((actual - grad.double() @ floats).abs() <= 1e-5 * size).all()


def test_the_transposed_product_checks_its_arguments():
    weight = *stored(random_experts("q8_0", 4, 19, 64)[0]), 4, 19, 64
    operator, grad = torch.ops.gllm_ext.transposed_product.default, torch.randn(3, 2, 19)
    assert set(torch.library.opcheck(operator, (grad, *weight, IDS)).values()) == {"SUCCESS"}
    for bad in (IDS + 1, IDS - 1):
        with pytest.raises(IndexError, match="out of range for 4 experts"):
            operator(grad, *weight, bad)
    with pytest.raises(ValueError, match="expert_ids must be"):
        operator(grad, *weight, IDS.T)
    with pytest.raises(ValueError, match="gives 19 features"):
        operator(grad[..., 1:], *weight, IDS)


def test_every_operator_of_floats_has_its_own_rule_for_autograd():
    """torch's default would only warn, and give no gradient."""
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("gllm_ext::")}
    without = {name for name in names if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Autograd")}
    assert without == {f"gllm_ext::{name}" for name in ("pack", "unpack", "quantize", "dequantize", "embedding")}
