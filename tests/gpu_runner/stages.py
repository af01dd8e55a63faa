"""What runs on the card, and in which order. A rehearsal takes an emulated sm_90 and the CPU instead."""

import os
import shutil
import sys
import time
from pathlib import Path

from gpu_runner.jobs import Family, Program
from gpu_runner.watchdog import supervise

HERE = Path(__file__).parent
SMOKE = "tests/cuda/test_cuda_smoke.py"
# The first takes longest, since it imports transformers.
SMOKE_FAMILIES = ("generate", "moves", "gemv", "gemm", "split_k", "clusters", "pdl", "narrow", "rows", "attention")
SMOKE_FAMILIES += ("quantize", "graph")
SMOKE_SECONDS, TEST_SECONDS = 60, 20
FAMILIES = ("formats", "linear", "gemm", "narrow", "attention", "operators", "quantize", "parts", "dispatch", "models")
FAMILIES += ("joined", "paged", "plan", "graphs", "recurrent", "families", "f16_range", "choice")
REAL_ONLY = ("on_a_card", "workflows")
FORCED = "real-mma or real-wmma"
# If one of these families fails, its switch is turned off.
_SWITCHES = {"pdl": "GLLM_CUDA_PDL", "clusters": "GLLM_CUDA_CLUSTERS", "graph": "GLLM_CUDA_GRAPHS"}


class Stages:
    def __init__(self, report, seconds, is_rehearsal, has_tests=False):
        self._report, self._is_rehearsal, self._has_tests = report, is_rehearsal, has_tests
        # The emulator is far slower than a card, and so is a machine that has none.
        self._scale = 10 if is_rehearsal else 1
        self._deadline = time.monotonic() + seconds * self._scale
        self._processes = min(len(os.sched_getaffinity(0)), 16)
        self._broken, self._has_diagnosed = set(), False

    def smoke(self):
        """Each family once. If clusters, PDL or graphs fail, all that follows runs without them."""

        def family(name):
            return self._family(name, SMOKE, f"test_{name}", SMOKE_SECONDS if name == "generate" else TEST_SECONDS)

        families = {name: family(name) for name in SMOKE_FAMILIES}
        if self._is_rehearsal:
            del families["graph"]  # It captures torch's CUDA tensors.
        self._run(families.values(), self._processes, SMOKE_SECONDS)
        self._broken = {name for name, one in families.items() if not one.has_passed}
        self._diagnose()
        # Only `generate` has a decode step's kernels, each of which starts before the last has ended.
        suspects = {"pdl"} if self._broken == {"generate"} else self._broken
        if switches := sorted(_SWITCHES[name] for name in _SWITCHES.keys() & suspects):
            os.environ.update(dict.fromkeys(switches, "0"))
            self._report.say(f"\nFrom here on, with {' and '.join(f'{name}=0' for name in switches)}:\n")
            again = [family(name) for name in SMOKE_FAMILIES if name in self._broken - _SWITCHES.keys()]
            self._run(again, self._processes, SMOKE_SECONDS)
            self._broken -= {one.name for one in again if one.has_passed}

    def time(self):
        """Alone on the card, whatever passed the smoke test. It leaves a third of the time to the tests."""
        end = self._deadline - self._has_tests * (self._deadline - time.monotonic()) / 3
        gemms, product = {"moves", "gemm", "split_k"}, ["benchmarks/gpu.py", "--formats", "q4_k", "q6_k", "q8_0"]
        plans_file = "--plans-file", self._report.folder / "plans.csv"
        benchmarks = [("Llama-8B", {"generate"}, ["benchmarks/gpu_model.py"])]
        for dtype in ("bfloat16", "float16"):
            products = [*product, "--dtype", dtype, "--parts", "products", "--tokens"]
            benchmarks += [
                (f"One token in {dtype}", {"moves", "gemv"}, [*products, 1]),
                (f"GEMMs in {dtype}", gemms | {"gemv"}, [*products, 4, 16, 32, 128, 512, 4096]),
            ]
        benchmarks += [
            ("Attention", {"attention"}, ["benchmarks/attention.py", "--device", "cuda", "--dtype", "bfloat16"]),
            ("Plans and launches", gemms | {"gemv"}, [*product, *plans_file, "--parts", "plans", "paths", "launches"]),
            ("Narrow and 2:4 GEMMs", gemms | {"narrow", "quantize"}, [*product, "--parts", "narrow"]),
        ]
        for name, needs, command in benchmarks:
            if missing := needs & self._broken:
                self._report.say(f"\n{name}: not timed, since the smoke test failed for {', '.join(sorted(missing))}.")
            else:
                # The model's first line comes only after it has been written, loaded and warmed up.
                patience = 180 if needs == {"generate"} else 60
                program = self._program(name, [*command, *["--rehearse"] * self._is_rehearsal], patience=patience)
                self._run([program], seconds=(end - time.monotonic()) / self._scale)

    def tests(self):
        """All, but for those that force an older unit."""
        if not self._is_rehearsal:
            self._run([self._program("Compiling every kernel", [HERE / "compile_all.py"])])
        names = FAMILIES if self._is_rehearsal else FAMILIES + REAL_ONLY
        families = [self._family(name, f"tests/cuda/test_cuda_{name}.py", f"not ({FORCED})") for name in names]
        self._run([*families, self._family("sync", "tests/sync")], self._processes)
        self._diagnose()

    def others(self):
        """The forced units, and the emulator's calibration kernels."""
        # The emulated GPU's forced unit is left to the full run, so a rehearsal takes its usual one.
        units = "test_every_layout" if self._is_rehearsal else FORCED
        forced = self._family("forced units", "tests/cuda/test_cuda_gemm.py", units)
        self._run([forced, self._family("calibration", "tests/emulator/test_replay.py")], self._processes)

    def sanitize(self):
        for tool in ("memcheck", "racecheck"):
            self._run([self._sanitized(tool, tool, [SMOKE, "-k", "not generate and not graph"], {})])

    def profile(self):
        ncu = [
            "ncu",
            "--clock-control",
            "none",
            "--kernel-name",
            "regex:gemv|wgmma|attention|merge_states",
            "--launch-count",
            12,
        ]
        self._run([self._program("Nsight Compute", [*ncu, sys.executable, HERE / "profiled.py"])])

    def planted(self):
        """Faults that the runner itself must survive. Only a rehearsal may run them."""
        self._run([Family("planted", [str(HERE / "planted.py"), "-m", ""], self._report, patience=10)])
        self._diagnose()

    def _diagnose(self):
        """Repeats the first failure with barrier waits that trap, under the sanitizer, which names the source line."""
        cases = [failure["case"] for failure in self._report.failures() if failure["case"]]
        if cases and not self._has_diagnosed:
            self._has_diagnosed = True
            again = self._sanitized("The first failure again", "memcheck", [cases[0]], {"GLLM_CUDA_DEBUG": "1"})
            self._run([again], seconds=45)

    def _sanitized(self, name, tool, arguments, environment):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=gllm", "--launch-timeout", 0]
        sanitizer += ["--error-exitcode", 1, *(["--padding", 256] if tool == "memcheck" else [])]
        if not shutil.which(sanitizer[0]):
            name, sanitizer = f"{name} (compute-sanitizer is not installed)", []
        pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *self._marks]
        # Without torch's cache each tensor is an allocation of its own, whose bounds memcheck knows.
        environment = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return self._program(name, [*sanitizer, *pytest, *arguments], environment)

    @property
    def _marks(self):
        rehearsed = "not (gpu or slow or network or full or calibration)"
        return ["-m", rehearsed if self._is_rehearsal else "gpu and not network"]

    def _family(self, name, path, keywords="", patience=TEST_SECONDS):
        return Family(name, [path, *self._marks, "-k", keywords], self._report, patience * self._scale)

    def _program(self, name, command, environment=(), patience=60):
        return Program(name, command, self._report, environment, patience * self._scale)

    def _run(self, jobs, processes=1, seconds=float("inf")):
        supervise(jobs, processes, min(seconds * self._scale, self._deadline - time.monotonic()))
