"""How time and memory grow at ten times the usual tokens: python benchmarks/scaling.py [--tokens 512]

Time is the process's CPU time on one thread, and memory is the peak above what was resident before the call, so a busy
machine changes little. It needs Linux and glibc, and exits with an error if anything grows faster than it should.
"""

import argparse
import ctypes
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers

import gllm_ext
from gllm_ext import ops

FACTOR = 10
SLACK = 1.6  # for caches that the larger size overflows
LEAST_MEMORY = 1 << 20  # Smaller peaks are noise.
WIDTH = 2048


def status_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(call):
    """The least time and peak of three calls."""
    times, peaks = [], []
    for _ in range(3):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
        before, start = status_bytes("VmRSS"), time.process_time()
        result = call()
        times.append(time.process_time() - start)
        peaks.append(status_bytes("VmHWM") - before)
        del result
    return min(times), min(peaks)


def small_model():
    config = transformers.LlamaConfig(
        vocab_size=1024, hidden_size=512, intermediate_size=1536, num_hidden_layers=2, num_attention_heads=8
    )
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        return gllm_ext.load_model(folder, quantize="q4_k")


def jobs():
    """Each has a name, the power of the tokens that its time may grow with, and a maker of calls."""
    weight = gllm_ext.quantize(torch.randn(WIDTH, WIDTH), "q4_k")
    experts = gllm_ext.quantize(torch.randn(8, 512, WIDTH), "q4_0")
    model = small_model()

    def rows(tokens):
        return torch.randn(tokens, WIDTH)

    def heads(tokens):
        return torch.randn(1, 8, tokens, 64)

    def ids(tokens):
        return torch.randint(1024, (1, tokens))

    yield "linear", 1, lambda n: partial(gllm_ext.linear, rows(n), weight)
    yield "grouped_linear", 1, lambda n: partial(ops.grouped_linear, rows(n), experts, torch.randint(8, (n, 2)))
    yield "embedding", 1, lambda n: partial(torch.nn.functional.embedding, ids(n), weight)
    yield "rms_norm", 1, lambda n: partial(ops.rms_norm, rows(n), torch.ones(WIDTH), 1e-5)
    yield "attention, one query", 1, lambda n: partial(ops.attention, heads(1), heads(8 * n), heads(8 * n))
    yield "attention, window of 128", 1, lambda n: partial(ops.attention, *[heads(n)] * 3, causal=True, window=128)
    yield "attention, causal", 2, lambda n: partial(ops.attention, *[heads(n)] * 3, causal=True)
    yield "a model's prompt", 2, lambda n: partial(model, ids(n), logits_to_keep=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    tokens = parser.parse_args().tokens
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    # Large blocks then always come from the system and go back to it, at either size.
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 17)

    too_fast = []
    print(f"| Job | ms at {tokens} | at {FACTOR * tokens} | Ratio | MB at {tokens} | at {FACTOR * tokens} |")
    print("|---|---|---|---|---|---|")
    for name, power, make in jobs():
        (short, small), (long, large) = measure(make(tokens)), measure(make(FACTOR * tokens))
        times = f"{1e3 * short:.1f} | {1e3 * long:.1f} | {long / short:.1f}"
        print(f"| {name} | {times} | {small / 1e6:.1f} | {large / 1e6:.1f} |")
        if long > SLACK * FACTOR**power * short or large > SLACK * FACTOR * max(small, LEAST_MEMORY):
            too_fast.append(name)
    if too_fast:
        sys.exit(f"grew too fast: {', '.join(too_fast)}")


if __name__ == "__main__":
    main()
