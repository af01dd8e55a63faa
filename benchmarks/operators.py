"""Times each CPU operator beside torch's eager one, or beside its eager composition, and prints their ratios."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import gllm_ext
from gllm_ext import ops

COLUMNS, HEAD_DIM, EPS = 2048, 128, 1e-5
SAMPLE_SECONDS = 2e-3


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """As transformers' Llama has it, like the next."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def eager_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def eager_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return eager_rms_norm(total := x + residual, weight), total


def eager_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return eager_rms_norm(x - x.mean(-1, keepdim=True), weight) + bias


def contenders(elements: int, dtype: torch.dtype) -> dict[str, tuple[float, Callable, Callable]]:
    """For each operator, its target, our call and torch's."""
    rows = max(1, elements // COLUMNS)
    (x, y), (weight, bias) = torch.randn(2, rows, COLUMNS).to(dtype), torch.randn(2, COLUMNS).to(dtype)
    heads, (cos, sin) = x.view(rows, -1, HEAD_DIM), torch.randn(2, rows, HEAD_DIM // 2).to(dtype)
    full_cos, full_sin = (table.repeat(1, 2).unsqueeze(1) for table in (cos, sin))
    a, b = torch.randn(256, rows).to(dtype), x / rows**0.5
    packed = ops.pack_b(b)

    def pair(
        ours: Callable, theirs: Callable, *arguments: object, target: float = 1
    ) -> tuple[float, Callable, Callable]:
        return target, partial(ours, *arguments), partial(theirs, *arguments)

    return {
        "vec_add": pair(ops.vec_add, torch.add, x, y),
        "vec_sub": pair(ops.vec_sub, torch.sub, x, y),
        "vec_mul": pair(ops.vec_mul, torch.mul, x, y),
        "vec_scale": pair(ops.vec_scale, torch.mul, x, 0.5),
        "vec_axpy": (1, partial(ops.vec_axpy, 0.5, x, y), partial(torch.add, y, x, alpha=0.5)),
        "vec_dot": pair(ops.vec_dot, torch.linalg.vecdot, x, y),
        "vec_sum": pair(ops.vec_sum, partial(torch.sum, dim=-1), x),
        "vec_max": pair(ops.vec_max, partial(torch.amax, dim=-1), x),
        "vec_sum_squares": pair(ops.vec_sum_squares, lambda x: x.square().sum(-1), x),
        "softmax": pair(ops.softmax, partial(torch.softmax, dim=-1), x),
        "silu": pair(ops.silu, F.silu, x),
        "relu": pair(ops.relu, torch.relu, x),
        "tanh": pair(ops.tanh, torch.tanh, x),
        "exp": pair(ops.exp, torch.exp, x),
        "gelu": pair(ops.gelu, F.gelu, x),
        "gelu, tanh": pair(partial(ops.gelu, approximate="tanh"), partial(F.gelu, approximate="tanh"), x),
        "swiglu": pair(ops.swiglu, lambda gate, up: F.silu(gate) * up, x, y, target=2),
        "rms_norm": pair(partial(ops.rms_norm, eps=EPS), eager_rms_norm, x, weight, target=2),
        "add_rms_norm": pair(partial(ops.add_rms_norm, eps=EPS), eager_add_rms_norm, x, y, weight, target=2),
        "layer_norm": pair(partial(ops.layer_norm, eps=EPS), eager_layer_norm, x, weight, bias, target=2),
        "layer_norm, against F.layer_norm": (
            1,
            partial(ops.layer_norm, x, weight, bias, EPS),
            partial(F.layer_norm, x, [COLUMNS], weight, bias, EPS),
        ),
        "rope": (2, partial(ops.rope, heads, cos, sin), partial(eager_rope, heads, full_cos, full_sin)),
        "gemv": pair(ops.gemv, torch.mv, x, weight),
        "gemm": pair(ops.gemm, torch.mm, a, b),
        "gemm_bias_act": (1, partial(ops.gemm_bias_act, a, b, bias, "silu"), lambda: F.silu(torch.addmm(bias, a, b))),
        "gemm_bias_act, packed": (
            1,
            partial(ops.gemm_bias_act, a, packed, bias, "silu"),
            lambda: F.silu(torch.addmm(bias, a, b)),
        ),
    }


def best_seconds(calls: list[Callable], rounds: int, clock: Callable[[], float]) -> list[float]:
    """They take turns, so that all meet the same neighbours and clock speeds."""

    def sample(call: Callable, repeats: int) -> float:
        start = clock()
        for _ in range(repeats):
            call()
        return (clock() - start) / repeats

    repeats = [max(1, int(SAMPLE_SECONDS / min(sample(call, 1), sample(call, 1)))) for call in calls]
    samples = [list(map(sample, calls, repeats)) for _ in range(rounds)]
    return [min(column) for column in zip(*samples, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", nargs="+", help="by default, all")
    parser.add_argument("--elements", nargs="+", type=int, default=[1 << 16, 1 << 20, 1 << 22])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16", "bfloat16"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    clock = time.thread_time if args.threads == 1 else time.perf_counter  # The first leaves out other programs' turns.
    columns = {
        f"{name}, {size >> 10}K": contenders(size, getattr(torch, name))
        for name in args.dtypes
        for size in args.elements
    }
    device = gllm_ext.device_info()
    print(f"{device.name}, {device.capability}, {args.threads} threads; torch's time over ours, and ours in µs\n")
    print(f"| operator | target | {' | '.join(columns)} |\n|---|---|{'---|' * len(columns)}")
    for name, (target, _, _) in next(iter(columns.values())).items():
        if args.operators and name.split(",")[0] not in args.operators:
            continue
        cells = []
        for _, *calls in (column[name] for column in columns.values()):
            torch.testing.assert_close(calls[0](), calls[1](), rtol=0.05, atol=0.5)
            ours, theirs = best_seconds(calls, args.rounds, clock)
            cells.append(f"{theirs / ours:.2f}x ({ours * 1e6:.1f})")
        print(f"| {name} | {target}x | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
