import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gllm_ext
from gllm_ext import _native


def test_the_variable_forces_an_isa(isa):
    assert gllm_ext.device_info().capability == isa


# These are Linux's names for what each ISA needs, with the fastest ISA first.
AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}
NEEDS = {
    "amx": {*AVX512, "amx_tile", "amx_int8", "amx_bf16"},
    "avx512": AVX512,
    "avx_vnni": {"avx2", "fma", "avx_vnni"},
    "avx2": {"avx2", "fma"},
    "i8mm": {"asimddp", "i8mm"},
    "neon": {"asimddp"},
    "reference": set(),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of the processor's features")
def test_the_fastest_isa_is_chosen(monkeypatch):
    monkeypatch.delenv("GLLM_CPU_ISA", raising=False)
    features = set(Path("/proc/cpuinfo").read_text().split())
    if "amx_tile" in features and not torch.cpu._init_amx():  # A sandbox may refuse the tiles.
        features.remove("amx_tile")
    if _native.isas().get("avx_vnni"):  # Older kernels and gVisor do not list it.
        features.add("avx_vnni")
    expected = [isa for isa, needs in NEEDS.items() if needs <= features]
    assert [isa for isa, is_supported in _native.isas().items() if is_supported] == expected
    assert gllm_ext.device_info().capability == expected[0]


def test_an_isa_that_cannot_run_is_an_error(monkeypatch):
    weight = gllm_ext.quantize(torch.ones(1, 32), "q8_0")
    monkeypatch.setenv("GLLM_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"GLLM_CPU_ISA is 'mmx'.*'reference'"):
        gllm_ext.linear(torch.ones(32), weight)


def test_device_info():
    info = gllm_ext.device_info("cpu")
    assert 0 < info.free_memory <= info.total_memory
    assert info.capability in info.architectures
    with pytest.raises(gllm_ext.DeviceNotFoundError):
        gllm_ext.device_info("cuda:99")


def test_importing_loads_no_extra():
    program = "import sys, torch; had = set(sys.modules); import gllm_ext; print(*set(sys.modules) - had)"
    added = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()
    assert "gllm_ext._native" in added
    assert not {"transformers", "gguf", "huggingface_hub", "torch._dynamo"} & set(added)
