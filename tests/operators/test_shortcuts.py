"""A plain eager call on the CPU skips the general checks, and must still do just what the registered operator does."""

import pytest
import torch

from gllm_ext import ops
from gllm_ext._backends import BACKENDS

X, Y = torch.randn(2, 3, 5, 301, generator=torch.Generator().manual_seed(0))
V = Y[0, 0]
CALLS = {
    **dict.fromkeys(["vec_add", "vec_sub", "vec_mul", "swiglu", "vec_dot"], (X, Y)),
    **dict.fromkeys(["silu", "relu", "tanh", "exp", "vec_sum", "vec_max", "vec_sum_squares", "softmax"], (X,)),
    "vec_scale": (X, 0.3),
    "vec_axpy": (0.3, X, Y),
    "gelu": (X, "tanh"),
    "rms_norm": (X, V, 1e-5),
    "layer_norm": (X, V, Y[1, 1], 1e-5),
    "gemv": (X, V),
}
each_call = pytest.mark.parametrize(("name", "arguments"), CALLS.items(), ids=CALLS)


def test_these_are_all_the_shortcuts():
    assert BACKENDS["cpu"].SHORTCUTS.keys() == CALLS.keys()


def with_each_tensor_changed(arguments, change):
    for index, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            yield (*arguments[:index], change(argument), *arguments[index + 1 :])


@each_call
def test_any_view_gives_the_bits_of_the_registered_operator(name, arguments):
    expected = getattr(torch.ops.gllm_ext, name)(*arguments)
    for view in (torch.clone, lambda x: torch._neg_view(-x), lambda x: torch.stack([x, x], -1)[..., 0]):
        for changed in with_each_tensor_changed(arguments, view):
            actual = getattr(ops, name)(*changed)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
            assert torch.equal(actual, getattr(torch.ops.gllm_ext, name)(*changed))


@each_call
def test_a_wrong_type_is_named_as_the_operator_names_it(name, arguments):
    for changed in with_each_tensor_changed(arguments, torch.Tensor.double):
        with pytest.raises(TypeError, match="float64"):
            getattr(ops, name)(*changed)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vec_add", (X, Y.view(5, 3, -1))),
        ("vec_dot", (X, Y.view(15, -1))),
        ("rms_norm", (X, V[None], 1e-5)),
        ("layer_norm", (X, V, V[:, None], 1e-5)),
        ("gemv", (X, V[None])),
    ],
)
def test_the_right_count_of_elements_in_another_shape_is_refused(name, arguments):
    with pytest.raises(ValueError, match="has shape"):
        getattr(ops, name)(*arguments)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("shape", [(256,), (0, 300), (1, 40001), (3, 37, 301)], ids=str)
def test_a_gemv_of_long_rows(isa, dtype, tolerance, shape):
    a, x = torch.randn(shape).to(dtype), torch.randn(shape[-1]).to(dtype)
    products, actual = a.double() * x.double(), ops.gemv(a, x)
    assert (actual.shape, actual.dtype) == (shape[:-1], dtype)
    assert ((actual - products.sum(-1)).abs() <= tolerance * products.norm(dim=-1)).all()
