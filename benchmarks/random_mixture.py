"""Writes a GGUF file of an eighth of Qwen3-30B-A3B, with random weights: six layers, and as much of the vocabulary."""

import argparse
from pathlib import Path

import torch
from random_gguf import SHAPES, write_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--experts", nargs=2, metavar=("GATE_AND_UP", "DOWN"), help="their formats, in the place of Q4_K_M's"
    )
    args = parser.parse_args()
    torch.manual_seed(0)
    whole = SHAPES["Qwen3-30B-A3B"]
    write_model(args.out, whole._replace(layers=whole.layers // 8, vocabulary=whole.vocabulary // 8), args.experts)


if __name__ == "__main__":
    main()
