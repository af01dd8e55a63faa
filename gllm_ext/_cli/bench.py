"""Time prefill and decode, as llama-bench does."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from gllm_ext._cli.options import add_model_arguments, context_length, load, positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    for name, default, meaning in [
        ("--prompt-tokens", 512, "the length of the prompt"),
        ("--new-tokens", 128, "the tokens to generate"),
        ("--repetitions", 5, "how often to time each"),
    ]:
        parser.add_argument(
            name, type=positive_int, default=default, metavar="N", help=f"{meaning} (default: %(default)s)"
        )


@torch.inference_mode()
def run(arguments: argparse.Namespace) -> None:
    model: Any = load(arguments)
    prompt_tokens, new_tokens = arguments.prompt_tokens, arguments.new_tokens
    if (longest := max(prompt_tokens, new_tokens)) > (context := context_length(model.config)):
        raise ValueError(f"{longest} tokens do not fit the model's context of {context}")

    from transformers import GenerationConfig

    model.generation_config = GenerationConfig()  # It is greedy, and has no token that would stop it early.
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.get_text_config().vocab_size, (1, prompt_tokens), generator=generator).to(
        model.device
    )

    def generate(prompt: torch.Tensor, tokens: int) -> None:
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens).cpu()

    generate(ids, 2)  # This pays for the first use of memory and of kernels.
    _report(f"pp{prompt_tokens}", prompt_tokens, lambda: generate(ids, 1), arguments.repetitions)
    _report(f"tg{new_tokens}", new_tokens, lambda: generate(ids[:, :1], new_tokens), arguments.repetitions)


def _report(name: str, tokens: int, job: Callable[[], None], repetitions: int) -> None:
    rates = []
    for _ in range(repetitions):
        start = time.perf_counter()
        job()
        rates.append(tokens / (time.perf_counter() - start))
    spread = statistics.stdev(rates) if repetitions > 1 else 0
    print(f"{name}: {statistics.mean(rates):.2f} +/- {spread:.2f} tokens/s", flush=True)
