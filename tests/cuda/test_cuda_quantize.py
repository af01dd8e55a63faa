"""The quantizers on each card, against the CPU's bytes and against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

import gllm_ext
from gllm_ext._formats.info import GROUPED_FORMATS
from gllm_ext._formats.parts.bitstream import as_bytes
from gllm_ext._operators.group_quantizers import quantize_groups
from support.quantizers import hard_weights, mxfp8_parts, scaled_by_largest

WRITABLE = [name for name, info in gllm_ext.formats().items() if info.writable and not name.endswith("_2of4")]
FLOATS = ("f32", "f16", "bf16")
GRIDS = [name for name in WRITABLE if name.startswith(("iq1", "iq2", "iq3"))]  # The CPU makes these.


def parts_on(card, weight, format, **options):
    with card.active():
        packed = gllm_ext.quantize(weight.to(card.device), format, **options)
        assert packed.device.type == card.device
        return {name: part.cpu() for name, part in packed.to_parts().items()}


def assert_same_parts(actual, expected):
    assert actual.keys() == expected.keys()
    for name, part in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (part.dtype, part.shape), name
        assert torch.equal(as_bytes(actual[name].flatten()), as_bytes(part.flatten())), name


def assert_as_on_the_cpu(card, weight, format, **options):
    assert_same_parts(
        parts_on(card, weight, format, **options), gllm_ext.quantize(weight, format, **options).to_parts()
    )


def assert_launched(card, format):
    if hasattr(card, "gpu"):
        kernel = "quantize_groups_kernel" if format in (*GROUPED_FORMATS, "mxfp8") else "quantize_blocks_kernel"
        assert set(card.kernels()) - {"repack_kernel"} == (set() if format in (*FLOATS, *GRIDS) else {kernel})


def varied_weights(rows, columns):
    weight = torch.randn(rows, columns) * torch.logspace(-9, 2, rows)[:, None]
    weight[1], weight[2], weight[3, 16:64], weight[4] = 0, -0.37, 0, weight[4].abs() + 1
    weight[5], weight[6], weight[7, 9] = torch.randint(-8, 8, (columns,)) / 2, torch.randn(columns) * 1e-39, 300
    return weight


@pytest.mark.parametrize("is_weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("format", WRITABLE)
def test_every_format_has_the_cpus_bytes(card, format, is_weighted):
    """Without importance the rows need a second, ragged tile; with it, the columns need a second block."""
    block = max(gllm_ext.formats()[format].block_size, 32)
    weight = varied_weights(12, 2 * block) if is_weighted else varied_weights(35, block)
    importance = torch.rand(2 * block) ** 6 * 50 * (torch.arange(2 * block) >= 20) if is_weighted else None
    assert_as_on_the_cpu(card, weight, format, importance=importance)
    assert_launched(card, format)


@pytest.mark.parametrize("format", ["q8_0", "nvfp4", "int4", "mxfp8", "f16"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_stacks_narrow_types_and_views(card, format, dtype):
    assert_as_on_the_cpu(card, (torch.randn(2, 3, 129) / 50).to(dtype)[..., 1:], format)
    assert_as_on_the_cpu(card, torch.randn(1 + 3 * 64).to(dtype)[1:].view(3, 64), format)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8_e5m2"])
@pytest.mark.parametrize("group_size", [1, 50, 256, 257, -1])
def test_groups_of_any_length(card, format, group_size):
    """Those over 256 do not fit in shared memory."""
    weight = torch.randn(33 if group_size == -1 else 3, 5 if group_size == 1 else 300)
    assert_as_on_the_cpu(card, weight, format, group_size=group_size)


@pytest.mark.parametrize("format", ["mxfp4", "q8_k"])
def test_blocks_over_the_whole_range_of_f32(card, format):
    assert_as_on_the_cpu(card, hard_weights().repeat(1, 4 if format == "q8_k" else 1), format)


def test_int4s_search_over_the_whole_range_of_f32(card):
    with card.active():
        codes, scales = quantize_groups(hard_weights().to(card.device), "int4", 32)
    expected_codes, expected_scales = quantize_groups(hard_weights(), "int4", 32)
    assert_same_parts(
        {"codes": codes.cpu(), "scales": scales.cpu()}, {"codes": expected_codes, "scales": expected_scales}
    )


@pytest.mark.parametrize("format", ["int8", "fp8_e4m3", "fp8_e5m2"])
def test_bytes_are_ml_dtypes(card, format):
    weight = hard_weights()
    with card.active():
        codes, scales = quantize_groups(weight.to(card.device), format, 32)
    expected_codes, expected_scales = scaled_by_largest(weight, format, 32)
    assert torch.equal(codes.view(torch.uint8).cpu(), expected_codes)
    assert torch.equal(scales.cpu(), expected_scales)


def test_mxfp8_is_ml_dtypes(card):
    assert_same_parts(parts_on(card, hard_weights(), "mxfp8"), mxfp8_parts(hard_weights()))


@pytest.mark.parametrize(("format", "group", "block"), [("mxfp4", 32, 32), ("nvfp4", 16, 64)])
def test_fp4_codes_are_ml_dtypes_under_the_scales_that_were_chosen(card, format, group, block):
    weight = torch.randn(9, 128) * 3
    weight[0], weight[1] = (
        0,
        torch.tensor([6, 6, -6, 6, 4, 3, 0.25, -0.75, 1.25, 1.75, -2.5, 3.5, 5, 6.5, 6, -6]).repeat(8),
    )
    blocks = parts_on(card, weight, format)["blocks"].numpy().reshape(-1, block // group + block // 2)
    scale_type = ml_dtypes.float8_e8m0fnu if format == "mxfp4" else ml_dtypes.float8_e4m3fn
    scales = blocks[:, : block // group].view(scale_type).astype(np.float32).reshape(-1, 1)
    pairs = blocks[:, block // group :].reshape(-1, group // 2)
    expected = (weight.numpy().reshape(-1, group) / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    np.testing.assert_array_equal(np.concatenate([pairs & 15, pairs >> 4], 1), expected.view(np.uint8))


@pytest.mark.parametrize(
    ("format", "bad"),
    [
        ("q4_0", float("nan")),
        ("q4_1", 1e7),
        ("mxfp4", float("inf")),
        ("int8", -float("inf")),
        ("int4", float("nan")),
        ("mxfp8", 3e38),
        ("f16", 7e4),
    ],
)
def test_the_first_block_that_cannot_be_held_is_named_as_on_the_cpu(card, format, bad):
    weight = torch.randn(34, 160)
    weight[33, 0] = weight[22, 0] = weight[21, 150] = bad
    with pytest.raises(ValueError, match="at row 21") as on_cpu:
        gllm_ext.quantize(weight, format)
    with pytest.raises(ValueError, match="at row 21") as on_card:
        parts_on(card, weight, format)
    assert str(on_card.value) == str(on_cpu.value)


def test_bad_importance_and_no_rows(card):
    with pytest.raises(ValueError, match="column 6 holds -1"):
        parts_on(card, torch.ones(2, 64), "int4", importance=5 - torch.arange(64.0, device=card.device))
    for format in ("q4_0", "f16"):
        assert_as_on_the_cpu(card, torch.ones(0, 64), format)
