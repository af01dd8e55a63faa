"""Matmuls of float matrices. They use torch's GEMM, or our own kernels where those are faster or needed."""

import torch
from torch import Size, Tensor

from gllm_ext._backends import Weight, backend_of
from gllm_ext._core.options import ACTIVATION_FUNCTIONS, FORMAT_OF_DTYPE, check_activation
from gllm_ext._formats.parts.bitstream import as_bytes
from gllm_ext._operators.matmul import run_linear
from gllm_ext._operators.operands import check_devices, check_rows, check_tensor, check_vector
from gllm_ext._operators.packed import pack
from gllm_ext._operators.registration import Operator

# With fewer rows of `a`, packing `b` takes longer than the matmul.
_ROWS_WORTH_PACKING = 256


def as_blocks(b: Tensor) -> Tensor:
    """Returns the bytes of b^T, which are a weight in the format of its type."""
    return as_bytes(b.detach().resolve_neg().T)


def _check_matmul(a: Tensor, b: Tensor, inner_axis: int = 0) -> Size:
    a_shape, b_shape = check_rows(a, "a"), check_tensor(b, "b", a)
    check_devices((a, b))
    if len(b_shape) != 2 or b_shape[inner_axis] != a_shape[-1]:
        layout = "[n, k]" if inner_axis else "[k, n]"
        raise ValueError(f"b must be {layout}, where a's {list(a_shape)} ends in k, not {list(b_shape)}")
    return Size([*a_shape[:-1], b_shape[1 - inner_axis]])


def _check_gemv(a: Tensor, x: Tensor) -> Size:
    a_shape = check_rows(a, "a")
    if check_tensor(x, "x", a) != a_shape[-1:]:
        raise ValueError(f"x has shape {list(x.shape)}, but a takes {a_shape[-1]} elements")
    check_devices((a, x))
    return a_shape[:-1]


def _check_gemm_bias(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None = None) -> Size:
    shape = _check_matmul(a, b)
    check_vector(bias, "bias", shape[-1])
    check_devices((a, bias))
    check_activation(activation)
    return shape


def _matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _gemm(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.mm(_matrix(a), b, out=_matrix(out))


def _gemv(a: Tensor, x: Tensor, out: Tensor) -> None:
    backend_of(a).gemv(a, x, out)


def _gemm_bias_act(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, out: Tensor) -> None:
    a, out = _matrix(a), _matrix(out)
    has_own_bias = bias is None or bias.dtype == a.dtype
    # A sum beyond f16's range can come back into it through the bias or the activation, so it may not be rounded first.
    needs_f32 = a.dtype == torch.float16 and (activation is not None or not has_own_bias)
    if b.numel() and (needs_f32 or (activation is not None and len(a) >= _ROWS_WORTH_PACKING)):
        format = FORMAT_OF_DTYPE[b.dtype]
        weight = Weight(pack(as_blocks(b), format), format, b.shape[1], b.shape[0])
        out.copy_(run_linear(a, weight, bias, activation, "exact"))
        return
    if bias is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(bias.to(a.dtype), a, b, out=out)
    if activation is not None:
        backend_of(out).elementwise(activation, out, None, 1.0, out)


def _formula(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
    y = a @ b if bias is None else a @ b + bias
    return y if activation is None else ACTIVATION_FUNCTIONS[activation](y)


gemv = Operator("gemv(Tensor a, Tensor x) -> Tensor", _check_gemv, _gemv, torch.matmul)
gemm = Operator("gemm(Tensor a, Tensor b) -> Tensor", _check_matmul, _gemm, torch.matmul)
gemm_bt = Operator[Tensor](
    "gemm_bt(Tensor a, Tensor b) -> Tensor",
    lambda a, b: _check_matmul(a, b, inner_axis=1),
    lambda a, b, out: _gemm(a, b.T, out),
    lambda a, b: a @ b.T,
)
gemm_bias = Operator(
    "gemm_bias(Tensor a, Tensor b, Tensor? bias) -> Tensor",
    _check_gemm_bias,
    lambda a, b, bias, out: _gemm_bias_act(a, b, bias, None, out),
    _formula,
)
gemm_bias_act = Operator(
    "gemm_bias_act(Tensor a, Tensor b, Tensor? bias, str? activation) -> Tensor",
    _check_gemm_bias,
    _gemm_bias_act,
    _formula,
)
