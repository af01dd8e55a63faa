"""Times whole models with random weights on a GPU, through `generate`, beside llama.cpp; see docs/performance.md."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from ceilings import seconds
from engines import Engine, Rates
from gpu import Bench, copy_rate
from random_gguf import SHAPES, Shape, write_model

import gllm_ext

REHEARSAL = Shape(2, 256, 512, 2, 1, 512)
ROUNDS = 3
# Each has arguments of `generate`, and environment variables.
VARIANTS = {
    "with sampling": ({"do_sample": True, "top_k": 50, "top_p": 0.9}, {}),
    "without PDL": ({}, {"GLLM_CUDA_PDL": "0"}),
    "without a graph": ({}, {"GLLM_CUDA_GRAPHS": "0"}),
}


class Sizes(NamedTuple):
    prompts: tuple[int, ...] = (128, 512, 4096)  # of one sequence
    batches: tuple[int, ...] = (2, 4, 8, 16, 32)  # after the shortest prompt
    steps: int = 64


def peer_rates(folder: Path, path: Path, sizes: Sizes) -> dict[tuple[int, int], Rates]:
    """Prompts get the better of two sizes of llama.cpp's micro-batch."""
    alone, together = (Engine("llama.cpp", folder, [], each) for each in (["-ub 512", "-ub 2048"], ["-ub 2048"]))
    rates = alone.gpu_rates(path, sizes.prompts, sizes.steps, [1] * ROUNDS)
    return rates | together.gpu_rates(path, sizes.prompts[:1], sizes.steps, sizes.batches * ROUNDS)


def measure(
    bench: Bench, model: transformers.PreTrainedModel, sizes: Sizes, peer: dict[tuple[int, int], Rates]
) -> Iterator[tuple[str, int, float, float | None]]:
    """Yields what was timed, its tokens, its seconds, and the peer's tokens a second."""

    def best_seconds(prompt: int, batch: int, count: int, **changes: object) -> float:
        ids = torch.randint(model.config.vocab_size, (batch, prompt), device=bench.device)
        options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0, "eos_token_id": None} | changes

        def generate() -> None:
            assert model.generate(ids, attention_mask=torch.ones_like(ids), **options).shape[1] == prompt + count
            bench.wait()

        generate()
        return min(seconds(generate) for _ in range(ROUNDS))

    def step_seconds(prompt: int, batch: int, **changes: object) -> float:
        short, long = (best_seconds(prompt, batch, count, **changes) for count in (1, 1 + sizes.steps))
        return (long - short) / sizes.steps

    shortest, longest, unknown = sizes.prompts[0], sizes.prompts[-1], (None, None)
    for prompt in sizes.prompts:
        yield f"a prompt of {prompt}", prompt, best_seconds(prompt, 1, 1), peer.get((prompt, 1), unknown)[0]
    for prompt, batch in [(shortest, 1), (longest, 1), *((shortest, batch) for batch in sizes.batches)]:
        what = f"decode after {prompt}, batch {batch}"
        yield what, batch, step_seconds(prompt, batch), peer.get((prompt, batch), unknown)[1]
    for name, (options, variables) in VARIANTS.items():
        with mock.patch.dict(os.environ, variables):
            yield f"decode {name}", 1, step_seconds(shortest, 1, **options), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["Llama-8B"])
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16"], default=["bfloat16", "float16"])
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="the bin of a build with CUDA")
    parser.add_argument("--rehearse", action="store_true", help="try this script out on the CPU, with a tiny model")
    args = parser.parse_args()

    torch.manual_seed(0)
    bench, sizes = Bench(args.rehearse, torch.bfloat16), Sizes((16, 32), (4,), 4) if args.rehearse else Sizes()
    name = "A rehearsal: no GPU ran, and the figures mean nothing" if args.rehearse else torch.cuda.get_device_name()
    print(f"{name}. Copy bandwidth: {copy_rate(bench) / 1e9:.0f} GB/s.\n", flush=True)
    print("| model | type | what | tokens/s | ms | llama.cpp's tokens/s | against llama.cpp |")
    print("|---|---|---|---|---|---|---|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            write_model(path := Path(folder, "model.gguf"), REHEARSAL if args.rehearse else SHAPES[name])
            peer = peer_rates(args.llama_cpp, path, sizes) if args.llama_cpp else {}
            for dtype in args.dtypes:
                model = gllm_ext.load_model(path, device=bench.device, dtype=getattr(torch, dtype))
                for what, tokens, time, theirs in measure(bench, model, sizes, peer):
                    versus = f"{theirs:.0f} | {tokens / time / theirs:.2f}x" if theirs else "|"
                    print(
                        f"| {name} | {dtype} | {what} | {tokens / time:.0f} | {time * 1e3:.2f} | {versus} |", flush=True
                    )


if __name__ == "__main__":
    main()
