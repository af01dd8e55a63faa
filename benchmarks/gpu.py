"""Times `gllm_ext.linear` on a GPU, beside cuBLAS, torch's int4 and FP8 kernels and a copy; see docs/performance.md."""

import argparse
import csv
import os
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from ceilings import seconds
from contenders import random_blocks
from fit_planner import COLUMNS, Case, candidates, key_of
from torch._subclasses import FakeTensorMode

import gllm_ext
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda.planner import target_of

# Llama-8B's. The last is its output layer, the only one so long that the gap between two launches does not show.
SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (128256, 4096)]
TOKEN_COUNTS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096]
# The cost model is fitted to Llama-8B's layers, with K or V alone and with Q, K and V together.
PLAN_SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (1024, 4096), (6144, 4096)]
PLAN_TOKEN_COUNTS = [16, 32, 64, 128, 256, 512, 1024, 4096]
FOUR_BIT = ("q4_0", "q4_1", "q4_k", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4")
INT4_GROUP = 32
# What rounding normal activations may do to a product, as a share of its norm.
NARROW = {"int8": 0.02, "int4": 0.15, "fp8_e4m3": 0.04, "mxfp8": 0.04, "mxfp4": 0.15, "nvfp4": 0.15}
FORMAT_OF_DTYPE = {torch.float16: "f16", torch.bfloat16: "bf16"}
PARTS = ("products", "narrow", "plans", "paths", "launches", "crossover")
Call = Callable[[], object]


class Bench:
    """A rehearsal puts everything on the CPU, in small sizes. Its figures mean nothing."""

    def __init__(self, is_rehearsal: bool, dtype: torch.dtype) -> None:
        self.is_rehearsal = is_rehearsal
        self.device = torch.device("cpu" if is_rehearsal else "cuda")
        self.rotated_bytes = 1 << 18 if is_rehearsal else 8 * torch.cuda.get_device_properties().L2_cache_size
        self.shapes = [(256, 256), (64, 512)] if is_rehearsal else SHAPES
        self.has_bf16 = is_rehearsal or torch.cuda.get_device_capability() >= (8, 0)
        self.capture_stream = None if is_rehearsal else torch.cuda.Stream()
        self.dtype = dtype
        self.wrong: list[str] = []

    def is_right(self, actual: torch.Tensor, expected: torch.Tensor, tolerance: float, case: str) -> bool:
        """A wrong result is not timed, but the others still are."""
        if not (actual - expected).norm() < tolerance * expected.norm():
            self.wrong.append(case)
            print(f"| **{case} is wrong** |", flush=True)
        return case not in self.wrong

    def wait(self) -> None:
        if not self.is_rehearsal:
            torch.cuda.synchronize()

    def device_seconds(self, calls: Sequence[Call], rounds: int = 15) -> float:
        """Of one call. A graph replays them back to back, which leaves the host out."""
        if self.is_rehearsal:
            return self.eager_seconds(calls, rounds=1)
        graph = torch.cuda.CUDAGraph()
        self.wait()
        with torch.cuda.stream(self.capture_stream):  # torch.cuda.graph would collect garbage, which is slow.
            self.eager_seconds(calls, rounds=1)
            graph.capture_begin()
            for call in calls:
                call()
            graph.capture_end()
        times = []
        for _ in range(rounds):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()  # so that the device is busy while the host submits the timed one
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        return statistics.median(times) / len(calls)

    def eager_seconds(self, calls: Sequence[Call], rounds: int = 7) -> float:
        def run() -> None:
            for call in calls:
                call()
            self.wait()

        self.wait()
        return statistics.median(seconds(run) for _ in range(rounds)) / len(calls)

    def rotated_seconds(self, multiply: Callable[..., object], *operands: torch.Tensor) -> float:
        """Over enough copies of the operands that none is still in L2 when its turn comes again."""
        copies = self.rotated_bytes // sum(operand.nbytes for operand in operands) + 1
        return self.device_seconds([partial(multiply, *map(torch.clone, operands)) for _ in range(copies)])

    def plan(self, format: str, tokens: int, rows: int, columns: int, precision: str = "auto") -> gllm_ext.Plan:
        arch = "sm_90" if self.is_rehearsal else None
        return gllm_ext.explain(format, tokens, rows, columns, dtype=self.dtype, precision=precision, arch=arch)

    def weight(self, format: str, rows: int, columns: int) -> gllm_ext.QuantizedTensor:
        some = random_blocks(format, min(rows, 512), columns).to(self.device)
        return gllm_ext.QuantizedTensor.from_blocks(some.repeat(rows // len(some) + 1, 1)[:rows], format)


def copy_rate(bench: Bench) -> float:
    """Bytes read and written in a second."""
    source = torch.randint(256, (2 * bench.rotated_bytes,), dtype=torch.uint8, device=bench.device)
    return 2 * source.nbytes / bench.device_seconds([partial(torch.empty_like(source).copy_, source)] * 4)


def int4_seconds(bench: Bench, x: torch.Tensor, rows: int) -> float:
    """Its groups of 32 make it 5 bits a weight."""
    columns = x.shape[1]
    # It has no CPU kernel, but fake tensors check its arguments.
    with FakeTensorMode(allow_non_fake_inputs=True) if bench.is_rehearsal else nullcontext():
        nibbles = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=bench.device)
        scales = torch.rand(columns // INT4_GROUP, rows, 2, dtype=torch.bfloat16, device=bench.device)
        return bench.rotated_seconds(
            lambda codes, scales: torch._weight_int4pack_mm(x, codes, INT4_GROUP, scales),
            torch._convert_weight_to_int4pack(nibbles, 8),
            scales,
        )


def products(bench: Bench, formats: Sequence[str], token_counts: Sequence[int]) -> None:
    ceiling = copy_rate(bench)
    print(f"Copy bandwidth: {ceiling / 1e9:.0f} GB/s. Activations are {bench.dtype}.\n")
    print("| weight | tokens | format | plan | µs | planned µs | of copy bandwidth | against cuBLAS | torch's int4 |")
    print("|---|---|---|---|---|---|---|---|---|")
    shares, ratios = [], []
    for rows, columns in bench.shapes:
        weights = {format: bench.weight(format, rows, columns) for format in formats}
        for tokens in token_counts:
            x = torch.randn(tokens, columns, dtype=bench.dtype, device=bench.device)
            dense = bench.rotated_seconds(partial(F.linear, x), x.new_empty(rows, columns).normal_())
            int4 = int4_seconds(bench, x.bfloat16(), rows) if bench.has_bf16 and tokens <= 128 else None
            for format, weight in weights.items():
                expected = x.float() @ weight.dequantize().T
                case = f"{format} at {rows}x{columns} for {tokens} tokens"
                if not bench.is_right(gllm_ext.linear(x, weight), expected, 0.02, case):
                    continue
                ours = bench.rotated_seconds(partial(gllm_ext.linear, x), weight)
                plan, share = bench.plan(format, tokens, rows, columns), weight.nbytes / ours / ceiling
                cells = [f"{rows}x{columns}", str(tokens), format, describe(plan), f"{ours * 1e6:.1f}"]
                cells += [f"{plan.cost * 1e6:.1f}", f"{share:.0%}", f"{dense / ours:.2f}x"]
                print("| " + " | ".join([*cells, f"{int4 / ours:.2f}x" if int4 else ""]) + " |", flush=True)
                if format in FOUR_BIT:
                    ratios.append((dense / ours, " ".join(cells[:3])))
                    shares += [(share, " ".join(cells[:3]))] * (tokens <= 16 and (rows, columns) == bench.shapes[1])
    if shares:
        print("\n4 bits, up to 16 tokens: at least {:.0%} of copy bandwidth, at {} (target 85%).".format(*min(shares)))
    if ratios:
        print("\n4 bits, any size: at least {:.2f}x cuBLAS, at {} (target 0.9x).".format(*min(ratios)))


def scaled_mm_seconds(bench: Bench, x: torch.Tensor, rows: int) -> float:
    """With a scale for each tensor, which is its fastest, and with x in FP8 already, where ours has to round it."""
    one, codes = torch.ones((), device=bench.device), x.to(torch.float8_e4m3fn)
    with FakeTensorMode(allow_non_fake_inputs=True) if bench.is_rehearsal else nullcontext():
        weight = torch.randn(rows, x.shape[1], device=bench.device).to(codes.dtype)
        return bench.rotated_seconds(
            lambda weight: torch._scaled_mm(codes, weight.T, one, one, out_dtype=x.dtype), weight
        )


def narrow_products(bench: Bench, token_counts: Sequence[int]) -> None:
    """Each precision with its own format, and 2:4. Those that this GPU would give to a wider unit are left out."""
    own_format = FORMAT_OF_DTYPE[bench.dtype]
    cases = [(name, name) for name in NARROW] + [(f"{own_format}_2of4", "exact"), ("fp8_e4m3_2of4", "fp8_e4m3")]
    has_fp8 = bench.plan("fp8_e4m3", 64, 256, 256, "fp8_e4m3").input == "fp8_e4m3"
    print("\n| weight | tokens | format | precision | plan | µs | planned µs | against cuBLAS | torch._scaled_mm |")
    print("|---|---|---|---|---|---|---|---|---|")
    fp8_ratios, sparse_ratios = [], []
    for rows, columns in bench.shapes[:3]:
        floats = gllm_ext.sparse.prune(torch.randn(rows, columns, dtype=bench.dtype, device=bench.device))
        weights = {format: gllm_ext.quantize(floats, format) for format, _ in cases}
        for tokens in token_counts:
            x = torch.randn(tokens, columns, dtype=bench.dtype, device=bench.device)
            dense = bench.rotated_seconds(partial(F.linear, x), floats)
            scaled = scaled_mm_seconds(bench, x, rows) if has_fp8 else None
            for format, precision in cases:
                plan, weight = bench.plan(format, tokens, rows, columns, precision), weights[format]
                if plan.input != (own_format if precision == "exact" else precision):
                    continue
                multiply, expected = partial(gllm_ext.linear, x, precision=precision), x.float() @ weight.dequantize().T
                case = f"{format} in {precision} at {rows}x{columns} for {tokens} tokens"
                if not bench.is_right(multiply(weight), expected, NARROW.get(precision, 0.02), case):
                    continue
                ours, place = bench.rotated_seconds(multiply, weight), f"{rows}x{columns} and {tokens} tokens"
                against_fp8 = scaled / ours if scaled and precision == "fp8_e4m3" else None
                cells = [f"{rows}x{columns}", str(tokens), format, precision, describe(plan), f"{ours * 1e6:.1f}"]
                cells += [
                    f"{plan.cost * 1e6:.1f}",
                    f"{dense / ours:.2f}x",
                    f"{against_fp8:.2f}x" if against_fp8 else "",
                ]
                print("| " + " | ".join(cells) + " |", flush=True)
                fp8_ratios += [(against_fp8, place)] * (format == "fp8_e4m3")
                sparse_ratios += [(dense / ours, place)] * (precision == "exact")
    if fp8_ratios:
        print("\nFP8: at least {:.2f}x torch._scaled_mm, at {} (target on an H100: 1.0x).".format(*min(fp8_ratios)))
    if sparse_ratios:
        print("\n2:4: at least {:.2f}x dense cuBLAS, at {} (target on an H100: 1.5x).".format(*min(sparse_ratios)))


def describe(plan: gllm_ext.Plan) -> str:
    if not plan.kernel.startswith("gemm"):
        return plan.kernel
    return f"{plan.unit} {plan.tile[0]}x{plan.tile[1]}, split {plan.split_k}, cluster {plan.cluster}"


def paths(bench: Bench) -> None:
    """Whether the planner is right about its crossovers."""
    (rows, columns), names = bench.shapes[1], ["gemv", bench.plan("q4_k", 64, 4096, 4096).unit, "cublas"]
    weight = bench.weight("q4_k", rows, columns)
    print(
        f"\n| q4_k, {rows}x{columns} | planned | {' | '.join(f'{name} µs' for name in names)} |\n|---|---|---|---|---|"
    )
    for tokens in (1, 2, 4, 8, 512, 4096):
        x, cells = torch.randn(tokens, columns, dtype=bench.dtype, device=bench.device), []
        for name in names:
            with mock.patch.dict(os.environ, GLLM_CUDA_UNIT=name):
                is_hopeless = name == "gemv" and tokens > 8
                cells.append(
                    "" if is_hopeless else f"{bench.rotated_seconds(partial(gllm_ext.linear, x), weight) * 1e6:.1f}"
                )
        print(
            f"| {tokens} tokens | {bench.plan('q4_k', tokens, rows, columns).kernel} | {' | '.join(cells)} |",
            flush=True,
        )


def plans(bench: Bench, path: Path) -> None:
    """Times every plan that the planner compares, and writes the times to a file for fitting its cost model."""
    gpu = None if bench.is_rehearsal else torch.cuda.get_device_properties()
    sm, sm_count = (90, 132) if gpu is None else (10 * gpu.major + gpu.minor, gpu.multi_processor_count)
    print("\n| weight | tokens | format | chosen | µs | planned µs | fastest | µs |\n|---|---|---|---|---|---|---|---|")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(COLUMNS)
        for format, (rows, columns) in product(("q4_k", "q6_k"), bench.shapes if gpu is None else PLAN_SHAPES):
            weight = bench.weight(format, rows, columns)
            weights = [weight.clone() for _ in range(min(bench.rotated_bytes // 3 // weight.nbytes + 1, 32))]
            for tokens in PLAN_TOKEN_COUNTS[: 2 if gpu is None else None]:
                case = Case(sm, sm_count, format, FORMAT_OF_DTYPE[bench.dtype], tokens, rows, columns)
                x, times = torch.randn(tokens, columns, dtype=bench.dtype, device=bench.device), {}
                # Many tokens hide where the weights come from, and few need enough calls to hide the graph's launch.
                calls = [
                    partial(gllm_ext.linear, x, each)
                    for each in islice(cycle(weights), 4 if tokens > 512 else max(len(weights), 12))
                ]
                for plan in candidates(target_of(sm, sm_count), case):
                    with mock.patch.object(cuda, "plan_for", lambda *_, plan=plan: plan):
                        times[plan] = bench.device_seconds(calls, rounds=3) * 1e6
                    table.writerow([*case, *key_of(plan), f"{times[plan]:.2f}"])
                chosen, fastest = min(times, key=lambda plan: plan.cost), min(times, key=times.__getitem__)
                cells = f"{rows}x{columns}", tokens, format, describe(chosen), f"{times[chosen]:.1f}"
                cells += f"{chosen.cost * 1e6:.1f}", describe(fastest), f"{times[fastest]:.1f}"
                print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print(f"\nAll the times are in {path}, for benchmarks/fit_planner.py.")


def launch_overhead(bench: Bench) -> None:
    weight = bench.weight("q4_0", 16, 256)
    x, dense = torch.ones(1, 256, dtype=bench.dtype, device=bench.device), weight.dequantize(bench.dtype)
    print("\n| a tiny product | eager µs | µs in a graph |\n|---|---|---|")
    for name, call in {
        "gllm_ext": partial(gllm_ext.linear, x, weight),
        "F.linear": partial(F.linear, x, dense),
    }.items():
        calls = [call] * 200
        print(f"| {name} | {bench.eager_seconds(calls) * 1e6:.1f} | {bench.device_seconds(calls) * 1e6:.1f} |")


def crossover(bench: Bench) -> None:
    """Each call is awaited, and the weights stay in the caches."""
    print(f"\n| q4_0, one token | CPU µs, {torch.get_num_threads()} threads | GPU µs | with x and y on the CPU |")
    print("|---|---|---|---|")
    first_win = None
    for size in [64 << doubling for doubling in range(3 if bench.is_rehearsal else 8)]:
        weight, x = bench.weight("q4_0", size, size), torch.randn(1, size)
        on_cpu = statistics.median(map(seconds, [partial(gllm_ext.linear, x, weight.cpu())] * 101))
        resident = bench.eager_seconds([partial(gllm_ext.linear, x.to(bench.device), weight)], rounds=101)
        round_trip = bench.eager_seconds([lambda x=x, w=weight: gllm_ext.linear(x.to(w.device), w).cpu()], rounds=101)
        first_win = first_win or (size if resident < on_cpu else None)
        print(f"| {size}x{size} | {on_cpu * 1e6:.1f} | {resident * 1e6:.1f} | {round_trip * 1e6:.1f} |")
    print(f"\nThe GPU overtakes the CPU at {f'{first_win}x{first_win}' if first_win else 'none of these sizes'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["q4_0", "q4_k", "iq4_xs", "mxfp4", "q6_k", "q8_0"])
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKEN_COUNTS)
    parser.add_argument("--plans-file", type=Path, default=Path("build/plans.csv"), help="for fit_planner.py")
    parser.add_argument("--rehearse", action="store_true", help="try this script out on the CPU")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = gllm_ext.device_info("cpu" if args.rehearse else "cuda")
    print(
        "A rehearsal: no GPU ran, and the figures mean nothing."
        if args.rehearse
        else f"{device.name}, {device.capability}."
    )
    bench = Bench(args.rehearse, getattr(torch, args.dtype))
    parts = {
        "products": partial(products, bench, args.formats, args.tokens),
        "narrow": partial(narrow_products, bench, [count for count in args.tokens if count in (16, 128, 512, 4096)]),
        "plans": partial(plans, bench, args.plans_file),
        "paths": partial(paths, bench),
        "launches": partial(launch_overhead, bench),
        "crossover": partial(crossover, bench),
    }
    with torch.no_grad():
        for name in args.parts:
            parts[name]()
    if bench.wrong:
        raise SystemExit(f"{len(bench.wrong)} results were wrong")


if __name__ == "__main__":
    main()
