"""IQ1, IQ2 and IQ3. The gguf package dequantizes them, and gives their grids."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import gllm_ext

# The importance-weighted squared errors that ggml_quantize_chunk left in `recorded_case`.
LIBGGML = json.loads((Path(__file__).parents[1] / "support" / "libggml_errors.json").read_text())


def recorded_case(spread):
    """numpy promises that this generator's stream never changes."""
    random = np.random.RandomState(0)
    weight, importance = random.standard_t(6, (37, 512)) / 50, random.lognormal(0, spread, 512)
    return torch.tensor(weight, dtype=torch.float32), torch.tensor(importance, dtype=torch.float32)


def dequantized(blocks, format):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[format.upper()])).double()


@pytest.mark.parametrize("spread", [0, 1, 2])
@pytest.mark.parametrize("format", LIBGGML)
def test_the_error_is_below_libggmls(format, spread):
    weight, importance = recorded_case(spread)
    blocks = gllm_ext.quantize(weight, format, importance=importance).to_blocks()
    assert ((dequantized(blocks, format) - weight).square() * importance).sum() < LIBGGML[format][spread]


@pytest.mark.parametrize("format", ["iq2_s", "iq3_s"])
def test_no_point_of_the_grid_is_nearer(format):
    """The block's scale is fitted again after the points are chosen, so a few that nearly tied may lose."""
    weight, importance = recorded_case(1)
    packed = gllm_ext.quantize(weight, format, importance=importance).to_blocks()
    quant = getattr(gguf.quants, format.upper())
    quant.init_grid()
    grid = torch.from_numpy(quant.grid).double().flatten(0, -2)

    # With every code set to the grid's first point, whose coordinates are equal, what is left is the scales.
    blank = packed.view(-1, gllm_ext.formats()[format].block_bytes).clone()
    blank[:, 2:74] = 0
    scales = (dequantized(blank, format).abs() / grid[0, 0]).view(37, -1, 1, grid.shape[1])
    vectors, weights = weight.abs().view(scales.shape), importance.view(scales.shape[1:])
    least = ((scales * grid - vectors).square() * weights).sum(-1).amin(-1).sum()
    assert least * 0.99999 <= ((dequantized(packed, format) - weight).square() * importance).sum() <= least * 1.005


@pytest.mark.parametrize("format", ["iq2_xs", "q3_k", "int4"])
def test_each_expert_may_have_its_own_importance(format):
    weight, importance = torch.randn(3, 5, 256), torch.randn(3, 256).mul(2).exp()
    stack = gllm_ext.quantize(weight, format, importance=importance).dequantize()
    for expert in range(3):
        alone = gllm_ext.quantize(weight[expert], format, importance=importance[expert])
        assert torch.equal(stack[expert], alone.dequantize())
    with pytest.raises(ValueError, match="importance must be"):
        gllm_ext.quantize(weight, format, importance=importance[:2])
