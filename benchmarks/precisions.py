"""Measures a model's perplexity under each precision, with the weights that it meets on tensor cores."""

import argparse
from pathlib import Path

import torch
from accuracy import CONTEXT, TEXT_HELP, chunks_of, log_probabilities

import gllm_ext

PRECISIONS_OF_WEIGHTS = {
    "int8": ["int8"],
    "q4_k_m": ["int8"],
    "int4": ["int4"],
    "fp8_e4m3": ["fp8_e4m3"],
    "fp8_e5m2": ["fp8_e5m2"],
    "mxfp8": ["mxfp8"],
    "mxfp4": ["mxfp8", "mxfp4"],
    "nvfp4": ["nvfp4"],
}


def scores(model: torch.nn.Module, precision: str, chunks: torch.Tensor, originals: list[torch.Tensor]) -> str:
    """The perplexity, and the mean KL divergence from the original model."""
    for layer in model.modules():
        if hasattr(layer, "precision"):
            layer.precision = precision
    losses, divergences = [], []
    for chunk, original in zip(chunks, originals, strict=True):
        ours = log_probabilities(model, chunk)
        losses.append(-ours.gather(1, chunk[CONTEXT // 2 + 1 :, None]))
        divergences.append((original.exp() * (original - ours)).sum(-1))
    return f"{torch.cat(losses).double().mean().exp():.2f} | {torch.cat(divergences).double().mean():.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a float checkpoint")
    parser.add_argument("--text", type=Path, help=TEXT_HELP)
    parser.add_argument("--chunks", type=int, default=4)
    args = parser.parse_args()

    chunks = chunks_of(args.source, args.text, args.chunks)
    model = gllm_ext.load_model(args.source, precision="exact")
    originals = [log_probabilities(model, chunk) for chunk in chunks]
    print(f"{args.source}, {sum(map(len, originals))} tokens scored\n")
    print("| Weights | Perplexity at `exact` | KL | Precision | Perplexity | KL |\n|---|---|---|---|---|---|")
    print(f"| The original | {scores(model, 'exact', chunks, originals)} | | | |", flush=True)
    for weights, precisions in PRECISIONS_OF_WEIGHTS.items():
        model = gllm_ext.load_model(args.source, quantize=weights)
        exact = scores(model, "exact", chunks, originals)
        for precision in precisions:
            rounded = scores(model, precision, chunks, originals)
            print(f"| `{weights}` | {exact} | `{precision}` | {rounded} |", flush=True)


if __name__ == "__main__":
    main()
