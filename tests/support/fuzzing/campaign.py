"""Gives damaged files to every reader, in a process whose memory is capped.

For a longer run than the tests': PYTHONPATH=tests python -m support.fuzzing.campaign FIRST_SEED COUNT
"""

import contextlib
import io
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

import gllm_ext
from gllm_ext._cli import info
from gllm_ext._cli import main as command
from gllm_ext._models.sources import Source
from support.fuzzing.damage import damage
from support.fuzzing.originals import write_originals

HEADROOM_BYTES = 1 << 30
HANG_SECONDS = 20  # of CPU time. It only ends what would never end; sound cases take a few hundredths.


class Hang(BaseException):
    pass


def cap_process():
    def stop(*_):
        raise Hang

    torch.set_num_threads(1)  # Each thread reserves addresses.
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, stop)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + HEADROOM_BYTES,) * 2)


def read_container(folder):
    for path in sorted(folder.glob("*.gguf"))[:1]:
        dict(gllm_ext.load_gguf(path).tensors)


def run_model(folder):
    model = gllm_ext.load_model(folder)
    with torch.inference_mode():
        model(torch.zeros(1, 3, dtype=torch.long))


def run_tokenizer(folder):
    gllm_ext.load_tokenizer(folder)


def describe(folder):
    with contextlib.redirect_stdout(io.StringIO()):
        info._describe_checkpoint(Source(folder))


def _run_command(*arguments):
    """It turns the errors that it expects into a status."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        if command(list(map(str, arguments))):
            raise gllm_ext.FormatError(errors.getvalue().split("\n")[-2])


def generate(folder):
    _run_command("generate", folder, "Hi", "--max-new-tokens", 2)


def convert(folder):
    _run_command("quantize", folder, folder.with_name("out.gguf"), "--format", "q8_0")


READERS = read_container, describe, run_model, run_tokenizer
COMMANDS = generate, convert  # slower, and so left to longer runs


def outcome(reader, folder):
    """("loaded", ""), ("refused", the message) or ("failed", the traceback)."""
    signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
    try:
        reader(folder)
    except gllm_ext.FormatError as error:
        # Running into the cap is no way to refuse a file.
        if str(error).isprintable() and "allocate memory" not in str(error):
            return "refused", str(error)
        return "failed", traceback.format_exc(-3)
    except (Exception, Hang):
        return "failed", traceback.format_exc(-3)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "loaded", ""


def fuzz(original, seeds, commands=()):
    """How often each reader had each outcome, and a report of each failure."""
    counts, failures = Counter(), []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(original, Path(scratch) / "model")
            done = damage(original, folder, random.Random(f"{original.name} {seed}"))
            concerns_tokenizer = done.startswith(("m.gguf", "m-0", "config", "tokenizer", "chat"))
            kinds = {}
            for reader in (*(READERS if concerns_tokenizer else READERS[:-1]), *commands):
                if reader in commands and kinds[run_model] != "loaded":
                    break
                kind, detail = outcome(reader, folder)
                kinds[reader] = kind
                counts[reader.__name__, kind] += 1
                if kind == "failed":
                    failures.append(f"{original.name}, seed {seed}, {reader.__name__}: {done}\n{detail}")
    return counts, failures


def main(first_seed, count):
    total = Counter()
    with tempfile.TemporaryDirectory() as root:
        torch.manual_seed(0)
        originals = write_originals(Path(root))
        cap_process()
        for original in originals:
            counts, failures = fuzz(original, range(first_seed, first_seed + count), COMMANDS)
            total += counts
            print(*failures, sep="\n", end="", flush=True)
    print(f"{count * len(originals)} damaged checkpoints:", *sorted(total.items()), sep="\n")
    return any(kind == "failed" for _, kind in total)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
