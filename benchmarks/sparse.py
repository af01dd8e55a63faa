"""Times `gllm_ext.linear` on the CPU with 2:4 weights, beside dense ones in the same format."""

import argparse
from functools import partial

import torch
from ceilings import seconds

import gllm_ext

FORMATS = ["f32", "f16", "bf16", "fp8_e4m3", "fp8_e5m2", "mxfp4", "nvfp4"]
STREAMED_TOKENS = 64  # below this, weights must come from memory


def multiply_all(x: torch.Tensor, weights: list[gllm_ext.QuantizedTensor], precision: str) -> None:
    for weight in weights:
        gllm_ext.linear(x, weight, precision=precision)


def measure(format: str, args: argparse.Namespace) -> list[str]:
    floats = torch.randn(args.shape)
    pair = gllm_ext.quantize(floats, format), gllm_ext.sparse.compress(gllm_ext.sparse.prune(floats), format)
    copies = [[weight.clone() for _ in range(max(1, (args.megabytes << 20) // pair[1].nbytes))] for weight in pair]
    cells = [format, f"{pair[0].nbytes / pair[1].nbytes:.2f}x"]
    for tokens in args.tokens:
        x, count = torch.randn(tokens, args.shape[1]), len(copies[0]) if tokens < STREAMED_TOKENS else 1
        # The two take turns, so that both meet the same neighbours and clock speeds.
        runs = [partial(multiply_all, x, weights[:count], args.precision) for weights in copies]
        rounds = [[seconds(run) / count for run in runs] for _ in range(args.rounds)]
        dense, sparse = map(min, zip(*rounds, strict=True))
        cells.append(f"{dense / sparse:.2f}x ({1e3 * sparse:.2f} ms)")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 512])
    parser.add_argument("--shape", nargs=2, type=int, default=[8192, 2048], metavar=("OUT", "IN"))
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--megabytes", type=int, default=256, help="of 2:4 weights; keep it far above the cache")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    device = gllm_ext.device_info()
    print(f"{device.name}, {device.capability}, {args.threads} threads: dense over 2:4, and the time of 2:4\n")
    print("| format | bytes | " + " | ".join(f"{tokens} token{'s' * (tokens > 1)}" for tokens in args.tokens) + " |")
    print("|---" * (2 + len(args.tokens)) + "|")
    for format in args.formats:
        print("| " + " | ".join(measure(format, args)) + " |", flush=True)


if __name__ == "__main__":
    main()
