"""Measures a LoRA step on a packed model, beside the same model in the float type that torch multiplies fastest.

python benchmarks/finetune.py model.gguf HuggingFaceTB/SmolLM2-1.7B-Instruct

Each runs in a process of its own, whose greatest resident memory during the steps is reported.
"""

import argparse
import multiprocessing
import re
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peft
import torch
import transformers

import gllm_ext


def fastest_dtype(tokens: int) -> torch.dtype:
    def seconds(dtype: torch.dtype) -> float:
        x, weight = torch.randn(tokens, 1024).to(dtype), torch.randn(1024, 1024).to(dtype)
        return min(timeit.repeat(lambda: x @ weight.T, number=1, repeat=3))

    return min((torch.float32, torch.bfloat16, torch.float16), key=seconds)


def measure(options: argparse.Namespace, dtype: torch.dtype, is_packed: bool) -> tuple[float, float]:
    """Returns the seconds of the fastest step, and the peak memory in GB."""
    if is_packed:
        model = gllm_ext.load_model(options.packed, dtype=dtype)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.floats, dtype=dtype)
    if options.checkpointing:
        model.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])

    def step(tokens: int) -> float:
        ids, start = torch.randint(model.config.vocab_size, (1, tokens)), time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    step(8)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak, which loading may have raised.
    seconds = min(step(options.tokens) for _ in range(options.steps))
    return seconds, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packed", help="a quantized model")
    parser.add_argument("floats", help="the same model in safetensors")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations, as TRL does by default")
    options = parser.parse_args()

    dtype, results = fastest_dtype(options.tokens), []
    for is_packed in (True, False):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(result := pool.submit(measure, options, dtype, is_packed).result())
        print(f"{'packed' if is_packed else 'floats'}, in {dtype}: {result[0]:.1f} s, {result[1]:.2f} GB", flush=True)
    (seconds, memory), (their_seconds, their_memory) = results
    print(f"{their_seconds / seconds:.2f}x the speed, in {memory / their_memory:.2f} of the memory")


if __name__ == "__main__":
    main()
