import pytest
import torch

from support.apple_gpus import EmulatedMac, RealMac

REAL = [pytest.param("real", marks=pytest.mark.gpu)] if torch.backends.mps.is_available() else []


@pytest.fixture(params=["emulated", *REAL])
def mac(request):
    return RealMac() if request.param == "real" else EmulatedMac()


@pytest.fixture
def emulated():
    return EmulatedMac()
