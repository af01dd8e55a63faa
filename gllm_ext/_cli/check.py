"""Check every kernel that this machine can run against the scalar reference."""

import argparse
from collections.abc import Sequence

import torch

from gllm_ext import _native
from gllm_ext._backends.cuda.device import usable_gpus
from gllm_ext._backends.devices import device_info
from gllm_ext._cli.self_check import FormatCheck, OperatorCheck, SparseFormatCheck, cpu_isa
from gllm_ext._core.errors import DeviceNotFoundError, Error
from gllm_ext._formats.info import LAYOUTS
from gllm_ext._formats.layouts import SPARSE_LAYOUTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    torch.set_float32_matmul_precision("highest")  # The environment may have allowed TF32.
    checks: list[FormatCheck | OperatorCheck] = [
        *map(FormatCheck, LAYOUTS),
        *map(SparseFormatCheck, SPARSE_LAYOUTS),
        OperatorCheck(),
    ]
    failures = 0
    for isa, is_supported in _native.isas().items():
        if is_supported and isa != "reference":
            with cpu_isa(isa):
                failures += _check(checks, torch.device("cpu"))
    try:
        gpus = usable_gpus()
    except DeviceNotFoundError as error:
        if torch.cuda.is_available():  # There is a GPU, so something needs mending.
            raise
        print(f"cuda: not checked; {error}")
    else:
        failures += sum(_check(checks, gpu) for gpu in gpus)
    if torch.backends.mps.is_available():
        failures += _check(checks, torch.device("mps"))
    if failures:
        raise Error(f"{failures} results differ from the reference")


def _check(checks: Sequence[FormatCheck | OperatorCheck], device: torch.device) -> int:
    info = device_info(device)
    failures = [failure for check in checks for failure in check.failures(device)]
    total = sum(map(len, checks))
    print(f"{device} ({info.name}, {info.capability}): {total - len(failures)} of {total} right", flush=True)
    for failure in failures:
        print(f"  wrong: {failure}")
    return len(failures)
