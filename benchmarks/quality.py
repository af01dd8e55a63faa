"""The KL divergence of `gllm-ext quantize --bits` and of `llama-quantize --imatrix` at equal size, scored by llama.cpp.

docs/performance.md gives the method. Every step keeps its result in --work, so a run can be stopped and continued.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from gguf import GGUFReader

MIXES = ["IQ2_M", "Q2_K", "IQ3_XS", "Q3_K_M", "IQ4_XS", "Q4_K_M"]


def run(log: Path, *command: object) -> dict:
    """Returns the command's output, seconds and peak memory. It runs only if `log` does not hold them yet."""
    if not log.exists():
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = process.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command[0]} failed:\n{output[-2000:]}")
        seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
        log.write_text(json.dumps({"output": output, "seconds": seconds, "cpu": cpu, "peak": usage.ru_maxrss * 1024}))
    return json.loads(log.read_text())


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.work, self.floats = args, args.work, args.work / "f16.gguf"
        self.work.mkdir(parents=True, exist_ok=True)
        self.quantize(self.floats, "--format", "f16")
        self.weights = sum(tensor.n_elements for tensor in GGUFReader(self.floats).tensors)

    def quantize(self, out: Path, *options: object) -> dict:
        command = sys.executable, "-m", "gllm_ext", "quantize", self.args.model, out, *options
        return run(out.with_suffix(".json"), *command, "--threads", self.args.threads)

    def llama_cpp(self, name: str, program: str, *options: object) -> dict:
        threads = [self.args.threads] if program == "quantize" else ["-t", self.args.threads, "-c", 512, "-b", 512]
        return run(self.work / f"{name}.json", self.args.llama_cpp / f"llama-{program}", *options, *threads)

    def theirs(self, mix: str) -> Path:
        imatrix, out = self.work / "imatrix.gguf", self.work / f"theirs-{mix}.gguf"
        self.llama_cpp("imatrix", "imatrix", "-m", self.floats, "-f", self.args.calibration, "-o", imatrix, "--no-ppl")
        self.llama_cpp(out.stem, "quantize", "--imatrix", imatrix, self.floats, out, mix)
        return out

    def ours(self, mix: str) -> tuple[Path, dict]:
        size, out = self.theirs(mix).stat().st_size, self.work / f"ours-{mix}.gguf"
        bits = math.floor(8 * size / self.weights * 1e4) / 1e4
        cost = self.quantize(out, "--bits", bits, "--calibration", self.args.calibration)
        if out.stat().st_size > size:
            sys.exit(f"{out} is larger than llama-quantize's file")
        return out, cost

    def score(self, file: Path, text: Path) -> tuple[float, float]:
        """Returns the mean KL divergence from the float model, and its standard error."""
        base = "--kl-divergence-base", self.work / f"{text.stem}.logits"
        self.llama_cpp(f"f16-{text.stem}", "perplexity", "-m", self.floats, "-f", text, *base)
        output = self.llama_cpp(f"{file.stem}-{text.stem}", "perplexity", "-m", file, *base, "--kl-divergence")
        mean, error = re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", output["output"]).groups()
        return float(mean), float(error)


def plot(path: Path, points: dict[str, dict[str, list[tuple[str, float, float]]]]) -> None:
    """`points[text][tool]` lists each file's name, megabytes and KL divergence."""
    import matplotlib.pyplot as plt
    from matplotlib.ticker import LogLocator, NullFormatter

    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, len(points), figsize=(9, 3.6), sharey=True, squeeze=False, layout="constrained")
    for panel, (text, tools) in zip(panels[0], points.items(), strict=True):
        for (tool, files), colour in zip(tools.items(), ("tab:gray", "tab:blue"), strict=True):
            _, sizes, divergences = zip(*sorted(files, key=lambda file: file[1]), strict=True)
            panel.semilogy(sizes, divergences, "o-", color=colour, label=tool)
        for name, size, divergence in next(iter(tools.values())):
            panel.annotate(name, (size, divergence), xytext=(3, 5), textcoords="offset points", fontsize=8)
        panel.set(title=text.capitalize(), xlabel="File size (MB)")
        panel.margins(0.15)
        panel.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3)
    panels[0, 0].set_ylabel("KL divergence (lower is better)")
    panels[0, 0].legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="FOLDER", help="a native build's bin folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--calibration", type=Path, required=True, metavar="TEXT", help="for both tools")
    parser.add_argument("--texts", type=Path, nargs="+", required=True, metavar="TEXT", help="held out, for scoring")
    parser.add_argument("--work", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--mixes", nargs="+", default=MIXES, help="llama-quantize's, whose sizes are matched")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--plot", type=Path, metavar="SVG", help="needs matplotlib")
    args = parser.parse_args()

    comparison = Comparison(args)
    points = {text.stem: {"llama-quantize --imatrix": [], "gllm-ext quantize --bits": []} for text in args.texts}
    columns = "".join(f" {text.stem}: theirs | Ours | Lower by |" for text in args.texts)
    print(f"| Mix | MB |{columns} Minutes | Peak GB |\n" + "|---" * (4 + 3 * len(args.texts)) + "|")
    for mix in args.mixes:
        theirs, (ours, cost) = comparison.theirs(mix), comparison.ours(mix)
        cells = [mix, f"{theirs.stat().st_size / 1e6:.0f}"]
        for text in args.texts:
            scores = [comparison.score(file, text) for file in (theirs, ours)]
            cells += [f"{mean:.4f} ± {error:.4f}" for mean, error in scores]
            cells.append(f"{1 - scores[1][0] / scores[0][0]:.0%}")
            for files, file, (mean, _) in zip(points[text.stem].values(), (theirs, ours), scores, strict=True):
                files.append((mix, file.stat().st_size / 1e6, mean))
        print(f"| {' | '.join(cells)} | {cost['seconds'] / 60:.0f} | {cost['peak'] / 1e9:.1f} |", flush=True)
    if args.plot:
        plot(args.plot, points)


if __name__ == "__main__":
    main()
