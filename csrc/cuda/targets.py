"""Chooses the GPU architectures to compile for. The argument is nvcc's path.

It prints a CMake list: the targets of the kernels that all GPUs share, then those of each family of GEMMs.
A target is `sm_80` for machine code with its PTX, or `compute_80` for PTX alone.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection

OLDEST = 70
PORTABLE = (70, 75, 80)  # The last one's machine code runs on all of SM8x, and its PTX on every later GPU.
SPECIFIC = (90, 100, 103, 120, 121)  # Their tensor cores' own instructions need a target that runs nowhere else.
FAMILIES = ("sm70", "sm75", "sm80", "sm89", "sm120", "sm90", "sm100", "sm100a")
SPECIFIC_FAMILIES = {"sm_90a": "sm90", "sm_100a": "sm100", "sm_103a": "sm100"}
NAMES = {
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere": "8.0;8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0;12.0+PTX",
}


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def sm_of(target: str) -> int:
    return int(re.sub(r"\D", "", target))


def target_of(sm: int) -> str:
    return f"sm_{sm}a" if sm in SPECIFIC else f"sm_{sm}"


def from_list(text: str, known: Collection[int]) -> list[str]:
    """Reads torch's spelling. Images that set it for torch list more GPUs than we or their nvcc support."""
    targets = []
    for entry in re.findall(r"[^;,\s]+", re.sub(r"[a-z]{3,}", lambda word: NAMES.get(word[0], word[0]), text.lower())):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+ptx)*", entry, re.IGNORECASE)
        if match is None:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST holds {entry!r}; write it like '8.0;9.0+PTX'")
        sm = int(match[1] + match[2])
        if sm not in known:
            warn(f"leaving out {entry}, which gllm_ext or this nvcc does not support")
            continue
        targets.append(target_of(sm))
        if match[3] and sm in SPECIFIC:
            targets.append(f"compute_{sm}")
    if not targets:
        choices = ", ".join(f"{sm // 10}.{sm % 10}" for sm in sorted(known))
        raise ValueError(f"TORCH_CUDA_ARCH_LIST is {text!r}, but with this nvcc the choices are {choices}")
    return targets


def from_gpus(gpus: Collection[int], known: Collection[int]) -> list[str]:
    targets = []
    for sm in gpus:
        if sm in known:
            targets.append(target_of(sm))
        elif sm > min(known):
            targets.append(f"compute_{max(other for other in known if other < sm)}")
        else:
            warn(f"gllm_ext or this nvcc does not support the sm_{sm} in this machine; sm_70 needs CUDA 12")
    return targets


def choose(arch_list: str, gpus: Collection[int], known: Collection[int]) -> list[str]:
    known = [sm for sm in known if sm >= OLDEST]
    if arch_list.strip().lower() not in ("", "native"):
        targets = from_list(arch_list, known)
    else:
        targets = from_gpus(gpus, known) or [target_of(sm) for sm in PORTABLE if sm in known]
    # A plain target carries its PTX already.
    unique = {target for target in targets if not target.startswith("compute") or f"sm{target[7:]}" not in targets}
    return sorted(unique, key=lambda target: (sm_of(target), target))


def by_family(targets: Collection[str]) -> dict[str, list[str]]:
    """Each target gets its own families. So that GLLM_CUDA_UNIT can force them, it gets the older units too, as PTX."""
    families: dict[str, list[str]] = {family: [] for family in FAMILIES}
    for target in targets:
        plain = "sm70" if sm_of(target) < 75 else "sm75" if sm_of(target) < 80 else "sm80"
        families[SPECIFIC_FAMILIES.get(target, plain)].append(target)
    families["sm89"] = [target for target in families["sm80"] if sm_of(target) >= 89]
    families["sm120"] = [target for target in targets if target in ("sm_120a", "sm_121a")]
    families["sm100a"] = [target for target in targets if target == "sm_100a"]
    oldest_ptx = min((sm_of(target) for target in families["sm80"] if not target.endswith("a")), default=1000)
    if any(sm_of(target) < oldest_ptx for target in targets if target in SPECIFIC_FAMILIES):
        families["sm80"].insert(0, "compute_80")
    families["sm70"] = families["sm70"] or ["compute_75"]
    return families


def visible_gpus() -> list[int]:
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", answer, re.MULTILINE)]


if __name__ == "__main__":
    listing = subprocess.run([sys.argv[1], "--list-gpu-arch"], capture_output=True, text=True, check=True).stdout
    known = [int(sm) for sm in re.findall(r"compute_(\d+)", listing)]
    try:
        chosen = choose(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), visible_gpus(), known)
    except ValueError as error:
        sys.exit(str(error))
    print(";".join(" ".join(targets) for targets in [chosen, *by_family(chosen).values()]), end="")
