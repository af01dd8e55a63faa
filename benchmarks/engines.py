"""Times llama.cpp and ik_llama.cpp with their own benchmark programs, and gives each job its best settings."""

import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Rates = tuple[float, float]  # tokens a second, of the prompt and of decoding


@dataclass(frozen=True)
class Engine:
    name: str
    folder: Path
    settings: Sequence[str]  # of llama-bench
    long_settings: Sequence[str]  # of llama-batched-bench

    def short_rates(self, file: Path, threads: int, prompt: int, new: int) -> Rates:
        """Decoding starts from an empty context."""
        runs = []
        for setting in self.settings:
            table = self._run("llama-bench", f"-t {threads} -p {prompt} -n {new} -r 1 {setting}", file)
            rates = dict(re.findall(r"\|\s*(pp|tg)\d+ \|\s*([\d.]+) ±", table))
            runs.append((float(rates["pp"]), float(rates["tg"])))
        return best(runs)

    def long_rates(self, file: Path, threads: int, prompt: int, new: int, batch: int = 1) -> Rates:
        """Decoding follows the prompts."""
        runs = []
        for setting in self.long_settings:
            sizes = f"-c {batch * (prompt + 256)} -npp {prompt} -ntg {new} -npl {batch}"
            options = f"-t {threads} -tb {threads} {sizes} {setting}"
            row = re.search(rf"\|\s*{prompt} \|.*", self._run("llama-batched-bench", options, file))[0].split("|")
            runs.append((float(row[6]), float(row[8])))
        return best(runs)

    def gpu_rates(
        self, file: Path, prompts: Sequence[int], new: int, batches: Sequence[int]
    ) -> dict[tuple[int, int], Rates]:
        """Returns the best for each prompt and batch. A batch that is listed again is run again, once warmed up."""
        runs = defaultdict(list)
        sizes = f"-npp {','.join(map(str, prompts))} -ntg {new} -npl {','.join(map(str, batches))}"
        for setting in self.long_settings:
            options = f"-c {max(batches) * (max(prompts) + 256)} {sizes} -ngl all -fa on {setting}"
            for row in re.findall(r"^\|\s*\d.*", self._run("llama-batched-bench", options, file), re.MULTILINE):
                cells = row.split("|")
                runs[int(cells[1]), int(cells[3])].append((float(cells[6]), float(cells[8])))
        return {size: best(rates) for size, rates in runs.items()}

    def load_seconds(self, file: Path, threads: int) -> float:
        """This is the engine's own figure, which ends with the first token. Weights are repacked."""
        log = self._run("llama-bench", f"-t {threads} -p 0 -n 1 -r 1 --no-warmup --repack 1 -v", file)
        return float(re.search(r"load time =\s*([\d.]+) ms", log)[1]) / 1000

    def _run(self, program: str, options: str, file: Path) -> str:
        command = [self.folder.resolve() / program, "-m", file.resolve(), *options.split()]
        with tempfile.TemporaryDirectory() as folder:  # ik_llama.cpp leaves a log where it runs.
            result = subprocess.run(command, cwd=folder, check=True, capture_output=True, errors="replace")
        return result.stdout + result.stderr


def best(runs: Sequence[Rates]) -> Rates:
    return max(run[0] for run in runs), max(run[1] for run in runs)


def llama_cpp(folder: Path) -> Engine:
    either_attention = ["-fa on", "-fa off"]
    return Engine("llama.cpp", folder, either_attention, either_attention)


def ik_llama_cpp(folder: Path) -> Engine:
    """With and without its repacking of weights. Its own attention is on."""
    return Engine("ik_llama.cpp", folder, ["-fa 1 -rtr 0", "-fa 1 -rtr 1"], ["", "-rtr"])
