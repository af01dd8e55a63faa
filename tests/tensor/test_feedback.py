"""Quantizing with error feedback, judged by the error of a layer's outputs."""

import gguf
import pytest
import torch

import gllm_ext
from gllm_ext import _native
from gllm_ext._tensor import feedback
from gllm_ext._tensor.feedback import Feedback, takes_feedback

SEARCHED = "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s q2_k q3_k q4_k q5_k q6_k iq4_xs iq4_nl q4_0 q4_1 q5_0 q5_1"


def moments_of(columns):
    """A few directions hold most of the inputs' variance, and the columns differ in size."""
    directions, sizes = torch.randn(columns, 24), torch.randn(columns).mul(0.3).exp()
    return (directions @ directions.T / 8 + torch.eye(columns)) * sizes * sizes[:, None]


def output_error(packed, weight, moments):
    values = gguf.dequantize(packed.to_blocks().numpy(), gguf.GGMLQuantizationType[packed.format.upper()])
    error = torch.from_numpy(values).double() - weight
    return float((error @ moments.double() * error).sum())


@pytest.mark.parametrize("format", SEARCHED.split())
def test_it_gains_what_the_theory_says(format):
    """Each column's error should cost its variance given the later columns, in the place of its whole variance."""
    columns = 512 if gllm_ext.formats()[format].block_size == 256 else 352
    weight, moments = torch.randn(35, columns) / 50, moments_of(columns)
    expected = float(torch.linalg.cholesky(moments.flip(0, 1).double()).diagonal().square().sum() / moments.trace())
    plain = gllm_ext.quantize(weight, format, importance=moments.diagonal().contiguous())
    with_feedback = Feedback(moments.clone()).quantize(weight, format)
    assert expected < 0.35
    assert output_error(with_feedback, weight, moments) < 1.35 * expected * output_error(plain, weight, moments)


def test_each_code_is_the_one_that_gptq_chooses_under_the_stored_scales():
    weight, moments = torch.randn(19, 320), moments_of(320)
    packed = Feedback(moments.clone()).quantize(weight, "q4_0")
    scales = packed.to_blocks().view(19, -1, 18)[..., :2].contiguous().view(torch.float16)[..., 0].double()
    values, rest = packed.dequantize().double(), weight.double()
    damped = moments.double() + feedback._ROUNDING * moments.diagonal().diag()
    factor = torch.linalg.cholesky(damped.inverse(), upper=True)
    for column in range(320):
        scale = scales[:, column // 32]
        assert (((rest[:, column] / scale).clamp(-8, 7) - values[:, column] / scale).abs() < 0.501).all()
        rest -= (rest[:, column] - values[:, column])[:, None] * factor[column] / factor[column, column]


@pytest.mark.parametrize("format", ["iq1_m", "iq3_xxs", "q2_k", "q6_k", "iq4_nl"])
def test_the_native_bytes_depend_on_neither_isa_nor_threads(format, isa, monkeypatch):
    weight, importance, factors = torch.randn(37, 256), torch.rand(256) + 0.1, torch.randn(256, 256).triu() / 30
    ours, theirs = (torch.empty(37, gllm_ext.formats()[format].row_bytes(256), dtype=torch.uint8) for _ in range(2))
    _native.quantize_with_feedback(weight, format, 37, 256, importance, ours, 2, factors)
    monkeypatch.delenv("GLLM_CPU_ISA")
    _native.quantize_with_feedback(weight, format, 37, 256, importance, theirs, 1, factors)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("format", list(filter(takes_feedback, gllm_ext.formats())))
def test_every_format_keeps_zeros_and_refuses_what_is_not_finite(format):
    factors, weight = Feedback(moments_of(256)), torch.randn(3, 256)
    weight[1] = 0
    values = factors.quantize(weight, format).dequantize()
    assert not values[1].any()
    assert (values - weight).norm() < weight.norm()
    weight[2, 7] = torch.inf
    with pytest.raises(ValueError, match="row 2"):
        factors.quantize(weight, format)


def test_experts_scale_the_shared_moments_to_their_own_importance(monkeypatch):
    monkeypatch.setattr(feedback, "_SLAB_WEIGHTS", 512 * 20)
    weight, moments, factors = torch.randn(2, 30, 512), moments_of(512), torch.randn(2, 512).exp()
    stack = Feedback(moments.clone()).quantize(weight, "q3_k", moments.diagonal() * factors.square())
    for expert, own in enumerate(moments * factors[:, None] * factors[..., None]):
        alone = Feedback(own.clone()).quantize(weight[expert], "q3_k")
        errors = (output_error(packed, weight[expert], own) for packed in (stack[expert], alone))
        assert next(errors) == pytest.approx(next(errors), rel=0.1)


@pytest.mark.parametrize("format", [*SEARCHED.split(), "q8_0"])
def test_rescaling_multiplies_the_weights(format):
    blocks, kind = gllm_ext.quantize(torch.randn(3, 512), format).to_blocks(), gguf.GGMLQuantizationType[format.upper()]
    before = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
    _native.rescale_blocks(blocks, format, 1e30)  # The scales would overflow, and so stay.
    _native.rescale_blocks(blocks, format, 1.03)
    assert (torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)) - 1.03 * before).norm() < 2e-3 * before.norm()
    with pytest.raises(ValueError, match="mxfp4 cannot be rescaled"):
        _native.rescale_blocks(blocks, "mxfp4", 1.03)


def test_the_binding_checks_the_feedback():
    blocks = torch.empty(1, 18 * 9, dtype=torch.uint8)
    with pytest.raises(ValueError, match="at most 256 columns"):
        _native.quantize_with_feedback(torch.ones(1, 288), "q4_0", 1, 288, torch.ones(288), blocks, 1, torch.eye(288))
    with pytest.raises(ValueError, match="feedback"):
        _native.quantize_with_feedback(
            torch.ones(1, 32), "q4_0", 1, 32, torch.ones(32), blocks[0, :18], 1, torch.eye(9)
        )
