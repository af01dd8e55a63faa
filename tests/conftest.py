import os
import re

# OpenMP reads this when torch is imported. If idle threads spin while another process is busy, each parallel region
# waits for the scheduler, and tests of many small operations take up to 100 times as long.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

from gllm_ext import _native

pytest.register_assert_rewrite("support")

from support import downloads  # noqa: E402
from support.cards import MAIN_SM  # noqa: E402

os.environ.setdefault("GLLM_CACHE_DIR", str(downloads.CACHE / "kernels"))

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that a test makes.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=[isa for isa, is_supported in _native.isas().items() if is_supported])
def isa(request, monkeypatch):
    """Runs a test on each ISA that this processor has, and on the reference. tests/native covers the others."""
    monkeypatch.setenv("GLLM_CPU_ISA", request.param)
    return request.param


@pytest.fixture
def threads():
    """Sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A plain run emulates only sm_90. CI adds the other GPUs for tests marked `each_sm`, and the full run for all."""
    for item in items:
        sm = re.search(r"\[.*\bsm_(\d+)", item.name)
        if sm and int(sm[1]) != MAIN_SM and item.path.parent.name in ("cuda", "sync"):
            item.add_marker("slow" if item.get_closest_marker("each_sm") else "full")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    downloads.unmarked_test = None if item.get_closest_marker("network") else item.nodeid
    return (yield)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption("--native-module-in", metavar="FOLDER", help="stop unless the native module comes from there")


def pytest_configure(config):
    if (folder := config.getoption("--native-module-in")) and not _native.__file__.startswith(folder):
        raise pytest.UsageError(f"the native module is {_native.__file__}, which is not in {folder}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[-1]}"
    return report
