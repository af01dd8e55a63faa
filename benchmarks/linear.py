"""Times `gllm_ext.linear` in every format, beside its peers and the processor's ceilings.

docs/performance.md gives the method.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import contenders
import torch
from ceilings import Ceilings, is_steady, seconds
from ggml_peer import GgmlWeights, IkLlamaCpp, LlamaCpp
from linear_report import BANDWIDTH, OURS, PEAK, Row, plot, print_header, print_row

import gllm_ext

STREAMED_TOKENS = 8  # With more, a round takes fewer copies of a weight, and so about as long.

Weights = GgmlWeights | contenders.TorchWeights


def copies_for(tokens: int, copies: int) -> int:
    return min(copies, math.ceil(copies * STREAMED_TOKENS / tokens))


def timer(weights: Weights, x: torch.Tensor, copies: int) -> tuple[Callable[[], float], Callable[[], torch.Tensor]]:
    """A function that gives the seconds of one product, and one that gives its result."""
    used = copies_for(len(x), copies)
    run, result = weights.multiplier(x, used)
    return lambda: seconds(run) / used, result


def typical_seconds(timers: list[tuple[str, Callable[[], float]]], rounds: int) -> dict[str, float]:
    """Contenders take turns, so that all meet the same neighbours and clock speeds. Each gets its best timer."""
    times = [[measure() for _, measure in timers] for _ in range(rounds)]
    typical: dict[str, float] = {}
    for (name, _), of_timer in zip(timers, zip(*times, strict=True), strict=True):
        typical[name] = min(typical.get(name, math.inf), statistics.median(of_timer))
    return typical


def measure_torch(args: argparse.Namespace) -> dict[int, dict[str, float]]:
    makers = {"torch bf16": contenders.torch_bf16, "torch int4": contenders.torch_int4}
    held = {name: make(*args.shape, args.megabytes << 20) for name, make in makers.items()}
    times = {}
    for tokens in args.tokens:
        x = torch.randn(tokens, args.shape[1])
        timers = [(name, timer(weights, x, len(weights.products))[0]) for name, weights in held.items()]
        times[tokens] = typical_seconds(timers, args.rounds)
    return times


def measure(format: str, args: argparse.Namespace, ceilings: Ceilings, peers: dict[str, LlamaCpp | IkLlamaCpp]) -> Row:
    weight, file_bytes = contenders.random_weight(format, *args.shape)
    copies = math.ceil((args.megabytes << 20) / file_bytes)
    row = Row(format, 8 * file_bytes / weight.numel(), weight.nbytes / file_bytes)
    read_rates: list[float] = []

    def read_seconds() -> float:
        read_rates.append(ceilings.read_rate())
        return file_bytes / read_rates[-1]

    with ExitStack() as stack:
        held: list[tuple[str, Weights]] = [(OURS, contenders.ours(weight, copies, args.precision))]
        if format in contenders.GGML_FORMATS:
            blocks = weight.to_blocks()
            held += [(name, each) for name, peer in peers.items() for each in peer.hold(format, blocks, copies, stack)]
        for tokens in args.tokens:
            x = torch.randn(tokens, args.shape[1])
            timed = [(name, *timer(weights, x, copies)) for name, weights in held]
            timers = [(name, time) for name, time, _ in timed]
            if tokens == min(args.tokens):
                timers.append((BANDWIDTH, read_seconds))
            row.seconds[tokens] = times = typical_seconds(timers, args.rounds)
            if BANDWIDTH in times and is_steady(read_rates):
                row.shares[BANDWIDTH] = times[BANDWIDTH] / times[OURS]
            if tokens == max(args.tokens):
                # Best against best: a neighbour on the same core slows the bare instruction more than it does a kernel.
                rates, ours = zip(
                    *((ceilings.int8_rate(), timers[0][1]()) for _ in range(2 * args.rounds)), strict=True
                )
                times[PEAK] = 2 * tokens * weight.numel() / max(rates)
                if is_steady(rates):
                    row.shares[PEAK] = times[PEAK] / min(ours)

            expected = timed[0][2]()
            for name, _, result in timed[1:]:
                if not (difference := (result() - expected).norm() / expected.norm()) < 0.03:
                    row.doubts.append(f"{format} at {tokens} tokens: {name} differs from us by {difference:.1%}")
    return row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="the bin folder of a native llama.cpp build")
    parser.add_argument("--ik-llama-cpp", type=Path, metavar="FOLDER", help="the same of ik_llama.cpp")
    parser.add_argument("--no-torch", action="store_true", help="leave out torch's bf16 and int4 kernels")
    parser.add_argument("--formats", nargs="+", default=contenders.GGML_FORMATS + contenders.OTHER_FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 8, 32, 512])
    parser.add_argument("--shape", nargs=2, type=int, default=[8192, 2048], metavar=("ROWS", "COLUMNS"))
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--megabytes", type=int, default=256, help="of weights to stream; keep it far above the cache")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="an SVG or PNG to write; this needs matplotlib")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    ceilings = Ceilings(args.threads, args.megabytes << 20)
    given = [("llama.cpp", LlamaCpp, args.llama_cpp), ("ik_llama.cpp", IkLlamaCpp, args.ik_llama_cpp)]
    peers = {name: load(folder, args.threads) for name, load, folder in given if folder}
    of_torch = {} if args.no_torch else measure_torch(args)

    device = gllm_ext.device_info()
    title = "{}x{} on {}, {}, {} threads".format(*args.shape, device.name, device.capability, args.threads)
    bandwidth, peak = (max(rate() for _ in range(args.rounds)) for rate in (ceilings.read_rate, ceilings.int8_rate))
    print(f"{title}: {bandwidth / 1e9:.1f} GB/s, and {peak / 1e12:.2f} TOPS by {ceilings.int8_instruction}\n")
    print_header(args.tokens, list(peers), of_torch)
    rows = []
    for format in args.formats:
        rows.append(measure(format, args, ceilings, peers))
        print_row(rows[-1], list(peers))
    print("", *(doubt for row in rows for doubt in row.doubts), sep="\n")
    if args.plot:
        plot(rows, of_torch, title, args.plot)
    if passed := [row.format for row in rows if row.passes_a_ceiling()]:
        sys.exit(f"{', '.join(passed)} passed a ceiling, so that was measured wrong; run again on a quieter machine")


if __name__ == "__main__":
    main()
