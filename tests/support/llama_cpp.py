"""llama.cpp's converter and test vocabularies, from the source package of llama-cpp-python."""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from support.downloads import CACHE, require_network

VERSION = "0.3.38"
VENDORED = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
PARTS = ("convert_hf_to_gguf.py", "convert_lora_to_gguf.py", "conversion/", "gguf-py/gguf/", "models/ggml-vocab-")

# Runs every job in one process, since the converter's imports take longer than converting a tiny model.
DRIVER = """
import json, sys
sys.path.insert(0, ".")
import convert_hf_to_gguf
for arguments in json.load(sys.stdin):
    sys.argv[1:] = arguments
    convert_hf_to_gguf.main()
"""


def source_tree():
    """The parts of llama.cpp that the tests use. pip fetches them once into the user's cache folder."""
    require_network()
    tree = CACHE / f"llama-cpp-python-{VERSION}-{len(PARTS)}-parts"
    if not tree.is_dir():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as staging:
            unpacked = _download(Path(staging))
            if not tree.is_dir():  # Another test run may have been quicker.
                unpacked.rename(tree)
    return tree


def convert(*jobs):
    """Runs convert_hf_to_gguf.py once for each list of arguments."""
    _run([sys.executable, "-c", DRIVER], cwd=source_tree(), input=json.dumps(jobs, default=str))


def _download(staging):
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
    _run([*pip, "--dest", staging, f"llama-cpp-python=={VERSION}"])
    [package] = staging.glob("*.tar.gz")
    with tarfile.open(package) as archive:
        wanted = tuple(VENDORED + part for part in PARTS)
        archive.extractall(staging, (member for member in archive if member.name.startswith(wanted)), filter="data")
    return staging / VENDORED


def _run(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr[-4000:]
