"""What the Metal back end checks and reports, and that Apple's compiler should accept its shaders."""

import io
import re
from unittest import mock

import pytest
import torch

import gllm_ext
from gllm_ext._backends import Weight
from gllm_ext._backends.metal import attention, choice, lut, planes, recurrent, rows, shaders
from gllm_ext._backends.metal import backend as metal
from gllm_ext._checkpoints.staging import Staging
from gllm_ext._cli import main
from gllm_ext._cli.self_check import FormatCheck, OperatorCheck
from gllm_ext._core import torch_compat
from gllm_ext._kernels.program import bundle
from metal_emulator import builtins_not_in_peers, check_syntax
from support.blocks import random_weight

FIXED = [each for module in (attention, choice, lut, planes, recurrent, rows) for each in vars(module).values()]
SHADERS = [each for each in FIXED if isinstance(each, shaders.Shader)]
SHADERS += [attention.shader(torch.uint8, 128), recurrent.scan_shader(128)]
SHADERS += [planes.shader("q4_k", False), planes.shader("iq2_xs", False), planes.shader("f16", True)]
each_shader = pytest.mark.parametrize("shader", SHADERS, ids=lambda shader: shader.files[-1])


def test_those_shaders_have_every_file():
    assert {"common.h"}.union(*(each.files for each in SHADERS)) == {
        path.name for path in (bundle() / "metal").iterdir()
    }


@pytest.mark.slow
@each_shader
def test_address_spaces_are_kept_apart(shader):
    assert check_syntax(shader.text()) is None


@pytest.mark.network
@each_shader
def test_no_builtin_is_used_that_mlx_and_llama_cpp_do_without(shader):
    assert builtins_not_in_peers(shader.text()) == set()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"packed": torch.zeros(71, dtype=torch.uint8)}, ValueError, r"packed has shape \[71\], but needs \[72\]"),
        ({"packed": torch.zeros(73, dtype=torch.uint8)[1:]}, ValueError, "aligned to 4 bytes"),
        ({"packed": torch.zeros(144, dtype=torch.uint8)[::2]}, ValueError, "packed must be contiguous"),
        ({"packed": torch.zeros(72)}, TypeError, "packed must be torch.uint8"),
        ({"layout": "q9"}, ValueError, "unknown format"),
        ({"columns": 48}, ValueError, "multiple of 32"),
        ({"x": torch.zeros(1, 64, dtype=torch.int32)}, TypeError, "x must be float32"),
        ({"x": torch.zeros(1, 32)}, ValueError, "x has shape"),
        ({"x": torch.zeros(1, 128)[:, ::2]}, ValueError, "x must be contiguous in its last dimension"),
        ({"x": torch.zeros(1, 64, device="meta")}, ValueError, "must be on one device"),
        ({"bias": torch.zeros(3)}, ValueError, "bias has shape"),
        ({"activation": "tanh"}, ValueError, "unknown activation"),
        ({"precision": "int3"}, ValueError, "unknown precision"),
        ({"out": torch.zeros(1, 3)}, ValueError, "do not lie within"),
    ],
)
def test_a_wrong_argument_launches_nothing(emulated, change, error, message):
    given = {"packed": torch.zeros(72, dtype=torch.uint8), "layout": "q4_0", "rows": 2, "columns": 64}
    given |= {"x": torch.zeros(1, 64), "bias": None, "activation": None, "precision": "auto", "out": torch.zeros(1, 2)}
    *weight, x, bias, activation, precision, out = (given | change).values()
    with emulated.active(), pytest.raises(error, match=message):
        metal.linear(x, Weight(*weight), bias, activation, precision, out)
    assert emulated.kernels() == []


def test_a_storage_that_shrank_is_refused(emulated):
    (x := torch.ones(1, 64)).untyped_storage().resize_(8)
    with emulated.active(), pytest.raises(ValueError, match="storage"):
        metal.softmax(x, torch.empty(1, 64))


def test_autocast_on_mps_is_noticed(monkeypatch):
    monkeypatch.setattr(torch_compat, "_HAS_MPS", True)
    assert torch_compat.is_plain_eager(torch.ones(1))
    torch.set_autocast_enabled("mps", True)
    try:
        assert not torch_compat.is_plain_eager(torch.ones(1))
    finally:
        torch.set_autocast_enabled("mps", False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn], ids=str)
def test_a_type_that_mps_lacks_is_read_on_the_cpu(dtype):
    data = bytes(range(16))
    values = Staging("mps").read(io.BytesIO(data), 16 // dtype.itemsize, dtype)
    assert values.is_cpu and bytes(values.view(torch.uint8)) == data


@pytest.mark.parametrize("value", ["1", ""])
def test_fast_math_is_refused(emulated, monkeypatch, value):
    monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", value)
    with emulated.active(), pytest.raises(gllm_ext.CompilerError, match="unset PYTORCH_MPS_FAST_MATH"):
        shaders.library(shaders.Shader(("repack.metal",), "// No other test compiles this text."))


def test_torchs_errors_become_ours(emulated):
    with emulated.active():
        with pytest.raises(gllm_ext.CompilerError, match=re.escape("could not compile repack.metal")):
            shaders.kernel(shaders.Shader(("repack.metal",), "not a shader"), "repack")
        with pytest.raises(gllm_ext.CompilerError, match="could not build the kernel absent"):
            shaders.kernel(rows.ELEMENTWISE, "absent")
        refusing = mock.Mock(side_effect=ValueError("too many threads"))
        with (
            mock.patch.object(shaders, "kernel", return_value=refusing),
            pytest.raises(gllm_ext.KernelLaunchError, match="could not launch elementwise: too many threads"),
        ):
            gllm_ext.ops.relu(torch.ones(3))


@pytest.fixture
def pretended(monkeypatch):
    """Has torch answer as on a Mac."""
    for name, answer in {"is_built": True, "is_available": True, "is_macos_or_newer": True, "get_name": "M9"}.items():
        monkeypatch.setattr(torch.backends.mps, name, mock.Mock(return_value=answer))
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12 * 10**9)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 10**9)


def test_device_info_and_the_info_command(pretended, capsys):
    assert gllm_ext.device_info("mps") == gllm_ext.DeviceInfo("M9", "metal", 12 * 10**9, 11 * 10**9, ())
    main(["info"])
    assert re.search(r"M9, 11.0 GB free of 12.0 GB.*Kernels on metal.*gemm_simdgroup", capsys.readouterr().out, re.S)


@pytest.mark.parametrize(
    ("denied", "error", "message"),
    [
        ("is_built", gllm_ext.DeviceNotFoundError, "needs a Mac"),
        ("is_available", gllm_ext.DeviceNotFoundError, "finds no GPU"),
        ("is_macos_or_newer", gllm_ext.DriverError, "macOS 14"),
    ],
)
def test_a_machine_that_cannot_run_the_kernels(pretended, denied, error, message):
    getattr(torch.backends.mps, denied).return_value = False
    with pytest.raises(error, match=message):
        gllm_ext.device_info("mps")


@pytest.mark.parametrize(("format", "tokens"), [("q4_0", 1), ("q4_0", 8), ("q4_0", 70), ("f16", 8), ("f16", 9)])
def test_explain_tells_what_is_launched(emulated, format, tokens):
    plan = gllm_ext.explain(format, tokens, 130, 32, arch="metal")
    emulated.run(gllm_ext.linear, torch.randn(tokens, 32).half(), random_weight(format, 130, 32)[0])
    launches = [launch for launch in emulated.gpu.launches if launch.kernel != "repack"]
    if plan.kernel == "torch":
        assert launches == []
    else:
        (launch,), (tile_tokens, tile_rows, _) = launches, plan.tile
        assert launch.kernel.removeprefix("batched_") == plan.kernel[:4]
        assert launch.threads == (-(-130 // tile_rows) * plan.threads, -(-tokens // tile_tokens), 1)


@pytest.mark.slow
def test_the_checks_of_the_check_command(mac):
    checks = FormatCheck("q4_0"), OperatorCheck()
    with mac.active():
        assert [check.failures(mac.device) for check in checks] == [[], []]
