"""Counts what the CUDA kernels execute and read, in the emulator. Run it with PYTHONPATH=tests; it needs no GPU."""

import argparse

import torch

from support.cards import EmulatedCard, built_sms
from support.counts import SIZE, count_gemv, count_product

FORMATS = ["q4_0", "q4_1", "q4_k", "mxfp4", "nvfp4", "iq4_nl", "iq4_xs", "q6_k", "q8_0", "iq2_xs"]
CASES = [(torch.float16, 1), (torch.bfloat16, 1), (torch.float32, 1), (torch.bfloat16, 8)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", nargs="+", type=int, default=built_sms(), help="by default, all that are built in")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    args = parser.parse_args()

    for sm in args.sm:
        print(f"\nsm_{sm}, emulated, {SIZE}x{SIZE}: thread instructions for each weight, and traffic in f16\n")
        print("| format | f16 | bf16 | f32 | bf16, 8 tokens | weight traffic | all traffic | blocks x threads |")
        print("|---|---|---|---|---|---|---|---|")
        for format in args.formats:
            counts = [count_gemv(EmulatedCard(sm), format, dtype, tokens) for dtype, tokens in CASES]
            first = counts[0]
            cells = [f"`{format}`", *(f"{count.instructions:.2f}" for count in counts)]
            cells += [f"{first.weight_traffic:.2f}x", f"{first.all_traffic:.2f}x"]
            print("| " + " | ".join(cells) + f" | {first.launch.grid[0]} x {first.launch.block[0]} |", flush=True)
        count_gemms(sm, args.formats)


def count_gemms(sm: int, formats: list[str]) -> None:
    """One block's work on a long row, with its start and its epilogue."""
    rows, columns, card = 256, 4096, EmulatedCard(sm, sm_count=1)
    dtypes = [dtype for dtype in card.target.families[0].types if dtype != torch.float32]
    cases = [(dtype, tokens) for tokens in (16, 64) for dtype in dtypes]
    print(f"\nsm_{sm}, emulated, {rows}x{columns} on one SM: thread instructions for each weight\n")
    names = [f"{str(dtype).removeprefix('torch.')}, {tokens} tokens" for dtype, tokens in cases]
    print(f"| format | {' | '.join(names)} | bank conflicts |\n|---|{'---|' * (len(cases) + 1)}")
    for format in formats:
        launches = [count_product(card, format, dtype, tokens, rows, columns)[0] for dtype, tokens in cases]
        cells = [f"{launch.thread_instructions / (rows * columns):.2f}" for launch in launches]
        print(f"| `{format}` | {' | '.join(cells)} | {sum(launch.bank_conflicts for launch in launches)} |", flush=True)


if __name__ == "__main__":
    main()
