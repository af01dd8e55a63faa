"""Compares a device's kernels with the scalar reference, on random weights."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from gllm_ext._backends import backend_of
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda.planner import plan_for, target_of
from gllm_ext._core.options import ACTIVATIONS, COMPUTE_DTYPES, PRECISIONS
from gllm_ext._formats.info import format_info
from gllm_ext._tensor import ops, sparse
from gllm_ext._tensor.linear import embedding, linear
from gllm_ext._tensor.tensor import QuantizedTensor

# Neither size fills its tiles, and a GPU's warps take more than one turn. Columns are rounded to whole blocks.
_ROWS, _COLUMNS = 21, 2400
_TOKENS = (1, 3, 8, 21, 70)  # Each has another kernel on some device.
_USUAL_PRECISIONS = ("exact", "int8")  # Every case runs in these, and the others take turns.
# An output's error is relative to the root of the sum of its squared terms.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 2e-2}
# The FP8 tensor cores of these GPUs cut each of an instruction's 32 terms off at 13 fraction bits. That is far finer
# than FP8 itself, but no f32 result of theirs can be held to more than this.
_SHORT_FP8_SMS, _SHORT_FP8_TOLERANCE = (89, 90), 32 * 2.0**-13

_X, _KEYS = (_ROWS, _COLUMNS + 1), (2, 2, 300, 64)
_UNARY = "silu", "relu", "tanh", "exp", "gelu", "softmax", "vec_sum", "vec_max", "vec_sum_squares"
_OPERATORS: list[tuple[str, Callable[..., Tensor], Sequence[Sequence[int]]]] = [
    *((name, getattr(ops, name), [_X]) for name in _UNARY),
    *((name, getattr(ops, name), [_X, _X]) for name in ("vec_add", "vec_sub", "vec_mul", "vec_dot", "swiglu")),
    ("vec_scale", partial(ops.vec_scale, s=0.3), [_X]),
    ("vec_axpy", partial(ops.vec_axpy, 0.3), [_X, _X]),
    ("rms_norm", partial(ops.rms_norm, eps=1e-5), [_X, _X[1:]]),
    ("layer_norm", partial(ops.layer_norm, eps=1e-5), [_X, _X[1:], _X[1:]]),
    ("add_rms_norm", lambda *inputs: torch.stack(ops.add_rms_norm(*inputs, eps=1e-5)), [_X, _X, _X[1:]]),  # type: ignore[misc]
    ("rope", ops.rope, [(_ROWS, 3, 96), (_ROWS, 40), (_ROWS, 40)]),
    ("prefill attention", partial(ops.attention, causal=True), [(2, 4, 70, 64), _KEYS, _KEYS]),
    ("decode attention", partial(ops.attention, causal=True), [(2, 4, 1, 64), _KEYS, _KEYS]),
]


@contextmanager
def cpu_isa(name: str) -> Iterator[None]:
    before = os.environ.get("GLLM_CPU_ISA")
    os.environ["GLLM_CPU_ISA"] = name
    try:
        yield
    finally:
        if before is None:
            del os.environ["GLLM_CPU_ISA"]
        else:
            os.environ["GLLM_CPU_ISA"] = before


@dataclass(frozen=True)
class _Case:
    name: str
    run: Callable[[QuantizedTensor], Tensor]
    expected: Tensor
    tolerance: Callable[[QuantizedTensor], Tensor | float] = lambda _: 0.0


class FormatCheck:
    """Holds the reference's answers for one format, which are worked out once for all devices."""

    def __init__(self, format: str) -> None:
        self._format = format
        self._random = torch.Generator().manual_seed(0)
        self._blocks = self._random_blocks()
        with cpu_isa("reference"):
            self._cases = list(self._make_cases(self._weight_on("cpu")))

    def __len__(self) -> int:
        return len(self._cases)

    def failures(self, device: torch.device | str) -> list[str]:
        weight = self._weight_on(device)
        return [
            f"{self._format}: {case.name}"
            for case in self._cases
            if not ((case.run(weight).cpu().double() - case.expected.double()).abs() <= case.tolerance(weight)).all()
        ]

    def _weight_on(self, device: torch.device | str) -> QuantizedTensor:
        return QuantizedTensor.from_blocks(self._blocks.to(device), self._format)

    def _random_blocks(self) -> Tensor:
        """Returns random blocks of similar magnitude, so that an error in any one of them shows in a sum."""
        info = format_info(self._format)
        pool = torch.randint(256, (1 << 13, info.block_bytes), dtype=torch.uint8, generator=self._random)
        if self._format == "_e5m2x128":
            pool[:, : info.block_size] &= 0xFB  # Otherwise few blocks would be finite.
        if self._format in ("_e4m3x128", "_mxfp8x32"):
            # No weight has E4M3's code for NaN. Only the FP8 tensor cores would read it as such.
            codes = pool[:, : info.block_size]
            codes[codes & 0x7F == 0x7F] &= 0xFE
        largest = QuantizedTensor.from_blocks(pool, self._format).dequantize().abs().amax(dim=1)
        pool = pool[(largest > 0.1) & (largest < 4)]
        chosen = torch.randint(len(pool), (_ROWS, _COLUMNS // info.block_size | 1), generator=self._random)
        return pool[chosen].flatten(1)

    def _make_cases(self, weight: QuantizedTensor) -> Iterator[_Case]:
        floats = weight.dequantize()
        indices = torch.randint(_ROWS, (5,), generator=self._random)
        yield _Case("to_blocks", QuantizedTensor._blocks, self._blocks)
        yield _Case("row lookup", lambda other: embedding(indices.to(other.device), other), floats[indices])
        others = cycle(name for name in PRECISIONS if name not in ("auto", *_USUAL_PRECISIONS))
        for dtype in COMPUTE_DTYPES:
            yield _Case(f"dequantize to {dtype}", partial(QuantizedTensor.dequantize, dtype=dtype), floats.to(dtype))
            for tokens, activation in zip(_TOKENS, (*ACTIVATIONS, None), strict=True):
                x = torch.randn(tokens, floats.shape[1], generator=self._random).to(dtype)
                bias = torch.randn(_ROWS, generator=self._random)
                size = (x.float().square() @ floats.square().T + bias.square()).sqrt()
                for precision in (*_USUAL_PRECISIONS, next(others)):
                    matmul = partial(_matmul, bias=bias, activation=activation, precision=precision)
                    name = f"linear of {tokens} tokens in {dtype}, precision {precision}"
                    tolerance = partial(_matmul_tolerance, x, precision, size)
                    yield _Case(name, partial(matmul, x), matmul(x.float(), weight), tolerance)


class SparseFormatCheck(FormatCheck):
    """Checks a 2:4 format, whose bytes cannot be random."""

    def _weight_on(self, device: torch.device | str) -> QuantizedTensor:
        weight = QuantizedTensor.from_parts(self._format, (_ROWS, _COLUMNS), dtype=torch.float32, **self._parts)
        return weight.to(device)  # type: ignore[return-value]

    def _random_blocks(self) -> Tensor:
        weight = sparse.compress(sparse.prune(torch.randn(_ROWS, _COLUMNS, generator=self._random)), self._format)
        self._parts = weight.to_parts()
        return weight._blocks()


class OperatorCheck:
    """Checks the row operators and attention."""

    def __init__(self) -> None:
        self._random = torch.Generator().manual_seed(0)
        with cpu_isa("reference"):
            self._cases = [
                (f"{name} in {dtype}", run, inputs, run(*(tensor.float() for tensor in inputs)))
                for dtype in COMPUTE_DTYPES
                for name, run, shapes in _OPERATORS
                for inputs in [[torch.randn(shape, generator=self._random).to(dtype) for shape in shapes]]
            ]

    def __len__(self) -> int:
        return len(self._cases)

    def failures(self, device: torch.device | str) -> list[str]:
        wrong = []
        for name, run, inputs, expected in self._cases:
            actual = run(*(tensor.to(device) for tensor in inputs)).cpu()
            size = expected.abs() + expected.square().mean().sqrt()
            if not ((actual - expected).abs() <= _TOLERANCES[actual.dtype] * size).all():
                wrong.append(name)
        return wrong


def _matmul_tolerance(x: Tensor, precision: str, size: Tensor, weight: QuantizedTensor) -> Tensor:
    if precision.startswith("fp8") and backend_of(weight._packed) is cuda:
        sm, sm_count = cuda.native().describe_device(weight._packed)
        rows, columns = weight.shape
        plan = plan_for(target_of(sm, sm_count), weight._layout, len(x), rows, columns, x.dtype, precision=precision)
        if sm in _SHORT_FP8_SMS and plan.input == precision:
            return max(_TOLERANCES[x.dtype], _SHORT_FP8_TOLERANCE) * size
    return _TOLERANCES[x.dtype] * size


def _matmul(x: Tensor, weight: QuantizedTensor, *, bias: Tensor, activation: str | None, precision: str) -> Tensor:
    return linear(x.to(weight.device), weight, bias.to(weight.device), activation=activation, precision=precision)
