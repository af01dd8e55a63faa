"""Runs `gllm-ext quantize` for its time and peak memory, and has llama.cpp score the file beside its own."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from gllm_ext._nn.mixes import MIXES


def measure(*command: object) -> tuple[float, int]:
    """Seconds, and the peak of resident bytes."""
    arguments, start = list(map(str, command)), time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(arguments[0], arguments, os.environ), 0)
    if status:
        sys.exit(f"failed: {' '.join(arguments)}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def output_of(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def perplexity(binaries: Path, model: Path, text: Path, chunks: int, threads: int) -> float:
    options = ["-c", 512, "--chunks", chunks, "-t", threads]
    for _ in range(3):  # On a busy machine it may exit before its log is written out.
        log = output_of(binaries / "llama-perplexity", "-m", model, "-f", text, *options)
        if match := re.search(r"Final estimate: PPL = ([\d.]+)", log):
            return float(match[1])
    sys.exit(f"llama-perplexity gave no result:\n{log[-2000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a float checkpoint")
    parser.add_argument("--format", default="q4_k_m")
    parser.add_argument("--folder", action="store_true", help="write safetensors instead of GGUF")
    parser.add_argument("--llama-cpp", type=Path, metavar="BIN", help="holds llama-perplexity and llama-quantize")
    parser.add_argument("--floats", type=Path, help="llama-quantize's input; by default, our own GGUF file in f32")
    parser.add_argument("--text", type=Path, help="by default, the language reference that ships with Python")
    parser.add_argument("--chunks", type=int, default=32)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    if args.folder and args.llama_cpp:
        parser.error("llama.cpp does not read safetensors")

    def quantize(path: Path, format: str) -> tuple[float, int]:
        options = ["--format", format, "--threads", args.threads]
        return measure(sys.executable, "-m", "gllm_ext", "quantize", args.source, path, *options)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours, theirs = folder / ("ours" if args.folder else "ours.gguf"), folder / "theirs.gguf"
        seconds, peak = quantize(ours, args.format)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        print(f"{args.format}: {size / 1e9:.3f} GB in {seconds:.0f} s, with a peak of {peak / 1e9:.2f} GB in memory")
        if args.llama_cpp is None:
            return

        if (floats := args.floats) is None:
            quantize(floats := folder / "floats.gguf", "f32")
        if (text := args.text) is None:
            (text := folder / "text.txt").write_text("\n".join(topics.values()))
        options = [] if args.format in MIXES else ["--pure"]
        their_name = {"q2_k_m": "q2_k", "iq4_xs_m": "iq4_xs", "iq4_nl_m": "iq4_nl"}.get(
            args.format, args.format
        ).upper()
        output_of(args.llama_cpp / "llama-quantize", *options, floats, theirs, their_name, args.threads)
        mine, peer = (perplexity(args.llama_cpp, path, text, args.chunks, args.threads) for path in (ours, theirs))
        print(f"llama-quantize: {theirs.stat().st_size / 1e9:.3f} GB")
        print(f"llama-perplexity, {args.chunks} chunks: {mine:.4f} against {peer:.4f}, {mine / peer - 1:+.2%}")


if __name__ == "__main__":
    main()
